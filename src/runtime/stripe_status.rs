//! The part of a stripe that other threads can access.

use std::any::Any;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::task::Waker;

use super::{Core, Participant};
use crate::admission::{MemoryBudget, Readiness, WaiterCounts};
use crate::health::Health;
use crate::lane::LaneRegistry;
use crate::metrics::Counter;
use crate::primitives::Mutex;
use crate::sync::{Doorbell, Mailbox, Signals};
use crate::task::ErasedTask;
use crate::wait::{WaitQueue, WaitReason, WaitRegistration};

/// It is aligned so that two stripes write to no common cache line.
#[repr(align(128))]
pub(crate) struct StripeStatus {
    /// The doorbell of the worker that runs the stripe.
    pub doorbell: Arc<Doorbell>,
    /// Indexed by `Class`.
    pub registries: [Arc<LaneRegistry>; 2],
    /// Limits the memory of `execute_after` tasks, from their submit until they fire.
    pub delayed_budget: Arc<MemoryBudget>,
    /// The submits that are waiting for `delayed_budget`.
    pub delayed_waiter_counts: Arc<WaiterCounts>,
    /// The part of that memory whose tasks have left their lanes. It is stored here so that it survives the thread.
    pub delayed_bytes_held: Counter,
    pub waiters: Arc<WaitQueue<Core>>,
    pub health: Arc<Health>,
    /// The stripe's timers while it lends them: see `timer::lending`.
    pub lent_timers: Mutex<Option<Box<dyn Any + Send>>>,
    /// The stripe's parts in the checkpoints that it has not seen yet.
    pub checkpoints: Mailbox<Participant>,
    /// The requests of `recover`.
    pub repairs: Mailbox<ErasedTask>,
    /// The stripe has lost work since its latest recovery: see `checkpoint::loss`.
    pub(super) has_loss: AtomicBool,
    /// How often the stripe has checked its waiters, which it does only between time slices.
    service_count: AtomicU64,
    /// The stripe has hooks, timers or sources: user code that runs between tasks, and may submit.
    has_internal_tasks: AtomicBool,
    /// The stripe has exited, and its thread keeps the state for the executor's owner.
    retains_state: AtomicBool,
}

impl StripeStatus {
    pub fn new(doorbell: Arc<Doorbell>, registries: [Arc<LaneRegistry>; 2], delayed_bytes: usize) -> Self {
        Self {
            doorbell,
            registries,
            delayed_budget: MemoryBudget::new(delayed_bytes),
            delayed_waiter_counts: Arc::default(),
            delayed_bytes_held: Counter::default(),
            waiters: Arc::default(),
            health: Arc::default(),
            lent_timers: Mutex::default(),
            checkpoints: Mailbox::default(),
            repairs: Mailbox::default(),
            has_loss: AtomicBool::new(false),
            service_count: AtomicU64::new(0),
            has_internal_tasks: AtomicBool::new(false),
            retains_state: AtomicBool::new(false),
        }
    }

    pub fn set_retains_state(&self, retains_state: bool) {
        // Release: pairs with the Acquire in `retains_state`.
        self.retains_state.store(retains_state, Release);
    }

    pub fn retains_state(&self) -> bool {
        // Acquire: pairs with the Release in `set_retains_state`, after which the state has been dropped or returned.
        self.retains_state.load(Acquire)
    }

    /// Must be called when the stripe becomes poisoned or stops, or a checkpoint starts, so that submits check that.
    pub fn require_access_check(&self) {
        for registry in &self.registries {
            registry.require_access_check();
        }
    }

    /// Registers `waker` to be woken when the stripe finds that `condition` holds.
    pub fn wake_when(
        &self,
        registration: &mut WaitRegistration<Core>,
        reason: WaitReason,
        waker: &Waker,
        condition: impl Fn(&Core) -> Readiness + Send + 'static,
    ) {
        registration.register(&self.waiters, reason, waker, condition);
        self.doorbell.notify(Signals::WAITERS);
    }

    pub fn set_has_internal_tasks(&self) {
        // Relaxed: the completion of the current task, or of the state's construction, publishes it.
        self.has_internal_tasks.store(true, Relaxed);
    }

    pub fn has_internal_tasks(&self) -> bool {
        // Relaxed: see `set_has_internal_tasks`.
        self.has_internal_tasks.load(Relaxed)
    }

    pub fn increment_service_count(&self) {
        // Release: pairs with the Acquire in `get_service_count`, after which the submits of earlier hooks are visible.
        self.service_count.store(self.service_count.load(Relaxed) + 1, Release);
    }

    pub fn get_service_count(&self) -> u64 {
        // Acquire: pairs with the Release in `increment_service_count`.
        self.service_count.load(Acquire)
    }

    /// The stripe's thread calls this when a delayed task has fired or has been dropped.
    pub fn release_delayed_bytes(&self, byte_count: u64) {
        self.delayed_bytes_held.set(self.delayed_bytes_held.get() - byte_count);
        self.delayed_budget.release_bytes(byte_count as usize);
    }

    pub fn has_batch_end_hook(&self) -> bool {
        self.registries[0].spec.has_batch_end_hook
    }

    /// Counts the keyed tasks that the stripe has ever accepted.
    pub fn count_submitted(&self) -> u64 {
        self.registries.iter().map(|registry| registry.count_submitted()).sum()
    }

    /// Counts the keyed tasks that the stripe has accepted and not finished.
    pub fn count_unfinished(&self) -> u64 {
        self.registries.iter().map(|registry| registry.count_unfinished()).sum()
    }
}
