//! Delivers reports to the user's handlers, or to the log, and catches any panic in a handler.

use std::collections::BTreeSet;
use std::fmt;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use log::Level;

use super::dispatcher::try_dispatch;
use super::{Alarm, Recovery};
use crate::error::{Error, catch_panic};
use crate::os::Ticks;
use crate::os::clock::Clock;

/// A panic in a task, or in other user code that a stripe ran or dropped.
///
/// ```
/// # use striped_executor::Executor;
/// let (sender, receiver) = std::sync::mpsc::channel();
/// let executor = Executor::builder().stripes(1).on_panic(move |panic| sender.send(panic.clone()).unwrap()).build()?;
/// executor.execute("key", |_| panic!("invalid price"))?;
/// assert_eq!(receiver.recv()?.message, "invalid price");
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct TaskPanic {
    /// The stripe's index. For a helper, it is the stripe count plus the helper's index. For a task that ran on the
    /// submitting thread, it is the stripe count plus the maximum helper count.
    pub stripe: usize,
    /// The type name of the closure that panicked.
    pub task: &'static str,
    /// The panic's message.
    pub message: String,
}

impl fmt::Display for TaskPanic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}` panicked on stripe {}: {}", self.task, self.stripe, self.message)
    }
}

type Callback<T> = dyn Fn(&T) + Send + Sync;

/// Keeps the user's handlers alive. The executor's threads hold it, and its handles don't, so that a handler which
/// holds a handle is still freed.
pub(crate) type HandlerOwner = Arc<dyn Send + Sync>;

/// The maximum rate at which reports of one kind are logged.
const MAX_LOG_LINES_PER_SECOND: u64 = 10;

/// Relaxed throughout: a race only changes the number of logged lines slightly.
#[derive(Default)]
struct RateLimitedLog {
    current_second: AtomicU64,
    /// The number of reports during `current_second`.
    report_count: AtomicU64,
    suppressed_count: AtomicU64,
    /// The part of `suppressed_count` that a log line has already mentioned.
    mentioned_count: AtomicU64,
}

impl RateLimitedLog {
    fn log_message(&self, level: Level, message: fmt::Arguments<'_>) {
        let clock = Clock::get();
        let second = clock.duration_between(Ticks::ZERO, clock.now()).as_secs();
        if self.current_second.swap(second, Relaxed) != second {
            self.report_count.store(0, Relaxed);
        }
        if self.report_count.fetch_add(1, Relaxed) >= MAX_LOG_LINES_PER_SECOND {
            self.suppressed_count.fetch_add(1, Relaxed);
            return;
        }
        let suppressed_count = self.suppressed_count.load(Relaxed);
        let new_count = suppressed_count.saturating_sub(self.mentioned_count.swap(suppressed_count, Relaxed));
        if new_count == 0 {
            write_log_line(level, message);
        } else {
            write_log_line(level, format_args!("{message} ({new_count} earlier reports of this kind were suppressed)"));
        }
    }
}

/// The destination of one kind of report: the user's handler if there is one, and otherwise the log.
pub(crate) struct Handler<T> {
    callback: Option<Weak<Callback<T>>>,
    /// The strong reference to `callback`. It moves to the [`HandlerOwner`] when the executor is built.
    owner: Option<Arc<Callback<T>>>,
    log_level: Level,
    log: Arc<RateLimitedLog>,
}

impl<T: fmt::Display + Clone + Send + 'static> Handler<T> {
    fn with_log_level(log_level: Level) -> Self {
        Self { callback: None, owner: None, log_level, log: Arc::default() }
    }

    pub fn set_callback(&mut self, callback: impl Fn(&T) + Send + Sync + 'static) {
        let owner: Arc<Callback<T>> = Arc::new(callback);
        self.callback = Some(Arc::downgrade(&owner));
        self.owner = Some(owner);
    }

    pub fn is_set(&self) -> bool {
        self.callback.is_some()
    }

    pub fn report(&self, report: &T) {
        let callback = self.callback.as_ref().and_then(Weak::upgrade);
        let log_level = self.log_level;
        let log = Arc::clone(&self.log);
        let owned_report = report.clone();
        let delivery = move || {
            let Some(callback) = callback else {
                log.log_message(log_level, format_args!("{owned_report}"));
                return;
            };
            if let Err(panic) = catch_panic(|| callback(&owned_report)) {
                let message = format_args!("a handler panicked ({panic}) on this report: {owned_report}");
                log.log_message(Level::Error, message);
            }
        };
        if !try_dispatch(delivery) {
            let message = format_args!("the handler's queue is full, so this report was not delivered: {report}");
            self.log.log_message(Level::Error, message);
        }
    }
}

/// Logs each distinct `warning` once per process. Use it for warnings that every build of an executor would repeat.
pub(crate) fn warn_once(warning: String) {
    static LOGGED_WARNINGS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = LOGGED_WARNINGS.lock().unwrap_or_else(PoisonError::into_inner).insert(warning.clone());
    if is_new {
        write_log_line(Level::Warn, format_args!("{warning}"));
    }
}

/// Writes `message` to the `log` facade, or to standard error if there is no logger or the logger panics.
fn write_log_line(level: Level, message: fmt::Arguments<'_>) {
    // `log` does not expose whether a logger is installed, but installing one raises the level from `Off`.
    let has_logger = log::max_level() != log::LevelFilter::Off;
    if has_logger {
        let result = catch_panic(|| log::log!(target: "striped_executor", level, "{message}"));
        if result.is_ok() {
            return;
        }
    }
    // A failure to write to standard error cannot be reported.
    let _ = writeln!(std::io::stderr(), "striped-executor: {message}");
}

pub(crate) struct Reporter {
    pub starvation: Handler<Alarm>,
    pub recovery: Handler<Recovery>,
    pub panic: Handler<TaskPanic>,
    pub error: Handler<Error>,
}

impl Reporter {
    pub fn take_handler_owner(&mut self) -> HandlerOwner {
        Arc::new((
            self.starvation.owner.take(),
            self.recovery.owner.take(),
            self.panic.owner.take(),
            self.error.owner.take(),
        ))
    }

    /// Counts the reports that the log's rate limit has suppressed.
    pub fn count_unlogged_reports(&self) -> u64 {
        let logs = [&self.starvation.log, &self.recovery.log, &self.panic.log, &self.error.log];
        logs.iter().map(|log| log.suppressed_count.load(Relaxed)).sum()
    }
}

impl Default for Reporter {
    fn default() -> Self {
        Self {
            starvation: Handler::with_log_level(Level::Warn),
            recovery: Handler::with_log_level(Level::Info),
            panic: Handler::with_log_level(Level::Error),
            error: Handler::with_log_level(Level::Error),
        }
    }
}
