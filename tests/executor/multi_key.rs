//! Multi-key tasks: their order, their acceptance, the wait at them, and their failures.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use striped_executor::{
    Ahead, At, Cause, ErrorKind, Executor, Handle, Hop, LookAhead, Order, PanicPolicy, SendContext, Simulation, States,
    TaskStatus, TimerId, WhenFull,
};

use crate::support::*;

type Events = Vec<u64>;

fn build_event_logs(stripe_count: usize) -> Executor<Events> {
    create_builder(stripe_count).build_with(|_| Events::new()).unwrap()
}

fn push_to_both(event: u64) -> impl FnOnce(&mut States<'_, Events>) + Send {
    move |states| {
        states[0].push(event);
        states[1].push(event);
    }
}

fn get_events(handle: &Handle<Events>) -> Vec<Events> {
    handle.broadcast(|events| events.clone()).wait().unwrap()
}

#[test]
fn a_task_runs_once_at_its_position_on_each_stripe() {
    let executor = build_event_logs(3);
    let blocker = block_stripe(&executor, 1);
    let mut producer = executor.producer();
    producer.execute(At(1), |events| events.push(1)).unwrap();
    producer.execute_multi([At(0), At(1)], push_to_both(2)).unwrap();
    producer.execute(At(0), |events| events.push(3)).unwrap();
    producer.execute_multi([At(2), At(2)], push_to_both(4)).unwrap();
    let reply =
        producer.submit_multi([At(2), At(0), At(2)], |states| [0, 1, 2].map(|key| states[key].clone())).unwrap();
    drop(blocker);
    assert_eq!(reply.wait().unwrap(), [vec![4, 4], vec![2, 3], vec![4, 4]]);
    assert_eq!(get_events(&executor), [vec![2, 3], vec![1, 2], vec![4, 4]]);
    shutdown_and_verify(executor);
}

#[test]
fn concurrent_transfers_never_deadlock_and_no_broadcast_sees_half_of_one() {
    let builders = IdleMode::ALL.map(|mode| mode.create_builder(2)).into_iter().chain([create_builder(4)]);
    for builder in builders {
        let executor = builder.lane_bytes(MIN_LANE_BYTES).build_with(|_| 0_i64).unwrap();
        std::thread::scope(|scope| {
            for seed in 0..3 {
                let handle = executor.handle();
                scope.spawn(move || {
                    let mut random = fastrand::Rng::with_seed(seed);
                    for index in 0..200 {
                        let keys = [(); 3].map(|()| At(random.usize(..4)));
                        let transfer = |states: &mut States<'_, i64>| {
                            states[0] -= 3;
                            states[1] += 1;
                            states[2] += 2;
                        };
                        handle.execute_multi(keys, transfer).unwrap();
                        handle.urgent().execute(keys[0], |_| ()).unwrap();
                        if index % 20 == 0 {
                            assert_eq!(handle.broadcast(|balance| *balance).wait().unwrap().iter().sum::<i64>(), 0);
                        }
                    }
                });
            }
        });
        assert_eq!(shutdown_and_verify(executor).cancelled, 0);
    }
}

#[test]
fn settings_without_one_order_are_rejected() {
    let executor = build_event_logs(2);
    let error = executor.urgent().execute_multi([1, 1], push_to_both(1)).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("cannot be urgent"), "{error}");
    let executor = create_builder(2).order(Order::PerProducer).build_with(|_| Events::new()).unwrap();
    let error = executor.execute_multi([1, 2], push_to_both(1)).unwrap_err();
    assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains("`Order::Submission`"), "{error}");
}

#[test]
fn a_task_that_one_stripe_rejects_is_queued_on_none() {
    let builder = create_builder(2).lane_bytes(MIN_LANE_BYTES).when_full(WhenFull::Reject);
    let executor = builder.build_with(|_| Events::new()).unwrap();
    let blocker = block_stripe(&executor, 1);
    let mut producer = executor.producer();
    fill_queue(|_| producer.execute(At(1), |_| ()));
    let error = producer.execute_multi([At(0), At(1)], push_to_both(1)).unwrap_err();
    assert_eq!((error.kind(), error.stripe()), (ErrorKind::Full, Some(1)));
    assert_eq!(producer.submit(At(0), |events| events.len()).unwrap().wait(), Ok(0));
    drop(blocker);
    let request = producer.request().execute_multi([At(0), At(1)], error.into_task());
    create_runtime().block_on(request.send_async()).unwrap();
    assert_eq!(get_events(&executor), [[1], [1]]);
    assert_eq!(shutdown_and_verify(executor).cancelled, 0);
}

