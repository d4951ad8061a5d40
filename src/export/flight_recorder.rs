//! Collects the workers' frozen recordings, and decides which of them are written as trace files.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{perfetto, trace_files};
use crate::executor::Builder;
use crate::metrics::{Activity, Counters, FreezeTrigger, RecordedSpan, Recorder, Span};
use crate::monitor::PeriodicJob;
use crate::os::Ticks;
use crate::os::clock::Clock;
use crate::runtime::Core;
use crate::submit::Handle;

/// The maximum time until a frozen recording is read. Nothing is recorded meanwhile.
const POLL_PERIOD: Duration = Duration::from_millis(100);
/// A task or hook that is still running is included in a trace if it has run for longer than this.
const MIN_UNFINISHED_SPAN_DURATION: Duration = Duration::from_millis(1);
const JOB_DESCRIPTION: &str = "write a trace";

/// The recorded spans of one worker.
type Track = Vec<RecordedSpan>;

/// The retention policy for the trace files of a [flight recorder](Builder::flight_recorder).
///
/// Needs the `recorder` feature.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Traces {
    /// Keeps this many of the most recent traces, and at least one, as `NAME-0.pftrace`, `NAME-1.pftrace` and so on.
    ///
    /// `NAME` is the executor's name. At the limit, a new trace replaces the file with the oldest modification time.
    /// Traces of earlier runs, and of other executors with the same name, count towards the limit.
    Latest(u8),
    /// Keeps only the trace with the slowest task or hook, as `NAME-worst.pftrace`.
    ///
    /// The file is written at shutdown, so that its I/O does not affect the run. It replaces that of an earlier run.
    Worst,
}

impl<S: 'static> Builder<S> {
    /// Enables a flight recorder, which writes a trace of the events that preceded a latency spike.
    ///
    /// Each stripe records its latest 16,000 tasks, hooks, parks and waits in a ring buffer of 512 KiB. The buffers are
    /// frozen when:
    ///
    /// - a task's wait time plus run time, or a hook's run time, exceeds `threshold`;
    /// - an alarm is raised; or
    /// - [`Handle::freeze_recorder`] is called.
    ///
    /// A background thread then writes them to `directory` as a trace for <https://ui.perfetto.dev>, which takes a few
    /// megabytes per stripe. `retention` selects the traces that are kept.
    ///
    /// Needs the `recorder` feature, and timing. It has no effect in a simulation.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use striped_executor::{Executor, Traces};
    /// # let directory = tempfile::tempdir()?;
    /// let builder = Executor::builder().name("books").stripes(1);
    /// let executor = builder.flight_recorder(directory.path(), Duration::from_millis(1), Traces::Latest(8)).build()?;
    /// executor.execute("key", |_| std::thread::sleep(Duration::from_millis(2)))?;
    /// executor.shutdown();
    /// assert!(directory.path().join("books-0.pftrace").exists());
    /// # anyhow::Ok(())
    /// ```
    pub fn flight_recorder(mut self, directory: impl Into<PathBuf>, threshold: Duration, retention: Traces) -> Self {
        let trigger = Arc::new(FreezeTrigger::new(Clock::get().duration_to_ticks(threshold)));
        self.recorder_trigger = Some(Arc::clone(&trigger));
        let directory = directory.into();
        let mut worst_trace = WorstTrace::default();
        let callback = Box::new(move |core: &Core| {
            let frozen_tracks = trigger.is_frozen().then(|| read_tracks(core));
            match retention {
                Traces::Latest(file_count) => {
                    let Some(tracks) = frozen_tracks else { return Ok(()) };
                    trigger.unfreeze(Ticks::ZERO);
                    let suffixes = Vec::from_iter((0..file_count.max(1)).map(|index| index.to_string()));
                    write_trace(core, &directory, &suffixes, &tracks)
                }
                Traces::Worst => {
                    worst_trace.update_tracks(&trigger, frozen_tracks);
                    if worst_trace.tracks.is_empty() || !core.is_terminated() {
                        return Ok(());
                    }
                    write_trace(core, &directory, &["worst".into()], &worst_trace.tracks)
                }
            }
        });
        self.periodic_jobs.retain(|job| job.description != JOB_DESCRIPTION);
        self.periodic_jobs.push(PeriodicJob { description: JOB_DESCRIPTION, period: POLL_PERIOD, callback });
        self
    }
}

