//! Reads thread state from `/proc`: a program's stripe threads, their pages, and the threads that contend with them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::ensure;
use serde::Serialize;
use striped_executor::placement::{format_cpu_list, parse_cpu_list};

use super::doctor::{Finding, Host, Observation};

/// The bit in the `flags` field of `stat` that marks a kernel thread.
const PF_KTHREAD: u64 = 0x20_0000;

struct ThreadStat {
    tid: u32,
    name: String,
    is_kernel_thread: bool,
    last_cpu: usize,
}

fn read_thread_stat(host: &Host<'_>, pid: u32, tid: u32) -> Option<ThreadStat> {
    let stat = host.read_text(&format!("proc/{pid}/task/{tid}/stat"))?;
    // The name may contain parentheses. It is followed by field 3, in the numbering of proc_pid_stat(5).
    let (_, after_tid) = stat.split_once('(')?;
    let (name, fields) = after_tid.rsplit_once(')')?;
    let parse_field = |number: usize| fields.split_whitespace().nth(number - 3)?.parse::<u64>().ok();
    Some(ThreadStat {
        tid,
        name: name.into(),
        is_kernel_thread: parse_field(9)? & PF_KTHREAD != 0,
        last_cpu: parse_field(39)? as usize,
    })
}

fn list_threads(host: &Host<'_>, pid: u32) -> Vec<ThreadStat> {
    let tids = host.list_numbered_entries(&format!("proc/{pid}/task"), "");
    tids.into_iter().filter_map(|tid| read_thread_stat(host, pid, tid)).collect()
}

/// Returns the CPUs that thread `tid` of process `pid` may run on.
fn read_affinity(host: &Host<'_>, pid: u32, tid: u32) -> Option<Vec<usize>> {
    let status = host.read_text(&format!("proc/{pid}/task/{tid}/status"))?;
    parse_cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?).ok()
}

pub fn list_kernel_thread_names(host: &Host<'_>) -> BTreeSet<String> {
    let pids = host.list_numbered_entries("proc", "");
    let main_threads = pids.into_iter().filter_map(|pid| read_thread_stat(host, pid, pid));
    main_threads.filter(|thread| thread.is_kernel_thread).map(|thread| thread.name).collect()
}

/// Checks for user threads that last ran on an audited CPU, and whose affinity still includes one. The threads of
/// `host.pid` and of this process are excluded.
pub fn check_cpu_contention(host: &Host<'_>) -> Option<Observation> {
    let includes_audited_cpu = |affinity: Vec<usize>| affinity.iter().any(|cpu| host.cpus.contains(cpu));
    let mut has_kernel_threads = false;
    let mut contending_count = 0;
    let mut contending_names = BTreeSet::new();
    for pid in host.list_numbered_entries("proc", "") {
        if Some(pid) == host.pid || pid == std::process::id() {
            continue;
        }
        for thread in list_threads(host, pid) {
            if thread.is_kernel_thread {
                has_kernel_threads = true;
            } else if host.cpus.contains(&thread.last_cpu)
                && read_affinity(host, pid, thread.tid).is_none_or(includes_audited_cpu)
            {
                contending_count += 1;
                contending_names.insert(thread.name);
            }
        }
    }
    if contending_count > 0 {
        let examples = Vec::from_iter(contending_names.into_iter().take(6)).join(", ");
        Some(Observation::Warn(format!("{contending_count} last ran on these CPUs, such as {examples}")))
    } else if has_kernel_threads {
        Some(Observation::Ok("none last ran on these CPUs".into()))
    } else {
        // No kernel thread is visible, so this is a container, which also hides the host's other processes.
        None
    }
}

#[derive(Serialize)]
pub struct StripeThread {
    name: String,
    #[serde(rename = "thread")]
    tid: u32,
    #[serde(rename = "cpus")]
    affinity: Vec<usize>,
    last_cpu: usize,
    node: Option<usize>,
}

impl StripeThread {
    /// Returns `None` unless the affinity has exactly one CPU.
    pub fn get_pinned_cpu(&self) -> Option<usize> {
        if let [cpu] = self.affinity[..] { Some(cpu) } else { None }
    }
}

/// Returns the threads of `pid` that are named `POOL-N`, where there is also a thread named `POOL-monitor`. The
/// monitor's name may have a shorter prefix of `POOL`, because thread names are truncated.
pub fn find_stripe_threads(host: &Host<'_>, pid: u32) -> anyhow::Result<Vec<StripeThread>> {
    let threads = list_threads(host, pid);
    ensure!(!threads.is_empty(), "there is no process {pid}, or it is not visible to this user");
    let pool_prefixes = Vec::from_iter(threads.iter().filter_map(|thread| thread.name.strip_suffix("-monitor")));
    let mut stripes = Vec::new();
    for &ThreadStat { tid, ref name, last_cpu, .. } in &threads {
        if let Some((pool_name, index)) = name.rsplit_once('-')
            && index.parse::<usize>().is_ok()
            && pool_prefixes.iter().any(|prefix| pool_name.starts_with(prefix))
            && let Some(affinity) = read_affinity(host, pid, tid)
        {
            let node = host.topology.cpu(last_cpu).and_then(|cpu| cpu.node);
            stripes.push(StripeThread { name: name.clone(), tid, affinity, last_cpu, node });
        }
    }
    ensure!(!stripes.is_empty(), "process {pid} has no executor: no threads named POOL-0 and POOL-monitor");
    Ok(stripes)
}

