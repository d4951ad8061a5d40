//! The sender threads of a load, and the coordinator that runs on the calling thread.

use std::fmt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant, SystemTime};

use super::Load;
use super::recorders::{IntervalReader, Shot, ThreadRecorders, Times};
use crate::error::{Error, ErrorKind, catch_panic};
use crate::os::Ticks;
use crate::os::clock::Clock;

/// A sender spins instead of sleeping when its next send is due within this time.
const SPIN_THRESHOLD: Duration = Duration::from_millis(2);
/// How often the coordinator polls the caller's `stop` flag, and a sleeping sender polls `RunState::should_stop`.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The coordinator stops waiting for outstanding tasks if none finishes for this long.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(10);
/// An overloaded run is stopped once it exceeds its scheduled end by this time or by `Load::duration`, if longer.
const MIN_OVERRUN_TIMEOUT: Duration = Duration::from_secs(2);

/// The tasks that finished in one interval of the measured period.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Interval {
    /// The interval's start, relative to the start of the measured period.
    pub start: Duration,
    /// The interval's length. It is zero for the first interval, which marks the end of the warm-up and has no tasks.
    pub length: Duration,
    /// The latencies of the tasks.
    pub times: Times,
}

/// The results of a run.
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Outcome {
    /// The latencies of all the measured tasks that finished.
    pub times: Times,
    /// The number of measured tasks that were sent. Any that are not in `times` were discarded, panicked or stalled.
    pub sent: u64,
    /// The time from the start of the measured period to the last send, or to the period's end if that is later.
    pub sending_took: Duration,
    /// Finished tasks per second, from the start of the measured period until the last task finished. Under overload
    /// this is the system's maximum throughput, even if its queues accepted every task.
    pub finished_rate: f64,
    /// Whether the run ended early, because the caller set `stop` or the senders fell too far behind the schedule.
    pub cut_short: bool,
    /// The wall-clock time at which the measured period started.
    pub began_at: SystemTime,
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} sent; {:.0} finished per second\n{}", self.sent, self.finished_rate, self.times)
    }
}

/// State shared by the senders and the coordinator. All atomic accesses are Relaxed, because the
/// channel and the `OnceLock`s order them.
struct RunState<'a> {
    load: &'a Load,
    recorders: &'a ThreadRecorders,
    clock: Clock,
    /// The start of the measured period, in clock ticks. It is set when every sender is ready.
    start_ticks: OnceLock<Ticks>,
    should_stop: AtomicBool,
    stopped_early: AtomicBool,
    sent_count: AtomicU64,
    /// Set when the run is complete. Senders keep their `send` closures until then, as dropping one may drop its queue.
    completed: OnceLock<()>,
}

impl Load {
    /// Runs the load. Each sender thread calls `make_sender` with its index, and then calls the returned closure with
    /// each [`Shot`]. To pin a sender thread, do so in `make_sender`.
    ///
    /// # Errors
    /// If a setting is invalid, or a sender fails. The first error is returned.
    pub fn run<F>(&self, make_sender: impl Fn(usize) -> Result<F, Error> + Sync) -> Result<Outcome, Error>
    where
        F: FnMut(Shot) -> Result<(), Error>,
    {
        self.run_watched(make_sender, &AtomicBool::new(false), |_| ())
    }

