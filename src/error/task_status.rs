//! Whether the task of a failed call has run.

/// The status of the task of a failed call. See [`Error::task_status`](crate::Error::task_status).
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::{Executor, TaskStatus};
/// let executor = Executor::builder().stripes(1).build()?;
/// let (sender, receiver) = std::sync::mpsc::channel();
/// let mut reply = executor.submit("key", move |_| receiver.recv().unwrap())?;
/// assert_eq!(reply.wait_timeout(Duration::ZERO).unwrap_err().task_status(), TaskStatus::Queued);
/// sender.send(())?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum TaskStatus {
    /// The task has not run and never will, or the call had no task. A retry is safe only with this status.
    NotRun,
    /// The task was accepted, and only the wait for it failed. It may have run since, or may still run.
    Queued,
    /// The task has run, and either returned or panicked.
    Ran,
    /// Some of the tasks of a broadcast or a flush will never run. The others have run, or may still run.
    Partial,
}
