//! Tests of `bench`, `sweep` and `tune`.

#![cfg(target_os = "linux")]

use std::process::Stdio;
use std::time::Duration;

use super::*;

const SHORT_RUN_OPTIONS: &str = "--duration 200ms --warm-up 20ms";

#[test]
fn bench_writes_its_files_identifies_a_stall_and_preserves_a_previous_run() {
    let directory = TestDirectory::new();
    let summary = directory.run_json("bench --rate 5k --duration 1s --stall 100ms --out run");
    let response = &summary["tags"]["response"];
    let slowest_tasks = summary["slowest"].to_string();
    assert!(response["count"] == 5000 && response["percentiles"]["99"].as_u64().unwrap() > 89_000_000, "{response}");
    assert!(
        slowest_tasks.contains("planted_stall") && summary["warnings"].to_string().contains("too few"),
        "{summary}"
    );
    let logged_tags = &directory.run_json("report run/latency.hlog")["tags"];
    assert_eq!(logged_tags.as_object().unwrap().len(), 4);
    assert_eq!(logged_tags["response"]["percentiles"], response["percentiles"]);
    assert_eq!(logged_tags["wait"]["count"], 5000);
    assert!(directory.read_file("run/report.html").contains("planted_stall"));
    assert!(directory.read_file("run/run.hgrm").contains("Total count    =         5000"));
    let trace = std::fs::read(directory.resolve_path("run/bench-worst.pftrace")).unwrap();
    assert!(String::from_utf8_lossy(&trace).contains("long itself"));

    assert!(directory.read_file("run/run.hgrm").ends_with("#[Values are in nanoseconds]\n"));
    directory.assert_error("bench --out run", "--force");
    directory.assert_error("bench --out run --force --lane-bytes 1", "`lane_bytes`");
    assert_eq!(serde_json::from_str::<Value>(&directory.read_file("run/summary.json")).unwrap()["sent"], 5000);
    directory.run_json(&format!(
        "bench --rate 1k {SHORT_RUN_OPTIONS} --out run --force --repeats 2 --stripes 3 --producers 2 \
         --keys zipf:50 --arrivals poisson"
    ));
    assert!(directory.resolve_path("run/run-2/report.html").exists());
    assert!(!directory.resolve_path("run/latency.hlog").exists());
}

#[test]
fn peers_receive_the_same_load() {
    let summary = TestDirectory::new().run_json(&format!(
        "bench --rate 2k {SHORT_RUN_OPTIONS} --against crossbeam,disruptor,rayon,tokio,rtrb --arrivals burst:10"
    ));
    let peers = summary["peers"].as_object().unwrap();
    let sample_counts = Vec::from_iter(peers.values().map(|peer| &peer["tags"]["response"]["count"]));
    assert_eq!(sample_counts, [400; 5]);
}

#[test]
fn overloaded_run_ends_early_and_is_reported() {
    let summary =
        TestDirectory::new().run_json("bench --rate 1M --cost 100us --lane-bytes 2048 --duration 200ms --stall 500ms");
    assert!(summary["tags"]["run"]["max"].as_u64() >= Some(500_000_000), "{summary}");
    assert!(summary["sent"].as_u64() > Some(0) && summary["tags"]["response"]["count"] == summary["sent"], "{summary}");
    assert!(summary["partial"] == true && summary["warnings"].to_string().contains("was overloaded"), "{summary}");
}

#[test]
fn overload_within_the_lane_capacity_is_reported() {
    let summary = TestDirectory::new().run_json(&format!("bench --rate 1k --cost 4ms {SHORT_RUN_OPTIONS}"));
    assert!(summary["achieved_rate"].as_f64() < Some(260.0) && summary["sent"] == 200, "{summary}");
    assert!(summary["warnings"].to_string().contains("was overloaded"), "{summary}");
}

#[test]
fn trace_rate_is_computed_from_the_replayed_prefix() {
    let directory = TestDirectory::new();
    directory.write_file("trace.txt", "0.0\n0.05\n0.1\n0.15\n1000.0\n");
    assert_eq!(
        directory.run_json(&format!("bench --trace trace.txt {SHORT_RUN_OPTIONS}"))["settings"]["load"]["rate"],
        20.0
    );
}

