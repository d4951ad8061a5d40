//! Identifies the processes that hold a lock on a file, for error messages.

use std::collections::BTreeSet;
use std::path::Path;

use crate::os::sysfs::Directory;

/// Describes the processes that hold a `flock` on `path`. Reading `/proc/locks` can take milliseconds.
pub(super) fn describe_holders(path: &Path) -> String {
    let proc = Directory::new("/proc");
    let locks = proc.read_text("locks").unwrap_or_default();
    let process_ids = format_file_id(path).map(|file_id| parse_holders(&locks, &file_id)).unwrap_or_default();
    if process_ids.is_empty() {
        return format!("a process that is not visible in /proc/locks; search for {} with `lslocks`", path.display());
    }
    let descriptions = process_ids.into_iter().map(|process_id| describe_process(&proc, process_id));
    Vec::from_iter(descriptions).join(", ")
}

/// Returns the device and inode of `path`, as `/proc/locks` writes them.
#[cfg(target_os = "linux")]
fn format_file_id(path: &Path) -> Option<String> {
    use std::os::unix::fs::MetadataExt;

    let metadata = path.metadata().ok()?;
    Some(format!("{:02x}:{:02x}:{}", libc::major(metadata.dev()), libc::minor(metadata.dev()), metadata.ino()))
}

#[cfg(not(target_os = "linux"))]
fn format_file_id(_path: &Path) -> Option<String> {
    None
}

/// Returns the ids of the processes that hold a `flock` on `file_id`. A line of `locks` has the form
/// `1: FLOCK ADVISORY READ 4242 00:15:871 0 EOF`. The line of a blocked waiter has `->` before `FLOCK`.
fn parse_holders(locks: &str, file_id: &str) -> BTreeSet<u32> {
    let parse_line = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        [_, "FLOCK", _, _, process_id, locked_file, ..] if locked_file == file_id => process_id.parse().ok(),
        _ => None,
    };
    locks.lines().filter_map(parse_line).collect()
}

fn describe_process(proc: &Directory, process_id: u32) -> String {
    let process = proc.join(&process_id.to_string());
    let status = process.read_text("status").unwrap_or_default();
    let user_id = status.lines().find_map(|line| line.strip_prefix("Uid:")?.split_whitespace().next());
    match (process.read_text("comm"), user_id) {
        (Some(command), Some(user_id)) => format!("process {process_id} ({command:?}, uid {user_id})"),
        _ => format!("process {process_id}"),
    }
}

#[test]
fn only_the_holders_of_the_given_file_are_listed() {
    let locks = "1: FLOCK  ADVISORY  READ 41 00:15:871 0 EOF\n\
                 1: -> FLOCK  ADVISORY  WRITE 42 00:15:871 0 EOF\n\
                 2: FLOCK  ADVISORY  READ 43 00:15:8710 0 EOF\n\
                 3: POSIX  ADVISORY  READ 44 00:15:871 0 EOF\n\
                 4: FLOCK  ADVISORY  READ 45 00:15:871 0 EOF";
    assert_eq!(parse_holders(locks, "00:15:871"), BTreeSet::from([41, 45]));
}
