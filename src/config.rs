//! The types of the [`Builder`](crate::Builder)'s settings.

use std::time::Duration;

/// The default value of [`Builder::lane_bytes`](crate::Builder::lane_bytes).
pub const DEFAULT_LANE_BYTES: usize = 128 * 1024;

/// How long [`Idle::Adaptive`] spins before it parks, when it has detected no live feed.
pub(crate) const SHORT_SPIN_DURATION: Duration = Duration::from_micros(50);

/// Selects the tasks whose wait time and run time are recorded.
///
/// ```
/// # use striped_executor::{Executor, Timing};
/// let executor = Executor::builder().stripes(1).timing(Timing::Sampled(10)).build()?;
/// (0..100).try_for_each(|key| executor.execute(key, |_| ()))?;
/// executor.flush()?;
/// assert_eq!(executor.latency().run.len(), 10);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timing {
    /// Times every task.
    #[default]
    Every,
    /// Times every `n`th task of each lane.
    Sampled(u32),
    /// Times no task. Counters and starvation alarms still work.
    Off,
}

/// The order in which a stripe runs the tasks of different producers.
///
/// ```
/// # use striped_executor::{Executor, Order, Timing};
/// // This combination has the lowest overhead per task.
/// let executor = Executor::builder().stripes(1).order(Order::PerProducer).timing(Timing::Off).build()?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// If one submit happens before another, on any threads, its task runs first.
    #[default]
    Submission,
    /// Preserves order only among the tasks of one producer, or of one thread's handles. With [`Timing::Off`], a submit
    /// does not read the clock.
    PerProducer,
}

/// The strategy of a stripe that has no task to run.
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::{Executor, Idle};
/// let executor = Executor::builder().stripes(1).idle(Idle::SpinThenPark(Duration::from_millis(5))).build()?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum Idle {
    /// Spins during a *live feed*: 12 or more tasks at intervals of up to 150 ms. Otherwise it spins for 50 µs and then
    /// parks. Live feeds are ignored while another thread contends for the stripe's CPU, under a CPU quota that is too
    /// small for spinning, and at real-time priority.
    #[default]
    Adaptive,
    /// Spins for the given duration, and then parks until the next submit.
    SpinThenPark(Duration),
    /// Never parks. This gives the lowest latency, and occupies a whole CPU.
    Spin,
    /// Parks immediately. Use it for CPUs that are shared with other threads.
    Park,
}

/// The policy of `execute` and `submit` when the lane is full. Every policy preserves the order of a key's tasks.
///
/// ```
/// # use striped_executor::{Executor, WhenFull};
/// let policy = WhenFull::Grow { max_bytes: 64 << 20 };
/// let executor = Executor::builder().stripes(1).lane_bytes(32 << 10).when_full(policy).build()?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenFull {
    /// Blocks until the lane has capacity. Waiters sleep, and are served in FIFO order.
    ///
    /// A submit from a stripe's task or hook does not block. The lane accepts the task beyond its capacity, and the
    /// submitting stripe pauses between tasks until the lane has drained.
    #[default]
    Wait,
    /// Returns the task in a [`SubmitError`](crate::SubmitError).
    Reject,
    /// Returns `Ok`, drops the task, and counts it as cancelled and discarded.
    Discard,
    /// Allocates more capacity, and frees it as the backlog drains. At `max_bytes` it behaves like
    /// [`Wait`](Self::Wait).
    Grow {
        /// The maximum size of one queue, in bytes.
        max_bytes: usize,
    },
}

impl WhenFull {
    /// Returns whether a submit blocks when its queue is full and cannot grow.
    pub(crate) fn is_blocking(self) -> bool {
        matches!(self, Self::Wait | Self::Grow { .. })
    }
}

/// The policy of `execute_any` when the unordered queues are full.
///
/// ```
/// # use striped_executor::{Executor, WhenUnorderedFull};
/// let builder = Executor::builder().unordered_capacity(1).when_unordered_full(WhenUnorderedFull::DiscardOldest);
/// let executor = builder.stripes(1).build()?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WhenUnorderedFull {
    /// Applies one of the policies for lanes.
    AsLanes(WhenFull),
    /// Drops the oldest task of a queue to free a slot, and counts that task as cancelled and discarded.
    DiscardOldest,
    /// Runs the task on the calling thread.
    RunOnCaller,
}

impl From<WhenFull> for WhenUnorderedFull {
    fn from(policy: WhenFull) -> Self {
        Self::AsLanes(policy)
    }
}

/// The method that maps a key to a stripe.
///
/// ```
/// # use striped_executor::{ErrorKind, Executor, Routing};
/// let executor = Executor::builder().stripes(2).routing(Routing::Table { max_keys: 2 }).build()?;
/// assert_eq!([executor.stripe_of("XBT/CHF"), executor.stripe_of("ETH/CHF")], [0, 1]);
/// assert_eq!(executor.try_stripe_of("SOL/CHF").unwrap_err().kind(), ErrorKind::TooManyKeys);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Routing {
    /// Maps each key by a fixed hash function.
    #[default]
    Hash,
    /// Assigns each new key to a stripe in round-robin order. The assignment is permanent.
    Table {
        /// The capacity of the table, at most 16,777,216. A new key is rejected when the table is full. Each key takes
        /// up to 64 bytes.
        max_keys: usize,
    },
}

/// The policy of a stripe after a panic in code that had access to its state: a keyed task or a hook.
///
/// ```
/// # use striped_executor::{Executor, PanicPolicy};
/// let executor = Executor::builder().stripes(1).panic_policy(PanicPolicy::Restart).build_with(|_| 0_u64)?;
/// executor.execute("key", |count| *count += 1)?;
/// executor.execute("key", |_| panic!("the state is corrupt"))?;
/// assert_eq!(executor.submit("key", |count| *count)?.wait()?, 0);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PanicPolicy {
    /// Poisons the stripe, like a `Mutex`. The stripe keeps its state and its queued keyed tasks, and runs nothing on
    /// that state until [`recover`](crate::Handle::recover) has repaired it. Meanwhile it raises an alarm, and keyed
    /// submits and waits fail with [`ErrorKind::Poisoned`](crate::ErrorKind::Poisoned).
    ///
    /// The new state that is built after the stripe's thread has died is also poisoned. A zero-sized state cannot be
    /// inconsistent, so its stripe continues.
    #[default]
    Poison,
    /// Runs the next task, with the state as the panic left it.
    Continue,
    /// Drops the state and builds a new one on the same CPU. Queued tasks keep their order.
    Restart,
    /// Drops the state, cancels the queued keyed tasks, and rejects new ones with an error that gives the cause.
    Stop,
}

/// The priority class of a task. Each class has its own queues and its own order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Normal,
    Urgent,
}