#[test]
fn a_waiting_stripe_parks_runs_other_work_and_names_the_stripe_that_it_waits_for() {
    let alarms = Log::default();
    let builder = create_builder(2).starvation_threshold(ms(20)).on_starvation(alarms.create_handler());
    let executor = builder.build_with(|_| Events::new()).unwrap();
    let blocker = block_stripe(&executor, 1);
    let (timer_sender, timer_receiver) = mpsc::channel();
    executor.execute_after(At(0), ms(30), move |events| timer_sender.send(events.len()).unwrap()).unwrap();
    executor.execute_multi([At(0), At(1)], push_to_both(2)).unwrap();
    executor.execute(At(0), |events| events.push(3)).unwrap();
    assert_eq!(timer_receiver.recv(), Ok(0));
    executor.urgent().submit(At(0), |events| events.push(1)).unwrap().wait().unwrap();
    let unordered_log = Log::default();
    executor.execute_any(unordered_log.create_unordered_task(())).unwrap();
    unordered_log.wait_for_entries(1);

    wait_until("stripe 0 has an alarm that names stripe 1", || {
        alarms.to_vec().iter().any(|alarm| alarm.stripe == 0 && matches!(alarm.cause, Cause::HeldUp { stripe: 1, .. }))
    });
    wait_until("stripe 0 has parked", || executor.stats().stripes[0].parks > 0);
    drop(blocker);
    assert_eq!(get_events(&executor), [vec![1, 2, 3], vec![2]]);
}

#[test]
fn a_panic_poisons_every_stripe_before_the_reply_fails() {
    let executor = build_event_logs(3);
    let blocker = block_stripe(&executor, 1);
    let reply = executor.submit_multi([At(0), At(1)], |_| panic_silently("half a transfer")).unwrap();
    executor.execute_multi([At(0), At(1)], push_to_both(2)).unwrap();
    drop(blocker);
    let error = reply.wait().unwrap_err();
    assert_eq!((error.kind(), error.task_status()), (ErrorKind::Panicked, TaskStatus::Ran));
    for stripe in [0, 1] {
        let error = executor.execute_multi([At(2), At(stripe)], push_to_both(9)).unwrap_err();
        assert!(error.kind() == ErrorKind::Poisoned && error.to_string().contains("half a transfer"), "{error}");
    }
    for stripe in [0, 1] {
        executor.recover(stripe, |events| events.push(1)).unwrap();
    }
    assert_eq!(get_events(&executor), [vec![1, 2], vec![1, 2], vec![]]);
    assert_eq!(shutdown_and_verify(executor).panicked, 2);
}

#[test]
fn a_panic_restarts_every_stripe_under_that_policy() {
    let executor = create_builder(2).panic_policy(PanicPolicy::Restart).build_with(|_| Events::new()).unwrap();
    executor.execute_multi([At(0), At(1)], push_to_both(1)).unwrap();
    executor.execute_multi([At(0), At(1)], |_| panic_silently("restart")).unwrap();
    executor.execute_multi([At(0), At(1)], push_to_both(2)).unwrap();
    assert_eq!(get_events(&executor), [[2], [2]]);
}

#[test]
fn waits_for_a_stripe_that_waits_for_a_poisoned_one_fail_until_the_repair() {
    let executor = create_builder(3).lane_bytes(MIN_LANE_BYTES).build_with(|_| Events::new()).unwrap();
    let blocker = block_stripe(&executor, 2);
    executor.execute(At(2), |_| panic_silently("the root cause")).unwrap();
    let mut multi_reply = executor.submit_multi([At(1), At(2)], push_to_both(1)).unwrap();
    executor.execute_multi([At(0), At(1)], push_to_both(2)).unwrap();
    let mut reply = executor.submit(At(0), |events| events.clone()).unwrap();
    drop(blocker);

    let full_lane_error = std::iter::repeat_with(|| executor.execute(At(0), |_| ())).find_map(Result::err).unwrap();
    let errors = [
        reply.wait_timeout(TEST_TIMEOUT).unwrap_err(),
        multi_reply.wait_timeout(TEST_TIMEOUT).unwrap_err(),
        executor.flush().unwrap_err(),
        full_lane_error.into(),
    ];
    for error in errors {
        assert!(error.kind() == ErrorKind::Poisoned && error.to_string().contains("the root cause"), "{error}");
    }
    executor.recover(2, |_| ()).unwrap();
    assert_eq!(reply.wait(), Ok(vec![2]));
    assert_eq!(get_events(&executor), [vec![2], vec![1, 2], vec![1]]);
}

