//! The hot path makes no system call. A seccomp filter turns each system call of the producer's or the stripe's thread
//! into a signal, and the handler counts them.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use striped_executor::{Idle, Order, Timing};

use super::*;
use crate::support::*;

static TRAPPED_COUNT: AtomicU64 = AtomicU64::new(0);
static RUN_COUNT: AtomicU64 = AtomicU64::new(0);

/// Traps the calling thread's system calls permanently. The thread can then terminate only through `exit_thread`.
fn trap_system_calls() {
    extern "C" fn count_trap(_: libc::c_int) {
        TRAPPED_COUNT.fetch_add(1, SeqCst);
    }
    // SAFETY: the handler only changes an atomic.
    unsafe { libc::signal(libc::SIGSYS, count_trap as *const () as libc::sighandler_t) };
    filter_system_calls(&[libc::SYS_rt_sigreturn, libc::SYS_exit], libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_TRAP);
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer and an emulator make system calls of their own")]
fn a_warm_producer_and_a_spinning_stripe_make_no_system_call() {
    const TASK_COUNT: u64 = 100_000;
    run_in_child(|| {
        for (timing, order) in [(Timing::Every, Order::Submission), (Timing::Off, Order::PerProducer)] {
            let builder = create_builder(1).cores([get_affinity(0)[0]]).idle(Idle::Spin).timing(timing).order(order);
            let executor = builder.on_starvation(|_| ()).on_error(|_| ()).build().unwrap();
            let handle = executor.handle();
            for counter in [&TRAPPED_COUNT, &RUN_COUNT] {
                counter.store(0, SeqCst);
            }
            let submitter = move || {
                let mut producer = handle.producer();
                producer.execute(0, |()| ()).unwrap();
                warm_up_lane(&handle);
                handle.submit(0, |()| trap_system_calls()).unwrap();
                trap_system_calls();
                for key in 0..TASK_COUNT {
                    // Together with `key`, this makes 512 bytes, the largest task that the guarantee covers.
                    let payload = [key as u8; 504];
                    let large_task =
                        move |(): &mut ()| _ = RUN_COUNT.fetch_add(u64::from(payload[503] == key as u8), SeqCst);
                    while producer.try_execute(key, large_task).is_err() {}
                    while handle.try_execute(key, |()| _ = RUN_COUNT.fetch_add(1, SeqCst)).is_err() {}
                }
                exit_thread();
            };
            std::thread::spawn(submitter);
            wait_until("all tasks have run", || RUN_COUNT.load(SeqCst) == 2 * TASK_COUNT);
            assert_eq!(TRAPPED_COUNT.load(SeqCst), 0, "{timing:?}");
            // Verify that the filter detects a system call.
            executor
                .execute(0, |()| {
                    _ = get_thread_id();
                    exit_thread();
                })
                .unwrap();
            shutdown_and_verify(executor);
            assert_eq!(TRAPPED_COUNT.load(SeqCst), 1);
        }
    });
}
