//! Tests of `stripectl top`.

#![cfg(target_os = "linux")]

use std::io::{Read, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use striped_executor::{Executor, label};

use super::*;

/// The environment variable that makes the test call [`run_monitored_process`].
const CHILD_PROCESS_VARIABLE: &str = "STRIPECTL_TEST_CHILD";
const POLL_INTERVAL: Duration = Duration::from_millis(50);
const STATE_TIMEOUT: Duration = Duration::from_secs(120);

/// The body of the child process that `top` monitors. It is idle until it reads a byte from standard input, and then
/// blocks a stripe until that input is closed.
fn run_monitored_process() {
    let executor = Executor::builder().name("books").stripes(2).publish().build().unwrap();
    for index in 0..5000 {
        let key = if index % 2 == 0 { "hot\x1b[2J".into() } else { index.to_string() };
        executor.execute(key, |()| ()).unwrap();
    }
    let slow_task = |(): &mut ()| {
        label("slow\x07");
        std::thread::sleep(Duration::from_millis(500));
    };
    executor.execute(0, slow_task).unwrap();
    wait_for_input();
    executor.execute(0, |()| wait_for_input()).unwrap();
}

fn wait_for_input() {
    let _ = std::io::stdin().read(&mut [0]);
}

/// Polls `top_command` until a stripe is over 90% busy, and returns that JSON output.
fn wait_for_busy_stripe(directory: &TestDirectory, top_command: &str) -> Value {
    const MAX_POLLS: usize = 2000;
    for _ in 0..MAX_POLLS {
        std::thread::sleep(POLL_INTERVAL);
        let process = directory.run_json(top_command);
        let stripes = process["executors"][0]["stripes"].as_array().unwrap();
        if stripes.iter().any(|stripe| stripe["busy"].as_f64() > Some(0.9)) {
            return process;
        }
    }
    panic!("no stripe is busy after {MAX_POLLS} polls");
}

#[test]
fn top_escapes_hot_keys_and_task_kinds_and_reports_each_process_state() {
    if std::env::var_os(CHILD_PROCESS_VARIABLE).is_some() {
        return run_monitored_process();
    }
    let directory = TestDirectory::new();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", std::thread::current().name().unwrap()]).env(CHILD_PROCESS_VARIABLE, "1");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let top_command = format!("top {} --once", child.id());
    let start_time = Instant::now();
    let wait_for_state = |expected_state: &str| {
        let expected_text = format!(r#""state": "{expected_state}""#);
        while !directory.run_command(&format!("{top_command} --json")).text.contains(&expected_text) {
            assert!(start_time.elapsed() < STATE_TIMEOUT, "timed out waiting for the state {expected_state}");
            std::thread::sleep(POLL_INTERVAL);
        }
    };
    wait_for_state("idle");
    let executor = &directory.run_json(&top_command)["executors"][0];
    assert_eq!(executor["hot_keys"][0]["key"], "hot\x1b[2J", "{executor}");
    assert_eq!(executor["kinds"][0]["name"], "slow\x07", "{executor}");
    let CommandResult { status, text } = directory.run_command(&top_command);
    assert_eq!(status, 0, "{text}");
    assert!(text.contains(r"hot\u{1b}[2J") && text.contains(r"slow\u{7}") && text.contains("stripe 1"), "{text}");

    child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    assert_eq!(wait_for_busy_stripe(&directory, &top_command)["state"], "running");

    send_signal(child.id(), "STOP");
    wait_for_state("stopped");
    assert_eq!(directory.run_command(&top_command).status, 1);
    child.kill().unwrap();
    wait_for_state("dead");
    child.wait().unwrap();
    directory.assert_error(&top_command, "no live process");
    directory.assert_error(&format!("top {}", std::process::id()), "publishes no executor");
}
