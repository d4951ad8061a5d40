//! Tests of `report` and `compare` on logs that this library writes.

use std::io::Write;
use std::time::{Duration, UNIX_EPOCH};

use base64::prelude::*;
use striped_executor::IntervalLog;
use striped_executor::hdrhistogram::Histogram;

use super::*;

/// Returns a log with a one-second interval for each of `values`. Each interval has 1,000 samples of its value.
pub fn format_log(tag: &str, values: impl IntoIterator<Item = u64>) -> String {
    let mut text = Vec::new();
    let mut log = IntervalLog::new(&mut text, UNIX_EPOCH + Duration::from_secs(1_800_000_000));
    for (second, value) in (0..).zip(values) {
        let mut histogram = Histogram::new(3).unwrap();
        histogram.record_n(value, 1000).unwrap();
        log.write(Duration::from_secs(second), Duration::from_secs(1), &[(tag, &histogram)]).unwrap();
    }
    String::from_utf8(text).unwrap()
}

#[test]
fn logs_are_merged_by_tag_and_filtered_by_time_regardless_of_bom_and_line_endings() {
    let directory = TestDirectory::new();
    let valid_log = format_log("a", [100, 200, 300, 400]);
    directory.write_file("other.hlog", format_log("b", [7]).replace("Tag=b,", "") + &format_log("a", [500]));
    for text in
        [valid_log.clone(), format!("\u{feff}{}", valid_log.replace('\n', "\r\n\r\n")), valid_log.trim_end().into()]
    {
        directory.write_file("x.hlog", text);
        let tags = &directory.run_json("report x.hlog other.hlog")["tags"];
        assert_eq!(
            [&tags["a"]["count"], &tags["a"]["percentiles"]["50"], &tags["a"]["max"], &tags[""]["max"]],
            [5000, 300, 500, 7]
        );
        let filtered = &directory.run_json("report x.hlog --from 1 --to 2")["tags"]["a"];
        assert_eq!([&filtered["count"], &filtered["max"]], [2000, 300]);
    }
}

#[test]
fn decoder_matches_the_hdrhistogram_crate_on_random_histograms() {
    let directory = TestDirectory::new();
    let mut random = fastrand::Rng::with_seed(9);
    for digits in [0, 1, 2, 3, 3, 4, 5] {
        let mut expected = Histogram::<u64>::new_with_bounds(1 << random.u32(..12), 1 << 62, digits).unwrap();
        for _ in 0..300 {
            let value = random.u64(..1 << 62) >> random.u32(..62);
            let count = random.u64(1..1 << 40);
            expected.record_n(value, count).unwrap();
        }
        let file = std::fs::File::create(directory.resolve_path("x.hlog")).unwrap();
        IntervalLog::new(file, UNIX_EPOCH).write(Duration::ZERO, Duration::from_secs(1), &[("t", &expected)]).unwrap();
        let decoded = &directory.run_json("report x.hlog --html x.html")["tags"]["t"];
        assert_eq!(
            [&decoded["count"], &decoded["max"], &decoded["percentiles"]["90"]],
            [expected.len(), expected.max(), expected.value_at_quantile(0.9)]
        );
    }
}

#[test]
fn truncated_last_line_is_skipped_and_a_malformed_line_is_reported_by_number() {
    let directory = TestDirectory::new();
    let valid_log = format_log("a", [100, 200, 300]);
    let last_line_offset = valid_log.trim_end().rfind('\n').unwrap() + 1;
    for length in (last_line_offset + 1..valid_log.len() - 9).step_by(4) {
        directory.write_file("x.hlog", &valid_log[..length]);
        let report = directory.run_json("report x.hlog");
        assert!(
            report["tags"]["a"]["count"] == 2000 && report["warnings"][0].as_str().unwrap().contains("truncated"),
            "{report}"
        );
    }
    for (malformed_log, expected_message) in [
        (valid_log.replacen("HISTF", "HIS!F", 1), "base64"),
        (valid_log.replacen("0.000,", "zero,", 1), "seconds"),
        (valid_log.replacen("HISTFA", "HISUFA", 1), "cookie"),
    ] {
        directory.write_file("x.hlog", malformed_log);
        directory.assert_error("report x.hlog", "x.hlog, line 6: ");
        directory.assert_error("report x.hlog", expected_message);
        assert_eq!(directory.run_json("report x.hlog --skip-damaged")["tags"]["a"]["count"], 2000);
    }
}

#[test]
fn input_that_exceeds_a_limit_is_rejected() {
    let directory = TestDirectory::new();
    let mut zlib_bomb =
        flate2::write::ZlibEncoder::new(vec![0x1c, 0x84, 0x93, 0x14, 0, 0, 0, 0], flate2::Compression::fast());
    zlib_bomb.write_all(&vec![0; 9 << 20]).unwrap();
    let many_tags = String::from_iter((0..300).map(|tag| format_log(&tag.to_string(), [1])));
    for (text, expected_message) in [
        (format!("0,1,1,{}\n", BASE64_STANDARD.encode(zlib_bomb.finish().unwrap())), "decompressed histogram exceeds"),
        ("9".repeat(9 << 20), "limit of 8 MiB"),
        (many_tags, "256 tags"),
        (String::new(), "no interval"),
    ] {
        directory.write_file("x.hlog", text);
        directory.assert_error("report x.hlog", expected_message);
    }
}

