//! End-to-end tests of the `stripectl` binary. Tests that require public data or other programs are ignored by default.

mod compare;
mod hosts;
mod lab;
mod logs;
mod outputs;
mod released;
mod third_party_logs;
mod top;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

/// A temporary working directory for `stripectl`. File names in its methods are relative to that directory.
struct TestDirectory {
    temp_dir: tempfile::TempDir,
}

struct CommandResult {
    status: i32,
    /// Standard output, followed by standard error.
    text: String,
}

impl TestDirectory {
    fn new() -> Self {
        Self { temp_dir: tempfile::tempdir().unwrap() }
    }

    fn resolve_path(&self, file_name: &str) -> PathBuf {
        self.temp_dir.path().join(file_name)
    }

    fn write_file(&self, file_name: &str, contents: impl AsRef<[u8]>) {
        let path = self.resolve_path(file_name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, contents).unwrap();
    }

    fn read_file(&self, file_name: &str) -> String {
        std::fs::read_to_string(self.resolve_path(file_name)).unwrap()
    }

    /// Returns a `stripectl` command with the space-separated `arguments`.
    fn build_command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_stripectl"));
        command.current_dir(&self.temp_dir).args(arguments.split(' '));
        command
    }

    fn run_command(&self, arguments: &str) -> CommandResult {
        let output = self.build_command(arguments).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        CommandResult { status: output.status.code().unwrap(), text }
    }

    /// Runs `stripectl` with `--json`, asserts that it reports no error, and parses its output.
    #[track_caller]
    fn run_json(&self, arguments: &str) -> Value {
        let output = self.build_command(&format!("{arguments} --json")).output().unwrap();
        assert_ne!(output.status.code(), Some(2), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// Asserts that `stripectl` exits with status 2, and that its output contains `expected_message`.
    #[track_caller]
    fn assert_error(&self, arguments: &str, expected_message: &str) {
        let CommandResult { status, text } = self.run_command(arguments);
        assert!(status == 2 && text.contains(expected_message), "{arguments}: {status}: {text}");
    }

    /// Copies `source_name`, which is relative to `STRIPED_TEST_DATA`, to `file_name`.
    fn copy_test_data(&self, source_name: &str, file_name: &str) {
        self.write_file(file_name, std::fs::read(resolve_test_data_path(source_name)).unwrap());
    }
}

fn resolve_test_data_path(name: &str) -> PathBuf {
    Path::new(&std::env::var_os("STRIPED_TEST_DATA").expect("STRIPED_TEST_DATA must be set")).join(name)
}

fn parse_integers(array: &Value) -> Vec<u64> {
    array.as_array().unwrap().iter().map(|number| number.as_u64().unwrap()).collect()
}

#[cfg(target_os = "linux")]
fn send_signal(pid: u32, signal_name: &str) {
    let status = Command::new("sh").args(["-c", &format!("kill -{signal_name} {pid}")]).status().unwrap();
    assert!(status.success(), "cannot send SIG{signal_name} to process {pid}");
}

#[test]
fn every_command_has_help_and_piped_output_has_no_colour_codes() {
    let directory = TestDirectory::new();
    for command in ["topology", "doctor", "jitter", "c2c", "plan", "bench", "report", "sweep", "compare", "tune"] {
        let CommandResult { status, text } = directory.run_command(&format!("{command} --help"));
        assert!(status == 0 && text.contains("--json"), "{text}");
    }
    assert!(!directory.run_command("doctor").text.contains('\x1b'));
}
