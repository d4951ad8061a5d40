//! Timers on real threads with the real clock. Exact timing is tested in `simulation`.

use std::rc::Rc;
use std::time::{Duration, Instant};

use striped_executor::{At, Builder, Context, ErrorKind, Executor, Group, Order, PanicPolicy, Timing};

use crate::support::*;

/// A stripe state with access to its context.
pub struct TestState {
    pub context: Context<TestState>,
    pub tick_count: u64,
}

pub fn build_test_executor(builder: Builder<TestState>) -> Executor<TestState> {
    builder.build_with_context(|context| TestState { context, tick_count: 0 }).unwrap()
}

/// Runs `task` on stripe 0 and returns its result.
pub fn run_on_stripe<T: Send + 'static>(
    executor: &Executor<TestState>,
    task: impl FnOnce(&mut TestState) -> T + Send + 'static,
) -> T {
    executor.submit(At(0), task).unwrap().wait().unwrap()
}

fn start_heartbeat(executor: &Executor<TestState>) {
    run_on_stripe(executor, |state| state.context.every(Duration::from_micros(100), |state| state.tick_count += 1));
}

fn get_fired_count(executor: &Executor<TestState>) -> u64 {
    executor.stats().total.timers_fired
}

#[test]
fn context_reports_its_stripe_and_builder_closures_need_no_type_annotations() {
    let executor = Executor::builder::<TestState>()
        .stripes(3)
        .on_stripe_start(|_, state| state.tick_count += 1)
        .build_with_context(|context| {
            context.after(Duration::ZERO, |state| state.tick_count += 1);
            TestState { context, tick_count: 0 }
        })
        .unwrap();
    wait_until("the timer of each stripe has fired", || get_fired_count(&executor) == 3);
    let results = executor
        .broadcast(|state| (state.context.index(), state.context.owns("XBT"), state.tick_count))
        .wait()
        .unwrap();
    assert_eq!(results, Vec::from_iter((0..3).map(|stripe| (stripe, stripe == executor.stripe_of("XBT"), 2))));
    let handle = run_on_stripe(&executor, |state| state.context.handle());
    assert_eq!(handle.submit(At(2), |state| state.context.index()).unwrap().wait(), Ok(2));
}

#[test]
fn timers_fire_in_order_and_never_early_in_every_idle_mode() {
    for mode in IdleMode::ALL {
        let executor = build_test_executor(mode.create_builder(1));
        let log = Log::default();
        let task_log = log.clone();
        let mut expected = run_on_stripe(&executor, move |state| {
            let start = Instant::now();
            let mut rng = fastrand::Rng::with_seed(1);
            let log = Rc::new(task_log);
            let mut expected = Vec::new();
            for number in 0..1000 {
                let deadline = start + Duration::from_micros(rng.u64(..60) * 500);
                let log = Rc::clone(&log);
                let timer =
                    state.context.at(deadline, move |_| log.push((deadline, number, Instant::now() >= deadline)));
                let is_cancelled = if rng.u8(..4) == 0 { state.context.cancel(timer) } else { false };
                if !is_cancelled {
                    expected.push((deadline, number, true));
                }
            }
            expected
        });
        expected.sort();
        assert_eq!(log.wait_for_entries(expected.len()), expected);
        let timer_count = expected.len() as u64;
        wait_until("the last timer has been counted", || executor.stats().total.completed == timer_count + 1);
        let latency = executor.latency();
        assert_eq!(latency.lateness.len(), timer_count);
        assert_eq!(latency.run.len(), timer_count + 1);
        assert_eq!(latency.wait.len(), 1);
        assert_eq!(shutdown_and_verify(executor).accepted, timer_count + 1);
        assert_eq!(log.len(), expected.len());
    }
}

