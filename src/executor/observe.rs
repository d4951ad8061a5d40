//! The methods of `Handle` that observe the executor. None blocks a stripe, or is blocked by a stalled stripe.

use std::sync::atomic::Ordering::Relaxed;

use super::profile::collect_profile;
use crate::error::Error;
#[cfg(feature = "slowest")]
use crate::metrics::SlowTask;
use crate::metrics::{Latency, Profile, Report, Stats, StatsSource, StripeStats, Totals};
use crate::monitor;
use crate::placement::status::Placement;
use crate::placement::{Plan, pin_current_thread};
use crate::report::Alarm;
use crate::runtime::Core;
use crate::submit::Handle;

/// Selects the tasks from which the slowest are chosen.
#[cfg(feature = "slowest")]
#[derive(Clone, Copy, PartialEq, Eq)]
enum TimeRange {
    SinceStart,
    /// Reading this range starts a new one.
    SinceLastTake,
}

impl<S: 'static> Handle<S> {
    /// Returns the counters, per stripe and in total.
    pub fn stats(&self) -> Stats {
        let core = self.core();
        let mut stripes = Vec::from_iter((0..core.workers.len()).map(|index| collect_worker_stats(core, index)));

        // Relaxed: these are only statistics.
        let discarded = core.pool.discarded_count.load(Relaxed);
        let outside_totals = Totals {
            completed: core.pool.caller_completed_count.load(Relaxed),
            panicked: core.pool.caller_panicked_count.load(Relaxed),
            rejected: core.pool.rejected_count.load(Relaxed),
            retries: core.pool.retry_count.load(Relaxed),
            cancelled: discarded,
            discarded,
            ..Totals::default()
        };
        let total = stripes.iter().fold(outside_totals, Totals::add);
        stripes.truncate(self.stripe_count());
        Stats {
            stripes,
            total,
            unlogged_reports: core.reporter.count_unlogged_reports(),
            helpers: core.get_helpers().iter().filter(|helper| !helper.has_exited()).count(),
        }
    }

    /// Returns the wait times and run times of all timed tasks since the executor started. For an interval, see
    /// [`Latency::since`].
    pub fn latency(&self) -> Latency {
        self.core().collect_latency()
    }

    /// Like [`latency`](Self::latency), but only for stripe `index % stripe_count`.
    pub fn stripe_latency(&self, index: usize) -> Latency {
        Latency::from_histograms(self.core().workers[index % self.stripe_count()].histograms.get())
    }

    /// Returns the run times by kind of task, the hot keys, and the busy time of each stripe. The run times are
    /// complete after a flush. With [`Timing::Off`](crate::Timing::Off), the profile is empty.
    ///
    /// ```
    /// # let executor = striped_executor::Executor::builder().stripes(2).build()?;
    /// (0..10_000).try_for_each(|order| executor.execute(if order % 2 == 0 { 7 } else { order }, |_| ()))?;
    /// assert_eq!(executor.profile().hot_keys[0].key, "7");
    /// println!("{}", executor.profile());
    /// # anyhow::Ok(())
    /// ```
    pub fn profile(&self) -> Profile {
        collect_profile(self.core())
    }

    /// Returns the slowest tasks since the executor started, slowest first.
    /// [`Builder::slowest_tasks`](crate::Builder::slowest_tasks) sets their number. Other readers do not affect the
    /// result.
    ///
    /// Requires the `slowest` feature.
    #[cfg(feature = "slowest")]
    pub fn slowest_tasks(&self) -> Vec<SlowTask> {
        self.collect_slowest_tasks(TimeRange::SinceStart)
    }

    /// Like [`slowest_tasks`](Self::slowest_tasks), but only considers the tasks that have finished since the previous
    /// call of this method.
    ///
    /// Requires the `slowest` feature.
    #[cfg(feature = "slowest")]
    pub fn take_slowest_tasks(&self) -> Vec<SlowTask> {
        self.collect_slowest_tasks(TimeRange::SinceLastTake)
    }

    #[cfg(feature = "slowest")]
    fn collect_slowest_tasks(&self, range: TimeRange) -> Vec<SlowTask> {
        let core = self.core();
        let mut tasks = Vec::new();
        let mut max_count = 0;
        for (index, worker) in core.workers.iter().enumerate() {
            if let Some(histograms) = worker.histograms.get()
                && let Some(history) = &histograms.history
                && let Some(slowest) = &history.slowest
            {
                tasks.extend(slowest.collect_tasks(range == TimeRange::SinceLastTake, index, core.clock));
                max_count = slowest.capacity;
            }
        }
        tasks.sort_by_key(|task| std::cmp::Reverse(task.wait + task.run));
        tasks.truncate(max_count);
        tasks
    }

    /// Returns an alarm for each stripe and helper that is currently starved or poisoned.
    pub fn detect_starvation(&self) -> Vec<Alarm> {
        monitor::detect_starvation(self.core())
    }

    /// Returns the planned CPUs of the stripes and producers, and the reasons for choosing them.
    pub fn plan(&self) -> &Plan {
        &self.core().plan
    }

    /// Pins the calling thread to the planned CPU of producer `index`, and returns that CPU's id.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// // This requires two CPUs: one for the stripe, and one for this thread.
    /// if let Ok(executor) = Executor::builder().stripes(1).producers(1).build() {
    ///     assert_eq!(executor.pin_producer(0)?, executor.plan().producers[0]);
    /// }
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// Fails if the plan has no CPU for producer `index`, or if the kernel rejects the affinity.
    pub fn pin_producer(&self, index: usize) -> Result<usize, Error> {
        let producer_cpus = &self.plan().producers;
        let Some(&cpu) = producer_cpus.get(index) else {
            let cpu_count = producer_cpus.len();
            let message =
                format!("`index` is {index}, but the plan has CPUs for {cpu_count} producers; increase `producers`");
            return Err(Error::new_invalid(message).with_executor(self.core().get_label()));
        };
        pin_current_thread(cpu)?;
        Ok(cpu)
    }

    /// `accepted` is computed from the queues' own counts, so that it is independent of the counters that it is
    /// compared with.
    pub(super) fn collect_report(&self) -> Report {
        let core = self.core();
        let terminated = core.is_terminated();
        let Totals {
            completed,
            warm_ups,
            panicked,
            cancelled,
            timers_dropped,
            rejected,
            retries,
            discarded,
            queued,
            active,
            ..
        } = self.stats().total;
        // A running worker counts a warm-up task before it marks the task as finished.
        let accepted = (core.count_finished() + discarded + queued + active as u64).saturating_sub(warm_ups);
        let poisoned =
            core.stripes.iter().filter_map(|stripe| Some(stripe.health.get_current_poison()?.cause)).collect();
        Report { accepted, completed, panicked, cancelled, timers_dropped, rejected, retries, terminated, poisoned }
    }
}

fn collect_worker_stats(core: &Core, index: usize) -> StripeStats {
    let worker = &core.workers[index];
    let load = core.get_load(index);
    let health = core.stripes.get(index).map(|stripe| &stripe.health);
    // Relaxed: it is only a statistic.
    let has_drifted = worker.samples.has_drifted.load(Relaxed);
    StripeStats::collect_from(StatsSource {
        counters: &worker.counters,
        queued: load.queued_count,
        revivals: worker.revival_count.get(),
        deepest_backlog: worker.get_deepest_backlog(),
        active: load.is_in_task,
        stopped: health.and_then(|health| health.get_stop_cause().cloned()),
        poisoned: health.and_then(|health| health.get_current_poison()).map(|poison| poison.cause),
        cpu: worker.placement.cpu.filter(|_| !has_drifted),
        placement: if has_drifted { Placement::Drifted } else { worker.placement.placement },
    })
}
