//! The tasks of `execute_after` that have left their lanes. They cannot be cancelled, so the wheel would have no
//! advantage over a heap.

use std::cmp::Ordering;
use std::collections::BinaryHeap;

use super::RETAINED_TIMERS;
use super::wheel::FiringOrder;
use crate::task::Callback;

pub(super) struct DelayedTask<S> {
    pub order: FiringOrder,
    pub callback: Callback<S>,
    /// The task's reservation from the stripe's `delayed_budget`.
    pub reserved_bytes: usize,
}

/// The order is reversed, so that the earliest task is the root of the max-heap.
impl<S> Ord for DelayedTask<S> {
    fn cmp(&self, other: &Self) -> Ordering {
        other.order.cmp(&self.order)
    }
}

impl<S> PartialOrd for DelayedTask<S> {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl<S> PartialEq for DelayedTask<S> {
    fn eq(&self, other: &Self) -> bool {
        self.order == other.order
    }
}

impl<S> Eq for DelayedTask<S> {}

pub(super) struct DelayedTasks<S> {
    heap: BinaryHeap<DelayedTask<S>>,
    /// The number of tasks that have ever been pushed.
    pub pushed_count: u64,
}

impl<S> DelayedTasks<S> {
    pub fn new() -> Self {
        Self { heap: BinaryHeap::new(), pushed_count: 0 }
    }

    pub fn push(&mut self, task: DelayedTask<S>) {
        self.pushed_count += 1;
        self.heap.push(task);
    }

    pub fn peek_order(&self) -> Option<FiringOrder> {
        self.heap.peek().map(|task| task.order)
    }

    pub fn pop(&mut self) -> Option<DelayedTask<S>> {
        let task = self.heap.pop()?;

        if self.heap.capacity() > RETAINED_TIMERS && self.heap.len() < self.heap.capacity() / 4 {
            self.heap.shrink_to(self.heap.capacity() / 2);
        }
        Some(task)
    }

    pub fn take_all(&mut self) -> Vec<DelayedTask<S>> {
        std::mem::take(&mut self.heap).into_vec()
    }
}
