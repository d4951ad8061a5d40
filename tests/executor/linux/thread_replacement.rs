//! Replacement of workers whose threads terminate through a raw `exit` system call, without unwinding.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use striped_executor::{At, Cause, ErrorKind, Order, PanicPolicy, Timing, WhenFull};

use super::*;
use crate::alarms::create_monitored_builder;
use crate::support::*;

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn dead_stripe_thread_is_replaced_on_the_same_cpu_and_preserves_order() {
    run_in_child(|| {
        for (timing, order) in [(Timing::Every, Order::Submission), (Timing::Off, Order::PerProducer)] {
            let cpu = get_affinity(0)[0];
            let log = Log::default();
            let errors = Log::default();
            let (builder, alarms, _) = create_monitored_builder(1, TEST_TIMEOUT);
            let executor =
                builder.cores([cpu]).timing(timing).order(order).on_error(errors.create_handler()).build().unwrap();
            let blocker = block_stripe(&executor, 0);
            for number in 0..30 {
                let log = log.clone();
                executor
                    .execute(0, move |()| {
                        log.push(number);
                        if number % 20 == 5 {
                            exit_thread();
                        }
                    })
                    .unwrap();
            }
            let reply = executor.submit(0, |()| exit_thread()).unwrap();
            drop(blocker);
            assert_eq!(reply.wait().unwrap_err().kind(), ErrorKind::Panicked);
            assert_eq!(executor.submit(0, |()| get_affinity(0)).unwrap().wait().unwrap(), vec![cpu]);
            assert_eq!(log.to_vec(), Vec::from_iter(0..30));
            wait_until("three thread replacements are counted", || executor.stats().stripes[0].revivals == 3);
            assert_eq!(shutdown_and_verify(executor).panicked, 3);
            assert_eq!(alarms.len(), 3);
            assert!(alarms.to_vec().iter().all(|alarm| alarm.cause == Cause::ThreadDead));
            assert_eq!(errors.len(), 3);
            assert!(errors.to_vec().iter().all(|error| error.kind() == ErrorKind::ThreadLost));
        }
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn a_dead_helper_is_replaced_and_the_tasks_that_it_spawned_still_run() {
    run_in_child(|| {
        let executor = create_builder(1).reserve_for_keyed([0]).helpers(1..=1).on_error(|_| ()).build().unwrap();
        let handle = executor.handle();
        let log = Log::default();
        let spawned_task = log.create_unordered_task("spawned");
        executor
            .execute_any(move || {
                handle.execute_any(spawned_task).unwrap();
                exit_thread();
            })
            .unwrap();
        assert_eq!(log.wait_for_entries(1), ["spawned"]);
        let report = shutdown_and_verify(executor);
        assert_eq!(report.completed, 1);
        assert_eq!(report.panicked, 1);
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn failure_to_replace_a_thread_is_reported_and_wakes_every_waiter() {
    run_in_child(|| {
        let errors = Log::default();
        let executor = create_monitored_builder(1, TEST_TIMEOUT).0.on_error(errors.create_handler()).build().unwrap();
        let blocker = block_stripe(&executor, 0);
        executor.execute(0, |()| exit_thread()).unwrap();
        let queued_reply = executor.submit(0, |()| ()).unwrap();
        let zero_limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: the kernel reads one `rlimit`. The limit does not apply to root, so this child process drops root.
        unsafe {
            assert_eq!(libc::setrlimit(libc::RLIMIT_NPROC, &zero_limit), 0);
            assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
        }
        drop(blocker);

        assert_eq!(queued_reply.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        let rejection = executor.execute(0, |()| ()).unwrap_err();
        assert_eq!(rejection.kind(), ErrorKind::Stopped, "{rejection}");
        assert!(rejection.to_string().contains("cannot start thread"), "{rejection}");
        executor.execute_any(|| ()).unwrap();
        assert_eq!(executor.flush().unwrap_err().kind(), ErrorKind::Stopped);
        let report = shutdown_and_verify(executor);
        assert_eq!(errors.to_vec().iter().filter(|error| error.kind() == ErrorKind::Unavailable).count(), 5);
        assert_eq!(report.completed, 1);
        assert_eq!(report.panicked, 1);
        assert_eq!(report.cancelled, 2);
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn stripe_whose_threads_keep_dying_is_abandoned_and_shutdown_returns() {
    run_in_child(|| {
        let executor = create_monitored_builder(1, TEST_TIMEOUT)
            .0
            .on_error(|_| ())
            .on_stripe_stop(|_, ()| exit_thread())
            .build()
            .unwrap();
        let handle = executor.handle();
        shutdown_and_verify(executor);
        let cause = handle.stats().stripes.remove(0).stopped.unwrap();
        assert!(cause.to_string().contains("5 consecutive threads died during startup"), "{cause}");
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn rebuilt_state_is_poisoned_after_a_thread_death_unless_the_policy_is_continue() {
    run_in_child(|| {
        for (policy, in_keyed_task) in
            [(PanicPolicy::Poison, true), (PanicPolicy::Poison, false), (PanicPolicy::Continue, true)]
        {
            let builder =
                create_builder(1).panic_policy(policy).on_starvation(|_| ()).on_recovery(|_| ()).on_error(|_| ());
            let executor = builder.build_with(|_| 0).unwrap();
            executor.submit(0, |balance| *balance = 100).unwrap().wait().unwrap();
            let blocker = block_stripe(&executor, 0);
            if in_keyed_task {
                executor.execute(0, |_| exit_thread()).unwrap();
            } else {
                executor.execute_any(exit_thread).unwrap();
            }
            let mut reply = executor.submit(0, |balance| *balance).unwrap();
            drop(blocker);
            if policy == PanicPolicy::Poison {
                let error = reply.wait_timeout(TEST_TIMEOUT).unwrap_err();
                assert!(error.is_task_queued(), "{error}");
                assert!(error.to_string().contains("its thread died"), "{error}");
                assert_eq!(executor.recover(0, |balance| std::mem::replace(balance, 100)).unwrap(), 0);
            }
            assert_eq!(reply.wait().unwrap(), if policy == PanicPolicy::Poison { 100 } else { 0 });
            assert_eq!(shutdown_and_verify(executor).panicked, 1);
        }
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn delayed_tasks_lost_with_a_thread_no_longer_count_against_the_limit() {
    run_in_child(|| {
        let builder = create_monitored_builder(1, TEST_TIMEOUT)
            .0
            .on_error(|_| ())
            .when_full(WhenFull::Reject)
            .delayed_bytes(1000);
        let executor = builder.build().unwrap();
        let fill_with_delayed_tasks = || fill_queue(|_| executor.execute_after(0, TEST_TIMEOUT, |()| ()));
        assert_eq!(fill_with_delayed_tasks(), 10);
        executor.submit(0, |()| exit_thread()).unwrap().wait().unwrap_err();
        assert_eq!(fill_with_delayed_tasks(), 10);
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn backlog_cancelled_by_a_dead_helper_fails_one_flush() {
    static SHOULD_EXIT_AT_START: AtomicBool = AtomicBool::new(false);
    run_in_child(|| {
        let exit_if_requested = || {
            if SHOULD_EXIT_AT_START.load(SeqCst) {
                exit_thread();
            }
        };
        let builder = create_monitored_builder(1, TEST_TIMEOUT).0.on_error(|_| ()).on_thread_start(exit_if_requested);
        let executor = builder.reserve_for_keyed([0]).helpers(0..=1).build().unwrap();
        SHOULD_EXIT_AT_START.store(true, SeqCst);
        executor.execute_any(|| ()).unwrap();
        assert_eq!(executor.flush().unwrap_err().kind(), ErrorKind::Cancelled);
        SHOULD_EXIT_AT_START.store(false, SeqCst);
        assert_eq!(executor.flush(), Ok(()));
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a raw exit system call bypasses a sanitizer or an emulator")]
fn a_death_in_a_multi_key_task_or_a_checkpoint_hook_fails_its_result_and_blocks_no_stripe() {
    run_in_child(|| {
        let exit_at_offset_two = |(): &mut (), offset| {
            if offset == 2 && get_worker_suffix() == "1" {
                exit_thread();
            }
            std::io::Result::Ok(())
        };
        let builder = create_monitored_builder(2, TEST_TIMEOUT).0.on_error(|_| ()).on_checkpoint(exit_at_offset_two);
        let executor = builder.build_with_send_context(|_| ()).unwrap();
        let run_checkpoint = |offset| executor.start_checkpoint(offset).unwrap().wait().map_err(|error| error.kind());

        let (mut sender, mut receiver) = executor.create_ordered_channel();
        sender.submit_multi([At(0), At(1)], |_| exit_thread()).unwrap();
        sender.submit_multi([At(0), At(1)], |_| ()).unwrap();
        assert_eq!(receiver.recv().unwrap().unwrap_err().kind(), ErrorKind::Panicked);
        assert_eq!(receiver.recv(), Some(Ok(())));
        assert_eq!(run_checkpoint(1), Err(ErrorKind::Panicked));

        for stripe in 0..2 {
            executor.recover(stripe, |()| ()).unwrap();
        }
        assert_eq!(run_checkpoint(2), Err(ErrorKind::Panicked));
        executor.recover(1, |()| ()).unwrap();
        assert_eq!(run_checkpoint(3), Ok(3));
        shutdown_and_verify(executor);
    });
}