    /// Like [`run`](Self::run), but also calls `on_interval` on the calling thread, and ends early once `stop` is set.
    ///
    /// ```
    /// # use std::time::Duration;
    /// use striped_executor::load::{Arrivals, Keys, Load, Shot};
    ///
    /// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
    /// let keys = Keys::Zipf { count: 100, exponent: 1.0 };
    /// let load = Load { rate: 5000.0, arrivals: Arrivals::Poisson, keys, ..Load::default() };
    /// let load = Load { duration: Duration::from_millis(100), interval: Duration::from_millis(50), ..load };
    /// load.check()?;
    /// let send = |shot: Shot| Ok(executor.execute(shot.key, move |_| _ = shot.time(|| shot.is_measured()))?);
    /// let outcome = load.run_watched(|_| Ok(send), &false.into(), |interval| println!("{}", interval.times))?;
    /// assert!(outcome.times.named().iter().all(|(_, times)| times.len() == outcome.sent));
    /// # anyhow::Ok(())
    /// ```
    pub fn run_watched<F>(
        &self,
        make_sender: impl Fn(usize) -> Result<F, Error> + Sync,
        stop: &AtomicBool,
        on_interval: impl FnMut(Interval),
    ) -> Result<Outcome, Error>
    where
        F: FnMut(Shot) -> Result<(), Error>,
    {
        self.check()?;
        let recorders = ThreadRecorders::new();
        let (status_sender, status_receiver) = mpsc::channel();
        let state = RunState {
            load: self,
            recorders: &recorders,
            clock: Clock::get(),
            start_ticks: OnceLock::new(),
            should_stop: false.into(),
            stopped_early: false.into(),
            sent_count: 0.into(),
            completed: OnceLock::new(),
        };
        std::thread::scope(|scope| {
            // Unblocks the senders on every exit path, including errors and panics, so that the scope can join them.
            let _unblock_guard = std::mem::DropGuard::new(&state, |state| {
                state.should_stop.store(true, Relaxed);
                let _ = state.start_ticks.set(Ticks::ZERO);
                let _ = state.completed.set(());
            });
            for index in 0..self.senders {
                let state = &state;
                let make_sender = &make_sender;
                let status_sender = status_sender.clone();
                let spawn_result = std::thread::Builder::new()
                    .name(format!("sender{index}"))
                    .spawn_scoped(scope, move || state.run_sender(index, make_sender, &status_sender));
                if let Err(cause) = spawn_result {
                    return Err(Error::from_io(ErrorKind::Unavailable, format!("cannot start sender {index}"), cause));
                }
            }
            drop(status_sender);
            for ready_status in status_receiver.iter().take(self.senders) {
                ready_status?;
            }
            state.coordinate_senders(&status_receiver, stop, on_interval)
        })
    }
}

