use super::*;
use crate::support::*;

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer replaces mlockall, and an emulator would lock its own memory")]
fn unprivileged_build_names_the_missing_limit_and_capability() {
    run_in_child(|| {
        let zero_limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the kernel reads one `rlimit`. Dropping root privileges affects only this child process.
        unsafe {
            assert_eq!(libc::setrlimit(libc::RLIMIT_MEMLOCK, &zero_limit), 0);
            assert_eq!(libc::setrlimit(libc::RLIMIT_RTPRIO, &zero_limit), 0);
            assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
        }
        let error = create_builder(1).lock_memory(true).build().unwrap_err().to_string();
        assert!(error.contains("RLIMIT_MEMLOCK is 0"), "{error}");
        assert!(error.contains("CAP_IPC_LOCK"), "{error}");
        let error = create_builder(1).real_time_priority(10).build().unwrap_err().to_string();
        assert!(error.contains("RLIMIT_RTPRIO is 0"), "{error}");
        assert!(error.contains("CAP_SYS_NICE"), "{error}");
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer replaces mlockall, and an emulator would lock its own memory")]
fn lock_memory_under_a_small_limit_returns_an_error_instead_of_aborting() {
    run_in_child(|| {
        let small_limit = libc::rlimit { rlim_cur: 8 << 20, rlim_max: 8 << 20 };
        // SAFETY: the kernel reads one `rlimit`, and dropping root privileges affects only this child process.
        // If the limit cannot be raised to this value, the existing smaller limit applies.
        unsafe {
            libc::setrlimit(libc::RLIMIT_MEMLOCK, &small_limit);
            assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
        }
        let error = create_builder::<()>(1).lock_memory(true).build().unwrap_err().to_string();
        assert!(error.contains("RLIMIT_MEMLOCK"), "{error}");
    });
}

/// Runs `attempt` on a new thread and returns whether it succeeded. This determines the expected result of a test
/// independently of the library.
fn is_allowed_by_kernel(attempt: fn() -> libc::c_long) -> bool {
    std::thread::spawn(attempt).join().unwrap() == 0
}

#[test]
fn real_time_priority_takes_effect_exactly_where_the_kernel_allows_it() {
    run_in_child(|| {
        // SAFETY: the kernel reads one integer.
        let is_allowed =
            is_allowed_by_kernel(|| unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, libc::SCHED_FIFO, &7) });
        let build_result = create_builder(1).real_time_priority(7).build();
        if !is_allowed {
            assert!(build_result.unwrap_err().to_string().contains("RLIMIT_RTPRIO"));
            return;
        }
        // SAFETY: `sched_getscheduler` takes no pointers.
        let get_policy = || unsafe { libc::sched_getscheduler(0) } & !libc::SCHED_RESET_ON_FORK;
        let policies = build_result
            .as_ref()
            .unwrap()
            .submit(0, move |()| (get_policy(), std::thread::spawn(get_policy).join().unwrap()));
        assert_eq!(policies.unwrap().wait().unwrap(), (libc::SCHED_FIFO, libc::SCHED_OTHER));
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer or an emulator has mappings of its own")]
fn huge_pages_are_requested_exactly_when_the_kernel_supports_them() {
    run_in_child(|| {
        let modes = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
        let build_result = create_builder(1).huge_pages(true).build();
        if !modes.is_ok_and(|modes| modes.contains("[always]") || modes.contains("[madvise]")) {
            assert!(build_result.unwrap_err().to_string().contains("transparent"));
            return;
        }
        let count_advised_mappings = || {
            let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
            maps.lines().filter(|line| line.starts_with("VmFlags") && line.contains(" hg")).count()
        };
        let executor = build_result.unwrap();
        let initial_count = count_advised_mappings();
        let mut producer = executor.producer();
        for key in 0..10_000 {
            producer.execute(key, |()| ()).unwrap();
        }
        assert_eq!(count_advised_mappings(), initial_count + 1);
        assert_eq!(shutdown_and_verify(executor).completed, 10_000);
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer replaces mlockall, and an emulator would lock its own memory")]
fn memory_is_locked_exactly_where_the_kernel_allows_it() {
    run_in_child(|| {
        // SAFETY: neither `mlockall` nor `munlockall` takes a pointer.
        let is_allowed = is_allowed_by_kernel(|| unsafe {
            let status = libc::mlockall(libc::MCL_CURRENT);
            libc::munlockall();
            status.into()
        });
        assert_eq!(read_status_kib("VmLck:"), 0);
        let build_result = create_builder(1).lock_memory(true).build();
        if !is_allowed {
            assert!(build_result.unwrap_err().to_string().contains("RLIMIT_MEMLOCK"));
            return;
        }
        assert!(build_result.is_ok(), "{build_result:?}");
        assert!(read_status_kib("VmLck:") > 1000, "{build_result:?}");
    });
}
