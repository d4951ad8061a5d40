//! Collects a [`Profile`] from the workers' histograms.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::metrics::{HotKey, KindCount, Profile, TaskKind, create_empty_histogram};
use crate::os::Ticks;
use crate::runtime::Core;

const MAX_HOT_KEYS: usize = 32;

/// The run times of one kind of task, merged across workers.
struct RunTimes {
    total_ns: u64,
    histogram: Histogram<u64>,
}

pub(crate) fn collect_profile(core: &Core) -> Profile {
    let mut run_times_by_kind = BTreeMap::new();
    let mut busy_times = Vec::new();
    let mut started_at = Ticks::MAX;
    for worker in &core.workers {
        let mut busy_ns = 0;
        if let Some(histograms) = worker.histograms.get() {
            started_at = started_at.min(histograms.created_at);
            busy_ns = histograms.excess_ns.get();
            for kind_counts in
                histograms.collect_kinds().chunk_by(|first, second| std::ptr::eq(first.name, second.name))
            {
                let name = kind_counts[0].name;
                let run_times = run_times_by_kind
                    .entry((name.format_with_call_site(), name.get_closure_id()))
                    .or_insert_with(|| RunTimes { total_ns: 0, histogram: create_empty_histogram() });
                for &KindCount { run_ns, count, .. } in kind_counts {
                    run_times.histogram.saturating_record_n(run_ns, count);
                    run_times.total_ns += run_ns * count;
                    busy_ns += run_ns * count;
                }
            }
        }

        let current_task_time =
            worker.counters.get_busy_start_time().map(|ticks| core.clock.duration_between(ticks, core.clock.now()));
        busy_times.push(Duration::from_nanos(busy_ns) + current_task_time.unwrap_or_default());
    }
    busy_times.truncate(core.stripes.len());

    let tasks = rank_task_kinds(run_times_by_kind.into_iter().map(|((name, _), run_times)| (name, run_times)));
    let hot_keys = core.hot_keys.collect_counts().into_iter().take(MAX_HOT_KEYS);
    Profile {
        tasks,
        hot_keys: hot_keys
            .map(|entry| HotKey { key: entry.key.to_text(), stripe: entry.stripe, count: entry.count })
            .collect(),
        busy: busy_times,
        elapsed: core.clock.duration_between(started_at, core.clock.now()),
    }
}

/// Sorts `kinds` by descending total run time. A duplicate name gets a suffix: " #2", " #3", and so on.
fn rank_task_kinds(kinds: impl Iterator<Item = (String, RunTimes)>) -> Vec<TaskKind> {
    let mut name_counts = BTreeMap::new();
    let mut ranked_kinds = Vec::new();
    for (name, run_times) in kinds {
        let name_count = name_counts.entry(name.clone()).or_insert(0);
        *name_count += 1;
        let name = if *name_count == 1 { name } else { format!("{name} #{name_count}") };
        ranked_kinds.push((run_times.total_ns, TaskKind { name, run: run_times.histogram }));
    }
    ranked_kinds.sort_by_key(|&(total_ns, _)| Reverse(total_ns));
    ranked_kinds.into_iter().map(|(_, kind)| kind).collect()
}
