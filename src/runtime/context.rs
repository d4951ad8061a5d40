//! The role of the calling thread in an executor.
//!
//! Code that a task calls, such as a reply, a nested submit or a wait, has no reference to its worker. It finds the
//! worker in the thread-local variable of this module.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::mem::DropGuard;
use std::rc::Rc;
use std::sync::Arc;

use super::worker_status::PendingReply;
use super::{Backpressure, Core, StripeStatus, WorkerStatus};
use crate::error::Error;
use crate::os::Ticks;
use crate::os::thread::{RobustCell, RobustGuard};
use crate::pool::{Epoch, LocalQueue};
use crate::primitives::{lock, thread_local};
use crate::task::ErasedTask;
use crate::worker_id::WorkerId;

/// The data that only a worker's own thread may access.
pub(crate) struct WorkerContext {
    pub core: Arc<Core>,
    pub index: usize,
    /// `None` if the worker is reserved for keyed tasks.
    pub queue: Option<LocalQueue>,
    /// Overrides the running task's submit time in [`Origin::of_task`](super::Origin::of_task). Zero means unknown.
    pub origin_ticks: Cell<Option<Ticks>>,
    /// `None` if another live thread has it, which is never so for the thread that has the stripe's lanes.
    pending_reply: Option<RobustGuard<PendingReply, Arc<RobustCell<PendingReply>>>>,
    /// It stays empty on a helper.
    pub stripe_locals: StripeLocals,
}

/// The parts of the running stripe that user code reaches through the library's calls.
#[derive(Default)]
pub(crate) struct StripeLocals {
    /// A poisoned stripe's state, except during a repair.
    pub poisoned_state: Cell<Option<Box<dyn Any>>>,
    /// One entry for each queue that the stripe's submits have overflowed.
    pub backpressure: RefCell<Vec<Backpressure>>,
    /// The stripe's `Timers<S>`, unless it has lent them.
    pub timers: RefCell<Option<Rc<dyn Any>>>,
    /// During a multi-key task, each of its stripes with that stripe's timers.
    pub borrowed_timers: RefCell<Vec<(usize, Rc<dyn Any>)>>,
}

impl WorkerContext {
    pub fn new(core: &Arc<Core>, index: usize) -> Rc<Self> {
        Rc::new(Self {
            core: Arc::clone(core),
            index,
            queue: LocalQueue::new(&core.pool, index),
            origin_ticks: Cell::new(None),
            pending_reply: core.workers[index].pending_reply.try_lock_owned(),
            stripe_locals: StripeLocals::default(),
        })
    }

    /// Stores what fails the running task's reply if that task is interrupted.
    #[inline(always)]
    pub fn set_pending_reply(&self, reply: ErasedTask<Error>) {
        self.pending_reply.as_ref().expect("a stripe's thread has its pending reply").set(Some(reply));
    }

    #[inline(always)]
    pub fn take_pending_reply(&self) -> Option<ErasedTask<Error>> {
        self.pending_reply.as_ref()?.take()
    }

    /// Runs `task` with `origin` as its origin.
    #[inline(always)]
    pub fn with_origin<R>(&self, origin: Ticks, task: impl FnOnce() -> R) -> R {
        self.origin_ticks.set(Some(origin));
        let _reset_guard = DropGuard::new(&self.origin_ticks, |origin_ticks| origin_ticks.set(None));
        task()
    }

    #[inline(always)]
    pub fn get_worker(&self) -> &WorkerStatus {
        &self.core.workers[self.index]
    }

    /// # Panics
    /// If the worker is a helper.
    pub fn get_stripe(&self) -> &StripeStatus {
        &self.core.stripes[self.index]
    }
}

impl Drop for WorkerContext {
    fn drop(&mut self) {
        if let Some(queue) = self.queue.take() {
            queue.release_deque(&self.core.pool);
        }
    }
}

#[derive(Clone)]
enum Role {
    Worker(Rc<WorkerContext>),
    /// An outside thread that is running an unordered task because the queues were full.
    Caller(WorkerId),
}

thread_local! {
    static ROLE: RefCell<Option<Role>> = const { RefCell::new(None) };
}

#[inline(always)]
fn get_role() -> Option<Role> {
    ROLE.try_with(|role| role.borrow().clone()).ok().flatten()
}

/// Restores the thread's previous role when it is dropped.
pub(crate) struct RoleGuard {
    previous_role: Option<Role>,
}

impl RoleGuard {
    fn enter_role(role: Role) -> Self {
        Self { previous_role: ROLE.try_with(|current| current.replace(Some(role))).ok().flatten() }
    }

    pub fn enter_worker(context: &Rc<WorkerContext>) -> Self {
        Self::enter_role(Role::Worker(Rc::clone(context)))
    }
}

impl Drop for RoleGuard {
    fn drop(&mut self) {
        let _ = ROLE.try_with(|current| current.replace(self.previous_role.take()));
    }
}

/// The role of a simulated worker, which shares its real thread with others.
pub(crate) struct SimulatedRole(Option<Role>);

impl SimulatedRole {
    pub fn new(context: Rc<WorkerContext>) -> Self {
        Self(Some(Role::Worker(context)))
    }

    /// Exchanges this role with that of the calling thread.
    #[inline]
    pub fn swap(&mut self) {
        let _ = ROLE.try_with(|current| std::mem::swap(&mut *current.borrow_mut(), &mut self.0));
    }
}

/// Returns the calling thread's context, if it is a worker.
#[inline(always)]
pub(crate) fn get_current_worker() -> Option<Rc<WorkerContext>> {
    match get_role()? {
        Role::Worker(context) => Some(context),
        Role::Caller(_) => None,
    }
}

/// Returns the calling thread's context, if it runs a stripe. The submits of such a thread must not wait by policy.
pub(crate) fn get_current_stripe() -> Option<Rc<WorkerContext>> {
    get_current_worker().filter(|context| context.core.get_helper_number(context.index).is_none())
}

/// Returns the calling thread's id in the wait graph, if some executor may be waiting for that thread.
pub(crate) fn get_current_worker_id() -> Option<WorkerId> {
    match get_role()? {
        Role::Worker(context) => Some(context.get_worker().id),
        Role::Caller(id) => Some(id),
    }
}

/// Runs `task`, an unordered task of `core`, on the calling thread. `core` does not terminate before it returns.
pub(crate) fn run_on_caller(core: &Core, epoch: Epoch, task: impl FnOnce()) {
    let id = get_current_worker_id().unwrap_or_else(|| WorkerId::new(core.workers[0].id.executor, core.workers.len()));
    let _role_guard = RoleGuard::enter_role(get_role().unwrap_or(Role::Caller(id)));
    lock(&core.callers).push((id, epoch));
    task();
    let mut callers = lock(&core.callers);
    if let Some(index) = callers.iter().rposition(|&caller| caller == (id, epoch)) {
        let _ = callers.swap_remove(index);
    }
}
