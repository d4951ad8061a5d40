//! The planner and the sysfs reader, on synthetic topologies.

use std::path::Path;

use striped_executor::placement::{Cpu, Intent, Nic, Node, Plan, Request, Topology};

/// Returns a topology of two nodes, each with two L3 groups of four cores. CPU `n + 16` is the sibling of CPU `n`.
fn create_two_socket_topology() -> Topology {
    let create_cpu = |id: usize| {
        let core = Some(id % 16);
        let node = Some(id % 16 / 8);
        Cpu {
            id,
            core,
            l3: Some(id % 16 / 4 * 4),
            node,
            package: node,
            permitted: true,
            allowed: true,
            ..Cpu::default()
        }
    };
    let nodes = vec![Node { id: 0, distances: vec![10, 21] }, Node { id: 1, distances: vec![21, 10] }];
    Topology {
        cpus: (0..32).map(create_cpu).collect(),
        nodes,
        nics: vec![Nic { name: "eth1".into(), node: Some(1) }],
        ..Topology::default()
    }
}

fn create_request(stripes: usize, intent: Intent) -> Request {
    Request { stripes, intent, ..Request::default() }
}

fn plan_cpus(topology: &Topology, request: &Request) -> Vec<usize> {
    topology.plan(request).unwrap().hot_cpus().collect()
}

