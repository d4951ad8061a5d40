//! The cost of overload to the process: CPU time, memory and log output.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use striped_executor::{Executor, Routing, WhenFull};

use super::*;
use crate::support::*;

#[test]
fn threads_waiting_for_capacity_use_no_cpu_and_all_complete() {
    let thread_count = if is_instrumented() { 20 } else { 500 };
    run_in_child(|| {
        let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).on_starvation(|_| ()).build_with(|_| 0).unwrap();
        let blocker = block_stripe(&executor, 0);
        let full_lane_count = AtomicU64::new(0);
        std::thread::scope(|scope| {
            for _ in 0..thread_count {
                scope.spawn(|| {
                    fill_queue(|_| executor.try_execute(0, |_| ()));
                    full_lane_count.fetch_add(1, SeqCst);
                    for _ in 0..100 {
                        executor.execute(0, |count| *count += 1).unwrap();
                    }
                });
            }
            wait_until("every lane is full", || full_lane_count.load(SeqCst) == thread_count);
            wait_until_other_threads_sleep();
            // The limit allows for the monitor and the supervisor, but not for a timeout in each waiter.
            Usage::measure_for(ms(1000)).assert_idle(100);
            drop(blocker);
        });
        assert_eq!(shutdown_into_state(executor), 100 * thread_count);
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer and an emulator need the address space")]
fn failed_allocation_returns_an_error_that_names_its_setting() {
    run_in_child_with(&["prlimit", "--as=800000000"], || {
        let assert_names_setting = |setting: &str, error: String| assert!(error.contains(setting), "{error}");
        let large_queue = create_builder(1).unordered_capacity(1 << 24).build().unwrap();
        assert_names_setting("unordered_capacity", large_queue.execute_any(|| ()).unwrap_err().to_string());
        // Later threads reuse its allocator arenas. The limit also includes this large test binary.
        drop(large_queue);
        let growing_builder =
            create_builder(1).when_full(WhenFull::Grow { max_bytes: 1 << 40 }).all_lanes_bytes(1 << 40);
        for (setting, builder) in
            [("lane_bytes", create_builder(1).lane_bytes(1 << 30)), ("max_bytes", growing_builder)]
        {
            let executor = builder.on_starvation(|_| ()).build().unwrap();
            let _blocker = block_stripe(&executor, 0);
            let payload = [0_u8; 500];
            let rejection = loop {
                if let Err(rejection) = executor.execute(0, move |()| _ = std::hint::black_box(payload)) {
                    break rejection;
                }
            };
            assert_names_setting(setting, rejection.to_string());
        }
        // This case runs last, because the allocator retains the arenas of the threads that it starts.
        assert_names_setting("stripes", create_builder::<()>(4000).build().unwrap_err().to_string());
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer and an emulator need the address space")]
fn a_routing_table_that_cannot_be_allocated_names_its_setting() {
    run_in_child_with(&["prlimit", "--as=400000000"], || {
        let error =
            create_builder::<()>(1).routing(Routing::Table { max_keys: 1 << 24 }).build().unwrap_err().to_string();
        assert!(error.contains("cannot allocate"), "{error}");
        assert!(error.contains("max_keys"), "{error}");
    });
}

#[test]
fn a_flood_of_panics_is_logged_at_a_limited_rate_and_counted() {
    let stderr = run_in_child_with(&[], || {
        let executor = Executor::builder().stripes(1).build().unwrap();
        for _ in 0..10_000 {
            executor.execute(0, |()| panic_silently("repeated panic")).unwrap();
        }
        executor.flush().unwrap();
        wait_until("more than 5,000 reports are counted as unlogged", || executor.stats().unlogged_reports > 5000);
        assert_eq!(shutdown_and_verify(executor).panicked, 10_000);
    });
    let line_count = stderr.map(|stderr| stderr.lines().filter(|line| line.contains("repeated panic")).count());
    assert!(line_count.is_none_or(|line_count| (1..1000).contains(&line_count)), "{line_count:?}");
}