impl<S: 'static> Handle<S> {
    /// Freezes the [flight recorder](Builder::flight_recorder), if there is one, to trace the events up to this call.
    ///
    /// It only sets a flag, so a task can call it.
    ///
    /// Needs the `recorder` feature.
    pub fn freeze_recorder(&self) {
        if let Some(trigger) = &self.core().trigger {
            trigger.freeze();
        }
    }

    /// Makes [`Traces::Worst`] ignore the tasks that were submitted, and the hooks that started, before this call.
    ///
    /// Call it at the end of a warm-up, because the first tasks of a run are often its slowest.
    ///
    /// Needs the `recorder` feature.
    pub fn reset_worst_trace(&self) {
        if let Some(trigger) = &self.core().trigger {
            trigger.reset(self.core().clock.now());
        }
    }
}

/// The recording with the slowest task or hook since `reset_at`.
#[derive(Default)]
struct WorstTrace {
    reset_at: Ticks,
    max_latency: Ticks,
    tracks: Vec<Track>,
}

impl WorstTrace {
    /// Applies any reset. If `frozen_tracks` is `Some`, unfreezes `trigger`, and keeps the tracks if they contain a
    /// latency above `max_latency`.
    fn update_tracks(&mut self, trigger: &FreezeTrigger, frozen_tracks: Option<Vec<Track>>) {
        let reset_at = trigger.lock_reset_time();
        if self.reset_at != *reset_at {
            *self = Self { reset_at: *reset_at, ..Self::default() };
        }
        let Some(tracks) = frozen_tracks else { return };
        let candidates = tracks.iter().flatten().filter(|recorded| {
            matches!(recorded.activity, Activity::Task | Activity::Hook) && recorded.span.submitted_at >= *reset_at
        });
        let max_latency = candidates.map(|recorded| recorded.span.compute_latency()).max().unwrap_or(Ticks::ZERO);
        trigger.unfreeze(max_latency);
        if max_latency > self.max_latency {
            self.max_latency = max_latency;
            self.tracks = tracks;
        }
    }
}

/// Returns each worker's recorded spans, followed by its unfinished span, which may be the subject of an alarm.
fn read_tracks(core: &Core) -> Vec<Track> {
    let mut tracks = Vec::with_capacity(core.workers.len());
    for worker in &core.workers {
        let recorder = worker.histograms.get().and_then(|histograms| histograms.history.as_ref()?.recorder.as_ref());
        let mut track = recorder.map_or(Vec::new(), Recorder::read_spans);
        track.extend(read_unfinished_span(&worker.counters, &core.clock));
        tracks.push(track);
    }
    tracks
}

/// Returns the span of the running task or hook so far, if that exceeds `MIN_UNFINISHED_SPAN_DURATION`.
fn read_unfinished_span(counters: &Counters, clock: &Clock) -> Option<RecordedSpan> {
    let started_at = counters.get_busy_start_time()?;
    let name = counters.running_name.load()?;
    let now = clock.now();
    if clock.duration_between(started_at, now) <= MIN_UNFINISHED_SPAN_DURATION {
        return None;
    }
    let recorded = if counters.is_in_hook() {
        RecordedSpan { activity: Activity::Hook, span: Span::between(started_at, now), name }
    } else {
        let span = Span { submitted_at: counters.submitted_at.get(), started_at, ended_at: now };
        RecordedSpan { activity: Activity::Task, span, name }
    };
    // If the start time has changed, the other values may belong to the next task.
    (counters.get_busy_start_time() == Some(started_at)).then_some(recorded)
}

fn write_trace(core: &Core, directory: &Path, suffixes: &[String], tracks: &[Track]) -> io::Result<()> {
    trace_files::replace_oldest_trace(directory, core.name, suffixes, &perfetto::encode_trace(core, tracks))
}
