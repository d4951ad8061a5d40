//! Chooses CPUs, as a pure function of a `Topology` and a `Request`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::cpu_list::format_cpu_list;
use super::plan::{Intent, Plan, PlannedCpu, Request};
use super::topology::{Cpu, Topology};
use crate::error::{Error, ErrorKind};

/// Measured latencies within this factor count as equal, so that noise doesn't outweigh the other preferences.
const LATENCY_CLASS_FACTOR: f64 = 1.6;
/// CPUs that lose less than this fraction of their time to jitter all get a jitter penalty of zero.
const NEGLIGIBLE_JITTER: f64 = 1e-5;
/// The jitter assumed for an unmeasured CPU, unless every measured CPU has less.
const DEFAULT_JITTER: f64 = 0.01;
/// A CPU with at least this much jitter is used only if there is no alternative, regardless of its locality.
const HIGH_JITTER: f64 = 0.1;

/// The costs of using a CPU. Lower is better, and the fields are compared in their order of declaration.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Penalties {
    speed_class: u32,
    /// 1 if the CPU is on the core of CPU 0, where the kernel does its housekeeping; otherwise 0.
    housekeeping: u32,
    /// The base-2 logarithm of the CPU's jitter relative to `NEGLIGIBLE_JITTER`.
    jitter: u32,
}

/// Returns the key of a CPU's locality domain: an L3 group, and a node or package.
type DomainKeyFn = fn(&Cpu) -> (Option<usize>, Option<usize>);

#[derive(Clone, Copy)]
struct Candidate {
    cpu: Cpu,
    penalties: Penalties,
}

fn make_unavailable_error(message: String) -> Error {
    Error::new(ErrorKind::Unavailable, message)
}

impl Topology {
    /// Chooses a CPU for each stripe and producer, and one for the monitor.
    ///
    /// By default each hot thread gets a physical core. The threads share one L3 group if they fit, else one node. Fast
    /// cores are used first, and CPU 0 and its SMT sibling last.
    ///
    /// # Errors
    /// If the host can't satisfy `request`. The message names the missing resource.
    pub fn plan(&self, request: &Request) -> Result<Plan, Error> {
        if request.stripes == 0 {
            return Err(Error::new_invalid("`stripes` is 0; a plan needs at least one stripe"));
        }
        let thread_count = request.stripes.saturating_add(request.producers);
        let mut selected = match &request.intent {
            Intent::Cpus(listed) if listed.len() < thread_count => {
                return Err(make_unavailable_error(format!(
                    "{thread_count} hot threads need as many CPUs, but the list has {}",
                    listed.len()
                )));
            }
            Intent::Cpus(listed) => listed[..thread_count].to_vec(),
            _ => self.select_cpus(request, thread_count)?,
        };
        let producers = selected.split_off(request.stripes);
        let mut plan = Plan { stripes: selected, producers, ..Plan::default() };
        plan.check(self)?;
        let hot_cpus: Vec<&Cpu> = plan.hot_cpus().filter_map(|id| self.cpu(id)).collect();
        plan.monitor = self.select_monitor_cpu(&hot_cpus, &request.taken);
        plan.layout = hot_cpus.iter().map(|cpu| PlannedCpu { cpu: cpu.id, core: cpu.core, node: cpu.node }).collect();
        plan.reasons = self.explain_plan(request, &hot_cpus, plan.monitor);
        Ok(plan)
    }

