//! The error that returns a rejected task to its caller.

use std::fmt;
use std::sync::{Mutex, PoisonError};

use super::{Error, ErrorKind};

/// The error of a rejected submit. It holds the task, which has not run and never will unless it is submitted again.
///
/// ```
/// # use striped_executor::ErrorKind;
/// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
/// executor.close();
/// let rejection = executor.execute("key", |_| println!("running on the caller")).unwrap_err();
/// assert_eq!((rejection.kind(), rejection.stripe()), (ErrorKind::Closed, Some(0)));
/// rejection.into_task()(&mut ());
/// # anyhow::Ok(())
/// ```
pub struct SubmitError<F> {
    error: Error,
    /// The mutex is never locked. It makes the error `Sync` even if the task is not.
    task: Mutex<F>,
}

impl<F> SubmitError<F> {
    #[inline(always)]
    pub(crate) fn new(error: impl Into<Error>, task: F) -> Self {
        Self { error: error.into(), task: Mutex::new(task) }
    }

    /// Returns the reason for the rejection.
    pub fn kind(&self) -> ErrorKind {
        self.error.kind
    }

    /// Returns the index of the stripe that rejected the task, or `None` if the task was not routed to a stripe.
    pub fn stripe(&self) -> Option<usize> {
        self.error.stripe
    }

    /// Returns the rejected task.
    pub fn into_task(self) -> F {
        self.task.into_inner().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<F> From<SubmitError<F>> for Error {
    fn from(rejection: SubmitError<F>) -> Self {
        rejection.error
    }
}

impl<F> fmt::Debug for SubmitError<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SubmitError").field(&self.error).finish()
    }
}

impl<F> fmt::Display for SubmitError<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "task rejected: {}", self.error)
    }
}

impl<F> std::error::Error for SubmitError<F> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.error)
    }
}
