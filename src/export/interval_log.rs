//! Writes HdrHistogram's interval log format, in the V2 encoding.

use std::fmt;
use std::io::{self, Write};
use std::time::{Duration, Instant, SystemTime};

use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use crate::error::Error;
use crate::executor::Builder;
use crate::metrics::Latency;
use crate::monitor::PeriodicJob;
use crate::runtime::Core;

/// Writes histograms of nanoseconds as an interval log, which HdrHistogram's tools and `stripectl report` read.
///
/// Needs the `interval-log` feature.
///
/// ```
/// # use std::time::Duration;
/// # use striped_executor::IntervalLog;
/// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
/// let mut text = Vec::new();
/// let mut log = IntervalLog::new(&mut text, std::time::SystemTime::now());
/// log.write(Duration::ZERO, Duration::from_secs(1), &[("wait", &executor.latency().wait)])?;
/// assert!(String::from_utf8(text)?.contains("Tag=wait,0.000,1.000,"));
/// # anyhow::Ok(())
/// ```
pub struct IntervalLog<W> {
    output: W,
    started_at: SystemTime,
    serializer: V2DeflateSerializer,
    has_header: bool,
    /// The bytes that `output` has not accepted yet. On a full disk, a write can fail in the middle of a line.
    pending_bytes: Vec<u8>,
}

impl<W: Write> IntervalLog<W> {
    /// Creates a log whose interval times are relative to `started_at`. The header is written with the first interval.
    pub fn new(output: W, started_at: SystemTime) -> Self {
        Self {
            output,
            started_at,
            serializer: V2DeflateSerializer::new(),
            has_header: false,
            pending_bytes: Vec::new(),
        }
    }

    /// Writes one interval, with a line for each tag and histogram in `histograms`, and flushes the output.
    ///
    /// `start` is the interval's offset from `started_at`, and `length` is its duration.
    ///
    /// # Errors
    /// Returns `InvalidInput` if a tag contains a comma or whitespace, and any I/O error of the output.
    ///
    /// After an I/O error, don't write the interval again. It stays buffered, and the next `write` or
    /// [`flush`](Self::flush) resumes at the first unwritten byte.
    pub fn write(
        &mut self,
        start: Duration,
        length: Duration,
        histograms: &[(&str, &Histogram<u64>)],
    ) -> io::Result<()> {
        self.buffer_interval(start, length, histograms)?;
        self.flush()
    }

    /// Writes any bytes that a failed [`write`](Self::write) has left buffered, and flushes the output.
    ///
    /// ```
    /// # use std::time::{Duration, SystemTime};
    /// # use striped_executor::IntervalLog;
    /// let mut small_buffer = [0; 16];
    /// let mut log = IntervalLog::new(&mut small_buffer[..], SystemTime::now());
    /// assert!(log.write(Duration::ZERO, Duration::from_secs(1), &[]).is_err());
    /// assert!(log.flush().is_err(), "the buffer is still full");
    /// ```
    ///
    /// # Errors
    /// Returns any I/O error of the output.
    pub fn flush(&mut self) -> io::Result<()> {
        // `write_all` is unsuitable, because it does not return the number of bytes written before an error.
        while !self.pending_bytes.is_empty() {
            match self.output.write(&self.pending_bytes) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(written_count) => {
                    self.pending_bytes.drain(..written_count);
                }
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) => return Err(cause),
            }
        }
        self.output.flush()
    }

    /// Appends the interval to `pending_bytes`. After an error, `pending_bytes` is unchanged.
    fn buffer_interval(
        &mut self,
        start: Duration,
        length: Duration,
        histograms: &[(&str, &Histogram<u64>)],
    ) -> io::Result<()> {
        let mut text = Vec::new();
        let mut builder = IntervalLogWriterBuilder::new();
        // Each line's maximum is in milliseconds, as the reference tools write it.
        builder.with_max_value_divisor(1e6);
        if !self.has_header {
            builder.add_comment("[Histogram log format version 1.3]").add_comment("[Values are in nanoseconds]");
            builder.with_start_time(self.started_at).with_base_time(self.started_at);
        }
        let mut writer = builder.begin_log_with(&mut text, &mut self.serializer)?;
        for &(tag, histogram) in histograms {
            let Some(valid_tag) = Tag::new(tag) else {
                let message = format!("tag {tag:?} contains a comma or whitespace");
                return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
            };
            writer.write_histogram(histogram, start, length, Some(valid_tag)).map_err(io::Error::other)?;
        }
        self.has_header = true;
        self.pending_bytes.append(&mut text);
        Ok(())
    }
}

impl<W> fmt::Debug for IntervalLog<W> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("IntervalLog").field("started_at", &self.started_at).finish_non_exhaustive()
    }
}

impl<S: 'static> Builder<S> {
    /// Writes the latency histograms to `output` as an interval log, every `period` and once more at shutdown.
    ///
    /// The tags are `wait`, `run` and, after its first value is recorded, `end_to_end`. `period` must be at least 1 ms.
    /// The log has its own thread, so a slow output delays neither stripes nor alarms.
    ///
    /// Needs the `interval-log` feature.
    ///
    /// A shutdown waits for the last interval, unless it is called from a task or a handler, or it times out first.
    ///
    /// The first of consecutive failed writes is reported to [`on_error`](Self::on_error). When the output recovers,
    /// the interrupted interval is completed, and the next interval covers all the time since then.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use striped_executor::Executor;
    /// # let directory = tempfile::tempdir()?;
    /// let path = directory.path().join("latency.hlog");
    /// let file = std::fs::File::create(&path)?;
    /// Executor::builder().stripes(1).interval_log(file, Duration::from_secs(1)).build()?.shutdown();
    /// assert!(std::fs::read_to_string(&path)?.contains("Tag=run,"));
    /// # anyhow::Ok(())
    /// ```
    pub fn interval_log(mut self, output: impl Write + Send + 'static, period: Duration) -> Self {
        if period < Duration::from_millis(1) {
            let message = format!("the `period` of `interval_log` is {period:?}; it must be at least 1 ms");
            self.deferred_error = Some(Error::new_invalid(message));
        }
        let mut log = IntervalLog::new(output, SystemTime::now());
        let started_at = Instant::now();
        let mut previous_latency = Latency::from_histograms([]);
        let mut interval_start = Duration::ZERO;
        let write_interval = move |core: &Core| {
            // At most one interval is buffered, however long the output keeps failing.
            if !log.pending_bytes.is_empty() {
                log.flush()?;
            }
            let latency = core.collect_latency();
            let interval_end = started_at.elapsed();
            let interval = latency.since(&previous_latency);
            let mut histograms = vec![("wait", &interval.wait), ("run", &interval.run)];
            if !latency.end_to_end.is_empty() {
                histograms.push(("end_to_end", &interval.end_to_end));
            }
            log.buffer_interval(interval_start, interval_end - interval_start, &histograms)?;
            previous_latency = latency;
            interval_start = interval_end;
            log.flush()
        };
        let callback = Box::new(write_interval);
        self.periodic_jobs.push(PeriodicJob { description: "write the interval log", period, callback });
        self
    }
}