    /// Returns the CPUs that `intent` permits, and a phrase that describes their scope in messages.
    pub(super) fn find_eligible_cpus(&self, intent: &Intent) -> Result<(Vec<usize>, String), Error> {
        match intent {
            Intent::Isolated if self.cpus.iter().all(|cpu| !cpu.isolated) => Err(make_unavailable_error(
                "no CPU is isolated; boot with `isolcpus=LIST`, or choose another intent".into(),
            )),
            Intent::Isolated => {
                Ok((self.cpus_where(|cpu| cpu.isolated && cpu.permitted), "among the isolated CPUs".into()))
            }
            Intent::Node(node) => Ok((self.find_node_cpus(*node)?, format!("on node {node}"))),
            Intent::NearNic(name) => {
                let Some(nic) = self.nics.iter().find(|nic| nic.name == *name) else {
                    let nic_names = Vec::from_iter(self.nics.iter().map(|nic| &nic.name));
                    let message = format!("there is no network card {name:?}; the cards are {nic_names:?}");
                    return Err(make_unavailable_error(message));
                };
                match nic.node {
                    Some(node) => Ok((self.find_node_cpus(node)?, format!("on node {node}, local to {name}"))),
                    None if self.nodes.len() <= 1 => self.find_eligible_cpus(&Intent::Pack),
                    None => Err(make_unavailable_error(format!(
                        "the kernel reports no NUMA node for {name:?}; specify the node instead"
                    ))),
                }
            }
            _ => Ok((self.cpus_where(|cpu| cpu.allowed), "in this process's affinity mask".into())),
        }
    }

    fn find_node_cpus(&self, node_id: usize) -> Result<Vec<usize>, Error> {
        if self.nodes.iter().all(|node| node.id != node_id) {
            let node_list = format_cpu_list(&Vec::from_iter(self.nodes.iter().map(|node| node.id)));
            return Err(make_unavailable_error(format!("there is no node {node_id}; the nodes are [{node_list}]")));
        }
        Ok(self.cpus_where(|cpu| cpu.allowed && cpu.node == Some(node_id)))
    }

    fn select_cpus(&self, request: &Request, thread_count: usize) -> Result<Vec<usize>, Error> {
        let (mut free_ids, scope) = self.find_eligible_cpus(&request.intent)?;
        let taken: BTreeSet<usize> = request.taken.iter().copied().collect();
        free_ids.retain(|id| !taken.contains(id));
        let housekeeping_core = self.cpu(0).map(Cpu::core_or_id);
        let default_jitter = request.jitter.values().copied().fold(0.0, f64::max).min(DEFAULT_JITTER);
        let make_candidate = |&cpu: &Cpu| {
            let jitter = request.jitter.get(&cpu.id).copied().unwrap_or(default_jitter);
            let penalties = Penalties {
                speed_class: cpu.speed_class.max(cpu.slow.into()),
                housekeeping: (Some(cpu.core_or_id()) == housekeeping_core).into(),
                jitter: (jitter / NEGLIGIBLE_JITTER).log2().clamp(0.0, 32.0) as u32,
            };
            Candidate { cpu, penalties }
        };
        let mut candidates = Vec::from_iter(free_ids.iter().filter_map(|&id| self.cpu(id)).map(make_candidate));
        self.remove_high_jitter_cpus(&mut candidates, request, thread_count);
        candidates.sort_by_key(|candidate| (candidate.penalties, candidate.cpu.id == 0, candidate.cpu.id));

        // Tier 0 has the best CPU of each free core. Later tiers have SMT siblings, used once all cores are busy.
        let mut next_tier_by_core: BTreeMap<usize, usize> =
            taken.iter().filter_map(|&id| Some((self.cpu(id)?.core_or_id(), 1))).collect();
        let mut tiers: Vec<Vec<Candidate>> = vec![Vec::new()];
        for candidate in &candidates {
            let tier = next_tier_by_core.entry(candidate.cpu.core_or_id()).or_default();
            tiers.resize(tiers.len().max(*tier + 1), Vec::new());
            tiers[*tier].push(*candidate);
            *tier += 1;
        }
        let core_count = tiers[0].len();
        let cpu_count = candidates.len();
        let max_thread_count = if request.share_cores { cpu_count } else { core_count };
        if thread_count > max_thread_count {
            let alternative = if thread_count <= cpu_count { ", or let them share cores" } else { "" };
            let cpu_list = format_cpu_list(&free_ids);
            return Err(make_unavailable_error(format!(
                "{thread_count} hot threads need as many cores, but there are {core_count} free {scope} \
                 ({cpu_count} CPUs: [{cpu_list}]); request fewer threads{alternative}"
            )));
        }
        let use_latency_matrix = self.compute_matrix_coverage(request).is_sufficient();
        let mut selected = Vec::new();
        for tier in tiers {
            let count = (thread_count - selected.len()).min(tier.len());
            if count == 0 {
                continue;
            }
            let selection = if request.intent == Intent::Spread {
                spread_across_nodes(&tier, count)
            } else if use_latency_matrix {
                pack_by_latency(&tier, count, &request.latency_ns)
            } else {
                self.pack_by_topology(&tier, count)
            };
            selected.extend(selection.iter().map(|candidate| candidate.cpu.id));
        }
        Ok(selected)
    }

