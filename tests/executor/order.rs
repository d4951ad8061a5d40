use std::sync::atomic::{AtomicU64, Ordering::*};
use std::sync::{Arc, Mutex};
use std::thread;

use striped_executor::{Handle, Order, Timing};

use crate::support::*;

const TIMINGS: [Timing; 3] = [Timing::Every, Timing::Sampled(7), Timing::Off];

#[test]
fn tasks_of_one_producer_and_key_run_in_order_under_every_setting() {
    let settings =
        [Order::Submission, Order::PerProducer].into_iter().flat_map(|order| TIMINGS.map(|timing| (order, timing)));
    for ((order, timing), mode) in settings.flat_map(|setting| IdleMode::ALL.map(|mode| (setting, mode))) {
        let executor = mode
            .create_builder(3)
            .order(order)
            .timing(timing)
            .lane_bytes(4096)
            .build_with(|_| [[0_u32; 5]; 12])
            .unwrap();
        thread::scope(|scope| {
            for producer_index in 0..12 {
                let mut producer = executor.producer();
                scope.spawn(move || {
                    for (number, key) in (0..400).flat_map(|number| (0..5).map(move |key| (number, key))) {
                        let task = move |next_number: &mut [[u32; 5]; 12]| {
                            assert_eq!(std::mem::replace(&mut next_number[producer_index][key], number + 1), number);
                        };
                        producer.execute(key, task).unwrap();
                    }
                });
            }
        });
        mode.assert_in_effect(&executor);
        let report = shutdown_and_verify(executor);
        assert_eq!(report.completed, 24_000, "{order:?} {timing:?}");
        assert_eq!(report.panicked, 0, "{order:?} {timing:?}");
    }
}

/// Returns a task that asserts that the state equals `number`, and then increments it.
fn create_sequence_check(number: u64) -> impl FnOnce(&mut u64) + Send {
    move |next_number| assert_eq!(std::mem::replace(next_number, number + 1), number)
}

#[test]
fn threads_that_alternate_on_one_key_preserve_its_order() {
    const TASK_COUNT: u64 = 6000;
    for (timing, mode) in TIMINGS.into_iter().zip(IdleMode::ALL) {
        let executor = mode.create_builder(1).timing(timing).build_with(|_| 0).unwrap();
        let next_number = Mutex::new(0);
        thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(|| {
                    for _ in 0..TASK_COUNT / 12 {
                        let mut next_number = next_number.lock().unwrap();
                        executor.execute("key", create_sequence_check(*next_number)).unwrap();
                        *next_number += 1;
                        drop(next_number);
                        thread::yield_now();
                    }
                });
            }
        });
        mode.assert_in_effect(&executor);
        assert_eq!(shutdown_and_verify(executor).completed, TASK_COUNT);
    }
}

#[test]
fn one_thread_preserves_order_across_dormant_and_replaced_producers() {
    let executor = IdleMode::Spin.create_builder(1).lane_bytes(16 << 10).build_with(|_| 0).unwrap();
    let mut producers: Vec<_> = (0..40).map(|_| executor.producer()).collect();
    let mut rng = fastrand::Rng::with_seed(3);
    for number in 0..60_000 {
        // Long runs on only two producers let the lanes of the others become dormant.
        let producer_index = rng.usize(..if number % 10_000 < 9000 { 2 } else { 40 });
        match rng.u16(..2000) {
            0..4 => producers[producer_index] = executor.producer(),
            4 => thread::sleep(ms(3)),
            _ => {}
        }
        producers[producer_index].execute(0, create_sequence_check(number)).unwrap();
    }
    IdleMode::Spin.assert_in_effect(&executor);
    assert_eq!(shutdown_and_verify(executor).completed, 60_000);
}

#[test]
fn a_backlog_in_many_lanes_runs_in_the_order_of_submission() {
    let executor = create_builder(1).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    let mut producers: Vec<_> = (0..9).map(|_| executor.producer()).collect();
    for number in 0..3000 {
        producers[number * number % 9].execute(0, log.create_task(number)).unwrap();
    }
    drop(blocker);
    shutdown_and_verify(executor);
    assert_eq!(log.to_vec(), Vec::from_iter(0..3000));
}

#[test]
fn a_busy_lane_does_not_starve_another_when_order_is_per_producer() {
    let executor = create_builder(1).order(Order::PerProducer).lane_bytes(1 << 20).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    let mut busy_producer = executor.producer();
    let mut quiet_producer = executor.producer();
    for _ in 0..10_000 {
        busy_producer.execute(0, log.create_task("busy")).unwrap();
    }
    quiet_producer.execute(0, log.create_task("quiet")).unwrap();
    drop(blocker);
    shutdown_and_verify(executor);
    assert!(log.to_vec().iter().position(|&name| name == "quiet").unwrap() <= 1024);
}

#[test]
fn task_runs_if_its_producer_is_dropped_immediately_after_the_push() {
    let executor = create_builder(1).lane_bytes(2048).build().unwrap();
    let run_count = Arc::new(AtomicU64::new(0));
    for number in 1..=500 {
        let count = Arc::clone(&run_count);
        executor.producer().execute(0, move |()| _ = count.fetch_add(1, SeqCst)).unwrap();
        wait_until("the task has run", || run_count.load(SeqCst) == number);
    }
    shutdown_and_verify(executor);
}

#[test]
fn submits_from_an_exiting_thread_preserve_order() {
    struct SubmitsOnDrop(Handle<u64>);
    impl Drop for SubmitsOnDrop {
        fn drop(&mut self) {
            for number in 100..110 {
                self.0.execute(0, create_sequence_check(number)).unwrap();
            }
        }
    }
    thread_local!(static SUBMIT_ON_EXIT: std::cell::OnceCell<SubmitsOnDrop> = const { std::cell::OnceCell::new() });

    // The order of thread-local destructors is unspecified, so test both registration orders.
    for (order, registered_first) in
        [Order::Submission, Order::PerProducer].into_iter().flat_map(|order| [(order, true), (order, false)])
    {
        let executor = create_builder(1).order(order).build_with(|_| 0).unwrap();
        let handle = executor.handle();
        let blocker = block_stripe(&executor, 0);
        let submitter = move || {
            let register = || SUBMIT_ON_EXIT.with(|cell| _ = cell.get_or_init(|| SubmitsOnDrop(handle.clone())));
            if registered_first {
                register();
            }
            for number in 0..100 {
                handle.execute(0, create_sequence_check(number)).unwrap();
            }
            register();
        };
        thread::spawn(submitter).join().unwrap();
        drop(blocker);
        assert_eq!(shutdown_and_verify(executor).completed, 111);
    }
}

#[test]
fn key_is_not_dropped_before_its_task_is_queued() {
    /// Models a lock on the key: when it is dropped, the next lock holder submits immediately.
    struct Lease(striped_executor::Handle, Log<&'static str>);
    impl std::hash::Hash for Lease {
        fn hash<H: std::hash::Hasher>(&self, _: &mut H) {}
    }
    impl Drop for Lease {
        fn drop(&mut self) {
            self.0.execute(0, self.1.create_task("second")).unwrap();
        }
    }
    let executor = create_builder(1).build().unwrap();
    let log = Log::default();
    executor.execute(Lease(executor.handle(), log.clone()), log.create_task("first")).unwrap();
    assert_eq!(log.wait_for_entries(2), ["first", "second"]);
}
