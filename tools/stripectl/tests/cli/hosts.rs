//! Tests of `topology`, `doctor`, `jitter`, `c2c` and `plan`.

use std::collections::BTreeSet;

use super::*;

/// Writes a mock sysfs under `host`, with 16 cores per node and two CPUs per core.
fn create_mock_host(directory: &TestDirectory, cpu_count: usize) {
    for cpu in 0..cpu_count {
        let write_cpu_file = |name: &str, text: String| {
            directory.write_file(&format!("host/sys/devices/system/cpu/cpu{cpu}/{name}"), text)
        };
        write_cpu_file("topology/core_cpus_list", format!("{}-{}", cpu & !1, cpu | 1));
        write_cpu_file("cpufreq/scaling_governor", "powersave".into());
        directory.write_file(
            &format!("host/sys/devices/system/node/node{}/cpulist", cpu / 32),
            format!("{}-{}", cpu & !31, cpu | 31),
        );
    }
}

#[test]
fn topology_and_plan_read_a_recorded_host() {
    let directory = TestDirectory::new();
    create_mock_host(&directory, 64);
    directory.write_file("host/sys/class/net/<b>&/device/numa_node", "1");
    let cpu = &directory.run_json("topology --sysfs host --svg host.svg")["cpus"][35];
    assert_eq!(
        format!("{} {} {} {} {}", cpu["id"], cpu["core"], cpu["l3"], cpu["node"], cpu["package"]),
        "35 34 null 1 null"
    );
    assert!(directory.read_file("host.svg").contains("&lt;b&gt;&amp;"));
    let plan = directory.run_json("plan --sysfs host --stripes 2 --producers 1 --nic <b>& --out plan.toml");
    assert_eq!(parse_integers(&plan["stripes"]), [32, 34]);
    assert_eq!(parse_integers(&plan["producers"]), [36]);
    assert_eq!(plan["monitor"], 0);
    assert!(directory.read_file("plan.toml").starts_with("format = 1\nstripes = [32, 34]"));
    directory.assert_error("plan --sysfs host --stripes 33", "there are 32 free");
    directory.assert_error("topology --sysfs nowhere", "holds `sys`");
}

/// Returns the finding of `check` in `report`, the JSON output of `doctor`.
fn get_finding<'a>(report: &'a Value, check: &str) -> &'a Value {
    report["findings"].as_array().unwrap().iter().find(|finding| finding["check"] == check).unwrap()
}

#[test]
fn doctor_reports_ok_warn_and_unknown_statuses() {
    let directory = TestDirectory::new();
    create_mock_host(&directory, 32);
    directory.write_file("host/sys/devices/system/cpu/isolated", "4-5");
    directory.write_file("host/proc/cmdline", "isolcpus=4-5 rcu_nocbs=4-N");
    directory.write_file("host/proc/irq/9/smp_affinity_list", "0-4");
    let report = directory.run_json("doctor --sysfs host --cpus 4");
    let expected_statuses = [
        ("isolcpus", "ok"),
        ("rcu_nocbs", "ok"),
        ("SMT", "ok"),
        ("nohz_full", "warn"),
        ("governor", "warn"),
        ("interrupts", "warn"),
    ];
    let unknown_checks = [
        "other threads",
        "idle states",
        "transparent huge pages",
        "NUMA balancing",
        "clocksource",
        "cgroup quota",
        "real-time throttling",
        "virtualisation",
    ];
    for (check, status) in expected_statuses.into_iter().chain(unknown_checks.map(|check| (check, "unknown"))) {
        assert_eq!(get_finding(&report, check)["status"], status, "{check}");
    }
    assert!(get_finding(&report, "nohz_full")["fix"].as_str().unwrap().contains("nohz_full=4"));

    directory.write_file("host/proc/sys/kernel/sched_rt_period_us", "1000000");
    for (runtime, status) in [("950000", "warn"), ("1000000", "ok"), ("-1", "ok")] {
        directory.write_file("host/proc/sys/kernel/sched_rt_runtime_us", runtime);
        let report = directory.run_json("doctor --sysfs host --cpus 4");
        assert_eq!(get_finding(&report, "real-time throttling")["status"], status);
    }
}

