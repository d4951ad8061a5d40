//! Tests of `report` and `compare` on the logs and distributions that other programs write.

use std::io::Write;

use base64::prelude::*;
use flate2::Compression;
use flate2::write::{GzEncoder, ZlibEncoder};

use super::logs::format_log;
use super::*;

/// Returns a base64 histogram with two significant digits, in the V0 or V1 encoding. It has nine samples of 100, and
/// one sample in the bucket from 1,000 to 1,003.
fn encode_legacy_histogram(version: u8, count_bytes: usize) -> String {
    let mut counts = vec![0; 507 * count_bytes];
    counts[101 * count_bytes - 1] = 9;
    counts[507 * count_bytes - 1] = 1;
    let make_cookie = |kind: u32| (0x1c84_9300 | (count_bytes as u32) << 4 | kind).to_be_bytes();
    let precision_and_range = [&2_u32.to_be_bytes()[..], &1_u64.to_be_bytes(), &10_000_u64.to_be_bytes()].concat();
    let (outer_cookie, header) = match version {
        0 => (make_cookie(9), [&make_cookie(8)[..], &precision_and_range, &10_u64.to_be_bytes()].concat()),
        _ => (
            make_cookie(2),
            [
                &make_cookie(1)[..],
                &(counts.len() as u32).to_be_bytes(),
                &[0; 4],
                &precision_and_range,
                &1_f64.to_be_bytes(),
            ]
            .concat(),
        ),
    };
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(&[header, counts].concat()).unwrap();
    let compressed = encoder.finish().unwrap();
    BASE64_STANDARD.encode([&outer_cookie[..], &(compressed.len() as u32).to_be_bytes(), &compressed].concat())
}

#[test]
fn legacy_encodings_are_decoded_at_their_own_precision() {
    let directory = TestDirectory::new();
    for (version, count_bytes) in [(0, 8), (0, 4), (1, 2), (1, 8)] {
        directory.write_file("x.hlog", format!("0.0,1.0,0.001,{}\n", encode_legacy_histogram(version, count_bytes)));
        let decoded = &directory.run_json("report x.hlog")["tags"][""];
        assert_eq!([&decoded["count"], &decoded["percentiles"]["50"], &decoded["max"]], [10, 100, 1003], "V{version}");
    }
}

/// Returns the last cell of each row of a report's table, which is the maximum.
fn list_maximums(directory: &TestDirectory, arguments: &str) -> Vec<String> {
    let CommandResult { status, text } = directory.run_command(&format!("report {arguments}"));
    assert_eq!(status, 0, "{text}");
    let rows = text.lines().skip(1).take_while(|line| !line.is_empty());
    rows.map(|row| row.rsplit("  ").next().unwrap().to_owned()).collect()
}

/// Returns a distribution with no stated unit, whose maximum is `max`.
fn format_distribution(max: &str) -> String {
    format!("Value Percentile TotalCount 1/(1-Percentile)\n\n0.000 0.1 10 1.11\n{max} 1.0 100\n")
}

