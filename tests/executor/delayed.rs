//! Tasks of `execute_after`: ordering, the memory limit, and behaviour at shutdown.

use std::time::Duration;

use striped_executor::{At, ErrorKind, Executor, Group, Order, Simulation, WhenFull};

use crate::support::*;
use crate::timers::{TestState, build_test_executor, run_on_stripe};

const HOUR: Duration = Duration::from_secs(3600);
/// The memory counted for each delayed task, as documented by `Builder::delayed_bytes`.
const TASK_BYTES: usize = 96;

/// Advances the simulated clock by `duration` inside the quiesce of a temporary executor, so that no other one runs.
fn advance_while_blocked(simulation: &Simulation, duration: Duration) {
    let temporary = create_builder(1).simulated(simulation).build().unwrap();
    Group::new().with(&temporary).quiesce(HOUR, || simulation.advance(duration)).unwrap();
}

fn create_log_task(log: &Log<u64>, entry: u64) -> impl FnOnce(&mut TestState) + Send + use<> {
    let log = log.clone();
    move |_| log.push(entry)
}

#[test]
fn overdue_delayed_tasks_and_timers_of_a_blocked_stripe_fire_in_order_of_deadline() {
    let executor = build_test_executor(create_builder(1));
    let log = Log::default();
    let timer = create_log_task(&log, 250);
    let gate = Gate::default();
    let task_gate = gate.clone();
    let start = std::time::Instant::now();
    let set_timer_and_block = move |state: &mut TestState| {
        state.context.at(start + ms(10), timer);
        task_gate.wait();
    };
    executor.execute(0, set_timer_and_block).unwrap();
    // Each entry is (earliest possible deadline, latest possible deadline, ID), so a slow thread cannot fail the test.
    let mut deadlines = vec![(start + ms(10), start + ms(10), 250)];
    for delay in [30, 20, 0] {
        let submit_time = std::time::Instant::now();
        executor.execute_after(0, ms(delay), create_log_task(&log, delay)).unwrap();
        deadlines.push((submit_time + ms(delay), std::time::Instant::now() + ms(delay), delay));
    }
    std::thread::sleep(ms(31));
    gate.open();
    let fired = Vec::from_iter(
        log.wait_for_entries(4).into_iter().map(|id| *deadlines.iter().find(|bounds| bounds.2 == id).unwrap()),
    );
    assert!(fired.array_windows().all(|[first, second]| first.0 <= second.1), "{:?}", log.to_vec());
}

#[test]
fn delayed_tasks_keep_their_order_across_lanes_classes_and_other_tasks() {
    for seed in 0..40 {
        let simulation = Simulation::seeded(seed);
        let log = Log::default();
        let mut rng = fastrand::Rng::with_seed(seed);
        let order = if seed % 2 == 0 { Order::Submission } else { Order::PerProducer };
        let executor = build_test_executor(create_builder(1).order(order).simulated(&simulation));
        let mut producers = [executor.producer(), executor.producer(), executor.urgent().producer()];
        let mut delays = Vec::from_iter(0..600);
        rng.shuffle(&mut delays);
        for &delay in &delays {
            let producer = &mut producers[rng.usize(..3)];
            producer.execute_after(0, ms(delay), create_log_task(&log, delay)).unwrap();
            for _ in 0..rng.u8(..3) {
                producer.execute(0, |state| state.tick_count += 1).unwrap();
            }
        }
        advance_while_blocked(&simulation, ms(400));
        simulation.advance(HOUR);
        assert!(log.to_vec() == Vec::from_iter(0..600), "seed {seed}");
    }
}

#[test]
fn a_delayed_task_behind_a_backlog_starves_no_timer() {
    let simulation = Simulation::new();
    let log = Log::default();
    let executor = build_test_executor(create_builder(1).simulated(&simulation));
    let timer = create_log_task(&log, 1000);
    run_on_stripe(&executor, |state| state.context.after(ms(2), timer));
    for number in 0..100 {
        executor.execute(0, create_log_task(&log, number)).unwrap();
    }
    executor.execute_after(0, ms(1), create_log_task(&log, 100)).unwrap();
    advance_while_blocked(&simulation, ms(3));
    simulation.run_until_idle();
    assert_eq!(log.to_vec(), Vec::from_iter([0, 1000].into_iter().chain(1..=100)));
}

fn build_with_delayed_limit(simulation: Option<&Simulation>, policy: WhenFull) -> Executor<TestState> {
    build_test_executor(
        create_builder(2).simulated(simulation).when_full(policy).delayed_bytes(10 * TASK_BYTES).on_error(|_| ()),
    )
}

