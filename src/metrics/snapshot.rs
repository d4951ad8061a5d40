//! Snapshots of the counters.

use std::fmt;

use super::{StripeStats, Totals};
use crate::error::Error;

/// A snapshot of an executor's counters. `Display` formats it as a table.
///
/// The counters are not read atomically as a group, so they are mutually consistent only while the executor is
/// quiescent, such as after a `flush`.
///
/// ```
/// # use striped_executor::Executor;
/// let executor = Executor::builder().stripes(2).build()?;
/// executor.execute_at(1, |_| ())?;
/// executor.flush()?;
/// let stats = executor.stats();
/// assert_eq!((stats.stripes[1].completed, stats.total.queued), (1, 0));
/// println!("stripe 1 is {}\n{stats}", stats.stripes[1].placement);
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Stats {
    /// The statistics of each stripe, indexed by stripe.
    pub stripes: Vec<StripeStats>,
    /// The totals over all stripes and helpers, including unordered tasks that no worker received.
    pub total: Totals,
    /// The number of running helper threads.
    pub helpers: usize,
    /// The number of reports that had no handler and were dropped by the log's rate limit, which is ten reports of each
    /// kind per second.
    pub unlogged_reports: u64,
}

impl StripeStats {
    /// Returns the fraction of this stripe's tasks that arrived while it was parked, from 0 to 1.
    pub fn parked_share(&self) -> f64 {
        Totals::default().add(self).parked_share()
    }
}

impl Totals {
    /// Returns the fraction of all tasks that arrived while their stripe was parked, from 0 to 1.
    ///
    /// The wait time of each such task includes the latency of waking the thread.
    pub fn parked_share(&self) -> f64 {
        let task_count =
            self.completed + self.panicked + self.cancelled - self.discarded + self.queued + self.active as u64;
        self.found_parked as f64 / task_count.max(self.found_parked).max(1) as f64
    }
}

fn write_table_row(f: &mut fmt::Formatter<'_>, name: &str, cpu: &str, totals: &Totals) -> fmt::Result {
    let Totals { completed, panicked, cancelled, queued, active, rejected, retries, parks, deepest_backlog, .. } =
        totals;
    let parked_percent = 100.0 * totals.parked_share();
    write!(f, "\n{name:>6} {cpu:>4} {completed:>12} {panicked:>8} {cancelled:>9} {queued:>8} {active:>6}")?;
    write!(f, " {rejected:>8} {retries:>8} {parks:>8} {parked_percent:>11.1}% {deepest_backlog:>8}")
}

impl fmt::Display for Stats {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("stripe  cpu    completed panicked cancelled   queued active")?;
        f.write_str(" rejected  retries    parks found parked  deepest")?;
        for (index, stripe) in self.stripes.iter().enumerate() {
            let cpu = stripe.cpu.map_or("-".into(), |cpu| cpu.to_string());
            write_table_row(f, &index.to_string(), &cpu, &Totals::default().add(stripe))?;
            write!(f, "  {}", stripe.placement)?;
            for cause in stripe.stopped.iter().chain(&stripe.poisoned) {
                write!(f, "; {cause}")?;
            }
        }
        write_table_row(f, "total", "", &self.total)
    }
}

/// The final task counts of a shutdown.
///
/// If `terminated` is true, `accepted` equals `completed + panicked + cancelled`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Report {
    /// Submits that returned `Ok`, plus timers that `cancel` did not remove, plus source polls that found work.
    /// It excludes the warm-up tasks that completed.
    pub accepted: u64,
    /// Tasks that ran to completion.
    pub completed: u64,
    /// Tasks that panicked.
    pub panicked: u64,
    /// Accepted tasks that were dropped without running.
    pub cancelled: u64,
    /// The part of `cancelled` that is timers and delayed tasks that were not due when their stripe's state was
    /// dropped.
    pub timers_dropped: u64,
    /// Submits that were rejected.
    pub rejected: u64,
    /// The part of `rejected` that the callers expect to retry. See [`StripeStats::retries`].
    pub retries: u64,
    /// Whether the executor has terminated.
    ///
    /// It is false only if the shutdown could not wait, because it was called from one of the executor's own threads,
    /// from a task that the executor is waiting for, or in a forked child. The counts are then not final.
    pub terminated: bool,
    /// The error of each stripe that was poisoned and never recovered. `cancelled` includes its queued tasks.
    pub poisoned: Vec<Error>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { accepted, completed, panicked, cancelled, timers_dropped, rejected, retries, terminated, poisoned } =
            self;
        write!(f, "{accepted} accepted: {completed} completed, {panicked} panicked, {cancelled} cancelled")?;
        if *timers_dropped > 0 {
            write!(f, ", of which {timers_dropped} were timers")?;
        }
        write!(f, "; {rejected} rejected")?;
        if *retries > 0 {
            write!(f, ", of which {retries} were retries")?;
        }
        if !*terminated {
            f.write_str("; still draining")?;
        }
        for cause in poisoned {
            write!(f, "; {cause}")?;
        }
        Ok(())
    }
}
