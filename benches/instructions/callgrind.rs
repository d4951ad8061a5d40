//! Runs a program under callgrind, and lets that program choose which of its instructions are counted.
#![allow(unsafe_code)]

use std::path::Path;
use std::process::Command;

use anyhow::{Context, ensure};

/// `VG_USERREQ__TOGGLE_COLLECT` in valgrind's `callgrind.h`.
const TOGGLE_COLLECT: u64 = u32::from_be_bytes([b'C', b'T', 0, 2]) as u64;
/// `VG_USERREQ__START_INSTRUMENTATION` and `VG_USERREQ__STOP_INSTRUMENTATION`.
const START_INSTRUMENTATION: u64 = TOGGLE_COLLECT + 2;
const STOP_INSTRUMENTATION: u64 = TOGGLE_COLLECT + 3;
const TIMEOUT_SECONDS: &str = "120";

/// What callgrind counts.
#[derive(Clone, Copy)]
pub enum Event {
    Instruction,
    /// A read or a write that misses a simulated cache with lines of this many bytes.
    DataMiss {
        line_bytes: usize,
    },
}

/// Outside valgrind it has no effect.
#[inline(always)]
fn send_request(code: u64) {
    let request = [code, 0, 0, 0, 0, 0];
    // SAFETY: this is the client request sequence of `valgrind.h`. The rotations of `rdi` add up to 128 bits, and so
    // leave it unchanged. Valgrind reads the six words at `rax` and writes `rdx`.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") request.as_ptr(), inout("rdx") 0_u64 => _, options(nostack)
        );
    }
}

/// Starts or stops counting the calling thread's events.
#[inline(always)]
pub fn toggle_collection() {
    send_request(TOGGLE_COLLECT);
}

/// Empties the simulated caches.
#[inline(always)]
pub fn evict_caches() {
    send_request(STOP_INSTRUMENTATION);
    send_request(START_INSTRUMENTATION);
}

/// Returns the number of times that `event` occurs in `program` between its calls of [`toggle_collection`].
pub fn count_events(event: Event, program: &Path, arguments: &[&str]) -> anyhow::Result<u64> {
    // Valgrind runs one thread at a time. Without `--fair-sched`, a polling stripe can starve the producer.
    let mut command = Command::new("timeout");
    command
        .args([TIMEOUT_SECONDS, "valgrind", "--quiet", "--tool=callgrind", "--collect-atstart=no", "--fair-sched=yes"])
        .arg("--callgrind-out-file=/dev/stdout");
    let event_names: &[&str] = match event {
        Event::Instruction => &["Ir"],
        Event::DataMiss { line_bytes } => {
            command.arg("--cache-sim=yes");
            command.args(["I1", "D1", "LL"].map(|cache| format!("--{cache}={},8,{line_bytes}", 512 * line_bytes)));
            &["D1mr", "D1mw"]
        }
    };
    let output = command.arg(program).args(arguments).output().context("cannot start `timeout`")?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.code() != Some(124), "valgrind timed out after {TIMEOUT_SECONDS} s\n{stderr}");
    ensure!(output.status.success(), "valgrind failed ({})\n{stderr}", output.status);

    let profile = String::from_utf8_lossy(&output.stdout);
    let split_line = |prefix: &str| {
        let fields = profile.lines().find_map(|line| line.strip_prefix(prefix));
        fields.map(str::split_whitespace).with_context(|| format!("the profile has no line `{prefix}`"))
    };
    let mut event_count = 0;
    for (name, total) in split_line("events:")?.zip(split_line("totals:")?) {
        if event_names.contains(&name) {
            event_count += total.parse::<u64>()?;
        }
    }
    ensure!(event_count > 0, "callgrind counted none of the events {event_names:?}");
    Ok(event_count)
}
