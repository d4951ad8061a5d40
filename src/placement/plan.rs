//! The planner's input and output types.

use std::collections::BTreeMap;
use std::fmt;

use super::cpu_list::format_cpu_list;
use super::topology::Topology;
use crate::config::Idle;
use crate::error::{Error, ErrorKind};

/// The placement policy for stripes and producers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Intent {
    /// Maximizes locality: one L3 group if the threads fit, else one node, else the nearest nodes.
    #[default]
    Pack,
    /// Distributes the threads round-robin across nodes, to maximize cache capacity and memory bandwidth.
    Spread,
    /// Like `Pack`, restricted to the node with this id.
    Node(usize),
    /// Like `Pack`, restricted to the node of the network interface with this name.
    NearNic(String),
    /// Like `Pack`, restricted to the isolated CPUs, which are outside the process's affinity mask.
    Isolated,
    /// Uses these CPUs in this order, for the stripes first. See [`parse_cpu_list`](super::parse_cpu_list).
    Cpus(Vec<usize>),
}

/// The input of [`Topology::plan`].
///
/// ```
/// # use striped_executor::placement::{Cpu, Request, Topology};
/// // A synthetic host with two nodes of four cores each.
/// let cpu = |id| Cpu { id, node: Some(id / 4), permitted: true, allowed: true, ..Cpu::default() };
/// let host = Topology { cpus: (0..8).map(cpu).collect(), ..Topology::default() };
/// let plan = host.plan(&Request { stripes: 2, producers: 1, ..Request::default() })?;
/// assert!(plan.hot_cpus().all(|cpu| cpu / 4 == plan.stripes[0] / 4));
/// plan.check(&host)?;
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The number of stripes.
    pub stripes: usize,
    /// The number of producers that also get a CPU.
    pub producers: usize,
    /// The placement policy.
    pub intent: Intent,
    /// Whether SMT siblings may be used once every core has a hot thread.
    pub share_cores: bool,
    /// The CPUs that other hot threads already use.
    pub taken: Vec<usize>,
    /// For each CPU id, the measured fraction of time, from 0 to 1, that a spinning thread loses to interruptions.
    pub jitter: BTreeMap<usize, f64>,
    /// Measured latencies between CPUs in nanoseconds, indexed as `[higher id][lower id]`. If they cover more than a
    /// third of the CPUs, the planner uses them instead of the topology.
    pub latency_ns: Vec<Vec<Option<f64>>>,
}

/// An assignment of a CPU to each hot thread, with the reasons for it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Plan {
    /// The CPU of each stripe.
    pub stripes: Vec<usize>,
    /// The CPU of each producer; see [`Handle::pin_producer`](crate::Handle::pin_producer).
    pub producers: Vec<usize>,
    /// The monitor's CPU, or `None` if no CPU is free.
    pub monitor: Option<usize>,
    /// If set, overrides the builder's `lane_bytes`.
    pub lane_bytes: Option<usize>,
    /// If set, overrides the builder's `idle`.
    pub idle: Option<Idle>,
    /// Human-readable explanations of the assignment, and warnings about it.
    pub reasons: Vec<String>,
    /// The expected core and node of each CPU. [`check`](Self::check) rejects the plan on a host where they differ.
    pub layout: Vec<PlannedCpu>,
}

/// The core and node of a CPU on the host for which a plan was made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(deny_unknown_fields))]
#[non_exhaustive]
pub struct PlannedCpu {
    /// The CPU's id.
    pub cpu: usize,
    /// The physical core, as in [`Cpu::core`](super::Cpu::core).
    pub core: Option<usize>,
    /// The id of the NUMA node.
    pub node: Option<usize>,
}

impl Plan {
    /// Returns the CPUs of the stripes, followed by those of the producers.
    pub fn hot_cpus(&self) -> impl Iterator<Item = usize> {
        self.stripes.iter().chain(&self.producers).copied()
    }

