//! The queues that hold one worker's unordered tasks.

use std::collections::{TryReserveError, VecDeque};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crossbeam_deque::{Steal, Stealer, Worker as Deque};

use super::ledger::Epoch;
use crate::admission::PushError;
use crate::os::Ticks;
use crate::primitives::{AppendList, Mutex, lock};
use crate::sync::Mpmc;
use crate::task::ErasedTask;
use crate::warm_up::is_warming_up;

pub(crate) const MAX_UNORDERED_CAPACITY: usize = 1 << 24;
/// The size of a queue's slot, which is one cache line: a task and the slot's state.
pub(crate) const TASK_BYTES: usize = size_of::<QueuedTask>() + size_of::<usize>();

/// The number of low bits of `QueuedTask::timestamp_and_epoch` that hold the epoch.
const EPOCH_BITS: u32 = 3;
const EPOCH_MASK: u8 = (1 << EPOCH_BITS) - 1;
/// The timestamp that marks a warm-up task, which is never timed.
const WARM_UP_TIMESTAMP: Ticks = Ticks(u64::MAX >> EPOCH_BITS);
/// The minimum number of tasks by which an overflow queue's allocation grows, unless its limit is closer.
const MIN_OVERFLOW_GROWTH: usize = 64;

pub(crate) struct QueuedTask {
    pub erased_task: ErasedTask,
    /// The epoch in the low `EPOCH_BITS` bits. The other bits hold the submit time in ticks, or 0 for an untimed task.
    timestamp_and_epoch: u64,
}

impl QueuedTask {
    #[inline(always)]
    pub fn new(erased: ErasedTask, epoch: Epoch, submitted_at: Option<Ticks>) -> Self {
        let timestamp = if is_warming_up() { WARM_UP_TIMESTAMP } else { submitted_at.unwrap_or(Ticks::ZERO) };
        Self { erased_task: erased, timestamp_and_epoch: (timestamp.0 << EPOCH_BITS) | u64::from(epoch.0) }
    }

    #[inline(always)]
    pub fn get_epoch(&self) -> Epoch {
        Epoch(self.timestamp_and_epoch as u8 & EPOCH_MASK)
    }

    /// Returns `None` if the task is not timed.
    #[inline(always)]
    pub fn get_submit_time(&self) -> Option<Ticks> {
        let timestamp = Ticks(self.timestamp_and_epoch >> EPOCH_BITS);
        (timestamp != Ticks::ZERO && !self.is_warm_up()).then_some(timestamp)
    }

    #[inline(always)]
    pub fn is_warm_up(&self) -> bool {
        Ticks(self.timestamp_and_epoch >> EPOCH_BITS) == WARM_UP_TIMESTAMP
    }
}

/// A FIFO queue to which any thread can push tasks.
pub(super) struct InjectionQueue {
    bounded: Mpmc<QueuedTask>,
    /// The tasks that exceed the capacity of `bounded`, under `WhenFull::Grow` or from submits that may overflow. They
    /// are newer than the tasks in `bounded`. A consumer uses only `try_lock`, so it never blocks.
    overflow: Mutex<VecDeque<QueuedTask>>,
    /// The length of `overflow`, written under its lock. Relaxed throughout: the fences in `Pool::park` and
    /// `Pool::notify_task_queued` order it, and the lock synchronises the tasks.
    overflow_len: AtomicUsize,
}

impl InjectionQueue {
    pub fn new(capacity: usize) -> Result<Self, TryReserveError> {
        let bounded = Mpmc::new(capacity)?;
        Ok(Self { bounded, overflow: Mutex::default(), overflow_len: AtomicUsize::new(0) })
    }

    #[inline(always)]
    pub fn has_overflow(&self) -> bool {
        self.overflow_len.load(Relaxed) > 0
    }

    /// Returns `Err(task)` if the bounded queue is full, or if the overflow queue is not empty.
    #[inline(always)]
    pub fn push(&self, task: QueuedTask) -> Result<(), QueuedTask> {
        // `pop` prefers `bounded`, so pushing there now could starve the tasks in `overflow`.
        if self.has_overflow() { Err(task) } else { self.bounded.push(task) }
    }

    /// Appends `task` to the overflow queue, unless that already holds `max_overflow` tasks.
    pub fn push_overflow(&self, task: QueuedTask, max_overflow: usize) -> Result<(), (PushError, QueuedTask)> {
        if max_overflow == 0 {
            return Err((PushError::Full, task));
        }
        let mut overflow = lock(&self.overflow);
        let len = overflow.len();
        let free_count = max_overflow.saturating_sub(len);
        if free_count == 0 {
            return Err((PushError::Full, task));
        }
        if len == overflow.capacity() {
            let additional_count = len.max(MIN_OVERFLOW_GROWTH).min(free_count);
            if overflow.try_reserve_exact(additional_count).is_err() {
                return Err((PushError::OutOfMemory, task));
            }
        }
        overflow.push_back(task);
        self.overflow_len.store(len + 1, Relaxed);
        Ok(())
    }

    /// Removes the oldest task.
    #[inline(always)]
    pub fn pop(&self) -> Option<QueuedTask> {
        self.bounded.pop().or_else(|| if self.has_overflow() { self.pop_overflow() } else { None })
    }

    #[cold]
    fn pop_overflow(&self) -> Option<QueuedTask> {
        let mut overflow = self.overflow.try_lock().ok()?;
        let task = overflow.pop_front();
        let len = overflow.len();
        if len <= overflow.capacity() / 4 {
            overflow.shrink_to(2 * len);
        }
        self.overflow_len.store(len, Relaxed);
        task
    }

    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.bounded.is_ready() || self.has_overflow()
    }

    pub fn is_full(&self) -> bool {
        self.bounded.is_full()
    }

    pub fn len(&self) -> usize {
        self.bounded.len() + self.overflow_len.load(Relaxed)
    }
}

/// The unordered tasks that one worker's own tasks have submitted, as other threads access them.
pub(super) struct SpawnedTasks {
    /// The stealer of the worker's deque, and one more for each thread that died without returning its deque.
    stealers: AppendList<Stealer<QueuedTask>>,
    /// The worker's deque, while no thread owns it.
    unused_deque: Mutex<Option<Deque<QueuedTask>>>,
}

impl SpawnedTasks {
    pub fn new() -> Self {
        Self { stealers: AppendList::new(), unused_deque: Mutex::new(None) }
    }

    pub fn steal_oldest(&self) -> Option<QueuedTask> {
        for (_, stealer) in self.stealers.iter() {
            if stealer.is_empty() {
                continue;
            }
            loop {
                match stealer.steal() {
                    Steal::Success(task) => return Some(task),
                    Steal::Empty => break,
                    Steal::Retry => {}
                }
            }
        }
        None
    }

    pub fn is_empty(&self) -> bool {
        self.stealers.iter().all(|(_, stealer)| stealer.is_empty())
    }

    pub fn len(&self) -> usize {
        self.stealers.iter().map(|(_, stealer)| stealer.len()).sum()
    }

    /// Returns the unused deque, or a new one if there is none.
    pub fn take_deque(&self) -> Deque<QueuedTask> {
        // The lock is held until the end, so that one thread at a time pushes to `stealers`.
        let mut unused_deque = lock(&self.unused_deque);
        if let Some(deque) = unused_deque.take() {
            return deque;
        }
        let deque = Deque::new_lifo();
        self.stealers.push(deque.stealer());
        deque
    }

    pub fn return_deque(&self, deque: Deque<QueuedTask>) {
        *lock(&self.unused_deque) = Some(deque);
    }
}
