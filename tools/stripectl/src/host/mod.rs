//! The commands that inspect, audit, measure and plan a host.

pub mod c2c;
mod checks;
pub mod doctor;
mod gaps;
pub mod jitter;
pub mod matrix;
pub mod plan;
mod process;
pub mod topology;
mod topology_svg;

use std::path::PathBuf;

use anyhow::ensure;
use striped_executor::placement::{Plan, Topology, parse_cpu_list};

#[derive(clap::Args)]
pub struct HostOptions {
    /// Read a recorded host from this directory, which contains its `sys` and optionally its `proc`
    #[arg(long = "sysfs", value_name = "ROOT")]
    pub root_directory: Option<PathBuf>,
}

impl HostOptions {
    pub fn read_topology(&self) -> anyhow::Result<Topology> {
        Ok(self.root_directory.as_ref().map_or_else(Topology::of_this_host, Topology::from_sysfs)?)
    }
}

/// A non-empty CPU list in the kernel's syntax, such as `2-5,8`.
#[derive(Clone, Debug)]
pub struct CpuList(pub Vec<usize>);

impl std::str::FromStr for CpuList {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let cpus = parse_cpu_list(text)?;
        ensure!(!cpus.is_empty(), "the CPU list is empty");
        Ok(Self(cpus))
    }
}

/// Returns the CPUs to measure in ascending order: `requested`, or by default the allowed and the isolated CPUs.
fn select_measured_cpus(requested: Option<&CpuList>) -> anyhow::Result<Vec<usize>> {
    let topology = Topology::of_this_host()?;
    let mut cpus = match requested {
        Some(CpuList(cpus)) => cpus.clone(),
        None => topology.cpus_where(|cpu| cpu.allowed || (cpu.isolated && cpu.permitted)),
    };
    Plan { stripes: cpus.clone(), ..Plan::default() }.check(&topology)?;
    cpus.sort_unstable();
    Ok(cpus)
}
