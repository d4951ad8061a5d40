use std::sync::mpsc;
use std::time::{Duration, Instant};

use striped_executor::{Executor, Idle, Placement, StripeStats};

use crate::support::*;

/// Measures the time from the end of a task until the stripe parks. In a debug build it far exceeds the spin duration.
fn measure_park_delay(executor: &Executor) -> Duration {
    let handle = executor.handle();
    let read_park_count = move |(): &mut ()| (handle.stats().total.parks, Instant::now());
    let (park_count, task_end) = executor.submit(0, read_park_count).unwrap().wait().unwrap();
    while executor.stats().total.parks == park_count {
        assert!(task_end.elapsed() < TEST_TIMEOUT, "the stripe did not park within {TEST_TIMEOUT:?}");
        std::thread::yield_now();
    }
    task_end.elapsed()
}

#[test]
fn a_submit_that_races_with_parking_wakes_the_stripe_without_the_backstop() {
    for idle in [Idle::Park, Idle::SpinThenPark(Duration::ZERO), Idle::SpinThenPark(Duration::from_micros(10))] {
        let executor = IdleMode::SpinThenPark.create_builder(1).idle(idle).lane_bytes(2048).build().unwrap();
        let mut producer = executor.producer();
        let mut rng = fastrand::Rng::with_seed(5);
        let (done_sender, done_receiver) = mpsc::channel();
        // The pauses are spread on both sides of `park_delay`. The 500 µs cap keeps the test short on a busy host.
        let park_delay = (0..10).map(|_| measure_park_delay(&executor)).fold(ms(1) / 2, Duration::min);
        // If this thread shares the stripe's CPU, every task may find the stripe parked.
        let took_both_paths = |stats: &StripeStats| (1..stats.completed).contains(&stats.found_parked);
        for round in 0.. {
            if round >= 1500 && took_both_paths(&executor.stats().stripes[0]) {
                break;
            }
            let start = Instant::now();
            let pause = park_delay.mul_f64(1.5 * rng.f64());
            let done_sender = done_sender.clone();
            while start.elapsed() < pause {}
            let task = move || done_sender.send(()).unwrap();
            match round % 4 {
                0 if round > 750 => executor.execute_any(task).unwrap(),
                1 => executor.producer().execute(0, move |()| task()).unwrap(),
                _ => producer.execute(0, move |()| task()).unwrap(),
            }
            // Spin before blocking: after a wake-up, this thread would submit too late to race with parking.
            let sent_at = Instant::now();
            let mut is_done = false;
            while !is_done && sent_at.elapsed() < ms(1) / 5 {
                is_done = done_receiver.try_recv().is_ok();
            }
            if !is_done {
                done_receiver.recv_timeout(TEST_TIMEOUT).unwrap();
            }
        }
        let stats = executor.stats().stripes.remove(0);
        assert_eq!(stats.placement, Placement::Pinned, "{idle:?}: {stats:?}");
        assert_eq!(stats.backstop_wakes, 0, "{idle:?}: {stats:?}");
        shutdown_and_verify(executor);
    }
}

#[test]
fn tasks_may_use_the_park_token_of_their_thread() {
    let executor = IdleMode::SpinThenPark.create_builder(1).build().unwrap();
    for handle in (0..10).map(|_| executor.handle()) {
        // The count is read inside the task, so only a later park can increase it.
        let set_token = move |(): &mut ()| {
            std::thread::current().unpark();
            handle.stats().stripes[0].parks
        };
        let park_count = executor.submit(0, set_token).unwrap().wait().unwrap();
        wait_until("the stripe has parked with the token set", || executor.stats().stripes[0].parks > park_count);
        // This task would hang if the stripe had consumed the token.
        executor.submit(0, |()| std::thread::park()).unwrap().wait().unwrap();
    }
    // Waiting for a reply does not consume the caller's token either.
    std::thread::current().unpark();
    executor.submit(0, |()| std::thread::sleep(ms(5))).unwrap().wait().unwrap();
    std::thread::park();
    assert_eq!(executor.stats().stripes[0].backstop_wakes, 0);
}

#[test]
fn only_the_stripe_that_receives_a_task_wakes() {
    let executor = create_builder(3).build().unwrap();
    wait_until("every stripe has parked", || executor.stats().stripes.iter().all(|stripe| stripe.parks == 1));
    for round in 2..12 {
        executor.execute_at(1, |()| ()).unwrap();
        wait_until("stripe 1 has parked again", || executor.stats().stripes[1].parks >= round);
    }
    let stats = executor.stats();
    assert_eq!(stats.stripes[0].parks, 1);
    assert_eq!(stats.stripes[2].parks, 1);
}

#[test]
fn spinning_stripe_never_parks() {
    let executor = IdleMode::Spin.create_builder(1).build().unwrap();
    std::thread::sleep(ms(20));
    executor.submit(0, |()| ()).unwrap().wait().unwrap();
    IdleMode::Spin.assert_in_effect(&executor);
}

#[test]
fn panic_in_the_first_iteration_after_a_wake_up_loses_no_later_wake_up() {
    for (mode, panics_in_hook) in
        [IdleMode::SpinThenPark, IdleMode::Park].into_iter().flat_map(|mode| [(mode, false), (mode, true)])
    {
        let executor = mode
            .create_builder(1)
            .on_batch_end(move |()| {
                if panics_in_hook {
                    panic_silently("hook");
                }
            })
            .build()
            .unwrap();
        let mut first_producer = executor.producer();
        let mut second_producer = executor.producer();
        for handle in (0..5).map(|_| executor.handle()) {
            let reply = first_producer.submit(0, move |()| handle.stats().total.parks).unwrap();
            second_producer.execute(0, |()| panic_silently("task")).unwrap();
            let park_count = reply.wait().unwrap();
            assert_eq!(executor.flush().is_err(), panics_in_hook);
            wait_until("the stripe has parked", || executor.stats().total.parks > park_count);
        }
        mode.assert_in_effect(&executor);
        assert_eq!(executor.stats().stripes[0].backstop_wakes, 0);
    }
}
