//! Generates the explanations and warnings in `Plan::reasons`.

use std::collections::BTreeSet;

use super::cpu_list::format_cpu_list;
use super::plan::{Intent, Request};
use super::topology::{Cpu, Topology};

/// How many of a request's eligible CPUs a measurement covers.
#[derive(Clone, Copy)]
pub(super) struct Coverage {
    measured_count: usize,
    eligible_count: usize,
}

impl Coverage {
    /// Returns whether more than a third of the CPUs were measured. Planning by a smaller measurement would restrict
    /// the threads to the few CPUs that it covers.
    pub fn is_sufficient(self) -> bool {
        3 * self.measured_count > self.eligible_count
    }

    /// Returns a warning about `measurement`, or `None` if it covers every eligible CPU.
    fn format_warning(self, measurement: &str) -> Option<String> {
        let Self { measured_count, eligible_count } = self;
        (measured_count < eligible_count)
            .then(|| format!("Warning: {measurement} covers only {measured_count} of the {eligible_count} CPUs."))
    }
}

impl Topology {
    fn compute_coverage(&self, request: &Request, is_measured: impl Fn(usize) -> bool) -> Coverage {
        let eligible = self.find_eligible_cpus(&request.intent).map(|(cpus, _)| cpus).unwrap_or_default();
        let measured_count = eligible.iter().filter(|&&id| is_measured(id)).count();
        Coverage { measured_count, eligible_count: eligible.len() }
    }

    pub(super) fn compute_matrix_coverage(&self, request: &Request) -> Coverage {
        let rows = &request.latency_ns;
        let has_row = |id: usize| rows.get(id).is_some_and(|row| row.iter().any(Option::is_some));
        let has_column = |id: usize| rows.iter().any(|row| row.get(id).is_some_and(Option::is_some));
        self.compute_coverage(request, |id| has_row(id) || has_column(id))
    }

    pub(super) fn explain_plan(&self, request: &Request, hot_cpus: &[&Cpu], monitor_cpu: Option<usize>) -> Vec<String> {
        let mut reasons = vec![self.explain_intent(&request.intent)];
        reasons.extend(self.explain_hardware(hot_cpus));
        reasons.extend(self.explain_measurements(request, hot_cpus));
        if let Some(quota) = self.cpu_quota
            && quota < hot_cpus.len() as f64
        {
            reasons.push(format!("Warning: the cgroup's CPU quota is only {quota} CPUs."));
        }
        reasons.push(match monitor_cpu {
            Some(cpu) => format!("The monitor runs on CPU {cpu}, which has no hot thread."),
            None => "No CPU is free for the monitor, which wakes ten times per second.".into(),
        });
        reasons
    }

    fn explain_intent(&self, intent: &Intent) -> String {
        match (intent, self.find_eligible_cpus(intent)) {
            (Intent::Cpus(_), _) | (_, Err(_)) => "The CPUs are those listed, in that order.".into(),
            (Intent::Spread, Ok((_, scope))) => format!("The threads are spread round-robin across nodes, {scope}."),
            (_, Ok((_, scope))) => format!("The threads are packed for maximum locality, {scope}."),
        }
    }

    /// Describes the cores, L3 caches and nodes that `hot_cpus` use.
    fn explain_hardware(&self, hot_cpus: &[&Cpu]) -> Vec<String> {
        let collect_distinct = |get_id: fn(&Cpu) -> Option<usize>| {
            Vec::from_iter(BTreeSet::from_iter(hot_cpus.iter().filter_map(|cpu| get_id(cpu))))
        };
        let mut reasons = Vec::new();

        let cores = collect_distinct(|cpu| Some(cpu.core_or_id()));
        reasons.push(match hot_cpus.len() - cores.len() {
            0 => "Each hot thread has a physical core to itself.".into(),
            count => format!("Warning: {count} hot threads are SMT siblings of others, and will slow them."),
        });

        match collect_distinct(|cpu| cpu.l3).len() {
            0 => {}
            1 => reasons.push("All hot threads share one L3 cache, which minimizes latency between them.".into()),
            count => reasons.push(format!("The hot threads span {count} L3 caches; latency is higher across caches.")),
        }

        let nodes = collect_distinct(|cpu| cpu.node);
        let node_list = format_cpu_list(&nodes);
        if nodes.len() > 1 {
            reasons.push(format!("The hot threads span nodes {node_list}; each lane is on its stripe's node."));
        } else if nodes.len() == 1 && self.nodes.len() > 1 {
            reasons.push(format!("All hot threads and their lanes are on node {node_list}."));
        }

        let slow_count = hot_cpus.iter().filter(|cpu| cpu.slow).count();
        if slow_count > 0 {
            reasons.push(format!("Warning: {slow_count} hot threads are on slow cores."));
        } else if self.cpus.iter().any(|cpu| cpu.slow) {
            reasons.push("All hot threads are on fast cores.".into());
        }

        if self.cpu(0).is_some_and(|cpu| cores.contains(&cpu.core_or_id())) {
            reasons.push("Warning: CPU 0's core is used; the kernel does its housekeeping there.".into());
        } else {
            reasons.push("CPU 0's core is left to the kernel's housekeeping.".into());
        }
        reasons
    }

    /// Describes how the jitter and latency measurements in `request` were used.
    fn explain_measurements(&self, request: &Request, hot_cpus: &[&Cpu]) -> Vec<String> {
        let mut reasons = Vec::new();
        if !request.jitter.is_empty() {
            reasons.push("CPUs with less measured jitter were preferred.".into());
            let coverage = self.compute_coverage(request, |id| request.jitter.contains_key(&id));
            reasons.extend(coverage.format_warning("the measured jitter"));
        }
        let high_jitter_cpus =
            Vec::from_iter(hot_cpus.iter().map(|cpu| cpu.id).filter(|&id| request.has_high_jitter(id)));
        if !high_jitter_cpus.is_empty() {
            let cpu_list = format_cpu_list(&high_jitter_cpus);
            reasons.push(format!("Warning: CPUs {cpu_list} lost 10% or more of their time to jitter when measured."));
        }

        if !request.latency_ns.is_empty() {
            let coverage = self.compute_matrix_coverage(request);
            if coverage.is_sufficient() {
                reasons.push("Locality is based on the measured latencies instead of the topology.".into());
            }
            reasons.extend(coverage.format_warning("the latency matrix"));
            if !coverage.is_sufficient() {
                reasons.push("That coverage is insufficient, so locality is based on the topology.".into());
            }
        }
        if request.latency_ns.len() > self.cpus.last().map_or(0, |cpu| cpu.id + 1) {
            reasons.push("Warning: the latency matrix has CPUs that this host lacks; it may be another host's.".into());
        }
        reasons
    }
}
