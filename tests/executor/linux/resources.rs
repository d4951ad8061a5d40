use striped_executor::{ErrorKind, Executor, Idle};

use super::*;
use crate::support::*;

#[test]
fn an_idle_executor_does_not_spin_and_wakes_under_100_times_a_second() {
    run_in_child(|| {
        let executor = create_builder(4).helpers(1..=2).build().unwrap();
        for key in 0..100 {
            executor.execute(key, |()| ()).unwrap();
        }
        for _ in 0..100 {
            executor.execute_any(|| ()).unwrap();
        }
        executor.flush().unwrap();
        wait_until_other_threads_sleep();
        Usage::measure_for(ms(2000)).assert_idle(100);
    });
}

#[test]
fn stripe_parks_promptly_for_any_number_of_lanes_and_queues() {
    const ROUND_COUNT: u32 = 10;
    run_in_child(|| {
        for (stripe_count, lane_count) in [(1, 512), (64, 1)] {
            // The default strategy would take these tasks for a feed, and spin through its gaps.
            let idle = Idle::SpinThenPark(Duration::from_micros(50));
            let executor = create_builder(stripe_count).idle(idle).lane_bytes(MIN_LANE_BYTES).build().unwrap();
            for _ in 1..stripe_count {
                executor.execute_any(|| ()).unwrap();
            }
            let mut producers = Vec::from_iter((0..lane_count).map(|_| executor.producer()));
            let samples = Log::default();
            let mut measure_cpu_time_to_park = || {
                for producer in producers.iter_mut() {
                    producer.execute_at(0, |()| ()).unwrap();
                }
                let mut sample_stripe = || {
                    let log = samples.clone();
                    let handle = executor.handle();
                    let sample_index = samples.len();
                    let task = move |(): &mut ()| log.push((handle.stats().stripes[0].parks, get_thread_cpu_time()));
                    producers[0].execute_at(0, task).unwrap();
                    samples.wait_for_entries(sample_index + 1)[sample_index]
                };
                let (park_count, cpu_time_before) = sample_stripe();
                wait_until("the stripe has parked", || executor.stats().stripes[0].parks > park_count);
                sample_stripe().1 - cpu_time_before
            };
            // The first round opens the lanes.
            measure_cpu_time_to_park();
            let mean = (0..ROUND_COUNT).map(|_| measure_cpu_time_to_park()).sum::<Duration>() / ROUND_COUNT;
            assert!(mean < ms(if is_instrumented() { 200 } else { 10 }), "{mean:?} with {lane_count} lanes");
        }
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer and an emulator take page faults of their own")]
fn first_pass_through_a_lane_causes_no_page_faults() {
    fn get_fault_count() -> i64 {
        get_rusage(libc::RUSAGE_THREAD).ru_minflt
    }
    fn count_faults_in_first_pass() -> i64 {
        let executor = create_builder(1).lane_bytes(8 << 20).build().unwrap();
        let mut producer = executor.producer();
        let faults_before = get_fault_count();
        for _ in 0..32_000 {
            let payload = [1_u8; 240];
            producer.execute(0, move |()| _ = std::hint::black_box(payload)).unwrap();
        }
        get_fault_count() - faults_before
    }
    run_in_child(|| {
        // The first run includes the page faults for the program's code.
        count_faults_in_first_pass();
        let fault_count = count_faults_in_first_pass();
        // The lane has 2,048 pages.
        assert!(fault_count < 50, "{fault_count}");
    });
}

#[test]
fn failure_to_start_one_stripe_returns_the_cause_and_leaves_no_thread() {
    run_in_child(|| {
        shutdown_and_verify(create_builder(1).build().unwrap());
        let count_executor_threads = || list_threads().iter().filter(|(_, name)| name.starts_with("failing")).count();
        let create_failing_builder = || create_builder(4).name("failing").helpers(1..=1);
        let tokens = TokenCounter::default();
        let state_tokens = tokens.clone();
        let error = create_failing_builder()
            .build_with(move |stripe| {
                if stripe == 2 {
                    panic_silently("no memory for books");
                }
                state_tokens.create_token()
            })
            .unwrap_err();
        assert_eq!(error.stripe(), Some(2), "{error}");
        assert!(error.to_string().contains("no memory for books"), "{error}");
        assert_eq!(tokens.live_count(), 0, "{error}");

        let create_failing_builder = || create_builder(4).name("failing").helpers(1..=1);
        let error = create_failing_builder()
            .on_thread_start(|| {
                if get_worker_suffix() == "h0" {
                    panic_silently("hook");
                }
            })
            .build()
            .unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Panicked);
        // A joined thread remains listed in `/proc` for a short time.
        wait_until("no thread is left", || count_executor_threads() == 0);
    });
}

#[test]
#[cfg_attr(striped_instrumented, ignore = "a sanitizer aborts the process if a thread's stack cannot be allocated")]
fn a_thread_that_cannot_start_is_named_in_the_error_and_leaves_no_thread() {
    run_in_child(|| {
        let error = create_builder(4).name("failing").helpers(1..=1).stack_bytes(1 << 60).build().unwrap_err();
        assert!(error.to_string().starts_with("cannot start thread `failing-0`"), "{error}");
        wait_until("no thread is left", || list_threads().iter().all(|(_, name)| !name.starts_with("failing")));
    });
}

#[test]
fn reports_go_to_standard_error_until_a_logger_is_installed() {
    struct Logger;
    impl log::Log for Logger {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            eprintln!("logged {}: {}", record.level(), record.args());
        }
        fn flush(&self) {}
    }
    let stderr = run_in_child_with(&[], || {
        let executor = Executor::builder().stripes(1).build().unwrap();
        executor.submit(0, |()| panic_silently("first")).unwrap().wait().unwrap_err();
        log::set_logger(&Logger).unwrap();
        log::set_max_level(log::LevelFilter::Info);
        executor.submit(0, |()| panic_silently("second")).unwrap().wait().unwrap_err();
    });
    if let Some(stderr) = stderr {
        let has_line =
            |start: &str, end: &str| stderr.lines().any(|line| line.starts_with(start) && line.ends_with(end));
        assert!(has_line("striped-executor: ", "on stripe 0: first"), "{stderr}");
        assert!(has_line("logged ERROR: ", "on stripe 0: second"), "{stderr}");
    }
}

#[test]
fn every_call_in_a_forked_child_returns_an_error_without_hanging() {
    run_in_child(|| {
        let executor = create_builder(1).build().unwrap();
        let mut producer = executor.producer();
        let blocker = block_stripe(&executor, 0);
        producer.execute(0, |()| ()).unwrap();
        let reply = executor.submit(0, |()| ()).unwrap();
        // SAFETY: the child takes no lock that another thread may hold, and terminates with `_exit`.
        let child_pid = unsafe { libc::fork() };
        if child_pid == 0 {
            let error_kinds = [
                producer.execute(0, |()| ()).err().map(|rejection| rejection.kind()),
                executor.execute(0, |()| ()).err().map(|rejection| rejection.kind()),
                executor.producer().execute(0, |()| ()).err().map(|rejection| rejection.kind()),
                executor.execute_any(|| ()).err().map(|rejection| rejection.kind()),
                executor.flush().err().map(|error| error.kind()),
                reply.wait().err().map(|error| error.kind()),
            ];
            drop(producer);
            let is_expected = error_kinds == [Some(ErrorKind::Forked); 6] && !executor.shutdown().terminated;
            // SAFETY: `_exit` only terminates the process.
            unsafe { libc::_exit(i32::from(!is_expected)) };
        }
        let mut status = -1;
        // SAFETY: the kernel writes one integer.
        assert_eq!(unsafe { libc::waitpid(child_pid, &mut status, 0) }, child_pid);
        assert_eq!(status, 0);
        drop(blocker);
        assert_eq!(shutdown_and_verify(executor).completed, 3);
    });
}
