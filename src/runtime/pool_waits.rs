//! Waiting for the pool of unordered tasks: how such a waiter is woken, and which workers it depends on.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::Waker;

use super::Core;
use crate::admission::Readiness;
use crate::pool::Epoch;
use crate::primitives::{AtomicBool, fence, lock};
use crate::sync::Signals;
use crate::wait::{WaitQueue, WaitReason, WaitRegistration};
use crate::worker_id::WorkerId;

#[derive(Default)]
pub(crate) struct PoolWaiters {
    /// The callers that wait for unordered tasks to finish, or for capacity. Every pool worker wakes them.
    pub queue: Arc<WaitQueue<Core>>,
    /// A waiter may depend on a task that finishes outside the workers.
    has_progress_waiter: AtomicBool,
}

impl Core {
    /// Registers `waker` to be woken when a pool worker finds that `condition` holds. The caller must poll once more.
    pub fn wait_for_pool(
        &self,
        registration: &mut WaitRegistration<Core>,
        reason: WaitReason,
        waker: &Waker,
        condition: impl Fn(&Core) -> Readiness + Send + 'static,
    ) {
        registration.register(&self.pool_waiters.queue, reason, waker, condition);
        if reason == WaitReason::Progress {
            // Relaxed: the fence orders it.
            self.pool_waiters.has_progress_waiter.store(true, Relaxed);
            // SeqCst: pairs with the fence in `Pool::finish_externally`. Either the waiter sees that task as finished,
            // or `notify_external_completion` sees the waiter.
            fence(SeqCst);
        }
        self.pool.notify_workers(Signals::WAITERS);
    }

    /// Must be called after an unordered task has been rejected, discarded, or run on its caller.
    pub fn notify_external_completion(&self) {
        let flag = &self.pool_waiters.has_progress_waiter;
        // Relaxed, twice: see `wait_for_pool`.
        if flag.load(Relaxed) && flag.swap(false, Relaxed) {
            self.pool_waiters.queue.wake_all();
        }
    }

    /// An exiting worker calls this. The others may be parked until the last unordered task has finished.
    pub fn wake_draining_workers(&self) {
        if self.pool.is_used() {
            self.notify_all(Signals::WAKE);
        }
    }

    fn list_pool_workers_where(&self, is_included: impl Fn(usize) -> bool) -> Vec<WorkerId> {
        let indices = self.pool.spec.pool_workers.iter().copied();
        indices.filter(|&index| is_included(index)).map(|index| self.workers[index].id).collect()
    }

    /// Lists the workers that run unordered tasks.
    pub fn list_pool_workers(&self) -> Vec<WorkerId> {
        self.list_pool_workers_where(|_| true)
    }

    /// Lists the workers that can take tasks from the queue of worker `owner_index`.
    pub fn list_workers_for_queue(&self, owner_index: usize) -> Vec<WorkerId> {
        self.list_pool_workers_where(|index| index == owner_index || self.pool.can_steal(index))
    }

    /// Lists the workers that can take one of the tasks that are queued now.
    pub fn list_workers_for_backlog(&self) -> Vec<WorkerId> {
        let pool = &self.pool;
        self.list_pool_workers_where(|index| {
            pool.can_steal(index) || pool.has_urgent_task() || pool.count_queued(index) > 0
        })
    }

    /// Lists the threads that are running an unordered task, each with that task's epoch.
    pub fn list_unordered_runners(&self) -> Vec<(WorkerId, Epoch)> {
        let workers = self.workers.iter().filter_map(|worker| Some((worker.id, worker.get_unordered_epoch()?)));
        workers.chain(lock(&self.callers).iter().copied()).collect()
    }
}
