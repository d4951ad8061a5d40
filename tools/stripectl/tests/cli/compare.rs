//! Tests that `compare` exits with 0 only if the candidate is shown to be no worse than the baseline.

use std::time::{Duration, UNIX_EPOCH};

use serde_json::json;
use striped_executor::IntervalLog;
use striped_executor::hdrhistogram::Histogram;

use super::logs::format_log;
use super::*;

/// Writes a run of 2,000 samples for each of `values`.
fn write_runs(directory: &TestDirectory, set_name: &str, values: &[u64]) {
    for (index, &value) in values.iter().enumerate() {
        directory.write_file(&format!("{set_name}/run-{index}/latency.hlog"), format_log("response", [value; 2]));
    }
}

#[track_caller]
fn assert_comparison(directory: &TestDirectory, arguments: &str, expected_status: i32, expected_text: &str) {
    let CommandResult { status, text } = directory.run_command(&format!("compare {arguments}"));
    assert!(status == expected_status && text.contains(expected_text), "{arguments}: {status}: {text}");
}

#[test]
fn higher_median_or_outlier_run_does_not_pass_regardless_of_spread() {
    let directory = TestDirectory::new();
    write_runs(&directory, "steady", &[1000; 20]);
    write_runs(&directory, "two-slow", &[1000, 1000, 1000, 900_000, 900_000]);
    // The spread excludes the lowest and highest 10% of the runs.
    write_runs(&directory, "one-slow", &[&[500; 19][..], &[900_000]].concat());
    write_runs(&directory, "noisy", &[700, 1000, 1500]);
    write_runs(&directory, "noisy-and-slower", &[700, 1200, 1500]);
    assert_comparison(&directory, "steady two-slow", 3, "can't tell");
    assert_comparison(&directory, "steady one-slow", 3, "can't tell");
    assert_comparison(&directory, "noisy noisy-and-slower", 3, "can't tell");
    assert_comparison(&directory, "noisy noisy-and-slower --tolerance 25", 0, "no difference");
    assert_comparison(&directory, "noisy-and-slower noisy", 0, "no worse");
    assert_comparison(&directory, "two-slow steady", 0, "no difference");
}

#[test]
fn undersampled_percentile_is_inconclusive_if_requested_or_higher() {
    let directory = TestDirectory::new();
    write_runs(&directory, "base", &[1000; 3]);
    let mut histogram = Histogram::new(3).unwrap();
    histogram.record_n(1000, 1999).unwrap();
    histogram.record(50_000_000).unwrap();
    let mut log = Vec::new();
    let tagged_histograms = [("response", &histogram)];
    IntervalLog::new(&mut log, UNIX_EPOCH).write(Duration::ZERO, Duration::from_secs(1), &tagged_histograms).unwrap();
    for index in 0..3 {
        directory.write_file(&format!("slow-tail/{index}.hlog"), &log);
    }
    assert_comparison(&directory, "base slow-tail --percentiles 50,99.99", 3, "too few samples");
    assert_comparison(&directory, "base slow-tail", 3, "p99.99");
    assert_comparison(&directory, "base base --percentiles 50,99.99", 3, "2000 samples are too few for p99.99");
    assert_comparison(&directory, "base base", 0, "B is no worse than A at p50, p90, p99.");
}

#[test]
fn warnings_and_sample_counts_are_reported_and_an_incomplete_candidate_does_not_pass() {
    let directory = TestDirectory::new();
    write_runs(&directory, "a", &[1000; 2]);
    write_runs(&directory, "b", &[1000; 2]);
    let mut summary = json!({
        "format": 1,
        "partial": false,
        "sent": 2000,
        "tags": { "response": { "count": 2000 } },
        "warnings": ["CPU 1 is shared"],
    });
    directory.write_file("b/run-1/summary.json", summary.to_string());
    assert_comparison(&directory, "a b", 0, "run-1/latency.hlog: CPU 1 is shared");
    assert_eq!(directory.run_json("compare a b")["samples"], json!([[2000, 2000], [2000, 2000]]));
    for (is_partial, sent_count) in [(true, 2000), (false, 2500)] {
        summary["partial"] = is_partial.into();
        summary["sent"] = sent_count.into();
        directory.write_file("b/run-1/summary.json", summary.to_string());
        assert_comparison(&directory, "a b", 3, "may be too low");
        // Missing tasks can only lower the latencies of the baseline, so the candidate still passes.
        assert_comparison(&directory, "b a", 0, "may be too low");
    }
    directory.write_file("b/run-1/summary.json", r#"{"format": 1.0, "partial": false, "sent": "2500", "tags": {}}"#);
    assert_comparison(&directory, "a b", 3, "may be too low");
    directory.write_file("b/run-1/summary.json", r#"{"format": 1, "par"#);
    assert_comparison(&directory, "a b", 3, "summary.json is not valid JSON");
    directory.write_file("short.hlog", format_log("response", [1000]));
    assert_comparison(&directory, "a short.hlog", 0, "from 1000 to 2000 samples");
}

#[test]
#[ignore = "needs STRIPED_TEST_DATA"]
fn neither_recorded_regression_passes_against_its_baseline() {
    let directory = TestDirectory::new();
    for set_name in ["baseline", "slow-tail", "two-slow-runs"] {
        for index in 0..5 {
            directory.copy_test_data(&format!("compare/{set_name}/{index}.hlog"), &format!("{set_name}/{index}.hlog"));
        }
    }
    assert_comparison(&directory, "baseline baseline", 0, "no worse");
    for arguments in ["slow-tail", "slow-tail --percentiles 50,99.99", "two-slow-runs"] {
        assert_comparison(&directory, &format!("baseline {arguments}"), 3, "not shown");
    }
}
