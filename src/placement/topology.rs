//! The hardware topology of a host.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use super::{cgroup, read, read_process_cpus};
use crate::error::Error;
use crate::os::affinity::ProcessCpus;
use crate::os::sysfs::Directory;

/// A host's CPUs, memory nodes and network cards.
///
/// ```
/// # use striped_executor::placement::Topology;
/// let host = Topology::of_this_host()?;
/// for id in host.cpus_where(|cpu| cpu.allowed) {
///     let cpu = host.cpu(id).unwrap();
///     let from_node_0 = cpu.node.and_then(|node| host.distance(0, node));
///     println!("CPU {id}: core {}, at distance {from_node_0:?}", cpu.core_or_id());
/// }
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Topology {
    /// The online CPUs, sorted by id.
    pub cpus: Vec<Cpu>,
    /// The ids of CPUs that are present and offline.
    pub offline: Vec<usize>,
    /// The NUMA nodes, sorted by id, including those without CPUs.
    pub nodes: Vec<Node>,
    /// The network interfaces that have a device, sorted by name.
    pub nics: Vec<Nic>,
    /// The cgroup's CPU time quota as a number of CPUs, or `None` if it is unlimited.
    pub cpu_quota: Option<f64>,
}

/// One logical CPU. A field is `None` if the kernel doesn't report it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Cpu {
    /// The operating system's id.
    pub id: usize,
    /// The physical core, identified by the lowest CPU id among its SMT siblings, which is unique on the host.
    pub core: Option<usize>,
    /// The L3 cache, identified by the lowest CPU id that shares it.
    pub l3: Option<usize>,
    /// The id of the NUMA node.
    pub node: Option<usize>,
    /// The id of the physical package (socket).
    pub package: Option<usize>,
    /// Whether it is an efficiency core on a host that has faster ones.
    pub slow: bool,
    /// The number of core types on the host that are faster than this CPU's.
    pub speed_class: u32,
    /// Whether the CPU is in the cpuset of the process's cgroup, so that threads can be pinned to it.
    pub permitted: bool,
    /// Whether the CPU is permitted and is also in the process's initial affinity mask.
    pub allowed: bool,
    /// Whether the CPU is excluded from the scheduler's load balancing (`isolcpus`, or an isolated cpuset).
    pub isolated: bool,
    /// Whether its timer tick can stop (`nohz_full`).
    pub tickless: bool,
}

/// A NUMA node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Node {
    /// The kernel's id.
    pub id: usize,
    /// The distance to each of [`Topology::nodes`], in that order. The distance from a node to itself is 10.
    pub distances: Vec<u32>,
}

/// A network interface.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Nic {
    /// The interface name, as shown by `ip link`.
    pub name: String,
    /// The NUMA node to which the device is attached.
    pub node: Option<usize>,
}

/// Caches a host's topology. Reading it takes milliseconds on a large host, and its CPUs and nodes change only when
/// their `online` lists do.
struct TopologyCache(Mutex<Option<CachedTopology>>);

struct CachedTopology {
    /// The lists of online CPUs and online nodes at the time when `topology` was read.
    online_lists: [Option<String>; 2],
    topology: Topology,
}

impl TopologyCache {
    fn read_topology(&self, root: &Directory) -> Topology {
        let online_lists = ["cpu", "node"].map(|kind| root.read_text(&format!("sys/devices/system/{kind}/online")));
        let mut cache = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(cached) = &*cache
            && cached.online_lists == online_lists
        {
            // An interface can be added, renamed or removed at any time.
            return Topology { nics: read::read_nics(root), ..cached.topology.clone() };
        }
        let topology = read::read_topology(root);
        *cache = Some(CachedTopology { online_lists, topology: topology.clone() });
        topology
    }
}

impl Topology {
    /// Reads this host's topology, with the process's current limits. Without sysfs, only the CPU ids are known.
    ///
    /// # Errors
    /// If the process's CPU affinity can't be read.
    pub fn of_this_host() -> Result<Self, Error> {
        Ok(Self::from_process_cpus(&read_process_cpus()?).with_quota())
    }

    /// Sets `cpu_quota`. This is a separate step because it parses the mount table, which dominates the read time.
    pub(super) fn with_quota(self) -> Self {
        Self { cpu_quota: cgroup::read_cpu_quota(&Directory::new("/")), ..self }
    }

