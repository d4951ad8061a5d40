//! Reads the executor snapshots that a process publishes, and determines the state of that process.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use anyhow::bail;
use serde::Serialize;
use serde_json::Value;

const MAX_SNAPSHOT_BYTES: u64 = 64 << 20;
/// An older snapshot is stale, because an executor publishes one every second.
const MAX_SNAPSHOT_AGE_SECONDS: f64 = 3.0;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ProcessState {
    Running,
    /// The process publishes snapshots, and ran no task in the last second.
    Idle,
    /// The process was stopped by a signal or a debugger.
    Stopped,
    /// The process is alive, but has no snapshot or a stale one.
    Silent,
    Dead,
}

#[derive(Serialize)]
pub struct Process {
    pub pid: u32,
    pub state: ProcessState,
    pub executors: Vec<Value>,
}

fn is_snapshot(descriptor_path: &Path) -> bool {
    descriptor_path.read_link().is_ok_and(|target| target.as_os_str() == "/memfd:striped-executor (deleted)")
}

/// Returns `None` if `descriptor_path` is not a snapshot, or if the snapshot is still being written.
fn read_snapshot(descriptor_path: &Path) -> Option<Value> {
    if !is_snapshot(descriptor_path) {
        return None;
    }
    // The process may reuse the descriptor at any time, and opening one of its pipes or devices has side effects.
    // `O_PATH` references the file without opening it, so that it can be checked again without that race.
    let path_handle = File::options().read(true).custom_flags(libc::O_PATH).open(descriptor_path).ok()?;
    let local_path = format!("/proc/self/fd/{}", path_handle.as_raw_fd());
    if !is_snapshot(local_path.as_ref()) {
        return None;
    }
    let mut bytes = Vec::new();
    File::open(&local_path).ok()?.take(MAX_SNAPSHOT_BYTES).read_to_end(&mut bytes).ok()?;
    serde_json::from_slice(&bytes).ok()
}

/// Returns the time of `snapshot` in seconds since the Unix epoch.
fn get_timestamp(snapshot: &Value) -> f64 {
    snapshot["at_s"].as_f64().unwrap_or(0.0)
}

/// Returns the latest snapshot of each executor in process `pid`, ordered by executor id.
fn read_latest_snapshots(pid: u32) -> anyhow::Result<Vec<Value>> {
    let mut snapshots_by_id = BTreeMap::<_, Value>::new();
    // Scan twice, because a snapshot may move to a descriptor that the first scan has already visited.
    for _ in 0..2 {
        let descriptors = match std::fs::read_dir(format!("/proc/{pid}/fd")) {
            Ok(entries) => entries.flatten(),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => bail!(
                "process {pid} belongs to another user, or has changed its privileges; \
                 run stripectl as that user, or as root"
            ),
            Err(_) => continue,
        };
        for snapshot in descriptors.filter_map(|descriptor| read_snapshot(&descriptor.path())) {
            if snapshot["format"] != 1 {
                bail!(
                    "process {pid} publishes snapshot format {}, expected 1; use the stripectl of the same release",
                    snapshot["format"]
                );
            }
            let latest = snapshots_by_id.entry(snapshot["id"].as_u64()).or_default();
            if get_timestamp(&snapshot) >= get_timestamp(latest) {
                *latest = snapshot;
            }
        }
    }
    Ok(snapshots_by_id.into_values().collect())
}

fn is_stripe_idle(stripe: &Value) -> bool {
    // A snapshot may sample an idle stripe during a poll, so `running` alone does not indicate a long task.
    let is_in_long_task = stripe["running"].is_string() && stripe["busy"].as_f64() > Some(0.5);
    stripe["rate"] == 0.0 && stripe["backlog"] == 0 && !is_in_long_task
}

pub fn read_process(pid: u32) -> anyhow::Result<Process> {
    let stat = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let state_code = String::from_utf8_lossy(&stat).rsplit_once(") ").and_then(|(_, fields)| fields.chars().next());
    if matches!(state_code, None | Some('Z' | 'X')) {
        return Ok(Process { pid, state: ProcessState::Dead, executors: Vec::new() });
    }
    let executors = read_latest_snapshots(pid)?;
    let now_seconds = SystemTime::UNIX_EPOCH.elapsed()?.as_secs_f64();
    let is_stale = |executor: &Value| now_seconds - get_timestamp(executor) > MAX_SNAPSHOT_AGE_SECONDS;
    let mut stripes = executors.iter().flat_map(|executor| executor["stripes"].as_array()).flatten();
    let has_alarms = executors.iter().any(|executor| executor["alarms"][0].is_string());
    let state = if matches!(state_code, Some('T' | 't')) {
        ProcessState::Stopped
    } else if executors.is_empty() || executors.iter().any(is_stale) {
        ProcessState::Silent
    } else if !has_alarms && stripes.all(is_stripe_idle) {
        ProcessState::Idle
    } else {
        ProcessState::Running
    };
    Ok(Process { pid, state, executors })
}
