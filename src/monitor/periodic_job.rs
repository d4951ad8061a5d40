//! A periodic job that may block, such as writing a log. Each job has its own thread, so that it cannot delay an alarm.

use std::io;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, catch_panic};
use crate::runtime::Core;

type JobCallback = Box<dyn FnMut(&Core) -> io::Result<()> + Send>;

pub(crate) struct PeriodicJob {
    /// A verb phrase, which follows "cannot" in an error message.
    pub description: &'static str,
    pub period: Duration,
    pub callback: JobCallback,
}

impl PeriodicJob {
    /// Calls `callback` every `period`, and once more when `stop_receiver` is disconnected. Only the first of
    /// consecutive failures is reported.
    pub fn run_until_stopped(mut self, core: &Core, stop_receiver: &Receiver<()>) {
        let mut last_started_at = Instant::now();
        let mut is_failing = false;
        loop {
            let timeout = self.period.saturating_sub(last_started_at.elapsed());
            let is_last_run = stop_receiver.recv_timeout(timeout) != Err(RecvTimeoutError::Timeout);
            last_started_at = Instant::now();
            match catch_panic(|| (self.callback)(core)).map_err(io::Error::other).flatten() {
                Ok(()) => is_failing = false,
                Err(_) if is_failing => {}
                Err(cause) => {
                    is_failing = true;
                    let error = Error::from_io(ErrorKind::Io, format!("cannot {}", self.description), cause);
                    core.reporter.error.report(&error.with_executor(core.get_label()));
                }
            }
            if is_last_run {
                return;
            }
        }
    }
}
