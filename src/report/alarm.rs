//! The reports of a starved or failed worker, and of its recovery.

use std::fmt;
use std::time::Duration;

use crate::placement::format_cpu_list;

/// A report that a stripe or a helper is starved or has failed. `Display` formats it as a log message.
///
/// An alarm is raised when:
///
/// - the stripe or helper has work, but has finished no task for the starvation threshold;
/// - one of a stripe's lanes has been skipped for that long;
/// - its thread has died, or the thread's CPU affinity has changed;
/// - a panic has poisoned a stripe's state; or
/// - submits to it from tasks and hooks exceed `inside_bytes`.
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::Executor;
/// let (alarm_sender, alarm_receiver) = std::sync::mpsc::channel();
/// let (unblock_sender, unblock_receiver) = std::sync::mpsc::channel();
/// let executor = Executor::builder()
///     .stripes(1)
///     .starvation_threshold(Duration::from_millis(50))
///     .first_reminder_after(Duration::from_secs(60))
///     .on_starvation(move |alarm| _ = alarm_sender.send(alarm.clone()))
///     .on_recovery(|recovery| println!("{recovery}"))
///     .on_error(|error| eprintln!("{error}"))
///     .build()?;
/// executor.execute("key", move |_| unblock_receiver.recv().unwrap())?;
/// let alarm = alarm_receiver.recv()?;
/// println!("stripe {} is stalled: {}", alarm.stripe, alarm.cause);
/// println!("{} workers are starved", executor.detect_starvation().len());
/// unblock_sender.send(())?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Alarm {
    /// The executor's name.
    pub executor: String,
    /// The stripe's index. For a helper, it is the stripe count plus the helper's index.
    pub stripe: usize,
    /// The helper's index, counted from 0, or `None` for a stripe.
    pub helper: Option<usize>,
    /// The CPU that the thread is pinned to, or `None` if it is unpinned.
    pub cpu: Option<usize>,
    /// The name of the stalled task or hook, if any: its [`label`](crate::label), or the type name of its closure.
    pub task: Option<&'static str>,
    /// The duration of the stall, or zero if the alarm is not about a stall.
    ///
    /// If timing is off or sampled, it can be too short by up to one sampling period of the monitor.
    pub stalled_for: Duration,
    /// The number of tasks that are queued on the stripe or helper.
    pub backlog: u64,
    /// The number of tasks that the stripe or helper has completed.
    pub completed: u64,
    /// The diagnosed cause.
    pub cause: Cause,
    /// Zero for the first alarm of an incident. Its reminders are numbered from 1.
    pub reminder: u32,
    /// If `Builder::capture_stacks` is enabled, the stalled task's stack trace, or the reason that it is unavailable.
    pub stack: Option<String>,
}

/// The diagnosed cause of an [`Alarm`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum Cause {
    /// The running task is CPU-bound, as in a long computation or an infinite loop.
    Computing,
    /// The running task is blocked in the kernel, such as on a lock, a sleep or I/O.
    Blocked {
        /// The kernel function in which the thread is blocked, if the kernel exposes it.
        kernel_function: Option<String>,
    },
    /// The thread is runnable, but gets too little CPU time because of other threads or a CPU quota.
    KeptOffCpu {
        /// The thread's CPU usage during the stall, from 0 to 100.
        cpu_percent: u8,
    },
    /// Tasks are queued, but the thread is neither running nor dequeuing one, or it keeps skipping one lane.
    BacklogNotServed,
    /// The stripe or helper is waiting for another one: for a reply, a flush, or capacity in a lane.
    HeldUp {
        /// The name of the executor that it is waiting for.
        executor: &'static str,
        /// The index of the stripe or helper that it is waiting for, in that executor.
        stripe: usize,
    },
    /// Submits from tasks and hooks to this stripe or helper exceed `inside_bytes`, and are being rejected.
    InsideLimit,
    /// The thread has terminated unexpectedly.
    ThreadDead,
    /// A panic may have left the stripe's state inconsistent. Its keyed tasks don't run until `recover` is called.
    Poisoned {
        /// The type name of the closure that panicked.
        task: &'static str,
        /// The panic's message.
        message: String,
    },
    /// Something outside the executor has changed the thread's CPU affinity.
    PinDrifted {
        /// The CPUs in the thread's current affinity mask.
        cpus: Vec<usize>,
    },
    /// A task is running, but the operating system does not expose the thread's state.
    Unknown,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Computing => f.write_str("the task is CPU-bound"),
            Self::Blocked { kernel_function: Some(name) } => write!(f, "the task is blocked in the kernel ({name})"),
            Self::Blocked { kernel_function: None } => f.write_str("the task is blocked in the kernel"),
            Self::KeptOffCpu { cpu_percent } => {
                write!(
                    f,
                    "the thread is runnable but received only {cpu_percent}% of its CPU: \
                     check for other threads on that CPU, or a CPU quota"
                )
            }
            Self::BacklogNotServed => f.write_str("queued tasks are not being dequeued"),
            Self::HeldUp { executor, stripe } => write!(f, "it is waiting for stripe {stripe} of {executor}"),
            Self::InsideLimit => f.write_str(
                "submits to it from tasks and hooks exceed their limit and are rejected: \
                 submit less from one task, or increase `inside_bytes`",
            ),
            Self::ThreadDead => f.write_str("its thread has died"),
            Self::Poisoned { task, message } => write!(
                f,
                "it is poisoned by a panic in `{task}` ({message}): \
                 call `recover`, or set a different `panic_policy`"
            ),
            Self::PinDrifted { cpus } => {
                write!(
                    f,
                    "its affinity has changed to CPUs {}: check for `taskset` or a cpuset manager",
                    format_cpu_list(cpus)
                )
            }
            Self::Unknown => f.write_str("the operating system does not expose the thread's state"),
        }
    }
}

/// A report that the incident that raised an [`Alarm`] has ended.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Recovery {
    /// The executor's name.
    pub executor: String,
    /// The stripe's index. For a helper, it is the stripe count plus the helper's index.
    pub stripe: usize,
    /// The helper's index, counted from 0, or `None` for a stripe.
    pub helper: Option<usize>,
    /// The duration of the incident, accurate to one sampling period of the monitor.
    pub after: Duration,
}

/// Formats a worker as "stripe N" or "helper N".
pub(crate) fn format_role(stripe: usize, helper: Option<usize>) -> impl fmt::Display {
    fmt::from_fn(move |f| match helper {
        Some(helper) => write!(f, "helper {helper}"),
        None => write!(f, "stripe {stripe}"),
    })
}

impl fmt::Display for Recovery {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let role = format_role(self.stripe, self.helper);
        write!(f, "{}: {role} has recovered after {:.1?}", self.executor, self.after)
    }
}

impl fmt::Display for Alarm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {} ", self.executor, format_role(self.stripe, self.helper))?;
        match self.cpu {
            Some(cpu) => write!(f, "on CPU {cpu}")?,
            None => f.write_str("(unpinned)")?,
        }
        match self.task {
            Some(task) => write!(f, " has been in `{task}` for {:.1?}", self.stalled_for)?,
            None if self.stalled_for.is_zero() => {}
            None => write!(f, " has had a task waiting for {:.1?}", self.stalled_for)?,
        }
        write!(f, ": {}; {} queued, {} completed", self.cause, self.backlog, self.completed)?;
        if self.reminder > 0 {
            write!(f, " (reminder {})", self.reminder)?;
        }
        if let Some(stack) = &self.stack {
            write!(f, "\n{stack}")?;
        }
        Ok(())
    }
}