#[test]
fn a_task_is_cancelled_on_all_stripes_if_one_stops_or_the_executor_aborts() {
    for aborts in [false, true] {
        let tokens = TokenCounter::default();
        let executor = create_builder(2).panic_policy(PanicPolicy::Stop).on_error(|_| ()).build_with(|_| 0).unwrap();
        let blocker = block_stripe(&executor, 1);
        executor.execute(At(1), |_| panic_silently("stop")).unwrap();
        let token = tokens.create_token();
        let reply = executor.submit_multi([At(0), At(1)], move |_| drop(token)).unwrap();
        if aborts {
            executor.abort();
        }
        drop(blocker);
        assert_eq!(reply.wait().unwrap_err().kind(), ErrorKind::Cancelled);
        assert_eq!(shutdown_and_verify(executor).cancelled, 2 + u64::from(aborts));
        assert_eq!(tokens.live_count(), 0);
    }
}

#[test]
fn a_wait_that_depends_on_a_multi_key_task_of_its_own_stripe_is_a_deadlock() {
    let simulation = Simulation::new();
    for simulation in [None, Some(&simulation)] {
        let executor = create_builder(2).simulated(simulation).build_with(|_| Events::new()).unwrap();
        let handle = executor.handle();
        let wait_for_own_task =
            move |_: &mut Events| handle.submit_multi([At(1), At(0)], push_to_both(1)).unwrap().wait();
        let error = executor.submit(At(0), wait_for_own_task).unwrap().wait().unwrap().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Deadlock);

        for stripe in [0, 1] {
            let handle = executor.handle();
            let wait_for_held_stripe =
                move |_: &mut States<'_, Events>| handle.urgent().submit(At(stripe), |_| ()).unwrap().wait();
            let error =
                executor.submit_multi([At(0), At(1)], wait_for_held_stripe).unwrap().wait().unwrap().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Deadlock);
        }
        assert_eq!(get_events(&executor), [[1], [1]]);
    }
}

#[test]
fn a_flush_waits_for_the_batch_end_hook_of_each_stripe() {
    let committed = Log::default();
    let hook_log = committed.clone();
    let commit = move |events: &mut Events| std::mem::take(events).into_iter().for_each(|event| hook_log.push(event));
    let builder = create_builder(2).on_batch_end(commit).batch_limit(100, Duration::MAX);
    let executor = builder.build_with(|_| Events::new()).unwrap();
    for event in 1..=20 {
        executor.execute_multi([At(0), At(1)], push_to_both(event)).unwrap();
        executor.flush().unwrap();
        assert_eq!(committed.len() as u64, 2 * event);
    }
}

#[test]
fn each_stripe_looks_ahead_for_its_own_keys() {
    struct State {
        stripe: usize,
        has_seen_keys: Arc<[AtomicBool; 2]>,
        keys: [u64; 2],
    }
    impl LookAhead<u64> for State {
        fn look_ahead(&self, key: &u64, _: Hop) -> bool {
            assert_eq!(*key, self.keys[self.stripe]);
            self.has_seen_keys[self.stripe].store(true, SeqCst);
            true
        }
    }

    let router = build_event_logs(2);
    let keys = [0, 1].map(|stripe| (0..).find(|&key: &u64| router.stripe_of(key) == stripe).unwrap());
    for key_stripes in [[0, 0], [0, 1]] {
        let has_seen_keys = Arc::<[AtomicBool; 2]>::default();
        let state_flags = Arc::clone(&has_seen_keys);
        let make_state = move |stripe| State { stripe, has_seen_keys: Arc::clone(&state_flags), keys };
        let executor = create_builder(2).build_with(make_state).unwrap();
        let blockers = [0, 1].map(|stripe| block_stripe(&executor, stripe));
        let mut producer = executor.producer();
        for _ in 0..300 {
            producer.execute_multi(key_stripes.map(|stripe| Ahead(keys[stripe])), |_| ()).unwrap();
        }
        drop(blockers);
        executor.flush().unwrap();
        assert!(key_stripes.iter().all(|&stripe| has_seen_keys[stripe].load(SeqCst)), "{key_stripes:?}");
        assert_eq!(executor.stats().total.other_panics, 0);
    }
}

