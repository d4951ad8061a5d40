//! The gaps between the messages of a feed, and what its sender does during them.

use std::cell::{Cell, RefCell};
use std::hint::black_box;
use std::rc::Rc;

use crate::book::Update;
use crate::workload::{LATENCY_SAMPLE_COUNT, TICKS_PER_NS, read_ticks, read_unordered_ticks};

/// Each round starts a new worker. These tasks simulate earlier traffic, and are excluded from every case's results.
pub const LEADING_TASK_COUNT: usize = 40;
const LEADING_GAP_NS: f64 = 200e3;
/// Rounds are short, so that the distance between the two CPUs is unlikely to change during one.
pub const ROUND_DURATION_NS: f64 = 100e6;
const MIN_TASKS_PER_ROUND: usize = LEADING_TASK_COUNT + 20;
const EVICTION_BYTES: usize = 4 << 20;
/// The interval of `Producer::keep_warm`.
const WARM_UP_INTERVAL_NS: f64 = 50e3;

/// The gaps before successive tasks, and one case's position in that sequence.
#[derive(Clone)]
pub struct GapSequence {
    gaps_ns: Rc<[f64]>,
    next_index: Cell<usize>,
}

impl GapSequence {
    fn new(gaps_ns: Rc<[f64]>) -> Self {
        Self { gaps_ns, next_index: Cell::new(0) }
    }

    pub fn from_constant(gap_ns: f64) -> Self {
        Self::new([gap_ns].into())
    }

    pub fn generate_poisson(mean_ns: f64) -> Self {
        let mut rng = fastrand::Rng::with_seed(1);
        Self::new((0..100_000).map(|_| -mean_ns * (1.0 - rng.f64()).ln()).collect())
    }

    /// Returns the gap before each of `updates`, which must not be empty.
    pub fn from_updates(updates: &[Update]) -> Self {
        let gaps_seconds = updates.windows(2).map(|pair| pair[1].timestamp_seconds - pair[0].timestamp_seconds);
        Self::new([0.0].into_iter().chain(gaps_seconds).map(|seconds| seconds.clamp(0.0, 1.0) * 1e9).collect())
    }

    /// Returns the number of gaps that earlier rounds have taken.
    pub fn get_position(&self) -> usize {
        self.next_index.get()
    }

    /// Returns the gaps of the leading tasks, followed by the next gaps that add up to about `duration_ns`. Every case
    /// gets the same sequence of rounds.
    pub fn take_round(&self, duration_ns: f64) -> Vec<f64> {
        let mut round_gaps_ns = vec![LEADING_GAP_NS; LEADING_TASK_COUNT];
        let mut total_ns = 0.0;
        while round_gaps_ns.len() < MIN_TASKS_PER_ROUND
            || (total_ns < duration_ns && round_gaps_ns.len() < LATENCY_SAMPLE_COUNT)
        {
            let index = self.next_index.get();
            self.next_index.set(index + 1);
            let gap_ns = self.gaps_ns[index % self.gaps_ns.len()];
            round_gaps_ns.push(gap_ns);
            total_ns += gap_ns;
        }
        round_gaps_ns
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CacheState {
    Quiet,
    /// After each send, the sender writes `EVICTION_BYTES` of unrelated memory, or as much of it as the gap allows.
    Evicted,
}

/// Returns after `gap_ns`. Whenever the sender has nothing else to do, it calls `on_idle`, as a polling loop would.
#[inline(always)]
pub fn wait_for_message(gap_ns: f64, cache_state: CacheState, mut on_idle: impl FnMut()) {
    let deadline_ticks = read_ticks() + (gap_ns * *TICKS_PER_NS) as u64;
    if cache_state == CacheState::Evicted {
        evict_caches(deadline_ticks);
    }
    while read_ticks() < deadline_ticks {
        on_idle();
    }
}

#[inline(never)]
fn evict_caches(deadline_ticks: u64) {
    thread_local!(static LINES: RefCell<Vec<[u8; 64]>> = RefCell::new(vec![[1; 64]; EVICTION_BYTES / 64]));
    LINES.with_borrow_mut(|lines| {
        for page in lines.chunks_mut(64).take_while(|_| read_ticks() < deadline_ticks) {
            for line in black_box(page) {
                line[0] = line[0].wrapping_add(1);
            }
        }
    });
}

/// Tells a peer that is warmed by hand when to send its next no-op.
#[derive(Default)]
pub struct WarmUpTimer {
    due_at_ticks: u64,
}

impl WarmUpTimer {
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        let now_ticks = read_unordered_ticks();
        let is_due = now_ticks >= self.due_at_ticks;
        if is_due {
            self.due_at_ticks = now_ticks + (WARM_UP_INTERVAL_NS * *TICKS_PER_NS) as u64;
        }
        is_due
    }
}