#[test]
fn the_policy_applies_at_the_limit_of_delayed_tasks() {
    for policy in [WhenFull::Reject, WhenFull::Discard, WhenFull::Wait] {
        let simulation = Simulation::new();
        let executor = build_with_delayed_limit(Some(&simulation), policy);
        let submit_delayed = |stripe| executor.execute_after(At(stripe), HOUR, |state| state.tick_count += 1);
        for index in 0..20 {
            submit_delayed(index % 2).unwrap();
        }
        let inside_result = run_on_stripe(&executor, |state| {
            state.context.execute_after(At(0), HOUR, |_| ()).map_err(|rejection| rejection.kind())
        });
        assert_eq!(inside_result, if policy == WhenFull::Discard { Ok(()) } else { Err(ErrorKind::Full) });
        match (policy, submit_delayed(0)) {
            (WhenFull::Reject, result) => assert!(result.unwrap_err().to_string().contains("`delayed_bytes`")),
            (WhenFull::Discard, result) => {
                assert!(result.is_ok());
                assert_eq!(executor.stats().total.discarded, 2);
            }
            (_, result) => {
                assert!(result.is_ok());
                assert_eq!(simulation.elapsed(), HOUR);
            }
        }
        simulation.advance(2 * HOUR);
        assert_eq!(run_on_stripe(&executor, |state| state.tick_count), if policy == WhenFull::Wait { 11 } else { 10 });
        for _ in 0..10 {
            submit_delayed(0).unwrap();
        }
        assert_eq!(executor.stats().total.discarded, if policy == WhenFull::Discard { 2 } else { 0 });
    }
}

#[test]
fn a_wait_at_the_limit_ends_when_a_task_fires_or_the_executor_closes() {
    let executor = build_with_delayed_limit(None, WhenFull::Wait);
    let log = Log::default();
    for number in 0..50 {
        executor.execute_after(At(0), ms(2), create_log_task(&log, number)).unwrap();
    }
    assert_eq!(log.wait_for_entries(50), Vec::from_iter(0..50));

    let submit_delayed = || executor.execute_after(At(1), HOUR, |_| ()).map_err(|rejection| rejection.kind());
    for _ in 0..10 {
        submit_delayed().unwrap();
    }
    assert_eq!(Group::new().with(&executor).quiesce(TEST_TIMEOUT, submit_delayed), Ok(Err(ErrorKind::Deadlock)));
    std::thread::scope(|scope| {
        let waiter = scope.spawn(submit_delayed);
        std::thread::sleep(ms(5));
        executor.close();
        assert_eq!(waiter.join().unwrap(), Err(ErrorKind::Closed));
    });
}

#[test]
fn a_due_timer_fires_at_every_kind_of_shutdown_and_its_inside_submit_runs() {
    let shutdown_actions: [fn(Executor<TestState>); 3] = [
        drop,
        |executor| _ = shutdown_and_verify(executor),
        |executor| Group::new().with(&executor).drain(TEST_TIMEOUT).unwrap(),
    ];
    for round in 0..90 {
        let simulation = (round % 2 == 0).then(|| Simulation::seeded(round));
        let executor = build_test_executor(create_builder(2).simulated(simulation.as_ref()));
        let log = Log::default();
        let forwarded_task = create_log_task(&log, 1);
        let inner_timer = create_log_task(&log, 1);
        executor
            .execute_after(At(0), Duration::ZERO, |state| state.context.execute(At(1), forwarded_task).unwrap())
            .unwrap();
        let set_inner_timer = |state: &mut TestState| _ = state.context.after(Duration::ZERO, inner_timer);
        executor.execute(At(1), |state| _ = state.context.after(Duration::ZERO, set_inner_timer)).unwrap();
        shutdown_actions[round as usize % 3](executor);
        assert_eq!(log.to_vec(), [1, 1], "round {round}");
    }
}

#[test]
fn pending_timers_are_reported_and_do_not_delay_shutdown() {
    fn renew_timer(state: &mut TestState) {
        state.context.after(Duration::from_nanos(1), renew_timer);
    }
    let errors = Log::default();
    let executor = build_test_executor(create_builder(1).on_error(errors.create_handler()));
    run_on_stripe(&executor, |state| state.context.every(Duration::from_nanos(1), |_| ()));
    run_on_stripe(&executor, renew_timer);

    executor.execute_after(0, HOUR, |_| ()).unwrap();
    let report = shutdown_and_verify(executor);
    assert_eq!(report.timers_dropped, 3, "{report}");
    assert_eq!(report.cancelled, 3, "{report}");
    std::assert_matches!(&errors.to_vec()[..], [error] if error.to_string().contains("stripe 0 dropped 2 timers"));
}

#[test]
fn drain_terminates_when_a_timer_renews_itself_through_tasks() {
    fn renew_and_submit(state: &mut TestState) {
        state.context.after(Duration::ZERO, renew_and_submit);
        _ = state.context.execute(0, |_| ());
    }
    fn renew_with_delayed_task(state: &mut TestState) {
        _ = state.context.execute_after(0, Duration::ZERO, renew_with_delayed_task);
    }
    for renew_timer in [renew_and_submit, renew_with_delayed_task] {
        let executor = build_test_executor(create_builder(1).on_error(|_| ()));
        let log = Log::default();
        run_on_stripe(&executor, renew_timer);
        // The renewals that occur while this backlog runs must not prevent its last task's timer from firing.
        let last_timer = create_log_task(&log, 1);
        let blocker = block_stripe(&executor, 0);
        for _ in 0..200 {
            executor.execute(0, |_| spin_micros(50)).unwrap();
        }
        executor.execute(0, |state| _ = state.context.after(Duration::ZERO, last_timer)).unwrap();
        let group = Group::new().with(&executor);
        assert_eq!(group.drain(Duration::ZERO).unwrap_err().kind(), ErrorKind::Timeout);
        drop(blocker);
        assert_eq!(group.drain(TEST_TIMEOUT), Ok(()));
        assert_eq!(log.to_vec(), vec![1]);
    }
}
