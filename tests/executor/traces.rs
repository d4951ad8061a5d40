//! The flight recorder's files: retention, and the structure that a trace viewer reads.
#![cfg(feature = "recorder")]

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::mpsc;
use std::time::SystemTime;

use prost::Message;
use striped_executor::{Executor, Traces, label};

use crate::support::*;

#[derive(Message)]
struct Trace {
    #[prost(message, repeated, tag = "1")]
    packets: Vec<Packet>,
}

#[derive(Message)]
struct Packet {
    #[prost(uint64, tag = "8")]
    timestamp: u64,
    #[prost(message, optional, tag = "11")]
    event: Option<Event>,
}

#[derive(Message)]
struct Event {
    /// The event type: 1 begins a slice, and 2 ends one.
    #[prost(uint32, tag = "9")]
    kind: u32,
    #[prost(uint64, tag = "11")]
    track: u64,
    #[prost(string, tag = "23")]
    name: String,
}

/// Returns each slice of the first stripe as `OUTER/INNER`. As in Perfetto, events are sorted by time, and an end event
/// closes the innermost open slice.
fn read_slices(path: &Path) -> Vec<String> {
    let mut packets = Trace::decode(&std::fs::read(path).unwrap()[..]).unwrap().packets;
    packets.sort_by_key(|packet| packet.timestamp);
    let mut open_slices = Vec::new();
    let mut slices = Vec::new();
    for event in packets.into_iter().filter_map(|packet| packet.event).filter(|event| event.track == 1) {
        if event.kind == 1 {
            open_slices.push(event.name);
            slices.push(open_slices.join("/"));
        } else {
            open_slices.pop().unwrap();
        }
    }
    assert_eq!(open_slices, [""; 0]);
    slices
}

fn list_files(directory: &Path) -> BTreeSet<String> {
    let entries = std::fs::read_dir(directory).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

fn start_recording(directory: &Path, trace_count: u8) -> Executor {
    create_builder(1).name("s").flight_recorder(directory, TEST_TIMEOUT, Traces::Latest(trace_count)).build().unwrap()
}

/// Writes one trace, whose only task is `task_name`.
fn record_and_shut_down(executor: Executor, task_name: &'static str) {
    executor.execute(0, move |()| label(task_name)).unwrap();
    executor.flush().unwrap();
    executor.freeze_recorder();
    shutdown_and_verify(executor);
}

/// Returns the task of each trace that `record_and_shut_down` wrote, in the order of the file names.
fn list_recorded_tasks(directory: &Path) -> Vec<String> {
    let slices = list_files(directory).into_iter().flat_map(|name| read_slices(&directory.join(name)));
    slices.filter(|name| name.starts_with("run ")).collect()
}

#[test]
fn a_restart_replaces_only_the_oldest_trace_even_if_the_clock_was_set_back() {
    let directory = tempfile::tempdir().unwrap();
    record_and_shut_down(start_recording(directory.path(), 3), "run 1");
    let first_trace = std::fs::File::options().write(true).open(directory.path().join("s-0.pftrace")).unwrap();
    first_trace.set_modified(SystemTime::now() + ms(3_600_000)).unwrap();
    for task_name in ["run 2", "run 3", "run 4", "run 5"] {
        record_and_shut_down(start_recording(directory.path(), 3), task_name);
    }
    assert_eq!(list_recorded_tasks(directory.path()), ["run 4", "run 5", "run 3"]);
}

#[test]
fn executors_with_the_same_name_do_not_overwrite_each_others_traces() {
    let directory = tempfile::tempdir().unwrap();
    let task_names = ["run 1", "run 2", "run 3", "run 4"];
    let executors = task_names.map(|_| start_recording(directory.path(), 16));
    std::thread::scope(|scope| {
        for (executor, task_name) in executors.into_iter().zip(task_names) {
            scope.spawn(move || record_and_shut_down(executor, task_name));
        }
    });
    let mut recorded = list_recorded_tasks(directory.path());
    recorded.sort();
    assert_eq!(recorded, task_names);
}

#[test]
fn a_failed_write_is_reported_and_leaves_no_file() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::create_dir(directory.path().join("s-0.pftrace")).unwrap();
    let errors = Log::default();
    let builder = create_builder(1).name("s").on_error(errors.create_handler());
    let executor = builder.flight_recorder(directory.path(), TEST_TIMEOUT, Traces::Latest(1)).build().unwrap();
    record_and_shut_down(executor, "run 1");
    assert!(errors.wait_for_entries(1)[0].to_string().contains("s-0.pftrace"));
    assert_eq!(Vec::from_iter(list_files(directory.path())), ["s-0.pftrace"]);
}

#[test]
fn task_that_waits_while_the_recorder_resumes_encloses_its_wait_slice() {
    let directory = tempfile::tempdir().unwrap();
    let executor = start_recording(directory.path(), 2);
    let other = create_builder::<()>(1).build().unwrap();
    let (release_sender, release_receiver) = mpsc::channel::<()>();
    let reply = other.submit(0, move |()| _ = release_receiver.recv()).unwrap();
    executor.freeze_recorder();
    executor.execute(0, |()| label("missed")).unwrap();
    let wait_for_reply = move |(): &mut ()| {
        label("waiter");
        reply.wait().unwrap();
    };
    executor.execute(0, wait_for_reply).unwrap();
    wait_until("the recorder has written its trace and resumed", || directory.path().join("s-0.pftrace").exists());
    drop(release_sender);
    executor.flush().unwrap();
    executor.freeze_recorder();
    shutdown_and_verify(executor);
    let slices = read_slices(&directory.path().join("s-1.pftrace"));
    assert!(slices.iter().any(|slice| slice == "waiter"), "{slices:?}");
    let is_nested_correctly = |slice: &String| !slice.contains("waiting for") || slice.starts_with("waiter/");
    assert!(slices.iter().all(is_nested_correctly), "{slices:?}");
}

#[cfg(unix)]
#[test]
fn the_next_trace_removes_the_partial_file_of_a_killed_process() {
    let directory = tempfile::tempdir().unwrap();
    std::fs::write(directory.path().join("s.partial"), "half a trace").unwrap();
    record_and_shut_down(start_recording(directory.path(), 2), "run 1");
    assert_eq!(Vec::from_iter(list_files(directory.path())), ["s-0.pftrace"]);
}

#[cfg(unix)]
#[test]
fn trace_is_written_while_another_process_locks_the_directory() {
    let directory = tempfile::tempdir().unwrap();
    let lock = std::fs::File::open(directory.path()).unwrap();
    lock.lock().unwrap();
    record_and_shut_down(start_recording(directory.path(), 2), "run 1");
    assert_eq!(list_recorded_tasks(directory.path()), ["run 1"]);
}

#[test]
fn worst_trace_excludes_a_slower_task_from_before_a_reset() {
    let directory = tempfile::tempdir().unwrap();
    let executor = create_builder(1).name("s").flight_recorder(directory.path(), ms(0), Traces::Worst).build().unwrap();
    let run_task = |task_name: &'static str, duration| {
        let task = move |(): &mut ()| {
            label(task_name);
            std::thread::sleep(duration);
        };
        executor.execute(0, task).unwrap();
        executor.flush().unwrap();
    };
    run_task("warm-up", ms(600));
    // The recorder reads the trace of the first warm-up task while this task runs.
    run_task("later warm-up", ms(250));
    executor.reset_worst_trace();
    run_task("measured", ms(20));
    shutdown_and_verify(executor);
    let slices = read_slices(&directory.path().join("s-worst.pftrace"));
    assert!(slices.iter().any(|slice| slice == "measured"), "{slices:?}");
}
