//! `stripectl plan`.

use std::path::PathBuf;

use striped_executor::placement::{Intent, Request};

use super::{CpuList, HostOptions, jitter, matrix};
use crate::files;
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{Output, escape_controls};

/// Select CPUs for stripes, producers and the monitor, and explain the selection
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    host: HostOptions,
    /// The number of stripes
    #[arg(long = "stripes", value_name = "STRIPES", default_value_t = 1)]
    stripe_count: usize,
    /// The number of producers that also get a CPU
    #[arg(long = "producers", value_name = "PRODUCERS", default_value_t = 0)]
    producer_count: usize,
    /// Use SMT siblings once every core has a hot thread
    #[arg(long)]
    share_cores: bool,
    /// Prefer the CPUs with low jitter in this result of `stripectl jitter --out`
    #[arg(long = "jitter", value_name = "FILE")]
    jitter_path: Option<PathBuf>,
    /// Prefer the CPUs with low core-to-core latency in this result of `stripectl c2c --csv`
    #[arg(long = "c2c", value_name = "FILE")]
    matrix_path: Option<PathBuf>,
    /// Write a plan file, for `Builder::plan_file`
    #[arg(long = "out", value_name = "FILE")]
    output_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
    #[command(flatten)]
    placement: PlacementOptions,
}

#[derive(clap::Args, Clone)]
#[group(multiple = false)]
#[command(next_help_heading = "Placement (at most one)")]
pub struct PlacementOptions {
    /// Use the fewest L3 groups and nodes possible; this is the default
    #[arg(long)]
    pack: bool,
    /// Distribute the threads round-robin over the nodes
    #[arg(long)]
    spread: bool,
    /// Use this node
    #[arg(long, value_name = "ID")]
    node: Option<usize>,
    /// Use the node of this network interface
    #[arg(long, value_name = "NAME")]
    nic: Option<String>,
    /// Use the isolated CPUs
    #[arg(long)]
    isolated: bool,
    /// Use these CPUs, such as 2-5,8; stripes are assigned first
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuList>,
}

impl PlacementOptions {
    /// Returns `None` if no placement option was given.
    pub fn to_intent(&self) -> Option<Intent> {
        if self.pack {
            Some(Intent::Pack)
        } else if self.spread {
            Some(Intent::Spread)
        } else if self.isolated {
            Some(Intent::Isolated)
        } else if let Some(node) = self.node {
            Some(Intent::Node(node))
        } else if let Some(nic) = &self.nic {
            Some(Intent::NearNic(nic.clone()))
        } else {
            self.cpus.clone().map(|CpuList(cpus)| Intent::Cpus(cpus))
        }
    }
}

pub fn run_command(options: &Options) -> anyhow::Result<Output> {
    let inputs = options.jitter_path.iter().chain(&options.matrix_path);
    options.overwrite.check_outputs(&[(&options.output_path, OutputFormat::Plan)], inputs)?;
    let topology = options.host.read_topology()?;
    let mut request = Request {
        stripes: options.stripe_count,
        producers: options.producer_count,
        intent: options.placement.to_intent().unwrap_or_default(),
        share_cores: options.share_cores,
        ..Request::default()
    };
    if let Some(path) = &options.jitter_path {
        request.jitter = jitter::read_stolen_fractions(path)?;
    }
    if let Some(path) = &options.matrix_path {
        request.latency_ns = matrix::read_matrix(path)?;
    }
    let plan = topology.plan(&request)?;
    if let Some(path) = &options.output_path {
        files::write_file(path, plan.to_toml())?;
    }
    Output::new(Vec::from_iter(plan.to_string().lines().map(escape_controls)).join("\n"), plan)
}
