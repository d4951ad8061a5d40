//! The registry of a stripe's lanes of one class, through which they are opened, observed, taken over and closed.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use super::header::Header;
use super::reader::RawReader;
use super::ring::{Budgets, RingSpec, create_ring};
use super::stamp::{Sequencer, StampLayout};
use super::status::{LaneStatus, flag};
use super::status_table::StatusTable;
use super::writer::{AbandonedTail, LaneTail};
use crate::admission::{BudgetShare, MemoryBudget, PushError};
use crate::config::{Order, Timing};
use crate::error::ErrorKind;
use crate::os::clock::Clock;
use crate::os::{barrier, fork};
use crate::primitives::{AtomicU32, Mutex, fence, lock};
use crate::sync::{Doorbell, Mailbox, Signals};

/// The settings of all the lanes of a registry.
#[derive(Clone, Copy)]
pub(crate) struct LaneSpec {
    pub ring: RingSpec,
    /// The limit on the total memory of the lanes, excluding overflow.
    pub all_lanes_bytes: usize,
    /// The limit on the total overflow memory of the lanes.
    pub overflow_bytes: usize,
    pub timing: Timing,
    pub order: Order,
    pub clock: Clock,
    /// Whether the stripe keeps polling for a grace period after it enables notifications, so producers need no fence.
    pub has_grace_period: bool,
    /// Whether the stripe has a batch-end hook, in which case a flush waits for the lanes' committed counts.
    pub has_batch_end_hook: bool,
    /// The signal with which producers notify the doorbell.
    pub signal: Signals,
}

impl LaneSpec {
    pub(super) fn get_stamp_layout(&self) -> StampLayout {
        StampLayout::new(self.timing, self.order, &self.clock)
    }
}

/// When a lane's memory is allocated.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum AllocationMode {
    /// The full-size set is allocated when the lane is opened, if the budget allows.
    Eager,
    /// The lane starts without memory, and grows on demand.
    Lazy,
}

pub(crate) struct LaneRegistry {
    pub spec: LaneSpec,
    /// The number of bytes by which a writer may be ahead of its reader.
    pub(super) lane_capacity: u64,
    pub(super) doorbell: Arc<Doorbell>,
    pub(super) sequencer: Sequencer,
    pub(super) budgets: Budgets,
    /// Relaxed: a waiter that has seen it set is woken when it is cleared.
    is_throttled: std::sync::atomic::AtomicBool,
    /// The warm-up tasks that have found the stripe parked. Relaxed: it is only used for statistics.
    deferred_warm_up_count: std::sync::atomic::AtomicU64,
    /// The status of every writer that has not opened its lane yet.
    pub(super) placeholder_status: Arc<LaneStatus>,
    pub(super) statuses: StatusTable,
    /// The readers of the lanes that the stripe has not received yet.
    pub(super) new_readers: Mailbox<RawReader>,
    /// The value of `LaneStatus::state` for a new lane. It is written only under `open_lock`.
    initial_state: AtomicU32,
    /// Serialises `open_lane` and `close`. The value is the index at which the search for a vacant status starts.
    open_lock: Mutex<usize>,
}

impl LaneRegistry {
    pub(super) fn new(spec: LaneSpec, doorbell: Arc<Doorbell>) -> Self {
        fork::register_fork_handler();
        let mut initial_state = fork::get_generation() | flag::NOTIFY | flag::CHECK_ACCESS;
        if !barrier::can_fence_all_threads() {
            initial_state |= flag::FENCE_TO_ADMIT;
        }
        if !spec.has_grace_period {
            initial_state |= flag::FENCE_TO_WAKE;
        }
        Self {
            spec,
            lane_capacity: spec.ring.compute_capacity(),
            doorbell,
            sequencer: Sequencer::default(),
            budgets: Budgets {
                lanes: MemoryBudget::new(spec.all_lanes_bytes),
                overflow: MemoryBudget::new(spec.overflow_bytes),
            },
            is_throttled: false.into(),
            deferred_warm_up_count: 0.into(),
            placeholder_status: LaneStatus::new(usize::MAX),
            statuses: StatusTable::new(),
            new_readers: Mailbox::default(),
            initial_state: AtomicU32::new(initial_state),
            open_lock: Mutex::new(0),
        }
    }