#[test]
fn try_cancel_withdraws_a_multi_key_task() {
    let executor = build_event_logs(2);
    let blocker = block_stripe(&executor, 1);
    let reply = executor.submit_multi([At(0), At(1)], push_to_both(1)).unwrap();
    assert!(reply.try_cancel());
    drop(blocker);
    assert!(get_events(&executor).iter().all(Vec::is_empty));
    assert_eq!(shutdown_and_verify(executor).cancelled, 2);
}

#[test]
fn a_task_runs_after_its_producer_is_dropped_while_a_stripe_waits() {
    let executor = build_event_logs(2);
    let blocker = block_stripe(&executor, 1);
    let mut producer = executor.producer();
    let reply = producer.submit_multi([At(0), At(1)], push_to_both(1)).unwrap();
    // The urgent tasks run while stripe 0 waits, before and after it has seen that the lane is abandoned.
    executor.urgent().submit(At(0), |_| ()).unwrap().wait().unwrap();
    drop(producer);
    for _ in 0..3 {
        executor.urgent().submit(At(0), |_| ()).unwrap().wait().unwrap();
    }
    drop(blocker);
    reply.wait().unwrap();
    shutdown_and_verify(executor);
}

struct Reservations {
    context: SendContext<Self>,
    timer: Option<TimerId>,
    expired_count: u64,
}

#[test]
fn a_task_sets_and_cancels_the_timers_of_each_stripe_through_its_send_context() {
    for mode in IdleMode::ALL {
        let make_state = |context| Reservations { context, timer: None, expired_count: 0 };
        let executor = mode.create_builder(2).build_with_send_context(make_state).unwrap();
        let renew_timers = |states: &mut States<'_, Reservations>| {
            for key in 0..2 {
                let state = &mut states[key];
                let previous_timer = state.timer.replace(state.context.after(TEST_TIMEOUT, |_| unreachable!()));
                assert!(previous_timer.is_none_or(|timer| state.context.cancel(timer)));
                state.context.after(Duration::ZERO, |state| state.expired_count += 1);
            }
        };
        (0..200).for_each(|_| executor.execute_multi([At(0), At(1)], renew_timers).unwrap());
        let count_expired = || executor.broadcast(|state| state.expired_count).wait().unwrap();
        wait_until("every timer has fired", || count_expired().iter().all(|&count| count >= 200));

        let (context, timer) =
            executor.submit(At(0), |state| (state.context.clone(), state.timer)).unwrap().wait().unwrap();
        assert!(!context.cancel(timer.unwrap()));
        let set_timer = std::panic::AssertUnwindSafe(|| context.after(Duration::ZERO, |_| ()));
        assert!(std::panic::catch_unwind(set_timer).is_err());
        let results = executor.broadcast(|state| state.context.cancel(state.timer.unwrap())).wait().unwrap();
        assert!(results.into_iter().all(|was_pending| was_pending));
        assert_eq!(shutdown_and_verify(executor).panicked, 0);
    }
}

#[test]
fn a_panic_during_an_abort_poisons_every_stripe() {
    let executor = create_builder(2).keep_states().build_with(|_| Events::new()).unwrap();
    let handle = executor.handle();
    let abort_and_panic = move |states: &mut States<'_, Events>| {
        push_to_both(1)(states);
        handle.abort();
        // The waiting stripe takes the signal meanwhile.
        std::thread::sleep(ms(20));
        panic_silently("during the abort");
    };
    executor.submit_multi([At(0), At(1)], abort_and_panic).unwrap().wait().unwrap_err();
    let (report, states) = executor.shutdown_with_states();
    assert_eq!((verify_report(report).panicked, states), (2, vec![None, None]));
}

#[test]
fn a_wait_for_delayed_bytes_fails_while_the_stripe_waits_for_a_poisoned_one() {
    let executor = create_builder(2).delayed_bytes(2048).build_with(|_| Events::new()).unwrap();
    let blocker = block_stripe(&executor, 1);
    executor.execute(At(1), |_| panic_silently("the root cause")).unwrap();
    executor.execute_multi([At(0), At(1)], push_to_both(1)).unwrap();
    drop(blocker);
    let error = std::iter::repeat_with(|| executor.execute_after(At(0), Duration::ZERO, |_| ())).find_map(Result::err);
    assert_eq!(error.unwrap().kind(), ErrorKind::Poisoned);
    shutdown_and_verify(executor);
}
