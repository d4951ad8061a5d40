//! `stripectl top`.

mod snapshots;

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use console::{Term, truncate_str};
use serde_json::Value;
use snapshots::{Process, ProcessState, read_process};

use crate::terminal::{
    Output, PrintFormat, Verdict, escape_controls, format_nanoseconds, format_quantity, format_table, make_row,
    style_error,
};

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);
/// A new executor publishes its first snapshot after one second.
const FIRST_SNAPSHOT_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_KIND_NAME_CHARS: usize = 45;

/// Show a running program's stripes, hot keys and slow task kinds, until Ctrl-C
///
/// The program must call `Builder::publish`. The exit status is 1 if its state is stopped, silent or dead.
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The program's process id
    pid: u32,
    /// Print once and exit; implied by --json, or if the output is not a terminal
    #[arg(long)]
    once: bool,
    /// The number of keys and of task kinds to show for each executor
    #[arg(long = "rows", value_name = "ROWS", default_value_t = 5)]
    max_rows: usize,
}

pub fn run_command(options: &Options, format: PrintFormat) -> anyhow::Result<Output> {
    let pid = options.pid;
    let start_time = Instant::now();
    let mut process = read_process(pid)?;
    while process.executors.is_empty() && process.state == ProcessState::Silent {
        if start_time.elapsed() > FIRST_SNAPSHOT_TIMEOUT {
            bail!("process {pid} publishes no executor; enable the `publish` feature and call `Builder::publish`");
        }
        std::thread::sleep(REFRESH_INTERVAL / 5);
        process = read_process(pid)?;
    }
    ensure!(process.state != ProcessState::Dead || format == PrintFormat::Json, "there is no live process {pid}");

    let terminal = Term::buffered_stdout();
    let is_interactive = !options.once && format == PrintFormat::Text && terminal.is_term();
    while is_interactive && process.state != ProcessState::Dead {
        let (height, width) = terminal.size();
        terminal.clear_screen()?;
        for line in format_screen(&process, options.max_rows, usize::from(height).saturating_sub(1)) {
            terminal.write_line(&truncate_str(&line, width.into(), "…"))?;
        }
        terminal.flush()?;
        std::thread::sleep(REFRESH_INTERVAL);
        process = read_process(pid)?;
    }
    let is_healthy = matches!(process.state, ProcessState::Running | ProcessState::Idle);
    let verdict = if is_healthy { Verdict::Pass } else { Verdict::Fail };
    Ok(Output { verdict, ..Output::new(format_process(&process, options.max_rows), &process)? })
}

/// Formats `process` with as many keys and task kinds, up to `max_rows`, as fit in `height` lines. If one of each does
/// not fit, the text is truncated, and its last line gives the number of omitted lines.
fn format_screen(process: &Process, max_rows: usize, height: usize) -> Vec<String> {
    let format_lines = |row_count| Vec::from_iter(format_process(process, row_count).lines().map(String::from));
    for row_count in (1..=max_rows.min(height)).rev() {
        let lines = format_lines(row_count);
        if lines.len() <= height {
            return lines;
        }
    }
    let mut lines = format_lines(max_rows.min(1));
    if lines.len() > height {
        let visible_count = height.saturating_sub(1);
        let omitted_count = lines.len() - visible_count;
        lines.truncate(visible_count);
        lines.push(format!("{omitted_count} more lines: enlarge the terminal, or pass --once"));
    }
    lines
}

fn format_process(Process { pid, state, executors }: &Process, max_rows: usize) -> String {
    let state_text = match state {
        ProcessState::Running => "running".into(),
        ProcessState::Idle => "idle: no task ran in the last second".into(),
        ProcessState::Stopped => style_error("stopped by a signal or a debugger: showing its last snapshot"),
        ProcessState::Silent => style_error("alive, but not publishing: showing its last snapshot, if any"),
        ProcessState::Dead => style_error("dead"),
    };
    let executor_text = String::from_iter(executors.iter().map(|executor| format_executor(executor, max_rows)));
    format!("process {pid} is {state_text}\n{executor_text}")
}