    /// Makes producers stop relying on the time-stamp counter alone for their sequence numbers.
    pub fn mark_counter_untrusted(&self) {
        self.sequencer.mark_counter_untrusted();
        self.announce_lane_count();
    }

    /// Tells the stripe that a lane has a warm-up task, without waking it.
    pub(super) fn notify_of_warm_up(&self) {
        self.doorbell.notify(Signals::WARM_UP);
        if self.doorbell.is_parked() {
            self.deferred_warm_up_count.fetch_add(1, Relaxed);
        }
    }

    /// Returns the number of warm-up tasks that have found the stripe parked since the previous call.
    pub fn take_deferred_warm_up_count(&self) -> u64 {
        self.deferred_warm_up_count.swap(0, Relaxed)
    }

    /// Must be called after a lane has been retired.
    pub(super) fn remove_lane(&self) {
        if self.sequencer.remove_lane() == 1 {
            self.announce_lane_count();
        }
    }

    /// Makes each writer reload its copy of the sequencer's lane count before its next record.
    fn announce_lane_count(&self) {
        if self.spec.order == Order::Submission {
            for status in self.iter_live_lanes() {
                // Release: pairs with the Acquire in `Writer::check_flags`, after which the new count is visible.
                status.state.fetch_or(flag::RELOAD_LANE_COUNT, Release);
            }
        }
    }

    /// Returns the statuses of all lanes, including retired ones. It takes no lock.
    pub fn iter_lanes(&self) -> impl Iterator<Item = &Arc<LaneStatus>> {
        self.statuses.iter_all()
    }

    /// Returns the statuses of the lanes that are open or still hold tasks. It takes no lock.
    pub fn iter_live_lanes(&self) -> impl Iterator<Item = &Arc<LaneStatus>> {
        self.statuses.iter_in_use()
    }

    /// Returns the number of tasks that were accepted and have not finished, including a running one.
    pub fn count_unfinished(&self) -> u64 {
        self.iter_live_lanes().map(|status| status.count_unfinished()).sum()
    }

    pub fn count_submitted(&self) -> u64 {
        self.iter_lanes().map(|status| status.get_submitted_count()).sum()
    }

    /// Returns the number of finished tasks. Once the registry is closed and drained, that is every accepted task.
    pub fn count_finished(&self) -> u64 {
        self.iter_lanes().map(|status| status.get_finished_count()).sum()
    }

    /// Rejects all further submits. The caller must then call [`barrier::fence_all_threads`], after which
    /// `count_unfinished` includes every accepted task.
    pub fn close(&self) {
        let _open_guard = lock(&self.open_lock);
        // Relaxed: the lock orders it with `open_lane`.
        self.initial_state.fetch_or(flag::CLOSED, Relaxed);
        for status in self.iter_lanes() {
            // Relaxed: the caller's fence orders it.
            status.state.fetch_or(flag::CLOSED, Relaxed);
        }
    }

    /// Makes each producer run the access check at its next submit. A submit that is already in progress may still be
    /// accepted. It takes no lock, because a new lane starts with `CHECK_ACCESS` set.
    pub fn require_access_check(&self) {
        // SeqCst: pairs with the SeqCst fence in `Writer::run_access_check`. Either the producer sees the change that
        // restricts access, or this call sees its lane, and sets the flag after the producer has cleared it.
        fence(SeqCst);
        for status in self.iter_lanes() {
            // Release: pairs with the fences in `Writer::run_access_check`, after which the producer sees the change.
            status.state.fetch_or(flag::CHECK_ACCESS, Release);
        }
    }

    /// While `is_throttled` is `true`, each lane has capacity for one task at a time, unless the submit may overflow.
    pub fn set_throttled(&self, is_throttled: bool) {
        self.is_throttled.store(is_throttled, Relaxed);
    }

    pub(super) fn is_throttled(&self) -> bool {
        self.is_throttled.load(Relaxed)
    }

    /// Returns whether the budget has no space for another full-size lane, so that idle lanes should be reclaimed.
    pub fn is_low_on_memory(&self) -> bool {
        self.budgets.lanes.get_available_bytes(BudgetShare::ThreeQuarters)
            < self.spec.ring.backing.compute_footprint(self.spec.ring.lane_bytes)
    }

    pub(super) fn request_reclaim_if_needed(&self) {
        if self.is_low_on_memory() && !self.doorbell.has_signal(Signals::RECLAIM) {
            self.doorbell.notify(Signals::RECLAIM);
        }
    }

