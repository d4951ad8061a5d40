//! Reads a host's topology from sysfs. File names differ between kernel versions, so reads fall back to older names.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use super::cpu_list::{parse_cpu_list, parse_cpu_mask};
use super::topology::{Cpu, Nic, Node, Topology};
use crate::os::sysfs::Directory;

/// A core that is slower than this percentage of the fastest core in a speed class starts the next class. Favoured
/// (turbo) cores differ from the others by less.
const SPEED_CLASS_THRESHOLD_PERCENT: usize = 85;

pub(super) fn read_cpu_list(directory: &Directory, file: &str) -> Option<BTreeSet<usize>> {
    Some(parse_cpu_list(&directory.read_text(file)?).ok()?.into_iter().collect())
}

/// Reads a set of CPUs from `list_file`, or else from `mask_file`, which older kernels have instead.
fn read_list_or_mask(directory: &Directory, list_file: &str, mask_file: &str) -> Option<BTreeSet<usize>> {
    if let Some(cpus) = read_cpu_list(directory, list_file) {
        return Some(cpus);
    }
    Some(parse_cpu_mask(&directory.read_text(mask_file)?)?.into_iter().collect())
}

/// Maps each CPU to the lowest online id in its group. Calls `read_members` once per group, for its first CPU.
fn map_cpus_to_groups(
    online: &[usize],
    read_members: impl Fn(usize) -> Option<BTreeSet<usize>>,
) -> BTreeMap<usize, usize> {
    let mut group_by_cpu = BTreeMap::new();
    for &id in online {
        if !group_by_cpu.contains_key(&id)
            && let Some(members) = read_members(id)
        {
            for member in members.into_iter().chain([id]) {
                group_by_cpu.entry(member).or_insert(id);
            }
        }
    }
    group_by_cpu
}

/// Reads the topology under `root`, without the process's limits: every CPU is marked `permitted` and `allowed`.
pub(super) fn read_topology(root: &Directory) -> Topology {
    let cpu_root = root.join("sys/devices/system/cpu");
    let node_root = root.join("sys/devices/system/node");
    let get_cpu_directory = |id: usize| cpu_root.join(&format!("cpu{id}"));
    let online_list = read_cpu_list(&cpu_root, "online").filter(|online| !online.is_empty());
    let is_online = |id: &usize| match &online_list {
        Some(online) => online.contains(id),
        // A CPU that can't be taken offline has no `online` file of its own.
        None => get_cpu_directory(*id).read_number("online") != Some(0),
    };
    let mut present = BTreeSet::from_iter(cpu_root.list_ids("cpu"));
    present.extend(online_list.iter().flatten());
    let (online, offline): (Vec<usize>, Vec<usize>) = present.into_iter().partition(is_online);

    let core_by_cpu = map_cpus_to_groups(&online, |id| {
        let topology = get_cpu_directory(id).join("topology");
        read_list_or_mask(&topology, "core_cpus_list", "core_cpus")
            .or_else(|| read_list_or_mask(&topology, "thread_siblings_list", "thread_siblings"))
    });
    let l3_by_cpu = map_cpus_to_groups(&online, |id| {
        let cache_root = get_cpu_directory(id).join("cache");
        let mut caches =
            cache_root.list_ids("index").into_iter().map(|index| cache_root.join(&format!("index{index}")));
        let l3_cache = caches.rfind(|cache| cache.read_number("level") == Some(3))?;
        read_list_or_mask(&l3_cache, "shared_cpu_list", "shared_cpu_map")
    });
    let mut node_by_cpu = BTreeMap::new();
    let mut nodes = Vec::new();
    for id in node_root.list_ids("node") {
        let node_directory = node_root.join(&format!("node{id}"));
        for cpu in read_list_or_mask(&node_directory, "cpulist", "cpumap").unwrap_or_default() {
            node_by_cpu.entry(cpu).or_insert(id);
        }
        let distance_text = node_directory.read_text("distance").unwrap_or_default();
        let distances = distance_text.split_whitespace().map_while(|field| field.parse().ok()).collect();
        nodes.push(Node { id, distances });
    }
    let isolated = read_isolated_cpus(root);
    let tickless = read_cpu_list(&cpu_root, "nohz_full").unwrap_or_default();
    let speed_class_by_cpu = read_speed_classes(root, &cpu_root, &online);

    let build_cpu = |&id: &usize| Cpu {
        id,
        core: core_by_cpu.get(&id).copied(),
        l3: l3_by_cpu.get(&id).copied(),
        node: node_by_cpu.get(&id).copied(),
        package: get_cpu_directory(id).read_number("topology/physical_package_id"),
        slow: speed_class_by_cpu[&id] > 0,
        speed_class: speed_class_by_cpu[&id],
        permitted: true,
        allowed: true,
        isolated: isolated.contains(&id),
        tickless: tickless.contains(&id),
    };
    Topology { cpus: online.iter().map(build_cpu).collect(), offline, nodes, nics: read_nics(root), cpu_quota: None }
}