/// The numbers of pages that are on their preferred NUMA node, and on other nodes.
#[derive(Default)]
struct PageCounts {
    local: u64,
    remote: u64,
}

/// Returns the page counts of the mappings in `numa_maps` that have a `prefer` policy, keyed by the preferred node.
fn count_pages_by_node(numa_maps: &str) -> BTreeMap<usize, PageCounts> {
    let mut counts_by_node = BTreeMap::<usize, PageCounts>::new();
    for line in numa_maps.lines() {
        let policy = line.split_whitespace().nth(1).unwrap_or_default();
        let Some(Ok(preferred_node)) = policy.strip_prefix("prefer:").map(str::parse) else { continue };
        for (node, count) in line.split_whitespace().filter_map(|field| field.strip_prefix('N')?.split_once('=')) {
            let counts = counts_by_node.entry(preferred_node).or_default();
            let page_count = count.parse().unwrap_or(0);
            if node.parse() == Ok(preferred_node) {
                counts.local += page_count;
            } else {
                counts.remote += page_count;
            }
        }
    }
    counts_by_node
}

/// Checks that `stripe` is pinned, to one of `expected_cpus` if given, and shares its core with no other of `stripes`.
fn check_stripe_placement(
    host: &Host<'_>,
    stripe: &StripeThread,
    stripes: &[StripeThread],
    expected_cpus: Option<&[usize]>,
) -> Observation {
    let Some(cpu) = stripe.get_pinned_cpu() else {
        return Observation::Warn(format!("unpinned: it may run on CPUs {}", format_cpu_list(&stripe.affinity)));
    };
    if expected_cpus.is_some_and(|cpus| !cpus.contains(&cpu)) {
        return Observation::Warn(format!("on CPU {cpu}, which is not among those expected"));
    }
    let get_core = |stripe: &StripeThread| Some(host.topology.cpu(stripe.get_pinned_cpu()?)?.core_or_id());
    if let Some(other) = stripes.iter().find(|other| other.tid != stripe.tid && get_core(other) == get_core(stripe)) {
        return Observation::Warn(format!("on CPU {cpu}, sharing a core with {}", other.name));
    }
    let node_suffix = stripe.node.map_or(String::new(), |node| format!(", node {node}"));
    Observation::Ok(format!("pinned to CPU {cpu}{node_suffix}"))
}

/// Checks that the pages that prefer `node` are on it. `counts_by_node` is `None` if `numa_maps` is unreadable.
fn check_page_placement(
    host: &Host<'_>,
    node: usize,
    counts_by_node: Option<&BTreeMap<usize, PageCounts>>,
) -> Option<Observation> {
    if host.topology.nodes.len() == 1 {
        return Some(Observation::Ok("the host has one node".into()));
    }
    Some(match counts_by_node?.get(&node) {
        Some(&PageCounts { local, remote }) => Observation::new(
            remote == 0,
            format!("{local} pages of lanes and histograms are there, and {remote} elsewhere"),
        ),
        None => Observation::Warn("no memory is bound to it".into()),
    })
}

/// Returns a finding for each of `stripes`, and for each node that has a pinned stripe.
pub fn run_process_checks(
    host: &Host<'_>,
    pid: u32,
    stripes: &[StripeThread],
    expected_cpus: Option<&[usize]>,
) -> Vec<Finding> {
    let mut findings = Vec::new();
    for stripe in stripes {
        findings.push(Finding::new(
            format!("stripe {}", stripe.name),
            Some(check_stripe_placement(host, stripe, stripes, expected_cpus)),
            "the stripe shares its core or its caches, or migrates between cores",
            "give each stripe a core: `stripectl plan --out FILE`, then `Builder::plan_file`",
        ));
    }
    let counts_by_node = host.read_text(&format!("proc/{pid}/numa_maps")).map(|maps| count_pages_by_node(&maps));
    let pinned_stripes = stripes.iter().filter(|stripe| stripe.get_pinned_cpu().is_some());
    for node in BTreeSet::from_iter(pinned_stripes.filter_map(|stripe| stripe.node)) {
        findings.push(Finding::new(
            format!("pages on node {node}"),
            check_page_placement(host, node, counts_by_node.as_ref()),
            "a stripe reads its lanes and writes its histograms across the interconnect",
            "free memory on that node; in a container, allow mbind (CAP_SYS_NICE) and add the node to cpuset.mems",
        ));
    }
    findings
}
