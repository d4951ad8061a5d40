//! The part of the pool that belongs to one worker: its deque, and the order in which it polls the queues.

use std::cell::Cell;

use crossbeam_deque::Worker as Deque;

use super::queues::{InjectionQueue, QueuedTask};
use super::shared::Pool;

/// The capacity of a worker's deque. Further tasks go to the injection queues, whose full-queue policy then applies.
const MAX_LOCAL_TASKS: usize = 1 << 20;
/// Once in this many takes, the injection queue is polled first, so that urgent and spawned tasks cannot starve it.
const INJECTION_FIRST_INTERVAL: u32 = 32;
/// Once in this many takes, the oldest task of one victim is taken first, so that it cannot starve either. The victims
/// are chosen round-robin, and include this worker.
const OLDEST_FIRST_INTERVAL: u32 = 1024;

pub(crate) struct LocalQueue {
    pub(super) worker_index: usize,
    /// The position of `worker_index` in `PoolSpec::pool_workers`.
    pool_position: usize,
    deque: Deque<QueuedTask>,
    /// The number of takes since `has_task` last returned false.
    take_count: Cell<u32>,
    /// The number of workers whose queues this worker polls, including itself.
    victim_count: Cell<usize>,
}

impl LocalQueue {
    /// Returns `None` if the worker at `worker_index` runs no unordered tasks.
    pub fn new(pool: &Pool, worker_index: usize) -> Option<Self> {
        let pool_position = pool.spec.pool_workers.binary_search(&worker_index).ok()?;
        let victim_count = if pool.can_steal(worker_index) { pool.spec.pool_workers.len() } else { 1 };
        Some(Self {
            worker_index,
            pool_position,
            deque: pool.spawned_tasks[worker_index].take_deque(),
            take_count: Cell::new(0),
            victim_count: Cell::new(victim_count),
        })
    }

    /// Returns the deque to `pool`, for the worker's next thread.
    pub fn release_deque(self, pool: &Pool) {
        pool.spawned_tasks[self.worker_index].return_deque(self.deque);
    }

    pub fn stop_stealing(&self) {
        self.victim_count.set(1);
    }

    #[inline(always)]
    pub fn count_victims(&self) -> usize {
        self.victim_count.get()
    }

    /// Returns `Err(task)` if the deque is full.
    pub(super) fn push(&self, task: QueuedTask) -> Result<(), QueuedTask> {
        if self.deque.len() >= MAX_LOCAL_TASKS {
            return Err(task);
        }
        self.deque.push(task);
        Ok(())
    }

    /// Returns whether any queue that this worker polls has a task.
    #[inline(always)]
    pub fn has_task(&self, pool: &Pool) -> bool {
        let victim_has_task = |victim_index: usize| {
            pool.get_injection_queues().get(victim_index).is_some_and(InjectionQueue::is_ready)
                || !pool.spawned_tasks[victim_index].is_empty()
        };
        let has_task = pool.has_urgent_task() || self.iter_victims(pool).any(victim_has_task);
        if !has_task {
            self.take_count.set(0);
        }
        has_task
    }

    /// Returns the next task, and whether it was stolen from another worker.
    #[inline(always)]
    pub fn take_task(&self, pool: &Pool) -> Option<(QueuedTask, bool)> {
        let injection_queue = pool.get_injection_queues().get(self.worker_index)?;
        let take_count = self.take_count.get().wrapping_add(1);
        let mark_not_stolen = |task| (task, false);
        let overdue_task = if take_count.is_multiple_of(OLDEST_FIRST_INTERVAL) {
            let victim_position = (take_count / OLDEST_FIRST_INTERVAL) as usize % self.count_victims();
            self.iter_victims(pool).nth(victim_position).and_then(|victim_index| self.steal_from(pool, victim_index))
        } else if take_count.is_multiple_of(INJECTION_FIRST_INTERVAL) {
            injection_queue.pop().map(mark_not_stolen)
        } else {
            None
        };
        self.take_count.set(take_count);

        let take_own_task = || pool.take_urgent_task().or_else(|| self.deque.pop()).or_else(|| injection_queue.pop());
        let steal_task = || self.iter_victims(pool).find_map(|victim_index| self.steal_from(pool, victim_index));
        overdue_task.or_else(|| take_own_task().map(mark_not_stolen)).or_else(steal_task)
    }

    /// Returns the indices of the workers to steal from.
    ///
    /// This worker is first, because a dead thread may have left tasks in its previous deque. The others follow in
    /// cyclic order, so that different workers start at different victims.
    #[inline(always)]
    fn iter_victims(&self, pool: &Pool) -> impl Iterator<Item = usize> {
        let (preceding_workers, remaining_workers) = pool.spec.pool_workers.split_at(self.pool_position);
        remaining_workers.iter().chain(preceding_workers).copied().take(self.count_victims())
    }

    /// Returns the oldest task of the worker at `victim_index`, and whether that is another worker.
    fn steal_from(&self, pool: &Pool, victim_index: usize) -> Option<(QueuedTask, bool)> {
        let is_other_worker = victim_index != self.worker_index;
        let task = match pool.spawned_tasks[victim_index].steal_oldest() {
            Some(task) => task,
            None if is_other_worker => pool.get_injection_queues()[victim_index].pop()?,
            None => return None,
        };
        Some((task, is_other_worker))
    }
}
