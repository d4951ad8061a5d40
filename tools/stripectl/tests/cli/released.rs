//! Backward compatibility: files written by a release must be readable by every later release. `tests/released` has a
//! directory of sample files for each release.

use super::*;

#[test]
fn files_of_every_release_are_read_without_loss() {
    for entry in std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released")).unwrap() {
        let directory = TestDirectory::new();
        let release_directory = entry.unwrap().path();
        for file in
            ["plan.toml", "c2c.csv", "jitter.json", "bench/latency.hlog", "bench/response.hgrm", "bench/summary.json"]
        {
            directory.write_file(file, std::fs::read(release_directory.join(file)).unwrap());
        }
        let plan = striped_executor::placement::Plan::load(directory.resolve_path("plan.toml")).unwrap();
        assert_eq!(plan.to_toml(), directory.read_file("plan.toml"));
        directory.write_file("host/sys/devices/system/cpu/online", "0-1");
        let plan_text = directory.run_command("plan --sysfs host --jitter jitter.json --c2c c2c.csv").text;
        assert!(
            plan_text.contains("measured latencies")
                && plan_text.contains("jitter")
                && !plan_text.contains("covers only")
        );

        let summary = directory.read_file("bench/summary.json");
        let report = directory.run_json("report bench");
        let expected: Value = serde_json::from_str(&summary).unwrap();
        for tag in ["response", "wait", "run"] {
            for field in ["count", "max", "percentiles"] {
                assert_eq!(report["tags"][tag][field], expected["tags"][tag][field], "{tag}");
            }
        }
        for option in ["", " --unit-ns 1k"] {
            let distribution = &directory.run_json(&format!("report bench/response.hgrm{option}"))["tags"][""];
            assert_eq!(distribution["max"], expected["tags"]["response"]["max"], "{option}");
            assert_eq!(distribution["unit_ns"], 1.0, "{option}");
        }

        directory.write_file("other/latency.hlog", directory.read_file("bench/latency.hlog"));
        directory.write_file("other/summary.json", summary.replace("Uniform(1024)", "Single"));
        let differences = &directory.run_json("compare bench other")["differences"];
        assert_eq!(*differences, serde_json::json!([["keys", "1024, equally likely", "one"]]));
    }
}