#[test]
fn doctor_warning_is_cleared_by_its_fix() {
    let directory = TestDirectory::new();
    create_mock_host(&directory, 32);
    let write_host_file = |file: &str, text: &str| {
        directory.write_file(&format!("host/{}", file.replace("CPU", "sys/devices/system/cpu")), text)
    };
    let format_kernel_thread_stat = |name: &str| format!("2 ({name}) S 0 0 0 0 -1 2097152{}", " 0".repeat(40));
    write_host_file("CPU/isolated", "4");
    write_host_file("proc/sys/kernel/osrelease", "6.12.0-1-amd64");
    write_host_file("proc/sys/kernel/sched_rt_runtime_us", "-1");
    write_host_file("CPU/cpu4/cpuidle/state1/latency", "200");
    write_host_file("CPU/cpu4/cpuidle/state1/name", "C6");
    write_host_file("proc/irq/30/smp_affinity_list", "4");
    let managed_irq_path = directory.resolve_path("host/proc/irq/30/smp_affinity_list");
    let mut permissions = managed_irq_path.metadata().unwrap().permissions();
    permissions.set_readonly(true);
    std::fs::set_permissions(managed_irq_path, permissions).unwrap();
    write_host_file("sys/kernel/mm/transparent_hugepage/enabled", "always [madvise] never");
    write_host_file("sys/kernel/mm/transparent_hugepage/hugepages-64kB/enabled", "[always] inherit madvise never");
    // The command line requests RCU offloading, but this kernel has no offload threads.
    write_host_file("proc/cmdline", "isolcpus=4 rcu_nocbs=4");
    write_host_file("proc/2/task/2/stat", &format_kernel_thread_stat("kthreadd"));
    write_host_file("proc/9/task/9/stat", &format!("9 (cron) S 0 0 0 0 -1 0{}", " 4".repeat(40)));
    for (check, file, fixed_contents) in [
        ("real-time throttling", "sys/kernel/debug/sched/fair_server/cpu4/runtime", "0"),
        ("transparent huge pages", "sys/kernel/mm/transparent_hugepage/hugepages-64kB/enabled", "[madvise]"),
        ("idle states", "dev/cpu_dma_latency", "\0\0\0\0"),
        ("interrupts", "proc/cmdline", "isolcpus=managed_irq,domain,4"),
        ("rcu_nocbs", "proc/3/task/3/stat", &format_kernel_thread_stat("rcuop/4")),
        ("other threads", "proc/9/task/9/status", "Cpus_allowed_list:\t0-3"),
    ] {
        let run_check = || get_finding(&directory.run_json("doctor --sysfs host --cpus 4"), check)["status"].clone();
        assert_eq!(run_check(), "warn", "{check}");
        write_host_file(file, fixed_contents);
        assert_eq!(run_check(), "ok", "{check}");
    }
    std::fs::remove_file(directory.resolve_path("host/proc/irq/30/smp_affinity_list")).unwrap();
    write_host_file("proc/irq/30/smp_affinity_list", "4");
    assert!(
        directory.run_command("doctor --sysfs host --cpus 4").text.contains("unknown interrupts"),
        "the status must be unknown on a kernel that does not mark managed IRQs"
    );
}

#[cfg(target_os = "linux")]
#[test]
fn large_matrix_is_read_within_a_memory_limit() {
    let directory = TestDirectory::new();
    directory.write_file(
        "matrix.csv",
        String::from_iter((0..2000).map(|cpu| format!("{},\n", vec!["9"; cpu].join(",")))).replace("9,\n", "9\n"),
    );
    // Converting the matrix to a `serde_json::Value` would take another 144 MB, and exceed this limit.
    let shell_script = "ulimit -v 130000; exec \"$0\" c2c --from matrix.csv";
    let output = Command::new("sh")
        .args(["-c", shell_script, env!("CARGO_BIN_EXE_stripectl")])
        .current_dir(&directory.temp_dir)
        .output()
        .unwrap();
    assert!(String::from_utf8_lossy(&output.stdout).contains("2000 CPUs"), "{output:?}");
}

