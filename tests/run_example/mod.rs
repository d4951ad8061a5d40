//! Runs an example through Cargo, for the target set in the environment.

use std::process::{Command, Output};

pub fn create_example_command(example: &str, arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command
        .args(["run", "--quiet", "--package", "striped-executor", "--all-features"])
        // tools/instrumented.sh may use an older toolchain.
        .args(["--ignore-rust-version", "--example", example, "--"])
        .args(arguments)
        .env("RUST_BACKTRACE", "0");
    command
}

/// Returns whether `example` succeeded, and its output.
pub fn run_example(example: &str, arguments: &[&str]) -> (bool, String) {
    let Output { status, stdout, stderr } =
        create_example_command(example, arguments).output().expect("cannot start cargo");
    (status.success(), String::from_utf8([stdout, stderr].concat()).unwrap())
}