#[test]
fn tags_and_file_names_are_escaped() {
    let directory = TestDirectory::new();
    directory.write_file("<i>.hlog", format_log("<script>\x1b[2J&", [5, 6]));
    directory.assert_error("report <i>.hlog --html ./<i>.hlog", "would be overwritten");
    let table = directory.run_command("report <i>.hlog --html x.html").text;
    let html = directory.read_file("x.html");
    assert!(
        !table.contains('\x1b')
            && !html.contains("<script")
            && !html.contains("<i>")
            && html.matches("&lt;script&gt;").count() == 3,
        "{html}"
    );
}

#[test]
fn compare_fails_only_on_a_change_beyond_the_spread() {
    let directory = TestDirectory::new();
    for (set_name, medians) in
        [("base", [100, 110, 120]), ("same", [125, 108, 114]), ("slow", [200, 210, 190]), ("noisy", [105, 900, 2000])]
    {
        for median in medians {
            directory.write_file(&format!("{set_name}/run-{median}/latency.hlog"), format_log("response", [median; 3]));
        }
    }
    for (arguments, expected_status, expected_verdict) in [
        ("base same", 0, "no difference"),
        ("base slow", 1, "worse"),
        ("slow base", 0, "better"),
        ("base noisy", 3, "can't tell"),
        ("base/run-100 slow/run-200", 1, "worse"),
    ] {
        let CommandResult { status, text } = directory.run_command(&format!("compare {arguments}"));
        assert!(
            status == expected_status && text.contains(expected_verdict) && text.contains("too few samples"),
            "{arguments}: {text}"
        );
    }
    directory.write_file("single.hlog", format_log("response", [500]));
    let CommandResult { status, text } = directory.run_command("compare base single.hlog --html both.html");
    assert!(
        status == 3 && text.contains("spread is unknown") && directory.read_file("both.html").contains("A, run 3"),
        "{text}"
    );
    assert_eq!(directory.run_json("report base")["tags"]["response"]["count"], 9000);
    directory.assert_error("compare base nowhere", "cannot open nowhere");
}

#[test]
fn files_are_merged_or_overlaid_at_requested_percentiles_and_exported_as_csv() {
    let directory = TestDirectory::new();
    directory.write_file("a.hlog", format_log("=t", [100, 200]));
    directory.write_file("b.hlog", format_log("=t", [900]));
    assert!(directory.run_command("report a.hlog b.hlog").text.contains("2 files are merged"));
    let tags = &directory.run_json("report a.hlog b.hlog --overlay --percentiles p75,25 --csv x.csv")["tags"];
    assert_eq!(tags["a.hlog =t"]["percentiles"], serde_json::json!({ "25": 100, "75": 200 }));
    assert_eq!(tags["b.hlog =t"]["max"], 900);
    let rows =
        "file,tag,start_s,count,p25,p75,max\na.hlog,'=t,0.000,1000,100,100,100\na.hlog,'=t,1.000,1000,200,200,200\n";
    assert_eq!(directory.read_file("x.csv"), format!("{rows}b.hlog,'=t,0.000,1000,900,900,900\n"));
}

#[test]
#[ignore = "needs Java, and HdrHistogram's jar in HDRHISTOGRAM_JAR"]
fn reference_log_processor_reproduces_the_hgrm_files_of_bench() {
    let directory = TestDirectory::new();
    directory.run_json("bench --rate 50k --duration 700ms --out run");
    for tag in ["response", "wait", "run"] {
        let mut java = Command::new("java");
        java.current_dir(&directory.temp_dir).args([
            "-Duser.language=en",
            "-cp",
            &std::env::var("HDRHISTOGRAM_JAR").unwrap(),
            "org.HdrHistogram.HistogramLogProcessor",
        ]);
        let reference_output = String::from_utf8(
            java.args(["-i", "run/latency.hlog", "-tag", tag, "-outputValueUnitRatio", "1"]).output().unwrap().stdout,
        )
        .unwrap();
        // The reference output starts with comments, and its bucket count depends on how its histogram was resized.
        let list_comparable_lines = |text: &str| {
            Vec::from_iter(
                text.lines()
                    .skip_while(|line| !line.contains("Percentile"))
                    .filter(|line| !line.contains("Buckets") && !line.contains("Values are in"))
                    .map(str::to_owned),
            )
        };
        assert!(reference_output.contains("Total count    =        35000"), "{reference_output}");
        assert_eq!(
            list_comparable_lines(&directory.read_file(&format!("run/{tag}.hgrm"))),
            list_comparable_lines(&reference_output)
        );
    }
}