#[cfg(target_os = "linux")]
#[test]
fn doctor_finds_the_stripe_threads_of_a_process() {
    let cpu = striped_executor::placement::Topology::of_this_host().unwrap().cpus_where(|cpu| cpu.allowed)[0];
    let _executor = striped_executor::Executor::builder().name("a-long-pool-name").cores([cpu]).build().unwrap();
    let report = TestDirectory::new().run_json(&format!("doctor --pid {}", std::process::id()));
    assert_eq!(report["stripes"][0]["name"], "a-long-pool-n-0");
    assert_eq!(parse_integers(&report["stripes"][0]["cpus"]), [cpu as u64]);
}

#[cfg(target_os = "linux")]
#[test]
fn plan_reads_the_output_of_jitter() {
    let directory = TestDirectory::new();
    let cpus = directory.run_json("jitter --duration 50ms --out jitter.json")["cpus"].as_array().unwrap().clone();
    assert!(cpus.iter().all(|cpu| (0.0..=1.0).contains(&cpu["stolen_share"].as_f64().unwrap())));
    assert!(directory.run_command("plan --jitter jitter.json").text.contains("less measured jitter"));
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "needs two CPUs"]
fn plan_reads_the_output_of_c2c() {
    let directory = TestDirectory::new();
    let cpus = striped_executor::placement::Topology::of_this_host().unwrap().cpus_where(|cpu| cpu.allowed);
    let [first, second, ..] = cpus[..] else { panic!("two CPUs are required, found {cpus:?}") };
    let latencies = directory.run_json(&format!("c2c --cpus {first},{second} --trips 2 --csv c2c.csv --svg c2c.svg"));
    assert!(latencies["min_ns"].as_f64().unwrap() > 0.0);
    assert!(directory.run_command("plan --c2c c2c.csv").text.contains("measured latencies"));
}

#[test]
fn matrix_csv_dialects_parse_identically_and_errors_include_the_line_number() {
    let directory = TestDirectory::new();
    let canonical_csv = ",,,\n10.5,,,\n80,81,,\n82,83,11,\n";
    let parse_matrix = |text: &str| {
        directory.write_file("matrix.csv", text);
        directory.run_json("c2c --from matrix.csv")
    };
    let expected = parse_matrix(canonical_csv);
    assert_eq!(expected["latency_ns"][3], serde_json::json!([82.0, 83.0, 11.0]));
    let dialects = [
        format!("\u{feff}{}", canonical_csv.replace('\n', "\r\n\r\n")),
        canonical_csv.replace(',', ";").replace('.', ","),
        canonical_csv.replace(',', "\t"),
        format!("{canonical_csv},,,\n"),
        canonical_csv.replace("\n82", "\n  \n82"),
        "10.5\n80, 81\n\"82\",83,11".into(),
    ];
    for text in &dialects {
        assert_eq!(parse_matrix(text), expected, "{text}");
    }
    for (text, expected_message) in [
        (canonical_csv.replace("81", "x"), "matrix.csv: line 3"),
        (format!("0,1,2,3\n{canonical_csv}"), "line 1"),
        (canonical_csv.replace("83", ""), "line 4"),
        (canonical_csv.replace("\n82", "\n,,,\n82"), "extra row"),
        (canonical_csv.replace("\n80", "\n,,,\n80"), "extra row"),
    ] {
        directory.write_file("matrix.csv", text);
        directory.assert_error("c2c --from matrix.csv", expected_message);
    }
}

