//! The trace files in a directory, which earlier runs and other executors of the same name may share.
//!
//! The files are the only state: their modification times give their order. A writer holds an advisory lock on the
//! directory from choosing a file until it has replaced it.

use std::fs::{self, File, TryLockError};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

/// After this timeout a trace is written without the lock: any process can hold that, and a shutdown waits for the
/// last trace.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Writes `trace` to `NAME-SUFFIX.pftrace`, for the first of `suffixes` that has no file, or else the one whose file is
/// oldest. The replacement is atomic, and a failure leaves the existing files unchanged.
pub(super) fn replace_oldest_trace(
    directory: &Path,
    executor_name: &str,
    suffixes: &[String],
    trace: &[u8],
) -> io::Result<()> {
    let prefix = executor_name.replace(|character: char| !character.is_alphanumeric() && character != '-', "_");
    fs::create_dir_all(directory).map_err(|cause| add_path_to_error(cause, directory))?;
    let directory_lock = lock_directory(directory);

    let mut candidates = Vec::<(Option<SystemTime>, PathBuf)>::new();
    for suffix in suffixes {
        let path = directory.join(format!("{prefix}-{suffix}.pftrace"));
        candidates.push((path.metadata().and_then(|metadata| metadata.modified()).ok(), path));
    }
    let (_, path) = candidates.iter().min_by_key(|(modified, _)| *modified).expect("`suffixes` is not empty");
    // The new modification time must exceed that of every other trace, even if the system clock has been set back.
    let lower_bounds =
        candidates.iter().filter_map(|(modified, _)| modified.as_ref()?.checked_add(Duration::from_micros(1)));
    let modified_at = lower_bounds.fold(SystemTime::now(), SystemTime::max);

    // With the lock, the temporary name is fixed, so that the next write removes a file that a killed process has left.
    let partial_path = if directory_lock.is_some() {
        directory.join(format!("{prefix}.partial"))
    } else {
        directory.join(format!("{prefix}.{:x}.partial", RandomState::new().hash_one(())))
    };
    let result = write_new_file(&partial_path, trace, modified_at).and_then(|()| fs::rename(&partial_path, path));
    if result.is_err() {
        // A failure of the cleanup is ignored, so that the original error is reported.
        let _ = fs::remove_file(&partial_path);
    }
    result.map_err(|cause| add_path_to_error(cause, path))
}

/// Returns `None` after `LOCK_TIMEOUT`, or if the file system can't lock a directory.
fn lock_directory(directory: &Path) -> Option<File> {
    let file = File::open(directory).ok()?;
    let deadline = Instant::now() + LOCK_TIMEOUT;
    loop {
        match file.try_lock() {
            Ok(()) => return Some(file),
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => std::thread::sleep(LOCK_POLL_INTERVAL),
            Err(_) => return None,
        }
    }
}

fn write_new_file(path: &Path, contents: &[u8], modified_at: SystemTime) -> io::Result<()> {
    // If a file exists and can't be removed, `create_new` fails.
    let _ = fs::remove_file(path);
    let mut file = File::create_new(path)?;
    file.write_all(contents)?;
    // If this fails, the timestamp that the file system assigned determines the order.
    let _ = file.set_modified(modified_at);
    Ok(())
}

fn add_path_to_error(cause: io::Error, path: &Path) -> io::Error {
    io::Error::new(cause.kind(), format!("{}: {cause}", path.display()))
}