    /// Removes the high-jitter CPUs from `candidates`, except the best ones that are needed to reach `thread_count`
    /// free cores. Removes none if there are too few free cores even with them.
    fn remove_high_jitter_cpus(&self, candidates: &mut Vec<Candidate>, request: &Request, thread_count: usize) {
        let busy_cores = BTreeSet::from_iter(request.taken.iter().filter_map(|&id| Some(self.cpu(id)?.core_or_id())));
        let (mut high_jitter_cpus, low_jitter_cpus): (Vec<Cpu>, Vec<Cpu>) =
            candidates.iter().map(|candidate| candidate.cpu).partition(|cpu| request.has_high_jitter(cpu.id));
        let mut usable_cores = &BTreeSet::from_iter(low_jitter_cpus.iter().map(Cpu::core_or_id)) - &busy_cores;
        high_jitter_cpus.sort_by(|a, b| request.jitter[&a.id].total_cmp(&request.jitter[&b.id]));
        let mut excluded_ids = BTreeSet::new();
        for cpu in high_jitter_cpus {
            let core = cpu.core_or_id();
            if usable_cores.len() >= thread_count || busy_cores.contains(&core) || usable_cores.contains(&core) {
                excluded_ids.insert(cpu.id);
            } else {
                usable_cores.insert(core);
            }
        }
        if usable_cores.len() >= thread_count {
            candidates.retain(|candidate| !excluded_ids.contains(&candidate.cpu.id));
        }
    }

    /// Selects `count` candidates from the smallest locality domain that has enough, or else from the nearest nodes.
    fn pack_by_topology(&self, candidates: &[Candidate], count: usize) -> Vec<Candidate> {
        let l3_sizes: BTreeMap<_, _> =
            group_by(candidates, |cpu| cpu.l3).into_iter().map(|(l3, group)| (l3, group.len())).collect();
        // Takes whole L3 groups, the largest first, so that the threads span as few groups as possible.
        let select_best = |mut domain: Vec<Candidate>, get_distance: &dyn Fn(&Cpu) -> u32| {
            domain.sort_by_cached_key(|&Candidate { cpu, penalties }| {
                let locality = (get_distance(&cpu), get_node_or_package(&cpu), Reverse(l3_sizes[&cpu.l3]), cpu.l3);
                (penalties.speed_class, penalties.housekeeping, locality, penalties.jitter)
            });
            domain.truncate(count);
            domain
        };
        // Arm hosts may report each core type as a package, so within an L3 group only the node is compared.
        let domain_keys: [DomainKeyFn; 3] = [
            |cpu| (cpu.l3, if cpu.l3.is_some() { cpu.node } else { get_node_or_package(cpu) }),
            |cpu| (cpu.l3, if cpu.l3.is_some() { None } else { get_node_or_package(cpu) }),
            |cpu| (None, get_node_or_package(cpu)),
        ];
        for get_domain_key in domain_keys {
            let domains = group_by(candidates, get_domain_key).into_values().filter(|domain| domain.len() >= count);
            let selections = domains.map(|domain| select_best(domain, &|_| 0));
            if let Some(selection) = selections.min_by_key(|selection| sum_penalties(selection)) {
                return selection;
            }
        }

        let select_nearest = |centre: Option<usize>| {
            let get_distance = |cpu: &Cpu| {
                let default_distance = if get_node_or_package(cpu) == centre { 10 } else { 20 };
                centre.zip(cpu.node).and_then(|(from, to)| self.distance(from, to)).unwrap_or(default_distance)
            };
            let selection = select_best(candidates.to_vec(), &get_distance);
            let total_distance: u64 = selection.iter().map(|candidate| u64::from(get_distance(&candidate.cpu))).sum();
            (total_distance, selection)
        };
        let selections = group_by(candidates, get_node_or_package).into_keys().map(select_nearest);
        let best = selections.min_by_key(|(total_distance, selection)| {
            let penalties = sum_penalties(selection);
            (penalties.speed_class, penalties.housekeeping, *total_distance)
        });
        best.map(|(_, selection)| selection).unwrap_or_default()
    }