#[test]
fn pack_prefers_one_l3_group_then_one_node_and_uses_cpu_0_last() {
    let topology = create_two_socket_topology();
    let plan_packed = |stripes| plan_cpus(&topology, &create_request(stripes, Intent::Pack));
    assert_eq!(plan_packed(3), vec![1, 2, 3]);
    assert_eq!(plan_packed(4), vec![4, 5, 6, 7]);
    assert_eq!(plan_packed(7), vec![1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(plan_packed(8), Vec::from_iter(8..16));
    assert_eq!(plan_packed(16)[15], 16);
    let plan = topology.plan(&Request { producers: 1, ..create_request(2, Intent::Pack) }).unwrap();
    assert_eq!(&plan.stripes[..], &[1, 2][..]);
    assert_eq!(&plan.producers[..], &[3][..]);
    assert_eq!(plan.monitor, Some(0));
    assert!(plan.to_string().contains("one L3 cache"));
}

#[test]
fn each_intent_selects_the_expected_cpus() {
    let mut topology = create_two_socket_topology();
    for id in [6, 7, 22] {
        topology.cpus[id].isolated = true;
        topology.cpus[id].allowed = false;
    }
    let cases = [
        (Intent::Spread, vec![1, 8]),
        (Intent::Node(1), vec![8, 9]),
        (Intent::NearNic("eth1".into()), vec![8, 9]),
        (Intent::Isolated, vec![6, 7]),
        (Intent::Cpus(vec![22, 3, 4]), vec![22, 3]),
    ];
    for (intent, expected) in cases {
        assert_eq!(plan_cpus(&topology, &create_request(2, intent)), expected);
    }
}

#[test]
fn planner_prefers_fast_low_jitter_nearby_unused_cores_and_uses_siblings_last() {
    let mut topology = create_two_socket_topology();
    let request = Request { taken: vec![1], ..create_request(2, Intent::Pack) };
    assert_eq!(plan_cpus(&topology, &request), [2, 3]);
    let jitter = (0..32).map(|id| (id, if id % 16 == 13 { 1e-6 } else { 1e-2 })).collect();
    assert_eq!(plan_cpus(&topology, &Request { jitter, ..create_request(1, Intent::Pack) }), [13]);
    // The latency matrix, in which odd CPUs are close to each other, overrides the topology.
    let latency_ns =
        (0..32).map(|a| (0..a).map(|b| Some(if a % 2 == 1 && b % 2 == 1 { 20.0 } else { 90.0 })).collect()).collect();
    assert_eq!(plan_cpus(&topology, &Request { latency_ns, ..create_request(4, Intent::Pack) }), [1, 3, 5, 7]);
    let cpus = plan_cpus(&topology, &Request { share_cores: true, ..create_request(18, Intent::Pack) });
    assert!(cpus[..16].iter().all(|&id| (1..=16).contains(&id)));
    for cpu in topology.cpus.iter_mut() {
        cpu.slow = cpu.id % 16 < 14;
    }
    assert_eq!(plan_cpus(&topology, &create_request(3, Intent::Pack)), [14, 15, 12]);
}

#[test]
fn unsatisfiable_request_reports_the_missing_resource() {
    let mut topology = create_two_socket_topology();
    topology.cpus[5].permitted = false;
    topology.offline = vec![40];
    let cases = [
        (create_request(17, Intent::Pack), "there are 16 free"),
        (create_request(usize::MAX, Intent::Spread), "there are 16 free"),
        (create_request(9, Intent::Node(0)), "8 free on node 0"),
        (create_request(1, Intent::Node(2)), "no node 2"),
        (create_request(1, Intent::NearNic("eth9".into())), "the cards are [\"eth1\"]"),
        (create_request(1, Intent::Isolated), "isolcpus"),
        (create_request(1, Intent::Cpus(vec![5])), "CPU 5: it is outside the cgroup's cpuset"),
        (create_request(1, Intent::Cpus(vec![40])), "CPU 40: it is offline"),
        (create_request(0, Intent::Pack), "at least one stripe"),
    ];
    for (request, expected_text) in cases {
        let error = topology.plan(&request).unwrap_err().to_string();
        assert!(error.contains(expected_text), "{error}");
    }
    let plan: Plan = topology.plan(&create_request(1, Intent::Node(1))).unwrap();
    topology.cpus[8].node = Some(0);
    assert!(plan.check(&topology).unwrap_err().to_string().contains("CPU 8: the plan has it on node 1"));
}

/// Writes each `(path, text)` under `root`. `CPU` and `NODE` in a path expand to their sysfs directories.
fn write_tree(root: &Path, files: &[(&str, &str)]) {
    for (path, text) in files {
        let path = root.join(path.replace("CPU", "sys/devices/system/cpu").replace("NODE", "sys/devices/system/node"));
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, text).unwrap();
    }
}

#[test]
fn sysfs_snapshot_is_read_with_legacy_file_names_and_its_cgroup() {
    let root = tempfile::tempdir().unwrap();
    assert!(Topology::from_sysfs(root.path()).unwrap_err().to_string().contains("holds `sys`"));
    write_tree(
        root.path(),
        &[
            ("CPU/cpu0/topology/thread_siblings", "00000000,00000005\n\0"),
            ("CPU/cpu0/topology/physical_package_id", "-1\n"),
            ("CPU/cpu0/cpu_capacity", "1024"),
            ("CPU/cpu0/cache/index2/level", "3"),
            ("CPU/cpu0/cache/index2/shared_cpu_map", "f"),
            ("CPU/cpu1/online", "0\n"),
            ("CPU/cpu2/cpu_capacity", "1024"),
            ("CPU/cpu3/cpu_capacity", "400"),
            ("CPU/cpu3/topology/physical_package_id", "36"),
            ("CPU/cpufreq/boost", "1"),
            ("CPU/isolated", "2\n"),
            ("CPU/nohz_full", "  (null)\n"),
            ("NODE/node4/cpulist", "0-3"),
            ("NODE/node4/distance", "10 80"),
            ("NODE/node250/cpumap", "0"),
            ("proc/self/cgroup", "0::/trading/books\n"),
            ("sys/fs/cgroup/trading/books/cpu.max", "max 100000"),
            ("sys/fs/cgroup/trading/cpu.max", "150000 100000"),
            ("sys/fs/cgroup/trading/cpuset.cpus.effective", "0-2"),
        ],
    );
    let topology = Topology::from_sysfs(root.path()).unwrap();
    let cpu_0 = Cpu { core: Some(0), l3: Some(0), node: Some(4), permitted: true, allowed: true, ..Cpu::default() };
    let cpu_2 = Cpu { id: 2, isolated: true, allowed: false, ..cpu_0 };
    let cpu_3 = Cpu {
        id: 3,
        core: None,
        package: Some(36),
        slow: true,
        speed_class: 1,
        permitted: false,
        allowed: false,
        ..cpu_0
    };
    assert_eq!(topology.distance(4, 250), Some(80));
    assert_eq!(topology.cpu_quota, Some(1.5));
    assert_eq!(topology.offline, vec![1]);
    assert_eq!(topology.cpus, vec![cpu_0, cpu_2, cpu_3]);
}

fn read_topology(files: &[(&str, &str)]) -> Topology {
    let root = tempfile::tempdir().unwrap();
    write_tree(root.path(), &[("CPU/online", "0-7")]);
    write_tree(root.path(), files);
    Topology::from_sysfs(root.path()).unwrap()
}

#[test]
fn cores_are_ranked_by_capacity_for_any_number_of_core_types() {
    let core_types = [("280", "0"); 3].into_iter().chain([("855", "1"); 4]).chain([("1024", "2")]);
    let files = Vec::from_iter(core_types.enumerate().flat_map(|(id, (capacity, package))| {
        let files = [
            ("cpu_capacity", capacity),
            ("topology/physical_package_id", package),
            ("cache/index3/level", "3"),
            ("cache/index3/shared_cpu_list", "0-7"),
        ];
        files.map(|(file, text)| (format!("CPU/cpu{id}/{file}"), text))
    }));
    let topology = read_topology(&Vec::from_iter(files.iter().map(|(file, text)| (file.as_str(), *text))));
    assert_eq!(Vec::from_iter(topology.cpus.iter().map(|cpu| cpu.speed_class)), [2, 2, 2, 1, 1, 1, 1, 0]);
    assert_eq!(plan_cpus(&topology, &create_request(2, Intent::Pack)), [7, 3]);
}

#[test]
fn cgroup_v1_is_resolved_relative_to_the_mount_root_and_with_noprefix() {
    let mounts = "30 20 0:25 /docker/c1 /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n\
                  31 20 0:26 / /dev/cpu\\040sets rw - cgroup none rw,cpuset,noprefix\n\
                  32 20 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n";
    let topology = read_topology(&[
        ("proc/self/mountinfo", mounts),
        ("proc/self/cgroup", "3:cpuset:/trading\n2:cpu,cpuacct:/docker/c1/books\n0::/\n"),
        ("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1"),
        ("sys/fs/cgroup/cpu,cpuacct/books/cpu.cfs_quota_us", "50000"),
        ("sys/fs/cgroup/cpu,cpuacct/books/cpu.cfs_period_us", "100000"),
        ("dev/cpu sets/trading/cpus", "2-3,5"),
    ]);
    assert_eq!(topology.cpu_quota, Some(0.5));
    assert_eq!(topology.cpus_where(|cpu| cpu.permitted), vec![2, 3, 5]);
}

#[test]
fn partial_measurements_cause_a_warning_and_do_not_favour_a_high_jitter_cpu() {
    let topology = create_two_socket_topology();
    let partial_matrix = vec![vec![], vec![Some(20.0)], vec![Some(20.0); 2]];
    for latency_ns in [Vec::new(), partial_matrix] {
        let has_matrix = !latency_ns.is_empty();
        let plan = topology
            .plan(&Request { jitter: [(1, 0.63)].into(), latency_ns, ..create_request(2, Intent::Pack) })
            .unwrap();
        assert_eq!(plan.stripes, [2, 3]);
        assert!(plan.to_string().contains("jitter covers only 1 of the 32"), "{plan}");
        assert_eq!(plan.to_string().contains("matrix covers only 3 of the 32"), has_matrix, "{plan}");
    }
}

#[test]
fn low_jitter_cores_are_used_before_high_jitter_cores() {
    let get_jitter = |id: usize| match id {
        0 => 1e-6,
        5 => 0.2,
        _ => 0.63,
    };
    let jitter = (0..32).map(|id| (id, get_jitter(id))).collect();
    let mut stripes = plan_cpus(&create_two_socket_topology(), &Request { jitter, ..create_request(2, Intent::Pack) });
    stripes.sort_unstable();
    assert_eq!(stripes, [0, 5]);
}

#[test]
fn plan_split_must_match_the_stripe_count() {
    let plan = create_two_socket_topology().plan(&Request { producers: 1, ..create_request(3, Intent::Pack) }).unwrap();
    assert!(plan.clone().split([2, 2]).unwrap_err().to_string().contains("3 stripes"));
    let parts = plan.split([1, 2]).unwrap().map(|part| (part.stripes, part.producers));
    assert_eq!(parts, [(vec![4], vec![7]), (vec![5, 6], vec![])]);
}

#[cfg(feature = "plan-file")]
mod files {
    use std::time::Duration;

    use striped_executor::Idle;

    use super::*;

    fn load_plan(contents: impl AsRef<[u8]>) -> Result<Plan, String> {
        let file = tempfile::NamedTempFile::with_suffix("plan.toml").unwrap();
        std::fs::write(&file, contents).unwrap();
        Plan::load(&file).map_err(|error| error.to_string())
    }

    #[test]
    fn plan_round_trips_in_every_encoding() {
        for idle in [Idle::Spin, Idle::Park, Idle::SpinThenPark(Duration::from_nanos(1500))] {
            let plan = Plan {
                idle: Some(idle),
                lane_bytes: Some(4096),
                ..create_two_socket_topology()
                    .plan(&Request { producers: 2, ..create_request(3, Intent::Spread) })
                    .unwrap()
            };
            let windows_text = format!("\u{feff}{}", plan.to_toml().replace('\n', "\r\n"));
            let utf16 = Vec::from_iter(windows_text.encode_utf16().flat_map(u16::to_le_bytes));
            for contents in [plan.to_toml().into_bytes(), windows_text.into_bytes(), utf16] {
                assert_eq!(load_plan(contents), Ok(plan.clone()));
            }
        }
    }

    #[test]
    fn original_format_1_file_still_loads() {
        let text = "format = 1\nstripes = [2, 3]\nproducers = [4]\nmonitor = 0\nspin_us = 20\nreasons = [\"r\"]\n\
        [[layout]]\ncpu = 2\nnode = 1\n";
        let plan = load_plan(text).unwrap();
        assert_eq!(plan.stripes, vec![2, 3]);
        assert_eq!(plan.idle, Some(Idle::SpinThenPark(Duration::from_micros(20))));
        assert_eq!(plan.layout[0].node, Some(1));
    }

    #[test]
    fn invalid_plan_file_reports_the_path_line_and_cause() {
        let cases = [
            ("stripes = [1]", "line 1: missing field `format`"),
            ("\nformat = 2\ncores = 1", "line 2: format 2"),
            ("format = 1\nstripes = []", "line 2: `stripes`"),
            ("format = 1\nstripes = [-1]", "line 2: invalid value"),
            ("format = 1\nstripes = [1]\nmoniter = 0", "line 3: unknown field `moniter`"),
            ("format = 1\nstripes = [1]\nspin_us = nan", "line 3: `spin_us`"),
        ];
        for (text, expected_text) in cases {
            assert!(
                load_plan(text).unwrap_err().contains(&format!("plan.toml, {expected_text}")),
                "{:?}",
                load_plan(text)
            );
        }
        assert!(load_plan(vec![b'#'; 5 << 20]).unwrap_err().contains("more than"));
    }

    #[test]
    fn builder_applies_a_plan_file_and_rejects_one_for_another_host() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cpu = core_affinity::get_core_ids().unwrap()[0].id;
        let build = |cpu: usize| {
            std::fs::write(&file, format!("format = 1\nstripes = [{cpu}]")).unwrap();
            crate::support::create_builder(3).plan_file(&file).build()
        };
        assert_eq!(build(cpu).unwrap().plan().stripes, [cpu]);
        let error = build(8000).unwrap_err().to_string();
        assert!(error.contains("CPU 8000"), "{error}");
        assert!(error.contains(file.path().to_str().unwrap()), "{error}");
    }
}