impl RunState<'_> {
    /// Sends `Ok` on `status_sender` twice: when the sender is ready, and when it is done. On failure it sends `Err`.
    fn run_sender<F>(
        &self,
        index: usize,
        make_sender: impl Fn(usize) -> Result<F, Error>,
        status_sender: &mpsc::Sender<Result<(), Error>>,
    ) where
        F: FnMut(Shot) -> Result<(), Error>,
    {
        let result = catch_panic(|| {
            let mut send = make_sender(index)?;
            let _ = status_sender.send(Ok(()));
            self.send_tasks(index, &mut send)?;
            let _ = status_sender.send(Ok(()));
            self.completed.wait();
            Ok(())
        });
        let error = match result {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error,
            Err(message) => Error::new(ErrorKind::Panicked, format!("sender {index} panicked: {message}")),
        };
        let _ = status_sender.send(Err(error));
    }

    fn send_tasks(&self, index: usize, send: &mut impl FnMut(Shot) -> Result<(), Error>) -> Result<(), Error> {
        let clock = self.clock;
        let start_ticks = *self.start_ticks.wait();
        let ticks_per_ns = clock.duration_to_ticks(Duration::from_secs(1000)).0 as f64 / 1e12;
        let spin_ticks = clock.duration_to_ticks(SPIN_THRESHOLD);
        let mut sent_count = 0;
        'schedule: for (due_ns, key) in self.load.generate_schedule(index) {
            let intended_at = Ticks(start_ticks.0.saturating_add_signed((due_ns as f64 * ticks_per_ns) as i64));
            let sent_at = loop {
                if self.should_stop.load(Relaxed) {
                    self.stopped_early.store(true, Relaxed);
                    break 'schedule;
                }
                let now = clock.now();
                if now >= intended_at {
                    break now;
                }
                if intended_at - now > spin_ticks {
                    let sleep_time = clock.duration_between(now, intended_at) - SPIN_THRESHOLD / 2;
                    std::thread::sleep(sleep_time.min(STOP_POLL_INTERVAL));
                }
            };
            let is_measured = due_ns >= 0;
            // Skip overdue warm-up tasks: under overload, sending them would take the whole measured period.
            if !is_measured && sent_at >= start_ticks {
                continue;
            }
            send(Shot { key, intended_at, sent_at, run_id: self.recorders.run_id, is_measured })?;
            sent_count += u64::from(is_measured);
        }
        self.sent_count.fetch_add(sent_count, Relaxed);
        Ok(())
    }

    /// Starts the senders, reports each interval until they are done, and then waits for the outstanding tasks.
    fn coordinate_senders(
        &self,
        status_receiver: &mpsc::Receiver<Result<(), Error>>,
        stop: &AtomicBool,
        mut on_interval: impl FnMut(Interval),
    ) -> Result<Outcome, Error> {
        let load = self.load;
        let mut reader = IntervalReader::new();
        let start_delay = load.warm_up + Duration::from_millis(2);
        let start_time = Instant::now() + start_delay;
        let began_at = SystemTime::now() + start_delay;
        self.start_ticks.get_or_init(|| self.clock.now() + self.clock.duration_to_ticks(start_delay));
        let deadline = start_time + load.duration + load.duration.max(MIN_OVERRUN_TIMEOUT);

        // The first report is empty, and is due at `start_time`. The last one follows `wait_until_drained`.
        let mut last_interval_end = None;
        let mut next_report_at = start_time;
        let mut active_sender_count = load.senders;
        let mut finished_before_start = 0;
        while active_sender_count > 0 {
            let timeout = next_report_at.saturating_duration_since(Instant::now()).min(STOP_POLL_INTERVAL);
            if let Ok(status) = status_receiver.recv_timeout(timeout) {
                status?;
                active_sender_count -= 1;
            }
            reader.allocate_counts(self.recorders);
            let now = Instant::now();
            if stop.load(Relaxed) || now > deadline {
                self.should_stop.store(true, Relaxed);
            }
            if now >= next_report_at && active_sender_count > 0 {
                let start = last_interval_end.unwrap_or(Duration::ZERO);
                let end = if last_interval_end.is_some() { now - start_time } else { Duration::ZERO };
                let times = if end.is_zero() {
                    finished_before_start = self.recorders.count_warm_up();
                    Times::empty()
                } else {
                    reader.read_interval(self.recorders)
                };
                on_interval(Interval { start, length: end - start, times });
                last_interval_end = Some(end);
                next_report_at = next_report_at.max(now - load.interval / 2) + load.interval;
                // Postpone a report that is due near the end of the run, so that the last interval is not very short.
                if (next_report_at - start_time).abs_diff(load.duration) < load.interval / 4 {
                    next_report_at += load.interval / 2;
                }
            }
        }
        let cut_short = self.stopped_early.load(Relaxed);
        let sent_count = self.sent_count.load(Relaxed);
        let sending_took = start_time.elapsed().max(if cut_short { Duration::ZERO } else { load.duration });
        self.wait_until_drained(sent_count);

        let elapsed = start_time.elapsed().max(sending_took);
        let finished_count = self.recorders.count_finished().saturating_sub(finished_before_start);
        let finished_rate = finished_count as f64 / elapsed.as_secs_f64().max(1e-9);
        let start = last_interval_end.unwrap_or_default();
        let length = elapsed.saturating_sub(start).max(Duration::from_nanos(1));
        on_interval(Interval { start, length, times: reader.read_interval(self.recorders) });
        Ok(Outcome { times: reader.total, sent: sent_count, sending_took, finished_rate, cut_short, began_at })
    }

    /// Waits until `sent_count` measured tasks have finished, or no task has finished for `DRAIN_TIMEOUT`. Warm-up
    /// tasks count as progress, because the measured tasks may be queued behind a long backlog of them.
    fn wait_until_drained(&self, sent_count: u64) {
        let mut previous_count = self.recorders.count_finished();
        let mut last_progress_at = Instant::now();
        while self.recorders.count_measured_tasks() < sent_count && last_progress_at.elapsed() < DRAIN_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
            let finished_count = self.recorders.count_finished();
            if finished_count != previous_count {
                previous_count = finished_count;
                last_progress_at = Instant::now();
            }
        }
    }
}
