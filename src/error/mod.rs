//! The error types. [`Error`] serves every call, and [`SubmitError`] adds the rejected task to it.

mod kind;
mod label;
mod panic;
mod submit_error;
mod task_status;

use std::fmt;
use std::sync::Arc;

pub use kind::ErrorKind;
pub(crate) use label::ExecutorLabel;
pub(crate) use panic::catch_panic;
pub use submit_error::SubmitError;
pub use task_status::TaskStatus;

/// The error type of this crate. Its message gives the cause, the executor and stripe, and a remedy where one exists.
/// The message includes that of any [`source`](std::error::Error::source).
///
/// ```
/// # use striped_executor::{ErrorKind, Executor};
/// let error = Executor::builder().lane_bytes(8).build().unwrap_err();
/// assert_eq!((error.kind(), error.stripe()), (ErrorKind::Invalid, None));
/// assert_eq!(format!("{error:?}"), format!("Invalid: {error}"));
/// assert!(error.to_string().starts_with("`lane_bytes` is 8; make it at least"));
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    task_status: TaskStatus,
    executor: Option<&'static str>,
    stripe: Option<usize>,
    /// `None` on the paths that must not allocate.
    message: Option<Arc<Message>>,
}

/// An error that user code has returned.
pub(crate) type UserError = Box<dyn std::error::Error + Send + Sync>;

/// Equality ignores `source`, whose message is part of `text`.
struct Message {
    text: Arc<str>,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl PartialEq for Message {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Message {}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<Arc<str>>) -> Self {
        Self { kind, task_status: TaskStatus::NotRun, executor: None, stripe: None, message: None }
            .with_message(message)
    }

    fn with_message(self, text: impl Into<Arc<str>>) -> Self {
        let source = self.message.and_then(|message| message.source.clone());
        Self { message: Some(Arc::new(Message { text: text.into(), source })), ..self }
    }

    /// Creates an error with the message "`context`: `cause`", and with `cause` as its source.
    pub(crate) fn from_io(kind: ErrorKind, context: impl fmt::Display, cause: std::io::Error) -> Self {
        Self::from_source(kind, context, cause.into())
    }

    /// Like [`Self::from_io`], for any error.
    pub(crate) fn from_source(kind: ErrorKind, context: impl fmt::Display, cause: UserError) -> Self {
        let message = Message { text: format!("{context}: {cause}").into(), source: Some(cause.into()) };
        Self { message: Some(Arc::new(message)), ..kind.into() }
    }

    pub(crate) fn new_invalid(message: impl Into<Arc<str>>) -> Self {
        Self::new(ErrorKind::Invalid, message)
    }

    pub(crate) fn with_stripe(self, stripe: usize) -> Self {
        Self { stripe: Some(stripe), ..self }
    }

    /// Sets the executor's name. If none was set before, it also appends the simulation's seed to the message.
    pub(crate) fn with_executor(mut self, label: ExecutorLabel) -> Self {
        if label.seed.is_some() && self.executor.is_none() {
            let text = label.append_seed(self.to_string());
            self = self.with_message(text);
        }
        Self { executor: Some(label.name), ..self }
    }

    /// Returns a copy that has the given `kind`, with `consequence` appended to its message.
    pub(crate) fn with_consequence(&self, kind: ErrorKind, consequence: &str) -> Self {
        let message = format!("{}; {consequence}", Self { executor: None, ..self.clone() });
        Self { kind, ..self.clone() }.with_message(message)
    }

    /// Returns the name of the executor, or `None` for an error from building one.
    pub fn executor(&self) -> Option<&str> {
        self.executor
    }

    pub(crate) fn with_task_status(self, task_status: TaskStatus) -> Self {
        Self { task_status, ..self }
    }

    /// Returns whether the call's task has run, may still run, or never will. For a flush or a shutdown, the status
    /// describes the tasks that the call waited for.
    pub fn task_status(&self) -> TaskStatus {
        self.task_status
    }

    /// Returns whether the [status](Self::task_status) is `Queued` or `Partial`. If it is, a retry could run the task
    /// twice.
    pub fn is_task_queued(&self) -> bool {
        matches!(self.task_status, TaskStatus::Queued | TaskStatus::Partial)
    }

    /// Returns the category of the error.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Returns the index of the stripe that the error concerns, if any.
    pub fn stripe(&self) -> Option<usize> {
        self.stripe
    }
}

impl From<ErrorKind> for Error {
    #[inline]
    fn from(kind: ErrorKind) -> Self {
        Self { kind, task_status: TaskStatus::NotRun, executor: None, stripe: None, message: None }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(executor) = self.executor {
            write!(f, "{executor}: ")?;
        }
        match (&self.message, self.stripe) {
            (Some(message), _) => f.write_str(&message.text),
            (None, Some(stripe)) => write!(f, "stripe {stripe}: {}", self.kind.get_description()),
            (None, None) => f.write_str(self.kind.get_description()),
        }
    }
}

/// Includes the message, because `unwrap` and a failing `main` print this format.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(self.message.as_ref()?.source.as_deref()?)
    }
}

/// Serializes the error as its message.
#[cfg(feature = "serde")]
impl serde::Serialize for Error {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