#[test]
fn delay_is_measured_from_the_call_and_equal_delays_preserve_order() {
    let executor = build_test_executor(IdleMode::Spin.create_builder(1));
    let log = Log::default();
    let inside_log = log.clone();
    let outside_log = log.clone();
    run_on_stripe(&executor, move |state| {
        spin_micros(3000);
        for number in 0..2000 {
            let log = inside_log.clone();
            let called_at = Instant::now();
            state.context.after(ms(2), move |_| log.push((number, called_at.elapsed() >= ms(2))));
        }
    });
    let called_at = Instant::now();
    executor.execute_after(0, ms(5), move |_| outside_log.push((2000, called_at.elapsed() >= ms(5)))).unwrap();
    assert!(log.wait_for_entries(2001).into_iter().eq((0..=2000).map(|number| (number, true))));
}

#[test]
fn with_default_timing_a_due_timer_runs_before_the_next_task_of_a_backlog() {
    let executor = build_test_executor(create_builder(1));
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    for number in 0..200 {
        let log = log.clone();
        let task = move |state: &mut TestState| {
            log.push(2 * number);
            state.context.after(Duration::from_micros(number % 3), move |_| log.push(2 * number + 1));
            spin_micros(3);
        };
        executor.execute(0, task).unwrap();
    }
    drop(blocker);
    assert!(log.wait_for_entries(400).into_iter().eq(0..400), "{:?}", log.to_vec());
}

#[test]
fn self_renewing_timers_and_tasks_do_not_starve_each_other() {
    fn reschedule(state: &mut TestState) {
        state.context.after(Duration::ZERO, reschedule);
    }
    fn resubmit(state: &mut TestState) {
        _ = state.context.execute(0, resubmit);
    }
    for builder in [create_builder(1), create_builder(1).timing(Timing::Off).order(Order::PerProducer)] {
        let executor = build_test_executor(builder);
        run_on_stripe(&executor, |state| {
            resubmit(state);
            reschedule(state);
        });
        start_heartbeat(&executor);
        wait_until("the heartbeat has fired more than 20 times", || {
            run_on_stripe(&executor, |state| state.tick_count) > 20
        });
        shutdown_and_verify(executor);
    }
}

#[test]
fn a_flush_does_not_wait_for_timers_and_a_shutdown_drops_and_counts_them() {
    let executor = build_test_executor(create_builder(1));
    let tokens = TokenCounter::default();
    for token in [(); 5].map(|()| tokens.create_token()) {
        executor.execute_after(0, Duration::MAX, move |_| drop(token)).unwrap();
    }
    let token = tokens.create_token();
    let large_capture = [0_u128; 20];
    let panics_on_drop = PanicsOnDrop;
    run_on_stripe(&executor, move |state| {
        let context_clone = state.context.clone();
        state.context.every(TEST_TIMEOUT, move |_| _ = std::hint::black_box((&token, &context_clone, &large_capture)));
        state.context.after(TEST_TIMEOUT, move |_| drop(panics_on_drop));
    });
    executor.flush().unwrap();
    let handle = executor.handle();
    assert_eq!(handle.stats().total.timers_pending, 7);
    assert_eq!(tokens.live_count(), 6);
    let report = shutdown_and_verify(executor);
    let stats = handle.stats();
    assert_eq!(report.cancelled, 7);
    assert_eq!(stats.total.timers_dropped, 7);
    assert_eq!(stats.total.timers_pending, 0);
    assert_eq!(tokens.live_count(), 0);
    assert_eq!(stats.stripes[0].other_panics, 1);
}

#[test]
fn panicking_timer_poisons_its_stripe_and_other_timers_wait_for_recovery() {
    fn expire(_: &mut TestState) {
        panic_silently("in a timer");
    }
    let executor = build_test_executor(create_builder(1));
    start_heartbeat(&executor);
    run_on_stripe(&executor, |state| state.context.after(ms(1), expire));
    wait_until("the stripe is poisoned", || executor.flush().is_err());
    let error = executor.flush().unwrap_err();
    let fired_before = get_fired_count(&executor);
    assert_eq!(error.kind(), ErrorKind::Poisoned, "{error}");
    assert!(error.to_string().contains("expire"), "{error}");
    std::thread::sleep(ms(5));
    assert_eq!(get_fired_count(&executor), fired_before);
    executor.recover(0, |_| ()).unwrap();
    wait_until("the heartbeat has resumed", || get_fired_count(&executor) > fired_before + 2);
    assert_eq!(shutdown_and_verify(executor).panicked, 1);
}

