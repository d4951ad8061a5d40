//! The part of a worker thread that other threads can access.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use crossbeam_utils::CachePadded;

use super::flush_failures::FlushFailures;
use crate::error::Error;
use crate::metrics::{Counter, Counters, Histograms, Meter};
use crate::os::TicksCell;
use crate::os::clock::Clock;
use crate::os::thread::RobustCell;
use crate::placement::WorkerPlacement;
use crate::pool::Epoch;
use crate::sync::Doorbell;
use crate::task::ErasedTask;
use crate::wait::BlockerCell;
use crate::worker_id::WorkerId;

/// Fails the running task's reply if that task is interrupted.
pub(super) type PendingReply = CachePadded<Cell<Option<ErasedTask<Error>>>>;

pub(crate) struct WorkerStatus {
    pub id: WorkerId,
    pub placement: WorkerPlacement,
    pub doorbell: Arc<Doorbell>,
    pub counters: Counters,
    /// Allocated on the worker's own thread, unless timing is off.
    pub histograms: OnceLock<Histograms>,
    /// An inside submit to this worker has exceeded `inside_bytes` since the monitor last cleared the flag.
    pub has_hit_inside_limit: AtomicBool,
    /// It is stored here so that it survives the thread, whose `WorkerContext` holds the lock.
    pub(super) pending_reply: Arc<RobustCell<PendingReply>>,
    pub flush_failures: FlushFailures,
    /// The worker that this one is waiting for.
    pub blocker: Arc<BlockerCell>,
    /// The number of times that the supervisor has replaced the worker's thread. Only the supervisor writes it.
    pub revival_count: Counter,
    pub feed: FeedFlags,
    pub samples: CachePadded<MonitorSamples>,
    /// The kernel's id of the thread, once that is pinned; otherwise zero. Relaxed: it is only used for diagnosis.
    thread_id: AtomicU32,
    /// The deepest backlog that an observer has seen. A blocked worker cannot record that itself.
    deepest_observed_backlog: CachePadded<AtomicU64>,
    has_exited: AtomicBool,
}

/// The flags by which a worker and the supervisor agree on spinning during a feed. Both change rarely.
#[derive(Default)]
pub(crate) struct FeedFlags {
    /// Written by the worker.
    pub is_live: AtomicBool,
    /// Written by the supervisor.
    pub is_spin_denied: AtomicBool,
}

/// The monitor's latest samples of a worker. Only the monitor writes them.
#[derive(Default)]
pub(crate) struct MonitorSamples {
    /// The worker's progress count plus one, if it had work; otherwise zero.
    pub progress: AtomicU64,
    /// Since when `progress` has had that value, in clock ticks.
    pub progress_since: TicksCell,
    /// A time during the current stall, or zero.
    pub cpu_sampled_at: TicksCell,
    /// The thread's CPU time at `cpu_sampled_at`.
    pub cpu_ns: Counter,
    /// Since when some lane has been starved, in clock ticks; zero if no lane has a waiting task.
    pub lane_starved_since: TicksCell,
    /// The thread's affinity differs from its placement. Relaxed: it is only used for statistics.
    pub has_drifted: AtomicBool,
}

/// A snapshot of a worker's current work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WorkerLoad {
    /// The name of the user code that is running.
    pub running_name: Option<&'static str>,
    /// Whether that code is a task.
    pub is_in_task: bool,
    pub queued_count: u64,
}

impl WorkerStatus {
    /// The worker counts as exited until a thread is started for it.
    pub fn new(id: WorkerId, placement: WorkerPlacement, doorbell: Arc<Doorbell>) -> Self {
        Self {
            id,
            placement,
            doorbell,
            counters: Counters::default(),
            histograms: OnceLock::new(),
            has_hit_inside_limit: AtomicBool::new(false),
            pending_reply: Arc::new(RobustCell::new(PendingReply::default())),
            flush_failures: FlushFailures::default(),
            blocker: Arc::default(),
            revival_count: Counter::default(),
            feed: FeedFlags::default(),
            samples: CachePadded::default(),
            thread_id: AtomicU32::new(0),
            deepest_observed_backlog: CachePadded::default(),
            has_exited: AtomicBool::new(true),
        }
    }

    pub fn make_meter(&self, clock: Clock) -> Meter<'_> {
        Meter::new(&self.counters, self.histograms.get(), clock)
    }

    pub fn get_thread_id(&self) -> Option<u32> {
        Some(self.thread_id.load(Relaxed)).filter(|&id| id != 0)
    }

    pub fn set_thread_id(&self, id: u32) {
        self.thread_id.store(id, Relaxed);
    }

    pub fn set_exited(&self, has_exited: bool) {
        // Release: pairs with the Acquire in `has_exited`, after which the counters are final.
        self.has_exited.store(has_exited, Release);
    }

    pub fn has_exited(&self) -> bool {
        // Acquire: pairs with the Release in `set_exited`.
        self.has_exited.load(Acquire)
    }

    /// Returns the epoch of the running task, if that is an unordered task.
    pub fn get_unordered_epoch(&self) -> Option<Epoch> {
        self.counters.unordered_epoch.get().checked_sub(1).map(|epoch| Epoch(epoch as u8))
    }

    pub fn get_deepest_backlog(&self) -> u64 {
        // Relaxed: it is only a statistic.
        self.counters.deepest_backlog.get().max(self.deepest_observed_backlog.load(Relaxed))
    }

    /// `keyed_count` includes a running keyed task. `unordered_count` excludes a running unordered one.
    pub(super) fn compute_load(&self, keyed_count: u64, unordered_count: u64) -> WorkerLoad {
        let is_in_hook = self.counters.is_in_hook();
        let is_in_unordered_task = self.get_unordered_epoch().is_some();
        let running =
            self.counters.running_name.load().filter(|_| keyed_count > 0 || is_in_hook || is_in_unordered_task);
        let active = running.is_some() && !is_in_hook;
        let queued = keyed_count - u64::from(active && !is_in_unordered_task) + unordered_count;
        // Relaxed, twice: it is only a statistic.
        if queued > self.deepest_observed_backlog.load(Relaxed) {
            self.deepest_observed_backlog.fetch_max(queued, Relaxed);
        }
        WorkerLoad { running_name: running.map(|name| name.as_str()), is_in_task: active, queued_count: queued }
    }
}