#[test]
fn unit_is_shown_only_if_the_option_or_the_file_specifies_it() {
    let directory = TestDirectory::new();
    let histogram = encode_legacy_histogram(1, 8);
    let unitless_log = format!("0.0,1.0,0.001,{histogram}\n");
    directory.write_file("micros.hlog", format!("0.0,1.0,1.003,{histogram}\n"));
    directory.write_file("unknown.hlog", &unitless_log);
    directory.write_file("jhiccup.hlog", format!("#[Logged with jHiccup version 2.0.6]\n{unitless_log}"));
    directory.write_file("nanos.hlog", format_log("a", [7]));
    directory.write_file("integer.hgrm", format_distribution("195.000"));
    directory.write_file("fraction.hgrm", format_distribution("0.025"));
    for (arguments, expected) in [
        ("micros.hlog", &["1.00 ms"][..]),
        ("unknown.hlog", &["1003"]),
        ("unknown.hlog --unit-ns 1M", &["1.00 s"]),
        ("jhiccup.hlog", &["1.00 µs"]),
        ("nanos.hlog", &["7 ns"]),
        ("nanos.hlog unknown.hlog --overlay", &["7 ns", "1003"]),
        ("nanos.hlog unknown.hlog --overlay --unit-ns 1k", &["7 ns", "1.00 ms"]),
        ("integer.hgrm", &["195"]),
        ("fraction.hgrm", &["0.0250"]),
        ("fraction.hgrm --unit-ns 1M", &["25.0 µs"]),
    ] {
        assert_eq!(list_maximums(&directory, arguments), expected, "{arguments}");
    }
    let report = directory.run_json("report fraction.hgrm --hgrm copy.hgrm");
    assert!(report["tags"][""]["max"] == 0.025 && report["tags"][""]["unit_ns"].is_null(), "{report}");
    assert!(report["warnings"][0].as_str().unwrap().contains("--unit-ns"), "{report}");
    assert_eq!(directory.run_json("report copy.hgrm")["tags"], report["tags"]);

    directory.run_json("report unknown.hlog fraction.hgrm --overlay --html page.html");
    let html = directory.read_file("page.html");
    assert!(html.contains("\n0.01\n") && !html.contains(" ns") && !html.contains("µs"), "{html}");
}

#[test]
fn values_with_and_without_a_unit_are_neither_merged_nor_compared() {
    let directory = TestDirectory::new();
    let log = format_log("a", [100, 100]);
    directory.write_file("nanos.hlog", &log);
    directory.write_file("micros.hlog", log.replace("nanoseconds", "microseconds"));
    directory.write_file("unknown.hlog", log.replace("#[Values are in nanoseconds]\n", ""));
    directory.write_file("fraction.hgrm", format_distribution("0.025"));
    directory.assert_error("report micros.hlog nanos.hlog", "--overlay");
    for files in ["nanos.hlog unknown.hlog", "unknown.hlog fraction.hgrm"] {
        directory.assert_error(&format!("report {files}"), "--unit-ns");
        directory.assert_error(&format!("compare {files}"), "--unit-ns");
    }
    assert_eq!(directory.run_command("compare nanos.hlog unknown.hlog --unit-ns 1").status, 0);
    assert_eq!(directory.run_command("compare nanos.hlog unknown.hlog --unit-ns 1k").status, 1);
    let CommandResult { status, text } = directory.run_command("compare unknown.hlog unknown.hlog");
    assert!(status == 0 && !text.contains("100 ns") && text.contains("assumed"), "{text}");
}

#[test]
fn written_distributions_state_their_unit_at_any_scale() {
    let directory = TestDirectory::new();
    directory.write_file("x.hlog", format_log("a", [2_000_000]));
    for scale in ["1", "250", "1k", "1M"] {
        directory.run_json(&format!("report x.hlog --hgrm {scale}.hgrm --scale {scale}"));
        assert_eq!(list_maximums(&directory, &format!("{scale}.hgrm --unit-ns 7")), ["2.00 ms"], "{scale}");
    }
}

#[test]
fn start_times_are_correct_with_millisecond_timestamps_and_end_times_in_the_length_column() {
    let directory = TestDirectory::new();
    let histogram = encode_legacy_histogram(1, 8);
    for (header, first_timestamp, units_per_second) in
        [("#[StartTime: 1700000000 (seconds since epoch)]\n", 1_700_000_000_000_u64, 1000), ("", 0, 1)]
    {
        let mut log = String::from(header);
        for index in 0..5 {
            let start_time = first_timestamp + index * units_per_second;
            let end_time = start_time + units_per_second;
            log += &format!("{start_time}.0,{end_time}.0,0.001,{histogram}\n");
        }
        directory.write_file("x.hlog", log);
        directory.run_json("report x.hlog --from 2 --csv x.csv");
        let csv = directory.read_file("x.csv");
        assert_eq!(
            Vec::from_iter(csv.lines().map(|row| row.split(',').nth(2).unwrap())),
            ["start_s", "2.000", "3.000", "4.000"]
        );
    }
}