#[test]
fn periodic_timer_survives_a_panic_only_if_its_state_does() {
    for (policy, expected_pending) in [(PanicPolicy::Continue, 1), (PanicPolicy::Restart, 0), (PanicPolicy::Stop, 0)] {
        let executor = build_test_executor(create_builder(1).panic_policy(policy).on_error(|_| ()));
        run_on_stripe(&executor, |state| {
            state.context.every(Duration::from_micros(100), |_| panic_silently("each time"))
        });
        wait_until("the timer has panicked", || {
            let total = executor.stats().total;
            total.panicked > 2 * expected_pending && total.timers_pending == expected_pending
        });
        let report = shutdown_and_verify(executor);
        assert_eq!(report.panicked > 1, expected_pending == 1);
        assert_eq!(report.cancelled, 1);
    }
}

#[test]
fn blocked_timer_is_named_in_an_alarm() {
    let alarms = Log::default();
    let gate = Gate::default();
    let executor =
        build_test_executor(create_builder(1).starvation_threshold(ms(20)).on_starvation(alarms.create_handler()));
    let timer_gate = gate.clone();
    fn create_stalling_timer(gate: Gate) -> impl FnOnce(&mut TestState) {
        move |_| gate.wait()
    }
    run_on_stripe(&executor, move |state| state.context.after(ms(1), create_stalling_timer(timer_gate)));
    wait_until("an alarm names the timer", || {
        alarms.to_vec().iter().any(|alarm| alarm.task.is_some_and(|task| task.contains("create_stalling_timer")))
    });
    gate.open();
}

#[test]
fn quiesce_suspends_timers_and_drain_stops_them() {
    let first = build_test_executor(create_builder(1));
    let second = build_test_executor(create_builder(1));
    let second_handle = second.handle();
    let forward_tick = move |state: &mut TestState| {
        state.tick_count += 1;
        spin_micros(50);
        second_handle.execute(0, |state| state.tick_count += 1).unwrap();
    };
    run_on_stripe(&first, |state| state.context.every(Duration::from_micros(60), forward_tick));
    let group = Group::new().with(&first).with(&second);
    let read_count = |stage| run_on_stripe(stage, |state| state.tick_count);
    for _ in 0..30 {
        let sample_counts = || {
            let initial_count = read_count(&first);
            std::thread::sleep(Duration::from_micros(300));
            [initial_count, read_count(&second), read_count(&first)]
        };
        let counts = group.quiesce(TEST_TIMEOUT, sample_counts).unwrap();
        assert_eq!(counts, [counts[0]; 3]);
        wait_until("the timer has resumed", || get_fired_count(&first) > counts[0]);
    }
    group.drain(TEST_TIMEOUT).unwrap();
    assert_eq!(shutdown_and_verify(first).panicked, 0);
    assert_eq!(shutdown_and_verify(second).panicked, 0);
}

#[test]
fn periodic_timer_is_not_classified_as_a_feed() {
    let executor = build_test_executor(IdleMode::SpinThenPark.create_builder(1));
    run_on_stripe(&executor, |state| state.context.every(ms(50), |_| ()));
    wait_until("the timer has fired more than 20 times", || get_fired_count(&executor) > 20);
    let found_parked_before = executor.stats().total.found_parked;
    // These tasks are too far apart to be classified as a feed. Some may arrive while the timer is running.
    for _ in 0..10 {
        std::thread::sleep(ms(160));
        run_on_stripe(&executor, |_| ());
    }
    assert!(executor.stats().total.found_parked > found_parked_before);
}
