//! The back-pressure state of a stripe whose submit has exceeded a queue's capacity. `stripe::pause` acts on it.

use std::sync::Arc;
use std::task::Waker;

use super::{Core, WorkerContext};
use crate::config::Class;
use crate::lane::LaneOverflow;
use crate::sync::Signals;
use crate::wait::{Blockers, WaitReason, WaitRegistration};
use crate::worker_id::WorkerId;

#[derive(Clone)]
pub(crate) enum OverfullQueue {
    Lane { stripe: usize, overflow: LaneOverflow },
    Pool(Class),
}

impl OverfullQueue {
    /// A stripe that has stopped or needs a repair does not drain its lanes, so it exerts no back-pressure.
    fn is_drained(&self, core: &Core) -> bool {
        match self {
            Self::Lane { stripe, overflow } => {
                overflow.is_drained() || !core.stripes[*stripe].health.can_make_progress()
            }
            Self::Pool(class) => !core.pool.is_overfull(*class),
        }
    }
}

/// Identifies an overfull queue by its owner. Equal ids have equal blockers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QueueId {
    Lane(WorkerId),
    Pool(WorkerId, Class),
}

pub(crate) struct Backpressure {
    downstream: Arc<Core>,
    queue: OverfullQueue,
    registration: WaitRegistration<Core>,
}

impl Backpressure {
    pub fn is_released(&self) -> bool {
        self.queue.is_drained(&self.downstream)
    }

    /// Appends the queues that must drain. Unlike [`Self::get_blockers`], it allocates only to grow `queue_ids`.
    pub fn append_queue_ids(&self, queue_ids: &mut Vec<QueueId>) {
        let workers = &self.downstream.workers;
        match self.queue {
            OverfullQueue::Lane { stripe, .. } => queue_ids.push(QueueId::Lane(workers[stripe].id)),
            OverfullQueue::Pool(Class::Urgent) => queue_ids.push(QueueId::Pool(workers[0].id, Class::Urgent)),
            OverfullQueue::Pool(Class::Normal) => {
                let owners = self.downstream.pool.find_overfull_workers();
                queue_ids.extend(owners.map(|owner| QueueId::Pool(workers[owner].id, Class::Normal)));
            }
        }
    }

    /// Returns the workers that must make progress for the queue to drain.
    pub fn get_blockers(&self) -> Blockers {
        let core = &self.downstream;
        match self.queue {
            OverfullQueue::Lane { stripe, .. } => vec![vec![core.workers[stripe].id]],
            OverfullQueue::Pool(Class::Urgent) => vec![core.list_pool_workers()],
            OverfullQueue::Pool(Class::Normal) => {
                core.pool.find_overfull_workers().map(|owner| core.list_workers_for_queue(owner)).collect()
            }
        }
    }

    /// Registers `waker` to be woken when the queue has drained, unless a waker is registered already.
    pub fn wake_when_released(&mut self, waker: &Waker) {
        if self.registration.is_registered() && !self.registration.is_woken() {
            return;
        }
        let queue = self.queue.clone();
        let condition = move |core: &Core| queue.is_drained(core).into();
        let registration = &mut self.registration;
        match self.queue {
            OverfullQueue::Lane { stripe, .. } => {
                self.downstream.stripes[stripe].wake_when(registration, WaitReason::Progress, waker, condition);
            }
            OverfullQueue::Pool(_) => {
                self.downstream.wait_for_pool(registration, WaitReason::Progress, waker, condition)
            }
        }
    }

    fn is_for_queue(&self, downstream: &Arc<Core>, queue: &OverfullQueue) -> bool {
        match (&self.queue, queue) {
            (OverfullQueue::Lane { overflow: own, .. }, OverfullQueue::Lane { overflow: other, .. }) => {
                own.is_same_lane(other)
            }
            (OverfullQueue::Pool(own), OverfullQueue::Pool(other)) => {
                own == other && Arc::ptr_eq(&self.downstream, downstream)
            }
            _ => false,
        }
    }
}

impl WorkerContext {
    /// Makes this stripe pause after its current task, until `queue` of `downstream` has drained.
    pub fn record_overflow(&self, downstream: &Arc<Core>, queue: OverfullQueue) {
        let mut entries = self.stripe_locals.backpressure.borrow_mut();
        let is_first = entries.is_empty();
        entries.retain(|entry| !entry.is_for_queue(downstream, &queue));
        entries.push(Backpressure {
            downstream: Arc::clone(downstream),
            queue,
            registration: WaitRegistration::default(),
        });
        if is_first {
            self.get_worker().doorbell.notify(Signals::PAUSE);
        }
    }
}