    /// Splits the plan among the executors of a pipeline: plan `i` gets the next `stripes[i]` stripes. The first plan
    /// gets the best CPUs and the producers, regardless of the order in which the executors are built.
    ///
    /// ```
    /// # use striped_executor::placement::{Cpu, Request, Topology};
    /// # let cpu = |id| Cpu { id, permitted: true, allowed: true, ..Cpu::default() };
    /// # let host = Topology { cpus: (0..8).map(cpu).collect(), ..Topology::default() };
    /// let [books, gateway] = host.plan(&Request { stripes: 3, ..Request::default() })?.split([2, 1])?;
    /// assert_eq!((books.stripes, gateway.stripes), (vec![1, 2], vec![3]));
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If the sum of `stripes` differs from the plan's stripe count.
    pub fn split<const N: usize>(mut self, stripes: [usize; N]) -> Result<[Self; N], Error> {
        if stripes.iter().try_fold(0, |sum: usize, &count| sum.checked_add(count)) != Some(self.stripes.len()) {
            return Err(Error::new_invalid(format!(
                "a plan of {} stripes can't be split as {stripes:?}",
                self.stripes.len()
            )));
        }
        Ok(stripes.map(|count| Self {
            stripes: self.stripes.drain(..count).collect(),
            producers: std::mem::take(&mut self.producers),
            ..self.clone()
        }))
    }

    /// Checks that the plan is valid on `host`.
    ///
    /// # Errors
    /// If a CPU is repeated, is unavailable, or differs from its entry in `layout`. The message names the first one.
    pub fn check(&self, host: &Topology) -> Result<(), Error> {
        let stripes = self.stripes.iter().enumerate().map(|(index, &id)| (format!("stripe {index}"), id));
        let producers = self.producers.iter().enumerate().map(|(index, &id)| (format!("producer {index}"), id));
        let monitor = self.monitor.map(|id| ("the monitor".to_owned(), id));
        let layout: BTreeMap<_, _> = self.layout.iter().map(|planned| (planned.cpu, planned)).collect();
        let mut role_by_cpu = BTreeMap::new();
        for (role, id) in stripes.chain(producers).chain(monitor) {
            let make_error =
                |cause: String| Error::new(ErrorKind::Unavailable, format!("cannot pin {role} to CPU {id}: {cause}"));
            let Some(cpu) = host.cpu(id).filter(|cpu| cpu.permitted) else {
                let cause = match host.cpu(id) {
                    Some(_) => "it is outside the cgroup's cpuset",
                    None if host.offline.contains(&id) => "it is offline",
                    None => "this host has no such CPU",
                };
                let permitted = format_cpu_list(&host.cpus_where(|cpu| cpu.permitted));
                return Err(make_error(format!("{cause}; specify CPUs from {permitted}, or let the planner choose")));
            };
            if let Some(planned) = layout.get(&id) {
                for (field, expected, actual) in [("node", planned.node, cpu.node), ("core", planned.core, cpu.core)] {
                    if let Some((expected, actual)) = expected.zip(actual)
                        && expected != actual
                    {
                        return Err(make_error(format!(
                            "the plan has it on {field} {expected}, but this host has it on {field} {actual}; \
                             create a plan for this host"
                        )));
                    }
                }
            }
            if let Some(previous_role) = role_by_cpu.insert(id, role.clone()) {
                return Err(Error::new_invalid(format!(
                    "CPU {id} is assigned twice, to {previous_role} and {role}; assign a different CPU to each"
                )));
            }
        }
        Ok(())
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stripes    {}", format_cpu_list(&self.stripes))?;
        if !self.producers.is_empty() {
            write!(f, "\nproducers  {}", format_cpu_list(&self.producers))?;
        }
        write!(f, "\nmonitor    {}", self.monitor.map_or("unpinned".into(), |cpu| cpu.to_string()))?;
        for reason in &self.reasons {
            write!(f, "\n- {reason}")?;
        }
        Ok(())
    }
}