#[test]
fn gzipped_log_is_read_from_a_file_or_standard_input() {
    let directory = TestDirectory::new();
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(format_log("a", [100, 200]).as_bytes()).unwrap();
    let compressed = encoder.finish().unwrap();
    directory.write_file("x.hlog.gz", &compressed);
    let output = directory
        .build_command("report - --json")
        .stdin(std::fs::File::open(directory.resolve_path("x.hlog.gz")).unwrap())
        .output();
    let report: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
    assert!(report["tags"]["a"]["count"] == 2000 && report["tags"] == directory.run_json("report .")["tags"]);
    directory.write_file("x.hlog.gz", &compressed[..compressed.len() - 20]);
    directory.assert_error("report x.hlog.gz", "cannot read x.hlog.gz");
}

#[test]
fn distribution_is_read_from_the_output_of_wrk2_and_of_report() {
    let directory = TestDirectory::new();
    let wrk2_output = concat!(
        "Running 30s test\n",
        "  Latency Distribution (HdrHistogram - Recorded Latency)\n",
        " 50.000%    2.00ms\n\n",
        "  Detailed Percentile spectrum:\n",
        "       Value   Percentile   TotalCount 1/(1-Percentile)\n\n",
        "       0.500     0.000000            1         1.00\n",
        "       2.000     0.500000           50         2.00\n",
        "       6.000     1.000000           99   2097152.00\n",
        "      12.500     1.000000          100          inf\n",
        "#[Mean    =        3.000, StdDeviation   =        1.000]\n",
        "Requests/sec:   3.33\n",
    );
    for text in [wrk2_output.to_owned(), wrk2_output.replace('.', ",").replace('\n', "\r\n")] {
        directory.write_file("wrk.txt", text);
        let table = directory.run_command("report wrk.txt --percentiles 50,99 --unit-ns 1k").text;
        assert!(table.contains("100  2.00 ms  6.00 ms  12.5 ms") && !table.contains("assumed to be"), "{table}");
    }
    directory.write_file("wrk.txt", wrk2_output.split("      12.500").next().unwrap());
    directory.assert_error("report wrk.txt", "truncated");

    directory.write_file("x.hlog", format_log("a", [100, 5000, 3_000_000]));
    let log_report = directory.run_json("report x.hlog --hgrm x.hgrm");
    assert_eq!(directory.run_json("report x.hgrm")["tags"][""]["percentiles"], log_report["tags"]["a"]["percentiles"]);
    directory.assert_error("report --html x.hgrm x.hlog", "would be overwritten");
}

#[test]
#[ignore = "needs STRIPED_TEST_DATA"]
fn public_logs_match_their_reference_values() {
    let directory = TestDirectory::new();
    let run_report = |name: &str, options: &str| {
        directory.copy_test_data(&format!("hlog/{name}.hlog"), "x.hlog");
        directory.run_json(&format!("report x.hlog{options}"))["tags"]
            .as_object()
            .unwrap()
            .values()
            .next()
            .unwrap()
            .clone()
    };
    let v2_report = run_report("jHiccup-2.0.7S.logV2", "");
    assert_eq!(
        [&v2_report["intervals"], &v2_report["count"], &v2_report["percentiles"]["50"], &v2_report["max"]],
        [62, 48761, 344_063, 1_803_550_719]
    );
    let v1_report = run_report("jHiccup-2.0.6.logV1", "");
    assert_eq!([&v1_report["intervals"], &v1_report["count"]], [88, 65964]);
    let micros_report = run_report("micros", "");
    assert!(
        micros_report["count"] == 3000 && micros_report["max"] == 6079 && micros_report["unit_ns"] == 1000.0,
        "{micros_report}"
    );
    for (name, range, expected_intervals) in [
        ("jHiccup-2.0.7S.logV2", " --from 5 --to 20", 15),
        ("go-millis", "", 10),
        ("go-millis", " --from 2", 8),
        ("end-times", " --to 60", 60),
    ] {
        assert_eq!(run_report(name, range)["intervals"], expected_intervals, "{name}{range}");
    }
}