    pub(super) fn from_process_cpus(process_cpus: &ProcessCpus) -> Self {
        static CACHE: TopologyCache = TopologyCache(Mutex::new(None));
        let root = Directory::new("/");
        let mut host = CACHE.read_topology(&root);

        // A container's sysfs may omit CPUs that the kernel permits.
        let unlisted: Vec<_> = process_cpus.permitted.iter().filter(|&&id| host.cpu(id).is_none()).collect();
        host.cpus.extend(unlisted.into_iter().map(|&id| Cpu { id, ..Cpu::default() }));
        host.cpus.sort_unstable_by_key(|cpu| cpu.id);
        let isolated = read::read_isolated_cpus(&root);
        for cpu in &mut host.cpus {
            cpu.isolated = isolated.contains(&cpu.id);
            cpu.permitted = process_cpus.permitted.binary_search(&cpu.id).is_ok();
            cpu.allowed = process_cpus.default.binary_search(&cpu.id).is_ok();
        }
        host
    }

    /// Reads the topology from a snapshot under `root` of a host's `sys` directory and, optionally, its `proc` and
    /// cgroup directories.
    ///
    /// ```
    /// # use striped_executor::placement::Topology;
    /// # let recording = tempfile::tempdir()?;
    /// let cpus = recording.path().join("sys/devices/system/cpu");
    /// std::fs::create_dir_all(&cpus)?;
    /// std::fs::write(cpus.join("online"), "0-63\n")?;
    /// assert_eq!(Topology::from_sysfs(recording.path())?.cpus.len(), 64);
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If there is no online CPU under `root/sys/devices/system/cpu`.
    pub fn from_sysfs(root: impl AsRef<Path>) -> Result<Self, Error> {
        let root = Directory::new(root.as_ref());
        let mut host = read::read_topology(&root);
        if host.cpus.is_empty() {
            let message = format!(
                "{} has no online CPU in sys/devices/system/cpu; specify the directory that holds `sys`",
                root.path().display()
            );
            return Err(Error::new_invalid(message));
        }
        let cpuset = cgroup::read_cpuset(&root);
        let mask = read::read_recorded_affinity(&root);
        for cpu in &mut host.cpus {
            cpu.permitted = cpuset.as_ref().is_none_or(|cpus| cpus.contains(&cpu.id));
            cpu.allowed = cpu.permitted && mask.as_ref().map_or(!cpu.isolated, |cpus| cpus.contains(&cpu.id));
        }
        host.cpu_quota = cgroup::read_cpu_quota(&root);
        Ok(host)
    }

    /// Returns the CPU with this `id`, or `None` if it is offline or doesn't exist.
    pub fn cpu(&self, id: usize) -> Option<&Cpu> {
        self.cpus.binary_search_by_key(&id, |cpu| cpu.id).ok().map(|index| &self.cpus[index])
    }

    /// Returns the ids of the online CPUs that satisfy `predicate`.
    pub fn cpus_where(&self, predicate: impl Fn(&Cpu) -> bool) -> Vec<usize> {
        self.cpus.iter().filter(|cpu| predicate(cpu)).map(|cpu| cpu.id).collect()
    }

    /// Returns the NUMA distance between the nodes with ids `from` and `to`, or `None` if it is unknown.
    pub fn distance(&self, from: usize, to: usize) -> Option<u32> {
        let find_index = |id| self.nodes.binary_search_by_key(&id, |node| node.id).ok();
        self.nodes[find_index(from)?].distances.get(find_index(to)?).copied()
    }
}

impl Cpu {
    /// Returns `core`, or `id` if the kernel doesn't report the core.
    pub fn core_or_id(&self) -> usize {
        self.core.unwrap_or(self.id)
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;

    #[test]
    fn interfaces_and_nodes_that_change_after_the_first_read_are_detected() {
        let directory = tempfile::tempdir().unwrap();
        let write_file = |name: &str, text: &str| {
            let path = directory.path().join("sys").join(name);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        let cache = TopologyCache(Mutex::new(None));
        let read_topology = || cache.read_topology(&Directory::new(directory.path()));
        write_file("devices/system/cpu/online", "0-1");
        write_file("class/net/eth0/device/numa_node", "0");
        assert_eq!(read_topology().nics, [Nic { name: "eth0".into(), node: Some(0) }]);

        std::fs::remove_dir_all(directory.path().join("sys/class/net/eth0")).unwrap();
        write_file("class/net/eth1/device/numa_node", "1");
        assert_eq!(read_topology().nics, [Nic { name: "eth1".into(), node: Some(1) }]);

        write_file("devices/system/node/online", "1");
        write_file("devices/system/node/node1/distance", "10");
        assert_eq!(read_topology().nodes, [Node { id: 1, distances: vec![10] }]);
    }
}