#[test]
#[ignore = "needs STRIPED_TEST_DATA"]
fn every_recorded_machine_has_the_expected_counts_and_a_valid_plan() {
    let directory = TestDirectory::new();
    for archive in std::fs::read_dir(resolve_test_data_path("topology"))
        .unwrap()
        .flatten()
        .filter(|entry| entry.path().extension().is_some_and(|extension| extension == "bz2"))
    {
        assert!(
            Command::new("tar")
                .arg("xf")
                .arg(archive.path())
                .current_dir(&directory.temp_dir)
                .status()
                .unwrap()
                .success()
        );
    }
    let machines = [
        ("32intel64-2p8co2t+8ve", [2, 2, 16, 32]),
        ("memorysidecaches", [2, 4, 40, 80]),
        ("128arm-2pa2n8cluster4co", [2, 4, 128, 128]),
        ("256ppc-8n8s4t", [0, 8, 64, 256]),
        ("nvidiagpunumanodes", [2, 2, 8, 32]),
        ("16em64t-4s2c2t-offlines", [4, 1, 7, 12]),
        ("32amd64-4s2n4c-cgroup", [4, 8, 32, 32]),
        ("20em64t-hybrid-1p6c2t+2ca4co1t", [1, 1, 14, 20]),
        ("sysfs/server", [2, 4, 56, 112]),
        ("sysfs/4-socket-server-nosnc", [4, 4, 72, 144]),
    ];
    for (name, expected_counts) in machines {
        let cpus =
            directory.run_json(&format!("topology --sysfs {name} --svg host.svg"))["cpus"].as_array().unwrap().clone();
        let count_distinct =
            |cpus: &[Value], field: &str| BTreeSet::from_iter(cpus.iter().filter_map(|cpu| cpu[field].as_u64())).len();
        assert_eq!(
            ["package", "node", "core", "id"].map(|field| count_distinct(&cpus, field)),
            expected_counts,
            "{name}"
        );
        let plan = directory.run_json(&format!("plan --sysfs {name} --stripes 2 --producers 1"));
        let hot_cpu_ids = [parse_integers(&plan["stripes"]), parse_integers(&plan["producers"])].concat();
        let hot_cpus =
            Vec::from_iter(cpus.iter().filter(|cpu| hot_cpu_ids.contains(&cpu["id"].as_u64().unwrap())).cloned());
        assert!(
            count_distinct(&hot_cpus, "core") == 3
                && count_distinct(&hot_cpus, "node") == 1
                && !hot_cpu_ids.contains(&plan["monitor"].as_u64().unwrap()),
            "{name}: {plan}"
        );
        assert!(
            hot_cpus.iter().all(|cpu| cpu["allowed"] == true && cpu["slow"] == false && cpu["core"] != 0),
            "{name}: {plan}"
        );
        directory.run_json(&format!("doctor --sysfs {name}"));
    }
    directory.assert_error("plan --sysfs 16em64t-4s2ca2c-cpusetreorder --stripes 20", "[2-11,13]");
    directory.assert_error("plan --sysfs 32amd64-4s2n4c-cgroup --stripes 7", "[0-5]");
    assert_eq!(
        parse_integers(&directory.run_json("plan --sysfs sysfs/server --stripes 2 --isolated")["stripes"]),
        [4, 6]
    );

    // The nodes of this topology do not match the Ryzen's two dies. One die has CPUs 0-7 and 16-23, and the other has
    // the rest.
    directory.copy_test_data("core-to-core/ryzen-9-5950x.csv", "ryzen.csv");
    for stripe_count in 2..=8 {
        let plan =
            directory.run_json(&format!("plan --sysfs memorysidecaches --c2c ryzen.csv --stripes {stripe_count}"));
        assert_eq!(
            BTreeSet::from_iter(parse_integers(&plan["stripes"]).iter().map(|cpu| (cpu / 32, cpu / 8 % 2))).len(),
            1,
            "{plan}"
        );
    }
}
