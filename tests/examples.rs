//! Runs the examples, which verify their own results. Tests that need public data are ignored by default; see
//! docs/testing.md.

mod run_example;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use run_example::run_example;

fn replay_capture(name: &str, capture: impl AsRef<[u8]>) -> (bool, String) {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    std::fs::write(&path, capture).unwrap();
    run_example("order_books", &[path.to_str().unwrap()])
}

#[test]
fn each_example_passes_its_own_checks() {
    let cases = [
        ("pipeline", "5000 orders sent"),
        ("replicator", "20000 changes replicated"),
        ("risk_service", "10000 decisions"),
        ("risk_limits", "as in the model"),
        ("stealing", "stolen"),
    ];
    for (example, expected_text) in cases {
        // ThreadSanitizer reports the lock-free reads of SQLite, which is not instrumented.
        if cfg!(striped_instrumented) && example == "replicator" {
            continue;
        }
        let (succeeded, output) = run_example(example, &[]);
        assert!(succeeded, "{example}: {output}");
        assert!(output.contains(expected_text), "{example}: {output}");
    }
}

#[test]
#[cfg_attr(
    striped_instrumented,
    ignore = "takes minutes when instrumented; the paced replay has 1,500 of these updates"
)]
fn every_checksum_of_the_generated_feed_matches() {
    let (succeeded, output) = run_example("order_books", &[]);
    assert!(succeeded, "{output}");
    assert!(output.contains("200000 of 200000 checksums match"), "{output}");
}

#[test]
#[cfg(unix)]
fn order_manager_runs_live_and_its_backtest_digest_is_the_same_in_every_process() {
    let backtests = [(); 2].map(|()| {
        let (succeeded, output) = run_example("order_manager", &[]);
        assert!(succeeded, "{output}");
        assert!(!output.contains("\n0 datagrams"), "{output}");
        // Placement warnings follow on standard error, and depend on what else the host is running.
        let lines = output.split_once("backtest").unwrap().1.lines();
        Vec::from_iter(lines.filter(|line| !line.starts_with("striped-executor:"))).join("\n")
    });
    assert!(["Filled", "OverLimit", "Refused", "TimedOut", "digest"].iter().all(|part| backtests[0].contains(part)));
    assert_eq!(backtests[0], backtests[1]);
}

/// The checksum is the CRC-32 of "1025" "50" "1020" "300": the remaining ask, then the bid.
const CAPTURE: &str = r#"wss://feed.example <-> 1.0
1.1: {"event":"heartbeat"}
1.2: [7,{"as":[["10.25","0.50","1.0"],["10.30","2.00","1.0"]],"bs":[["10.20","1.00","1.0"]]},"book-10","A/B"]
1.3: [7,{"a":[["10.30","0.00","1.2"]]},{"b":[["10.20","3.00","1.2","r"]],"c":"538169079"},"book-10","A/B"]
"#;

#[test]
fn capture_produces_the_same_books_in_every_encoding() {
    let encode_utf16 = |text: &str| Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    let text_from_snapshot = &CAPTURE[CAPTURE.find("1.2:").unwrap()..];
    let encodings = [
        CAPTURE.into(),
        CAPTURE.replace('\n', " \r\n\r\n").into(),
        format!("\u{feff}{text_from_snapshot}").into(),
        encode_utf16(&format!("\u{feff}{CAPTURE}")),
    ];
    for capture in encodings {
        let (succeeded, output) = replay_capture("saved.log", capture);
        assert!(succeeded, "{output}");
        assert!(output.starts_with("1 of 1 checksums match"), "{output}");
        assert!(output.contains("3.00 @ 10.20"), "{output}");
    }
}

#[test]
fn malformed_line_is_reported_with_its_line_number() {
    for (original, corrupted) in [
        (r#""A/B"]"#, r#""A/B""#),
        ("10.25", "ten"),
        ("1.2: [", "1.2 ["),
        (r#""as""#, r#""xs""#),
        ("0.50", "0.5000000000000000000001"),
    ] {
        let (succeeded, output) = replay_capture("malformed.log", CAPTURE.replacen(original, corrupted, 1));
        assert!(!succeeded, "{output}");
        assert!(output.contains("line 3"), "{output}");
    }
    assert!(!replay_capture("empty.log", "").0);
}

#[test]
fn paced_replay_follows_the_recorded_gaps_and_rejects_an_excessive_gap() {
    let replay_paced = |last_time: &str| {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("paced.log");
        std::fs::write(&path, CAPTURE.replace("1.3: ", last_time)).unwrap();
        let start = Instant::now();
        (run_example("order_books", &["--paced", path.to_str().unwrap()]), start.elapsed())
    };
    let ((succeeded, output), elapsed) = replay_paced("1.7: ");
    assert!(succeeded, "{elapsed:?}: {output}");
    assert!(output.starts_with("1 of 1"), "{elapsed:?}: {output}");
    assert!(elapsed >= Duration::from_millis(499), "{elapsed:?}: {output}");
    let ((succeeded, output), _) = replay_paced("1.0: ");
    assert!(succeeded, "a decreasing timestamp must be accepted: {output}");
    for invalid_time in ["1700: ", "1e999: "] {
        let ((succeeded, output), _) = replay_paced(invalid_time);
        assert!(!succeeded, "{output}");
        assert!(output.contains("line 4"), "{output}");
        assert!(output.contains("must be in seconds"), "{output}");
    }
    let (succeeded, output) = run_example("order_books", &["--paced"]);
    assert!(succeeded, "{output}");
    assert!(output.starts_with("1500 of 1500"), "{output}");
}

fn get_kraken_feed_path() -> PathBuf {
    Path::new(&std::env::var_os("STRIPED_TEST_DATA").expect("set STRIPED_TEST_DATA")).join("market/kraken-book.log")
}

#[test]
#[ignore = "needs STRIPED_TEST_DATA"]
fn every_checksum_of_a_real_feed_matches() {
    for option in ["--stripes=1", "--stripes=2", "--stripes=7", "--paced"] {
        let (succeeded, output) = run_example("order_books", &[option, get_kraken_feed_path().to_str().unwrap()]);
        assert!(succeeded, "{output}");
        assert!(output.starts_with("3044 of 3044 checksums match"), "{output}");
    }
}

#[test]
#[ignore = "needs STRIPED_TEST_DATA"]
fn a_real_feed_with_one_update_missing_fails() {
    let feed = std::fs::read_to_string(get_kraken_feed_path()).unwrap();
    let mut lines = Vec::from_iter(feed.lines());
    // An update that changes its book's checksum affects a level near the top of the book.
    let update_indices = Vec::from_iter((0..lines.len()).filter(|&index| lines[index].ends_with(r#""XMR/USD"]"#)));
    let get_checksum = |index: usize| lines[index].split(r#""c":"#).nth(1);
    let top_of_book_update =
        update_indices[50..].windows(2).find(|pair| get_checksum(pair[0]) != get_checksum(pair[1])).unwrap()[1];
    lines.remove(top_of_book_update);
    let (succeeded, output) = replay_capture("gap.log", lines.join("\n"));
    assert!(!succeeded, "{output}");
    assert!(output.contains(" of 3043 checksums match"), "{output}");
    assert!(output.contains("first mismatch at line"), "{output}");
}
