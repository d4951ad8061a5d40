//! The statuses of one registry's lanes. The table is append-only, so observers need no lock. A new lane reuses a
//! vacant status if there is one.
//!
//! A bitmap records which statuses are in use, so a flush reads only those, however many lanes have been retired.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::status::{LaneStatus, flag};
use crate::primitives::{AppendList, AtomicU64};

const WORD_BITS: usize = u64::BITS as usize;

pub(super) struct StatusTable {
    statuses: AppendList<Arc<LaneStatus>>,
    in_use_bitmap: AppendList<AtomicU64>,
}

impl StatusTable {
    pub fn new() -> Self {
        Self { statuses: AppendList::new(), in_use_bitmap: AppendList::new() }
    }

    pub fn iter_all(&self) -> impl Iterator<Item = &Arc<LaneStatus>> {
        self.statuses.iter().map(|(_, status)| status)
    }

    /// The result includes every status that has an unfinished task whose submit happened before this call.
    pub fn iter_in_use(&self) -> impl Iterator<Item = &Arc<LaneStatus>> {
        self.in_use_bitmap.iter().flat_map(move |(word_index, word)| {
            // Acquire: pairs with the Release in `claim_status`, after which the status is in `statuses`, and with the
            // Release in `mark_unused`, after which the effects of an omitted lane's tasks are visible.
            let mut remaining_bits = word.load(Acquire);
            std::iter::from_fn(move || {
                let bit_index = remaining_bits.lowest_one()? as usize;
                remaining_bits &= remaining_bits - 1;
                Some(&self.statuses[word_index * WORD_BITS + bit_index])
            })
        })
    }

    /// Returns a vacant status or a new one, and marks it as in use. Calls must not be concurrent. The search begins at
    /// `search_start`, which the caller keeps for the next call.
    pub fn claim_status(&self, search_start: &mut usize) -> &Arc<LaneStatus> {
        let status_count = self.statuses.count();
        // Acquire: pairs with the Release in `Reader::try_retire`, so the counts that the new lane continues are final.
        let is_vacant = |&index: &usize| self.statuses[index].state.load(Acquire) & flag::VACANT != 0;
        let index = match (*search_start..status_count).chain(0..*search_start).find(is_vacant) {
            Some(vacant_index) => vacant_index,
            None => self.statuses.push(LaneStatus::new(status_count)),
        };
        if index / WORD_BITS == self.in_use_bitmap.count() {
            self.in_use_bitmap.push(AtomicU64::new(0));
        }
        // Release: pairs with the Acquire in `iter_in_use`.
        self.in_use_bitmap[index / WORD_BITS].fetch_or(1 << (index % WORD_BITS), Release);
        *search_start = index;
        &self.statuses[index]
    }

    /// Must be called after all the lane's tasks have finished, and before `VACANT` is set on `status`.
    pub fn mark_unused(&self, status: &LaneStatus) {
        // Release: pairs with the Acquire in `iter_in_use`.
        self.in_use_bitmap[status.index / WORD_BITS].fetch_and(!(1 << (status.index % WORD_BITS)), Release);
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use crate::{Executor, Simulation};

    #[test]
    fn iteration_skips_retired_lanes_and_new_lanes_reuse_their_statuses() {
        let simulation = Simulation::new();
        let executor = Executor::builder().stripes(1).lane_bytes(1152).simulated(&simulation).build().unwrap();
        let mut producers = Vec::from_iter((0..1000).map(|_| executor.producer()));
        for producer in &mut producers {
            producer.execute(0, |()| ()).unwrap();
        }
        let mut last_producer = producers.pop().unwrap();
        drop(producers);
        simulation.run_until_idle();
        let registry = &executor.core().stripes[0].registries[0];
        assert_eq!(registry.iter_live_lanes().count(), 1);
        assert_eq!(registry.count_finished(), 1000);

        last_producer.execute(0, |()| ()).unwrap();
        executor.execute(0, |()| ()).unwrap();
        assert_eq!(registry.iter_live_lanes().count(), 2);
        assert_eq!(registry.count_unfinished(), 2);
        assert_eq!(registry.iter_lanes().count(), 1000);
    }
}
