//! The categories of error, and their default messages.

use std::fmt;

/// The category of an [`Error`](crate::Error).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum ErrorKind {
    /// The queue is full, and the call or the policy does not wait.
    Full,
    /// The timeout expired.
    Timeout,
    /// The executor is shut down.
    Closed,
    /// The stripe has stopped, after a panic or the death of its thread.
    Stopped,
    /// A panic may have left the stripe's state inconsistent, and the state has not been repaired. See
    /// [`PanicPolicy::Poison`](crate::PanicPolicy::Poison) and [`Error::task_status`](crate::Error::task_status).
    Poisoned,
    /// The wait would never end, because the awaited work depends on the calling task. In a simulation, it also means
    /// that no remaining work could end the wait.
    Deadlock,
    /// The call was made in a forked child process, which has none of the executor's threads.
    Forked,
    /// The call would drive a [`Simulation`](crate::Simulation) that belongs to another thread.
    WrongThread,
    /// The key is new, and the routing table has reached `max_keys`.
    TooManyKeys,
    /// No worker of the executor accepts unordered tasks.
    NoWorker,
    /// User code panicked.
    Panicked,
    /// The task was dropped without running.
    Cancelled,
    /// A setting, an argument or an input file is invalid.
    Invalid,
    /// A CPU or another resource of the host is unavailable.
    Unavailable,
    /// A thread of the executor died.
    ThreadLost,
    /// Reading or writing a file failed.
    Io,
    /// A hook or a state's constructor returned an error, which is the [`source`](std::error::Error::source).
    HookFailed,
}

impl fmt::Display for ErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.get_description())
    }
}

impl ErrorKind {
    pub(super) fn get_description(self) -> &'static str {
        match self {
            Self::Full => "the queue is full; retry later, wait for capacity, or increase the queue's size",
            Self::Timeout => "timed out",
            Self::Closed => "the executor is shut down",
            Self::Stopped => "the stripe has stopped",
            Self::Poisoned => "the stripe is poisoned by a panic; repair it with `recover`",
            Self::Deadlock => {
                "deadlock: this call would wait for work that cannot proceed until the call returns; \
                 submit without waiting for the reply"
            }
            Self::Forked => "the executor's threads do not exist in a forked child; build a new executor there",
            Self::WrongThread => "a simulated executor runs only on the thread of its `Simulation`; wait for it there",
            Self::TooManyKeys => "the routing table is full; increase `max_keys`, or route by hash",
            Self::NoWorker => "every stripe is reserved for keyed work; leave one unreserved, or set `helpers`",
            Self::Panicked => "the task panicked",
            Self::Cancelled => "the task was cancelled before it ran",
            Self::Invalid => "invalid setting",
            Self::Unavailable => "not available on this host",
            Self::ThreadLost => "the thread died",
            Self::Io => "an I/O operation failed",
            Self::HookFailed => "a hook returned an error",
        }
    }
}