    /// Fails permanently once the registry is closed, or if the process is a forked child.
    pub(super) fn check_open(&self) -> Result<(), PushError> {
        // Relaxed: `open_lane` checks again under the lock.
        Self::check_state_open(self.initial_state.load(Relaxed))
    }

    /// Fails if `state`, a value of `LaneStatus::state`, is from another fork generation or has `CLOSED` set.
    pub(super) fn check_state_open(state: u32) -> Result<(), PushError> {
        if state & !fork::FLAG_BITS != fork::get_generation() {
            Err(PushError::Failed(ErrorKind::Forked))
        } else if state & flag::CLOSED != 0 {
            Err(PushError::Failed(ErrorKind::Closed))
        } else {
            Ok(())
        }
    }

    /// Takes over an abandoned lane, with any tasks that it holds, for a writer of the thread `owner_id`. Returns
    /// `Ok(None)` if no abandoned lane is suitable.
    pub(super) fn take_over_lane(
        &self,
        owner_id: Option<usize>,
        mode: AllocationMode,
    ) -> Result<Option<(Arc<LaneStatus>, AbandonedTail)>, PushError> {
        self.check_open()?;
        // A thread may still submit while it exits, after its writers have been dropped. Without sequence numbers, its
        // tasks stay in order only within one lane. So it takes over its own lane, and no other thread may take over
        // that lane while it holds tasks.
        let has_sequence_numbers = self.spec.order == Order::Submission;
        if owner_id.is_some()
            && !has_sequence_numbers
            && let Some(own_lane) = self.take_abandoned_lane(|_, abandoned| abandoned.owner_id == owner_id)
        {
            return Ok(Some(own_lane));
        }
        Ok(self.take_abandoned_lane(|status, abandoned| {
            let keeps_order = has_sequence_numbers || abandoned.owner_id.is_none() || status.count_unfinished() == 0;
            keeps_order
                && !abandoned.may_be_gated(status)
                && (mode == AllocationMode::Lazy || abandoned.is_as_large_as_new_lane(self))
        }))
    }

    fn take_abandoned_lane(
        &self,
        is_suitable: impl Fn(&LaneStatus, &AbandonedTail) -> bool,
    ) -> Option<(Arc<LaneStatus>, AbandonedTail)> {
        for status in self.iter_live_lanes().filter(|status| status.is_abandoned()) {
            let mut slot = lock(&status.abandoned_tail);
            if let Some(abandoned) = slot.take_if(|abandoned| is_suitable(status, abandoned)) {
                status.set_abandoned(false);
                return Some((Arc::clone(status), abandoned));
            }
        }
        None
    }

    /// Creates a lane, and sends its reader to the stripe.
    pub(super) fn open_lane(&self, mode: AllocationMode) -> Result<(Arc<LaneStatus>, LaneTail), PushError> {
        let (mut ring_writer, ring_reader) = create_ring(self.spec.ring);
        let has_prepared_block = match mode {
            AllocationMode::Eager => ring_writer.prepare_full_size_set(&self.budgets).is_ok(),
            AllocationMode::Lazy => false,
        };
        let mut search_start = lock(&self.open_lock);
        // Relaxed: the lock orders it with `close`.
        let state = self.initial_state.load(Relaxed);
        Self::check_state_open(state)?;
        let status = Arc::clone(self.statuses.claim_status(&mut search_start));

        // Relaxed: the mailbox publishes it to the stripe, and the lock publishes it to `close`.
        status.state.store(state, Relaxed);
        let sentinel = status.get_sentinel();
        let mut tail = LaneTail::from_sentinel(ring_writer, sentinel, status.get_read_position());
        // SAFETY: `status` keeps the sentinel allocated, and it is the tail's empty header once it is cleared. The lane
        // has no reader yet, so no other thread can access the sentinel or free the lane's memory.
        unsafe {
            Header::clear(sentinel);
            if has_prepared_block {
                tail.start_block(sentinel);
            }
        }
        if self.sequencer.add_lane() == 2 {
            self.announce_lane_count();
        }
        self.new_readers.post(RawReader::new(ring_reader, Arc::clone(&status), &self.spec));
        drop(search_start);
        self.request_reclaim_if_needed();
        Ok((status, tail))
    }
}
