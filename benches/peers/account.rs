//! The value that the stateful workloads update.

use crate::workload::count_completed_job;

#[derive(Clone, Copy, Default)]
pub struct Account(pub [u64; 7]);

impl Account {
    /// Each iteration depends on the previous one, and takes about five processor cycles.
    #[inline(always)]
    pub fn mix_hash(&mut self, amount: u64, iteration_count: u32) {
        let mix_once = |hash: u64, _| (hash ^ hash >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        self.0[0] = (0..iteration_count).fold(self.0[0] ^ amount, mix_once);
    }

    #[inline(always)]
    pub fn apply_update(&mut self, amount: u64, iteration_count: u32) {
        self.mix_hash(amount, iteration_count);
        self.0[6] += amount;
        count_completed_job();
    }
}
