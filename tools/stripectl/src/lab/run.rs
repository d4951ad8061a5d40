//! Runs a load once, against this library or a peer. Both use the same timing code, inside the task.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::ensure;
use striped_executor::load::{Interval, Load, Outcome, Shot};
use striped_executor::placement::{leave_stripe_cpus, pin_current_thread};
use striped_executor::{Error, Executor, Origin, SlowTask, Timing, Traces};
use striped_peers::{self as peers, Job, Sender};

use super::INTERRUPTED;
use super::setup::ExecutorConfig;
use super::workload::Workload;

/// Large enough to include a stall as well as the tasks that waited longest behind it.
const SLOW_TASKS_PER_INTERVAL: usize = 16;
/// The number of slow tasks that are retained over all intervals of a run.
const MAX_SLOW_TASKS: usize = 200;

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Peer {
    /// Boxed closures on crossbeam-channel, to a spinning worker
    Crossbeam,
    /// Typed events on disruptor-rs
    Disruptor,
    /// rayon's `spawn_fifo`
    Rayon,
    /// tokio's `spawn`
    Tokio,
    /// Boxed closures on rtrb, to a spinning worker
    Rtrb,
}

impl Peer {
    pub fn to_name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Clone, Copy, Default)]
struct Task {
    request: Shot,
    cost_ns: u64,
}

enum TaskKind {
    Regular,
    /// The long task that `--stall` injects.
    Stall,
}

impl Job for Task {
    #[inline(always)]
    fn run(&self) {
        self.request.time(|| {
            if self.cost_ns > 0 {
                let start_time = Origin::now();
                let cost = Duration::from_nanos(self.cost_ns);
                while start_time.elapsed() < cost {}
            }
        });
    }
}

// Each of the next two functions returns a distinct closure type, so that the list of slowest tasks distinguishes them.
// Their names are part of the output: they appear in the `task` field of `summary.json`.

fn planted_stall(task: Task) -> impl FnOnce(&mut ()) + Send {
    move |()| task.run()
}

fn ordinary_task(task: Task) -> impl FnOnce(&mut ()) + Send {
    move |()| task.run()
}

/// The result of a run against this library. A peer's run has only an [`Outcome`].
pub struct RunResult {
    pub outcome: Outcome,
    pub slowest_tasks: Vec<SlowTask>,
    /// The number of measured tasks, indexed by stripe.
    pub stripe_task_counts: Vec<u64>,
    /// The total CPU time of the stripes divided by the wall time, or `None` if the kernel does not report it.
    pub cpu_usage: Option<f64>,
}

/// An executor configuration, and the load to run against it.
pub struct Trial<'a> {
    pub config: &'a ExecutorConfig,
    pub workload: &'a Workload,
    pub load: &'a Load,
}