    fn select_monitor_cpu(&self, hot_cpus: &[&Cpu], taken: &[usize]) -> Option<usize> {
        let busy_ids: BTreeSet<usize> = hot_cpus.iter().map(|cpu| cpu.id).chain(taken.iter().copied()).collect();
        let busy_cores: BTreeSet<usize> = busy_ids.iter().filter_map(|&id| Some(self.cpu(id)?.core_or_id())).collect();
        let spare_cpus = self.cpus.iter().filter(|cpu| cpu.allowed && !busy_ids.contains(&cpu.id));
        spare_cpus.min_by_key(|cpu| (busy_cores.contains(&cpu.core_or_id()), cpu.isolated)).map(|cpu| cpu.id)
    }
}

impl Request {
    pub(super) fn has_high_jitter(&self, cpu: usize) -> bool {
        self.jitter.get(&cpu).is_some_and(|&jitter| jitter >= HIGH_JITTER)
    }
}

/// Returns the node of `cpu`, or its package if the kernel reports no nodes.
fn get_node_or_package(cpu: &Cpu) -> Option<usize> {
    cpu.node.or(cpu.package)
}

fn group_by<K: Ord>(candidates: &[Candidate], get_key: impl Fn(&Cpu) -> K) -> BTreeMap<K, Vec<Candidate>> {
    let mut groups = BTreeMap::<K, Vec<_>>::new();
    for candidate in candidates {
        groups.entry(get_key(&candidate.cpu)).or_default().push(*candidate);
    }
    groups
}

fn sum_penalties(selection: &[Candidate]) -> Penalties {
    let mut total = Penalties::default();
    for Candidate { penalties, .. } in selection {
        total.speed_class += penalties.speed_class;
        total.housekeeping += penalties.housekeeping;
        total.jitter += penalties.jitter;
    }
    total
}

/// Selects `count` candidates, round-robin across their nodes.
fn spread_across_nodes(candidates: &[Candidate], count: usize) -> Vec<Candidate> {
    let nodes = group_by(candidates, get_node_or_package).into_values();
    let mut ranked: Vec<_> = nodes.flat_map(|node| node.into_iter().enumerate()).collect();
    ranked.sort_by_key(|&(rank_in_node, candidate)| (rank_in_node, candidate.penalties));
    ranked.into_iter().take(count).map(|(_, candidate)| candidate).collect()
}

/// Selects the `count` candidates nearest to a centre CPU by `latency_ns`, trying each candidate as the centre.
fn pack_by_latency(candidates: &[Candidate], count: usize, latency_ns: &[Vec<Option<f64>>]) -> Vec<Candidate> {
    let get_latency =
        |a: &Candidate, b: &Candidate| *latency_ns.get(a.cpu.id.max(b.cpu.id))?.get(a.cpu.id.min(b.cpu.id))?;
    let latencies = candidates.iter().flat_map(|a| candidates.iter().filter_map(|b| get_latency(a, b)));
    let min_latency = latencies.fold(f64::INFINITY, f64::min);
    let select_nearest = |centre: &Candidate| {
        let compute_latency_class = |other: &Candidate| {
            if other.cpu.id == centre.cpu.id {
                return 0;
            }
            get_latency(centre, other).map_or(u32::MAX, |ns| (ns / min_latency).log(LATENCY_CLASS_FACTOR) as u32)
        };
        let mut nearest: Vec<_> = candidates.iter().map(|other| (compute_latency_class(other), *other)).collect();
        nearest.sort_by_key(|&(class, other)| (class, other.penalties));
        let (max_class, _) = nearest[count - 1];
        (max_class, Vec::from_iter(nearest[..count].iter().map(|&(_, other)| other)))
    };
    let selections = candidates.iter().map(select_nearest);
    let best = selections.min_by_key(|(max_class, selection)| (*max_class, sum_penalties(selection)));
    best.map(|(_, selection)| selection).unwrap_or_default()
}