#[test]
fn trace_formats_are_parsed_and_invalid_traces_are_rejected() {
    let directory = TestDirectory::new();
    directory
        .write_file("trace.csv", "\u{feff}time,size\r\n1618678134.00,5\r\n\r\n1618678134.01,6\r\n1618678134.04,7\r\n");
    // The trace repeats with a period of 60 ms.
    assert_eq!(directory.run_json(&format!("bench --trace trace.csv {SHORT_RUN_OPTIONS}"))["sent"], 11);
    for (text, options) in [
        ("1618678134000,5\n1618678134010,6\n1618678134040,7\n", ""),
        ("1618678134000000000\n1618678134010000000\n1618678134040000000\n", ""),
        ("1;1618678134,00\n2;1618678134,01\n3;1618678134,04\n", ""),
        ("seq,pair,recv_time_us\n1,A,0\n2,B,10000\n3,A,40000\n", " --trace-keys pair"),
        ("pair\tat\nA\t0\nB\t20\nA\t80\n", " --trace-column at --trace-unit ms --trace-speed 2"),
        ("timeout_ms,timestamp\n5,1618678134000\n5,1618678134010\n5,1618678134040\n", ""),
        ("pair,time_ms\n\"XBT,CHF\",0\nETH,10\n\"XBT,CHF\",40\n", " --trace-keys pair"),
        ("connect 1\n1618678134.00: [1, 2]\n1618678134.01: {}\n1618678134.04: [3]\n", ""),
    ] {
        directory.write_file("trace.csv", text);
        let summary = directory.run_json(&format!("bench --trace trace.csv {SHORT_RUN_OPTIONS}{options}"));
        assert!(
            summary["sent"] == 11 && summary["warnings"].to_string().contains("the 3 arrivals span 40.0 ms"),
            "{text}{summary}"
        );
    }
    for (text, expected_message) in [
        ("34200000000000\n34200000000500\n", "--trace-unit"),
        ("0\n1500000\n", "--trace-unit"),
        ("3400000001,0.5,1618678134000\n3400000002,0.5,1618678134010\n", "columns 1 and 3"),
        ("09:30:00\n09:30:01\n", "time of day"),
        ("1\n3\n2\n", "line 3: the timestamp decreases"),
        ("0,5\n", "decimal comma"),
        ("1.2.3\n", "line 1"),
        ("4\n", "two different"),
    ] {
        directory.write_file("trace.csv", text);
        directory.assert_error("bench --trace trace.csv", expected_message);
    }
}

#[test]
fn interrupted_bench_writes_a_valid_partial_run() {
    let directory = TestDirectory::new();
    let mut command = directory.build_command("bench --rate 2k --duration 200s --warm-up 0s --out run");
    let mut child = command.stdout(Stdio::null()).spawn().unwrap();
    let has_sender_thread = || {
        std::fs::read_dir(format!("/proc/{}/task", child.id()))
            .unwrap()
            .flatten()
            .any(|task| std::fs::read_to_string(task.path().join("comm")).is_ok_and(|name| name == "sender0\n"))
    };
    let mut poll_count = 0;
    while !has_sender_thread() {
        assert!(poll_count < 10_000, "the sender thread has not started after {poll_count} polls");
        poll_count += 1;
        std::thread::sleep(Duration::from_millis(10));
    }
    std::thread::sleep(Duration::from_millis(300));
    send_signal(child.id(), "INT");
    assert!(child.wait().unwrap().success());

    let summary: Value = serde_json::from_str(&directory.read_file("run/summary.json")).unwrap();
    assert_eq!(summary["partial"], true);
    assert_eq!(directory.run_json("report run/latency.hlog")["tags"]["response"]["count"], summary["sent"]);
}

#[test]
fn sweep_reports_whether_any_rate_meets_the_goal() {
    let directory = TestDirectory::new();
    let CommandResult { status, text } =
        directory.run_command(&format!("sweep --rates 1k,2k --goal p95<1ns {SHORT_RUN_OPTIONS} --html sweep.html"));
    assert!(status == 1 && text.contains("No rate has p95 under 1ns"), "{text}");
    let html = directory.read_file("sweep.html");
    assert!(
        html.contains("\ngoal: p95 under 1ns\n") && html.contains("\np95\n"),
        "the chart must have lines for the goal and for p95"
    );
    // This load sends a single task at its start, so even a busy host sustains the rate.
    let CommandResult { status, text } =
        directory.run_command("sweep --rates 0.5 --goal p50<100s --duration 2s --warm-up 0s");
    assert!(status == 0 && text.contains("knee was not reached: p50 is still under 100s at 0.5 per second"), "{text}");
}

#[test]
fn tune_writes_a_plan_that_the_library_loads() {
    let directory = TestDirectory::new();
    let result = directory.run_json(
        "tune --rate 2k --duration 50ms --warm-up 10ms --repeats 2 --spins park,20us --lanes 4096 --out plan.toml",
    );
    let candidates = result["candidates"].as_array().unwrap();
    assert!(
        candidates.len() >= 2 && candidates.is_sorted_by_key(|candidate| candidate["response_ns"]["median"].as_f64()),
        "{result}"
    );
    let executor =
        striped_executor::Executor::builder().plan_file(directory.resolve_path("plan.toml")).build().unwrap();
    assert_eq!(executor.plan().stripes[0] as u64, parse_integers(&result["plan"]["stripes"])[0]);
    assert_eq!(executor.plan().lane_bytes, Some(4096));
}