impl Trial<'_> {
    /// Runs the load against this library. If `trace_directory` is given and timing is on, this also collects the
    /// slowest tasks, and writes a trace of the slowest one to that directory.
    pub fn run_executor(
        &self,
        trace_directory: Option<&Path>,
        mut on_interval: impl FnMut(Interval),
    ) -> anyhow::Result<RunResult> {
        let mut builder = self.config.to_builder();
        if let Some(directory) = trace_directory
            && self.config.timing != Timing::Off
        {
            builder = builder.slowest_tasks(SLOW_TASKS_PER_INTERVAL).flight_recorder(
                directory,
                Duration::ZERO,
                Traces::Worst,
            );
        }
        let executor = builder.build()?;
        let mut slowest_tasks = Vec::new();
        let mut warm_up_counts = Vec::new();
        let read_completed_counts = || Vec::from_iter(executor.stats().stripes.iter().map(|stripe| stripe.completed));
        let start_time = Instant::now();
        let start_cpu_ns = read_stripe_cpu_ns(&executor);
        let make_sender = || {
            let mut producer = executor.producer();
            move |task: Task, kind| match kind {
                TaskKind::Stall => Ok(producer.execute(task.request.key, planted_stall(task))?),
                TaskKind::Regular => Ok(producer.execute(task.request.key, ordinary_task(task))?),
            }
        };
        let outcome = self.generate_load(make_sender, |interval| {
            slowest_tasks.extend(executor.take_slowest_tasks());
            // An interval of length zero marks the end of the warm-up.
            if interval.length.is_zero() {
                slowest_tasks.clear();
                warm_up_counts = read_completed_counts();
                executor.reset_worst_trace();
            }
            slowest_tasks.sort_by_key(|task| std::cmp::Reverse(task.wait + task.run));
            slowest_tasks.truncate(MAX_SLOW_TASKS);
            on_interval(interval);
        })?;
        let mut stripe_task_counts = read_completed_counts();
        for (task_count, warm_up_count) in stripe_task_counts.iter_mut().zip(warm_up_counts) {
            *task_count -= warm_up_count;
        }
        let cpu_usage = start_cpu_ns
            .zip(read_stripe_cpu_ns(&executor))
            .map(|(start_ns, end_ns)| (end_ns - start_ns) as f64 / start_time.elapsed().as_nanos() as f64);
        Ok(RunResult { outcome, slowest_tasks, stripe_task_counts, cpu_usage })
    }

    pub fn check_peer_requirements(&self) -> anyhow::Result<()> {
        let ExecutorConfig { plan, stripe_count, producer_count, .. } = self.config;
        ensure!(*producer_count == 1, "--against requires one producer, got {producer_count}");
        ensure!(
            *stripe_count == plan.stripes.len(),
            "--against requires a CPU for each of the {stripe_count} workers, but only {} are available",
            plan.stripes.len()
        );
        Ok(())
    }

    pub fn run_peer(&self, peer: Peer, on_interval: impl FnMut(Interval)) -> anyhow::Result<Outcome> {
        match peer {
            Peer::Crossbeam => self.run_peer_workers(|cpu| peers::start_crossbeam(cpu, true), on_interval),
            Peer::Disruptor => self.run_peer_workers(peers::start_disruptor, on_interval),
            Peer::Rayon => self.run_peer_workers(|cpu| peers::start_rayon(cpu, true), on_interval),
            Peer::Tokio => self.run_peer_workers(peers::start_tokio, on_interval),
            Peer::Rtrb => self.run_peer_workers(peers::start_boxed_rtrb, on_interval),
        }
    }

    /// Calls `spawn_worker` with the CPU of each stripe, and runs the load against those workers.
    fn run_peer_workers<P: Sender<Task>>(
        &self,
        spawn_worker: impl Fn(usize) -> P + Sync,
        on_interval: impl FnMut(Interval),
    ) -> anyhow::Result<Outcome> {
        let make_sender = || {
            let mut workers = Vec::from_iter(self.config.plan.stripes.iter().map(|&cpu| spawn_worker(cpu)));
            move |task: Task, _| {
                let worker_index = if workers.len() == 1 { 0 } else { task.request.key as usize % workers.len() };
                workers[worker_index].send(task);
                Ok(())
            }
        };
        self.generate_load(make_sender, on_interval)
    }

    fn generate_load<F>(
        &self,
        make_sender: impl Fn() -> F + Sync,
        on_interval: impl FnMut(Interval),
    ) -> anyhow::Result<Outcome>
    where
        F: FnMut(Task, TaskKind) -> Result<(), Error>,
    {
        let plan = &self.config.plan;
        let cost_ns = self.workload.task_cost.as_nanos() as u64;
        // The current thread collects the intervals, so it must not run on a stripe's CPU.
        pin_or_leave_stripe_cpus(plan.monitor.or(plan.producers.first().copied()))?;
        let tasks_before_stall =
            (self.load.rate * self.load.duration.as_secs_f64() / self.load.senders as f64 / 3.0) as u64;
        // Accesses are `Relaxed`, because the flag only selects the one sender that injects the stall.
        let is_stall_claimed = &AtomicBool::new(self.workload.stall_duration.is_none());
        let start_sender = |sender_index: usize| {
            pin_or_leave_stripe_cpus(plan.producers.get(sender_index).copied())?;
            let mut send_task = make_sender();
            let mut measured_count = 0;
            let mut start_time = None;
            Ok(move |request: Shot| {
                measured_count += u64::from(request.is_measured());
                // The elapsed time also triggers the stall, because an overloaded run sends only some of its tasks.
                let is_stall_due = request.is_measured()
                    && !is_stall_claimed.load(Relaxed)
                    && (measured_count > tasks_before_stall
                        || start_time.get_or_insert_with(Origin::now).elapsed() >= self.load.duration / 3);
                if is_stall_due && let Some(stall_duration) = self.workload.stall_duration {
                    let was_claimed = is_stall_claimed.swap(true, Relaxed);
                    if !was_claimed {
                        return send_task(Task { request, cost_ns: stall_duration.as_nanos() as u64 }, TaskKind::Stall);
                    }
                }
                send_task(Task { request, cost_ns }, TaskKind::Regular)
            })
        };
        Ok(self.load.run_watched(start_sender, &INTERRUPTED, on_interval)?)
    }
}

/// Pins the current thread to `cpu`, or moves it off the CPUs of the stripes if `cpu` is `None`.
fn pin_or_leave_stripe_cpus(cpu: Option<usize>) -> Result<(), Error> {
    match cpu {
        Some(cpu) => pin_current_thread(cpu),
        None => leave_stripe_cpus(),
    }
}

/// Returns the total CPU time of the stripes' threads, or `None` if the kernel does not report it.
fn read_stripe_cpu_ns(executor: &Executor) -> Option<u64> {
    let read_thread_cpu_ns = |(): &mut ()| {
        let schedstat = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
        schedstat.split(' ').next()?.parse::<u64>().ok()
    };
    executor.broadcast(read_thread_cpu_ns).wait().ok()?.into_iter().sum()
}