/// Returns the CPUs that are isolated at boot or by a cpuset partition. A partition can be created at any time.
pub(super) fn read_isolated_cpus(root: &Directory) -> BTreeSet<usize> {
    let mut cpus = read_cpu_list(root, "sys/devices/system/cpu/isolated").unwrap_or_default();
    cpus.extend(super::cgroup::read_isolated_cpus(root).unwrap_or_default());
    cpus
}

/// Maps each online CPU to its speed class. Class 0 is the fastest.
fn read_speed_classes(root: &Directory, cpu_root: &Directory, online: &[usize]) -> BTreeMap<usize, u32> {
    let read_speeds = |file: &str| {
        let speeds: Vec<usize> =
            online.iter().map(|id| cpu_root.read_number(&format!("cpu{id}/{file}"))).collect::<Option<_>>()?;
        speeds.iter().any(|&speed| speed != speeds[0]).then_some(speeds)
    };
    let speeds = read_speeds("cpu_capacity").or_else(|| read_speeds("cpufreq/cpuinfo_max_freq"));
    // Intel's performance and efficiency cores can have similar frequencies, so the core type is compared first.
    let performance_cores = read_cpu_list(root, "sys/devices/cpu_core/cpus");
    let make_sort_key = |(index, &id): (usize, &usize)| {
        let is_efficiency_core = performance_cores.as_ref().is_some_and(|cores| !cores.contains(&id));
        (is_efficiency_core, Reverse(speeds.as_ref().map_or(0, |speeds| speeds[index])), id)
    };
    let mut class_by_cpu = BTreeMap::new();
    let mut class = 0;
    let mut fastest_in_class = None;
    for (is_efficiency_core, Reverse(speed), id) in BTreeSet::from_iter(online.iter().enumerate().map(make_sort_key)) {
        let (is_efficiency_class, max_speed) = *fastest_in_class.get_or_insert((is_efficiency_core, speed));
        let min_speed = max_speed.saturating_mul(SPEED_CLASS_THRESHOLD_PERCENT) / 100;
        if is_efficiency_core != is_efficiency_class || speed < min_speed {
            class += 1;
            fastest_in_class = Some((is_efficiency_core, speed));
        }
        class_by_cpu.insert(id, class);
    }
    class_by_cpu
}

pub(super) fn read_nics(root: &Directory) -> Vec<Nic> {
    let net_root = root.join("sys/class/net");
    let read_nic = |name: String| {
        let device = net_root.join(&name).join("device");
        // A host may have thousands of virtual interfaces. This check skips each with a single system call.
        if !device.path().exists() {
            return None;
        }
        // A virtio or USB device has no `numa_node` file, so use that of its nearest ancestor.
        let path = device.path().canonicalize().ok()?;
        let mut ancestors = path.ancestors().take_while(|parent| !parent.ends_with("devices")).map(Directory::new);
        Some(Nic { name, node: ancestors.find_map(|device| device.read_number("numa_node")) })
    };
    net_root.list_names().into_iter().filter_map(read_nic).collect()
}

/// Returns the affinity mask of the process that recorded the snapshot under `root`.
pub(super) fn read_recorded_affinity(root: &Directory) -> Option<BTreeSet<usize>> {
    let status = root.read_text("proc/self/status")?;
    let cpus = parse_cpu_list(status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"))?).ok()?;
    Some(cpus.into_iter().collect())
}
