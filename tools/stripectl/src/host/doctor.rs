//! `stripectl doctor`.

use std::path::{Path, PathBuf};

use anyhow::bail;
use serde::Serialize;
use serde_json::json;
use striped_executor::placement::{Intent, Plan, Request, Topology, format_cpu_list};

use super::process::{self, StripeThread};
use super::{CpuList, HostOptions, checks};
use crate::terminal::{Output, escape_controls, style_error, style_success, style_warning};

/// Audit the host for low latency; each finding states its consequence and its fix
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    host: HostOptions,
    /// The CPUs that hot threads will use [default: the program's, or the isolated ones, or a plan's for one stripe]
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuList>,
    /// Read the CPUs from a plan file
    #[arg(long = "plan", value_name = "FILE", conflicts_with = "cpus")]
    plan_path: Option<PathBuf>,
    /// Also check the actual placement of this process's stripes and their pages
    #[arg(long)]
    pid: Option<u32>,
}

/// The result of a check whose inputs were readable, with a description of the observed state.
pub enum Observation {
    Ok(String),
    Warn(String),
}

impl Observation {
    pub fn new(is_ok: bool, description: String) -> Self {
        if is_ok { Self::Ok(description) } else { Self::Warn(description) }
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Warn,
    Unknown,
}

#[derive(Serialize)]
pub struct Finding {
    #[serde(rename = "check")]
    check_name: String,
    status: Status,
    #[serde(rename = "observed")]
    description: String,
    consequence: &'static str,
    fix: String,
}

impl Finding {
    /// Creates a finding. Its status is [`Status::Unknown`] if `observation` is `None`.
    pub fn new(
        check_name: impl Into<String>,
        observation: Option<Observation>,
        consequence: &'static str,
        fix: impl Into<String>,
    ) -> Self {
        let (status, description) = match observation {
            Some(Observation::Ok(description)) => (Status::Ok, description),
            Some(Observation::Warn(description)) => (Status::Warn, description),
            None => (Status::Unknown, "not readable in this environment".into()),
        };
        Self { check_name: check_name.into(), status, description, consequence, fix: fix.into() }
    }
}

/// The target of an audit. The paths that its methods take are relative to `root_directory`.
pub struct Host<'a> {
    pub root_directory: &'a Path,
    pub topology: &'a Topology,
    /// The audited CPUs.
    pub cpus: Vec<usize>,
    /// The audited process.
    pub pid: Option<u32>,
}

impl Host<'_> {
    /// Returns the contents of `path` without leading or trailing whitespace and NULs, or `None` if it is unreadable.
    pub fn read_text(&self, path: &str) -> Option<String> {
        let bytes = std::fs::read(self.root_directory.join(path)).ok()?;
        let is_padding = |character: char| character.is_whitespace() || character == '\0';
        Some(String::from_utf8_lossy(&bytes).trim_matches(is_padding).to_owned())
    }

    /// Returns the names of the entries of `directory`, which are none if it is unreadable.
    pub fn list_directory(&self, directory: &str) -> Vec<String> {
        let Ok(entries) = std::fs::read_dir(self.root_directory.join(directory)) else { return Vec::new() };
        entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// Returns `N` for each entry of `directory` that is named `{prefix}{N}`, in ascending order.
    pub fn list_numbered_entries(&self, directory: &str, prefix: &str) -> Vec<u32> {
        let names = self.list_directory(directory);
        let mut numbers = Vec::from_iter(names.iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()));
        numbers.sort_unstable();
        numbers
    }
}

/// Returns the first non-empty list of: `requested_cpus`, the pinned CPUs of `stripes`, the isolated CPUs, and the CPU
/// that the planner selects for one stripe. The result is sorted, and has no duplicates.
fn select_audited_cpus(
    topology: &Topology,
    requested_cpus: Option<&[usize]>,
    stripes: &[StripeThread],
) -> anyhow::Result<Vec<usize>> {
    let mut cpus = requested_cpus.unwrap_or_default().to_vec();
    if let Some(cpu) = cpus.iter().find(|&&cpu| topology.cpu(cpu).is_none()) {
        bail!("CPU {cpu} is not online; the online CPUs are {}", format_cpu_list(&topology.cpus_where(|_| true)));
    }
    if cpus.is_empty() {
        cpus = stripes.iter().filter_map(StripeThread::get_pinned_cpu).collect();
    }
    if cpus.is_empty() {
        cpus = topology.cpus_where(|cpu| cpu.isolated);
    }
    if cpus.is_empty() {
        cpus = topology.plan(&Request { stripes: 1, intent: Intent::Pack, ..Request::default() })?.stripes;
    }
    cpus.sort_unstable();
    cpus.dedup();
    Ok(cpus)
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    let topology = options.host.read_topology()?;
    let mut host = Host {
        root_directory: options.host.root_directory.as_deref().unwrap_or(Path::new("/")),
        topology: &topology,
        cpus: Vec::new(),
        pid: options.pid,
    };
    let stripes = match options.pid {
        Some(pid) => process::find_stripe_threads(&host, pid)?,
        None => Vec::new(),
    };
    let requested_cpus = match &options.plan_path {
        Some(path) => Some(Vec::from_iter(Plan::load(path)?.hot_cpus())),
        None => options.cpus.clone().map(|CpuList(cpus)| cpus),
    };
    host.cpus = select_audited_cpus(&topology, requested_cpus.as_deref(), &stripes)?;

    let mut findings = checks::run_host_checks(&host);
    if let Some(pid) = options.pid {
        findings.extend(process::run_process_checks(&host, pid, &stripes, requested_cpus.as_deref()));
    }
    let mut text = format!("Auditing CPUs {}\n", format_cpu_list(&host.cpus));
    text.extend(findings.iter().map(format_finding));
    Output::new(text, json!({ "cpus": host.cpus, "findings": findings, "stripes": stripes }))
}

fn format_finding(Finding { check_name, status, description, consequence, fix }: &Finding) -> String {
    let summary = format!("{}: {}", escape_controls(check_name), escape_controls(description));
    match status {
        Status::Ok => format!("{} {summary}\n", style_success("ok     ")),
        Status::Warn => {
            format!("{} {summary}\n        effect: {consequence}\n        fix: {fix}\n", style_error("warn   "))
        }
        Status::Unknown => {
            format!("{} {summary}\n        risk: {consequence}\n        fix: {fix}\n", style_warning("unknown"))
        }
    }
}
