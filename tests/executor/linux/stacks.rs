use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use striped_executor::{Alarm, Executor};

use super::diagnosis::BusyLoops;
use super::*;
use crate::alarms::create_monitored_builder;
use crate::support::*;

fn build_with_stack_capture() -> (Executor, Log<Alarm>) {
    let (builder, alarms, _) = create_monitored_builder(1, ms(20));
    (builder.capture_stacks(true).first_reminder_after(ms(1)).build().unwrap(), alarms)
}

fn get_stacks(alarms: &Log<Alarm>) -> Vec<String> {
    alarms.to_vec().into_iter().filter_map(|alarm| alarm.stack).collect()
}

fn assert_stacks_are_captured() {
    let (executor, alarms) = build_with_stack_capture();
    let busy_loops = BusyLoops::default();
    let busy_loop = busy_loops.create_loop();
    executor.execute(0, |()| busy_loop()).unwrap();
    let has_frame = |name| get_stacks(&alarms).iter().any(|stack| stack.contains(name));
    wait_until("a stack contains `compute_until`", || has_frame("compute_until"));
    drop(busy_loops);
    let _blocker = block_stripe(&executor, 0);
    wait_until("a stack contains the blocking task", || has_frame("support"));
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer and an emulator handle signals themselves")]
fn stacks_are_captured_with_signals_blocked_and_after_dropping_root() {
    run_in_child(|| {
        // Load the symbols now, because the executable may not be readable after `setuid`.
        assert_stacks_are_captured();
        // SAFETY: the calls write and read one `sigset_t`. The changes affect only this child process.
        unsafe {
            let mut all_signals: libc::sigset_t = std::mem::zeroed();
            libc::sigfillset(&mut all_signals);
            assert_eq!(libc::pthread_sigmask(libc::SIG_BLOCK, &all_signals, std::ptr::null_mut()), 0);
            assert!(libc::geteuid() != 0 || libc::setuid(65534) == 0);
            assert_eq!(libc::prctl(libc::PR_SET_DUMPABLE, 0), 0);
        }
        assert!(std::fs::read("/proc/thread-self/syscall").is_err());
        assert_stacks_are_captured();
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer and an emulator handle signals themselves")]
fn alarm_has_the_stack_of_a_running_or_blocked_task_and_existing_signal_handlers_are_kept() {
    extern "C" fn application_handler(_: i32) {}
    run_in_child(|| {
        let signal = libc::SIGRTMAX() - 5;
        let handler = application_handler as *const () as libc::sighandler_t;
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(signal, handler) };
        assert_stacks_are_captured();
        // SAFETY: the handler does nothing.
        assert_eq!(unsafe { libc::signal(signal, handler) }, handler);
    });
}

#[test]
fn stack_capture_does_not_make_a_read_fail() {
    run_in_child(|| {
        let (executor, alarms) = build_with_stack_capture();
        let (mut socket, mut peer) = UnixStream::pair().unwrap();
        let (mut pipe, mut pipe_writer) = std::io::pipe().unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        let reply = executor.submit(0, move |()| (socket.read(&mut [0]).ok(), pipe.read(&mut [0]).ok())).unwrap();
        wait_until("two captures are skipped during the socket read", || {
            get_stacks(&alarms).iter().filter(|stack| stack.contains("stack unavailable")).count() >= 2
        });
        peer.write_all(&[1]).unwrap();
        let capture_count = get_stacks(&alarms).len();
        wait_until("two captures are attempted during the pipe read", || {
            get_stacks(&alarms).len() >= capture_count + 2
        });
        pipe_writer.write_all(&[1]).unwrap();
        assert_eq!(reply.wait().unwrap(), (Some(1), Some(1)));
    });
}

#[test]
fn stack_capture_tolerates_panics_allocation_and_shutdown() {
    run_in_child(|| {
        for _ in 0..8 {
            let (executor, alarms) = build_with_stack_capture();
            let should_stop = Arc::new(AtomicBool::new(false));
            let task_should_stop = Arc::clone(&should_stop);
            executor
                .execute(0, move |()| {
                    while !task_should_stop.load(SeqCst) {
                        let _ = std::panic::catch_unwind(|| {
                            std::hint::black_box(vec![0_u8; 300]);
                            panic_silently("repeated panic");
                        });
                    }
                })
                .unwrap();
            wait_until("five stacks have been captured", || get_stacks(&alarms).len() >= 5);
            should_stop.store(true, SeqCst);
            assert_eq!(shutdown_and_verify(executor).completed, 1);
        }
    });
}
