//! `stripectl topology`.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{self, Write};
use std::path::PathBuf;

use striped_executor::placement::{Cpu, Topology, format_cpu_list};

use super::HostOptions;
use super::topology_svg::draw_topology;
use crate::files;
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{Output, escape_controls, format_table, make_row};

/// Show packages, nodes, L3 groups, cores and CPUs, as a tree or an SVG diagram
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    host: HostOptions,
    /// Also write an SVG diagram to this file
    #[arg(long = "svg", value_name = "FILE")]
    svg_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    options.overwrite.check_outputs(&[(&options.svg_path, OutputFormat::Svg)], [])?;
    let topology = options.host.read_topology()?;
    if let Some(path) = &options.svg_path {
        files::write_file(path, draw_topology(&topology)?)?;
    }
    Output::new(format_tree(&topology)?, &topology)
}

/// The CPUs that share a package, a node and an L3 cache.
pub struct CacheGroup<'a> {
    pub package: Option<usize>,
    pub node: Option<usize>,
    pub l3: Option<usize>,
    /// The CPUs of each core.
    pub cores: Vec<Vec<&'a Cpu>>,
}

pub fn list_cache_groups(topology: &Topology) -> Vec<CacheGroup<'_>> {
    let mut groups = BTreeMap::<_, BTreeMap<usize, Vec<&Cpu>>>::new();
    for cpu in &topology.cpus {
        let cores = groups.entry((cpu.package, cpu.node, cpu.l3)).or_default();
        cores.entry(cpu.core_or_id()).or_default().push(cpu);
    }
    groups
        .into_iter()
        .map(|((package, node, l3), cores)| CacheGroup { package, node, l3, cores: cores.into_values().collect() })
        .collect()
}

pub fn format_label(kind: &str, id: Option<usize>) -> String {
    id.map_or(format!("{kind} unknown"), |id| format!("{kind} {id}"))
}

/// Returns the label of `node`, followed by the names of its network interfaces. The names are not escaped.
pub fn format_node_label(topology: &Topology, node: Option<usize>) -> String {
    let mut label = format_label("node", node);
    for nic in topology.nics.iter().filter(|nic| nic.node.is_some() && nic.node == node) {
        label += &format!(", {}", nic.name);
    }
    label
}

/// Returns the numbers of packages, nodes, L3 groups, cores and CPUs as one line. Unknown levels are omitted.
pub fn summarize_topology(topology: &Topology) -> String {
    let count_distinct =
        |get_id: fn(&Cpu) -> Option<usize>| BTreeSet::from_iter(topology.cpus.iter().filter_map(get_id)).len();
    let counts = [
        ("package", count_distinct(|cpu| cpu.package)),
        ("node", count_distinct(|cpu| cpu.node)),
        ("L3 group", count_distinct(|cpu| cpu.l3)),
        ("core", count_distinct(|cpu| cpu.core)),
        ("online CPU", topology.cpus.len()),
    ];
    let known_counts = counts.into_iter().filter(|&(_, count)| count > 0);
    Vec::from_iter(known_counts.map(|(kind, count)| format!("{count} {kind}{}", if count == 1 { "" } else { "s" })))
        .join(", ")
}

/// Appends a line to `text` with the `cpus` of one core and their attributes.
fn write_core_line(text: &mut String, cpus: &[&Cpu]) -> fmt::Result {
    let filter_ids =
        |predicate: fn(&Cpu) -> bool| Vec::from_iter(cpus.iter().filter(|cpu| predicate(cpu)).map(|cpu| cpu.id));
    write!(text, "      {}: CPU {}", format_label("core", cpus[0].core), format_cpu_list(&filter_ids(|_| true)))?;
    let attributes = [
        ("slow", filter_ids(|cpu| cpu.slow)),
        ("isolated", filter_ids(|cpu| cpu.isolated)),
        ("tickless", filter_ids(|cpu| cpu.tickless)),
        ("not allowed", filter_ids(|cpu| !(cpu.allowed || cpu.isolated && cpu.permitted))),
    ];
    for (attribute, ids) in attributes {
        if ids.len() == cpus.len() {
            write!(text, "  {attribute}")?;
        } else if !ids.is_empty() {
            write!(text, "  {attribute} ({})", format_cpu_list(&ids))?;
        }
    }
    writeln!(text)
}

fn format_tree(topology: &Topology) -> anyhow::Result<String> {
    let mut text = format!("{}\n", summarize_topology(topology));
    let groups = list_cache_groups(topology);
    for package_groups in groups.chunk_by(|left, right| left.package == right.package) {
        writeln!(text, "{}", format_label("package", package_groups[0].package))?;
        for node_groups in package_groups.chunk_by(|left, right| left.node == right.node) {
            writeln!(text, "  {}", escape_controls(&format_node_label(topology, node_groups[0].node)))?;
            for group in node_groups {
                writeln!(text, "    {}", format_label("L3", group.l3))?;
                for core_cpus in &group.cores {
                    write_core_line(&mut text, core_cpus)?;
                }
            }
        }
    }
    let node_ids = topology.nodes.iter().map(|node| node.id);
    let empty_nodes =
        Vec::from_iter(node_ids.clone().filter(|&id| topology.cpus.iter().all(|cpu| cpu.node != Some(id))));
    if !empty_nodes.is_empty() {
        writeln!(text, "nodes without CPUs: {}", format_cpu_list(&empty_nodes))?;
    }
    if !topology.offline.is_empty() {
        writeln!(text, "offline CPUs: {}", format_cpu_list(&topology.offline))?;
    }
    if let Some(quota) = topology.cpu_quota {
        writeln!(text, "cgroup quota: {quota} CPUs")?;
    }
    if topology.nodes.len() > 1 {
        let mut rows = vec![[make_row(["distance"]), make_row(node_ids)].concat()];
        for node in &topology.nodes {
            rows.push([vec![format_label("node", Some(node.id))], make_row(&node.distances)].concat());
        }
        write!(text, "\n{}", format_table(&rows))?;
    }
    Ok(text)
}
