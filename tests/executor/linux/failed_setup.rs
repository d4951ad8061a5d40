//! Requests that cannot be satisfied: the error that they report, and the state that they leave unchanged.

use std::fs::File;

use striped_executor::{Executor, Keyed};

use super::*;
use crate::support::*;

/// Limits this process's address space to its present size plus `extra_bytes`.
fn limit_address_space(extra_bytes: u64) {
    let bytes = read_status_kib("VmSize:") * 1024 + extra_bytes;
    let limit = libc::rlimit { rlim_cur: bytes, rlim_max: bytes };
    // SAFETY: the kernel reads one `rlimit`.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_AS, &limit) }, 0);
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer and an emulator need the address space")]
fn keyed_map_panics_immediately_on_a_capacity_that_cannot_be_allocated() {
    run_in_child(|| {
        limit_address_space(512 << 20);
        for capacity in [usize::MAX, usize::MAX / 64, 1 << 30] {
            let mut map = Keyed::from([(1_u64, 2_u64)]);
            assert!(std::panic::catch_unwind(|| Keyed::<u64, u64>::with_capacity(capacity)).is_err());
            assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| map.reserve(capacity))).is_err());
            assert_eq!(map, Keyed::from([(1, 2)]));
        }
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer replaces mlock, and an emulator would lock its own memory")]
fn failed_lock_memory_preserves_existing_memory_locks() {
    run_in_child(|| {
        let builder = Executor::builder().stripes(1).lock_memory(true);
        let secret = vec![1_u8; 4096];
        // SAFETY: the range is `secret`'s allocation, and locking doesn't change its contents.
        assert_eq!(unsafe { libc::mlock(secret.as_ptr().cast(), secret.len()) }, 0);
        let locked_kib = read_status_kib("VmLck:");
        // Less than the headroom that `lock_memory` requires, so it fails even with `CAP_IPC_LOCK`.
        limit_address_space(128 << 20);
        let error = builder.build().unwrap_err().to_string();
        assert!(locked_kib > 0, "{error}");
        assert_eq!(read_status_kib("VmLck:"), locked_kib, "{error}");
        assert!(error.contains("lock_memory"), "{error}");
        assert!(error.contains("RLIMIT_AS"), "{error}");
    });
}

/// Returns the text by which an error identifies this process as the holder of a lock.
fn describe_this_process() -> String {
    // SAFETY: `getuid` has no preconditions.
    let user_id = unsafe { libc::getuid() };
    let command = std::fs::read_to_string("/proc/self/comm").unwrap();
    format!("process {} ({:?}, uid {user_id})", std::process::id(), command.trim_end())
}

#[test]
fn a_strict_build_names_the_process_that_holds_the_lock_on_its_cpu() {
    run_in_child(|| {
        let cpu = get_affinity(0)[0];
        let lock = File::open(format!("/sys/devices/system/cpu/cpu{cpu}")).unwrap();
        lock.lock_shared().unwrap();
        let error = create_builder::<()>(1).cores([cpu]).strict_placement(true).build().unwrap_err().to_string();
        assert!(error.contains(&format!("CPU {cpu} is locked by")), "{error}");
        assert!(error.contains(&describe_this_process()), "{error}");
    });
}

#[test]
fn rejected_cpu_reservation_names_the_process_that_holds_it() {
    run_in_child(|| {
        let cpu = get_affinity(0)[0];
        // A tmpfs, whose device number is the same in `stat` and in /proc/locks.
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let lock = File::create(directory.path().join(format!("cpu-{cpu}.lock"))).unwrap();
        lock.lock().unwrap();
        let builder = create_builder::<()>(1).cores([cpu]).reserve_cpus_in(directory.path());
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(&describe_this_process()), "{error}");
    });
}
