//! Tests of the rules by which an output option overwrites an existing file.

use super::logs::format_log;
use super::*;

const JITTER_JSON: &str = r#"{"cpus":[{"cpu":0,"stolen_share":0.1}]}"#;
const MATRIX_CSV: &str = ",\n25.0,\n";

fn create_inputs() -> TestDirectory {
    let directory = TestDirectory::new();
    directory.write_file("a.hdr", format_log("response", [100, 200]));
    directory.write_file("b.hdr", format_log("response", [100, 200]));
    directory.run_json("report a.hdr --hgrm distribution.txt");
    directory.write_file("arrivals.csv", "time_s\n0.1\n0.2\n");
    directory.write_file("jitter.json", JITTER_JSON);
    directory.write_file("c2c.csv", MATRIX_CSV);
    directory.write_file("host/sys/devices/system/cpu/online", "0-1");
    directory.run_json("plan --sysfs host --out plan.toml");
    directory
}

#[test]
fn no_output_option_overwrites_a_file_that_another_option_reads() {
    let directory = create_inputs();
    // Each command is paired with the file, if any, that has the format of its output option.
    for (command, same_format_file) in [
        ("report b.hdr --html", ""),
        ("report b.hdr --csv", ""),
        ("report b.hdr --hgrm", ""),
        ("compare b.hdr b.hdr --html", ""),
        ("sweep --html", ""),
        ("topology --svg", ""),
        ("c2c --svg", ""),
        ("c2c --csv", "c2c.csv"),
        ("jitter --out", "jitter.json"),
        ("plan --out", "plan.toml"),
        ("tune --out", "plan.toml"),
    ] {
        for file in ["a.hdr", "distribution.txt", "arrivals.csv", "jitter.json", "c2c.csv", "plan.toml"] {
            if file != same_format_file {
                let expected = directory.read_file(file);
                directory.assert_error(&format!("{command} {file}"), "would be overwritten");
                assert_eq!(directory.read_file(file), expected, "{command} {file}");
            }
        }
    }
}

#[test]
fn command_never_overwrites_its_own_input() {
    let directory = create_inputs();
    directory.write_file("run/latency.hlog", format_log("response", [100]));
    for command in [
        "report a.hdr --csv ./a.hdr",
        "report run --html run/latency.hlog",
        "compare a.hdr run --html run/latency.hlog",
        "c2c --from c2c.csv --csv c2c.csv",
        "plan --jitter jitter.json --out jitter.json",
        "tune --plan plan.toml --out plan.toml",
        "tune --trace arrivals.csv --out arrivals.csv",
        "sweep --plan plan.toml --html plan.toml",
    ] {
        directory.assert_error(&format!("{command} --force"), "is an input");
    }
    directory.assert_error("report a.hdr --csv new --html ./new", "two outputs");
    assert!(!directory.resolve_path("new").exists());
}

#[test]
fn previous_output_is_overwritten_and_other_files_require_force() {
    let directory = create_inputs();
    directory.write_file("page.html", "");
    for command in [
        "report a.hdr --html page.html --csv intervals.csv",
        "c2c --from c2c.csv --csv copy.csv --svg c2c.svg",
        "plan --sysfs host --out plan.toml",
        "jitter --duration 1ms --out jitter.json",
    ] {
        for _ in 0..2 {
            let CommandResult { status, text } = directory.run_command(command);
            assert_eq!(status, 0, "{command}: {text}");
        }
    }
    directory.run_json("report a.hdr --hgrm b.hdr --force");
    assert_eq!(directory.read_file("b.hdr"), directory.read_file("distribution.txt"));
}