fn format_executor(executor: &Value, max_rows: usize) -> String {
    let mut text = String::from("\n");
    for alarm in get_array(&executor["alarms"]) {
        text += &format!("{} {}\n", style_error("alarm:"), format_string(alarm));
    }

    let name = format_string(&executor["name"]);
    let stripe_header = [&name, "CPU", "tasks/s", "backlog", "busy", "wait p50", "p99", "max", "run p50", "p99", "max"];
    let stripes = get_array(&executor["stripes"]).iter().enumerate();
    text += &format_section(&stripe_header, stripes.map(|(index, stripe)| make_stripe_row(index, stripe)));

    let key_rows = get_array(&executor["hot_keys"]).iter().take(max_rows).map(make_hot_key_row);
    text += &format_section(&["hot keys", "stripe", "tasks/s", "total"], key_rows);

    let mut kinds = Vec::from_iter(get_array(&executor["kinds"]));
    kinds.sort_by_key(|kind| std::cmp::Reverse(kind["run_ns"]["max"].as_u64()));
    let kind_rows = kinds.into_iter().take(max_rows).map(make_kind_row);
    text + &format_section(&["slow kinds, since the start", "count", "run p50", "p99", "max"], kind_rows)
}

/// Formats a table, or returns an empty string if `rows` is empty.
fn format_section(header: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = vec![make_row(header)];
    table.extend(rows);
    if table.len() == 1 { String::new() } else { format_table(&table) }
}

fn make_stripe_row(index: usize, stripe: &Value) -> Vec<String> {
    let mut row = vec![format!("stripe {index}")];
    row.extend(["cpu", "rate", "backlog"].map(|field| format_rounded(&stripe[field])));
    row.push(format_number(&stripe["busy"], |fraction| format!("{:.0}%", 100.0 * fraction)));
    row.extend(format_latencies(&stripe["wait_ns"]));
    row.extend(format_latencies(&stripe["run_ns"]));
    row
}

fn make_hot_key_row(hot_key: &Value) -> Vec<String> {
    let mut row = vec![format!("  {}", format_string(&hot_key["key"]))];
    row.extend(["stripe", "rate", "count"].map(|field| format_rounded(&hot_key[field])));
    row
}

fn make_kind_row(kind: &Value) -> Vec<String> {
    // A long name is truncated at the start, because the end of a type path is more specific.
    let name = format_string(&kind["name"]);
    let suffix_start = name.char_indices().rev().nth(MAX_KIND_NAME_CHARS - 1).map_or(0, |(offset, _)| offset);
    let ellipsis = if suffix_start > 0 { "…" } else { "" };
    let mut row = vec![format!("  {ellipsis}{}", &name[suffix_start..])];
    row.push(format_number(&kind["run_ns"]["count"], format_quantity));
    row.extend(format_latencies(&kind["run_ns"]));
    row
}

/// Returns the elements of `value`, or an empty slice if it is not an array.
fn get_array(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn format_string(value: &Value) -> String {
    escape_controls(value.as_str().unwrap_or_default())
}

/// Formats `value` with `formatter`, or returns `-` if it is not a number.
fn format_number(value: &Value, formatter: fn(f64) -> String) -> String {
    value.as_f64().map_or("-".into(), formatter)
}

fn format_rounded(value: &Value) -> String {
    format_number(value, |number| format_quantity(number.round()))
}

fn format_latencies(latencies: &Value) -> [String; 3] {
    ["p50", "p99", "max"].map(|field| format_number(&latencies[field], format_nanoseconds))
}

#[test]
fn format_screen_reduces_the_rows_of_every_executor_or_reports_omitted_lines() {
    let executor =
        serde_json::json!({ "stripes": [{}], "hot_keys": vec![Value::Null; 5], "kinds": vec![Value::Null; 5] });
    let process = Process { pid: 1, state: ProcessState::Running, executors: vec![executor; 2] };

    let reduced_lines = format_screen(&process, 5, 23);
    assert_eq!(reduced_lines.len(), 23);
    assert_eq!(reduced_lines.iter().filter(|line| line.contains("slow kinds")).count(), 2);

    let truncated_lines = format_screen(&process, 5, 10);
    assert_eq!(truncated_lines.len(), 10, "{truncated_lines:?}");
    assert!(truncated_lines[9].starts_with("6 more lines"), "{truncated_lines:?}");
}
