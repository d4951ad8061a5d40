//! The checkpoints that must fail, and the calls that are refused.

use std::error::Error as _;
use std::sync::{Arc, Mutex};

use striped_executor::{At, Error, ErrorKind, Group, Handle, PanicPolicy, Simulation, WhenFull};

use crate::checkpoints::{HookLog, build_counters};
use crate::support::*;

fn run_checkpoint<S: 'static>(handle: &Handle<S>, offset: u64) -> Result<u64, Error> {
    handle.start_checkpoint(offset).unwrap().wait()
}

#[test]
fn an_error_of_a_hook_fails_only_its_checkpoint() {
    let commit = |stripe: &mut usize, offset| {
        if (*stripe, offset) == (1, 1) { Err(std::io::Error::other("the disk is full")) } else { Ok(()) }
    };
    let executor = create_builder(2).on_checkpoint(commit).build_with(|stripe| stripe).unwrap();
    let [first, second] = [1, 2].map(|offset| executor.start_checkpoint(offset).unwrap());
    let error = first.wait().unwrap_err();
    assert_eq!((error.kind(), error.stripe()), (ErrorKind::HookFailed, Some(1)));
    assert!(error.to_string().contains("the disk is full") && error.source().is_some(), "{error}");
    assert_eq!(second.wait(), Ok(2));
}

#[test]
fn a_panic_of_a_hook_poisons_its_stripe() {
    let commit = |stripe: &mut usize, offset| {
        if (*stripe, offset) == (1, 1) {
            panic_silently("in the hook");
        }
        std::io::Result::Ok(())
    };
    let executor = create_builder(2).on_checkpoint(commit).build_with(|stripe| stripe).unwrap();
    let error = run_checkpoint(&executor, 1).unwrap_err();
    assert!(error.stripe() == Some(1) && error.to_string().contains("in the hook"), "{error}");
    assert_eq!(executor.execute(At(1), |_| ()).unwrap_err().kind(), ErrorKind::Poisoned);
    executor.recover(1, |_| ()).unwrap();
    assert_eq!(run_checkpoint(&executor, 2), Ok(2));
}

#[test]
fn a_panic_fails_every_checkpoint_until_the_recovery_under_each_policy() {
    for policy in [PanicPolicy::Poison, PanicPolicy::Continue, PanicPolicy::Restart, PanicPolicy::Stop] {
        let log = HookLog::default();
        let executor = build_counters(create_builder(2).panic_policy(policy), &log);
        let blocker = block_stripe(&executor, 1);
        executor.execute(At(1), |_| panic_silently("a lost row")).unwrap();
        let replies = [1, 2].map(|offset| executor.start_checkpoint(offset).unwrap());
        let later_reply = executor.submit(At(0), |_| ()).unwrap();
        drop(blocker);

        let results = replies.map(|reply| reply.wait());
        for error in results.into_iter().chain([run_checkpoint(&executor, 3)]).map(Result::unwrap_err) {
            assert_eq!((error.kind(), error.stripe()), (ErrorKind::Panicked, Some(1)), "{policy:?}");
            assert!(error.to_string().contains("a lost row"), "{error}");
        }
        later_reply.wait().unwrap();
        assert_eq!(log.len(), 0);
        assert_eq!(executor.recover(0, |_| ()).unwrap_err().kind(), ErrorKind::Invalid);
        let expected_success = policy != PanicPolicy::Stop;
        assert_eq!(executor.recover(1, |_| ()).is_ok(), expected_success);
        assert_eq!(run_checkpoint(&executor, 4).is_ok(), expected_success);
        shutdown_and_verify(executor);
    }
}

#[test]
fn a_discard_fails_only_later_checkpoints() {
    let builder = create_builder(1).lane_bytes(MIN_LANE_BYTES).when_full(WhenFull::Discard);
    let executor = build_counters(builder, &HookLog::default());
    let blocker = block_stripe(&executor, 0);
    let earlier_checkpoint = executor.start_checkpoint(1).unwrap();
    let mut producer = executor.producer();
    fill_queue(|_| producer.try_execute(0, |_| ()));
    producer.execute(0, |_| ()).unwrap();
    drop(blocker);
    assert_eq!(earlier_checkpoint.wait(), Ok(1));
    let error = run_checkpoint(&executor, 2).unwrap_err();
    assert!(error.kind() == ErrorKind::Cancelled && error.to_string().contains("discarded"), "{error}");
    executor.recover(0, |_| ()).unwrap();
    assert_eq!(run_checkpoint(&executor, 3), Ok(3));
}

#[test]
fn a_panic_of_an_unordered_task_and_an_abort_fail_a_checkpoint_but_try_cancel_does_not() {
    let executor = build_counters(create_builder(1), &HookLog::default());
    let blocker = block_stripe(&executor, 0);
    assert!(executor.submit(0, |_| ()).unwrap().try_cancel());
    drop(blocker);
    assert_eq!(run_checkpoint(&executor, 1), Ok(1));

    executor.execute_any(|| panic_silently("unordered")).unwrap();
    assert_eq!(run_checkpoint(&executor, 2).unwrap_err().kind(), ErrorKind::Panicked);
    executor.recover(0, |_| ()).unwrap();

    let blocker = block_stripe(&executor, 0);
    executor.execute(0, |_| ()).unwrap();
    let checkpoint = executor.start_checkpoint(3).unwrap();
    executor.execute(0, |_| ()).unwrap();
    executor.abort();
    drop(blocker);
    assert_eq!(checkpoint.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    assert_eq!(shutdown_and_verify(executor).cancelled, 3);
}

#[test]
fn a_failure_keeps_the_order_of_multi_key_tasks_that_have_passed_a_gate() {
    let executor = create_builder(2).build_with(|_| Vec::new()).unwrap();
    let push_to_both = |event: u64| {
        move |states: &mut striped_executor::States<'_, Vec<u64>>| (0..2).for_each(|key| states[key].push(event))
    };
    let blockers = [0, 1].map(|stripe| block_stripe(&executor, stripe));
    let (handle, submitted_gate) = (executor.handle(), Gate::default());
    let task_gate = submitted_gate.clone();
    let submit_inside = move |_: &mut Vec<u64>| {
        handle.execute_multi([At(0), At(1)], push_to_both(1)).unwrap();
        task_gate.open();
    };
    executor.execute(At(0), submit_inside).unwrap();
    executor.execute(At(1), |_| panic_silently("before the inside task")).unwrap();
    let checkpoint = executor.start_checkpoint(1).unwrap();
    let mut gated_reply = executor.submit_multi([At(0), At(1)], push_to_both(2)).unwrap();
    let [first_blocker, second_blocker] = blockers;
    drop(first_blocker);
    submitted_gate.wait();
    drop(second_blocker);

    assert_eq!(checkpoint.wait().unwrap_err().kind(), ErrorKind::Panicked);
    assert_eq!(gated_reply.wait_timeout(TEST_TIMEOUT).unwrap_err().kind(), ErrorKind::Poisoned);
    executor.recover(1, |_| ()).unwrap();
    assert_eq!(executor.broadcast(|events| events.clone()).wait().unwrap(), [[1, 2], [1, 2]]);
}

#[test]
fn a_task_that_waits_for_a_later_task_gets_a_deadlock_error() {
    let executor = create_builder(2).build().unwrap();
    let (sender, receiver) = std::sync::mpsc::channel::<striped_executor::Reply<()>>();
    let earlier_reply = executor.submit(At(0), move |()| receiver.recv().unwrap().wait().unwrap_err().kind()).unwrap();
    let checkpoint = executor.start_checkpoint(1).unwrap();
    sender.send(executor.submit(At(1), |()| ()).unwrap()).unwrap();
    assert_eq!(earlier_reply.wait(), Ok(ErrorKind::Deadlock));
    assert_eq!(checkpoint.wait(), Ok(1));
}

#[test]
fn an_inside_submit_behind_a_gate_fails_the_checkpoint() {
    let simulation = Simulation::new();
    let log = HookLog::default();
    let executor = build_counters(create_builder(1).simulated(&simulation), &log);
    let producer = Arc::new(Mutex::new(executor.producer()));
    let task_producer = Arc::clone(&producer);
    executor.execute(0, move |_| task_producer.lock().unwrap().execute(0, |count| *count += 1).unwrap()).unwrap();
    let checkpoint = executor.start_checkpoint(1).unwrap();
    producer.lock().unwrap().execute(0, |count| *count += 10).unwrap();
    let error = checkpoint.wait().unwrap_err();
    assert!(error.to_string().contains("a producer of their own"), "{error}");
    assert_eq!(run_checkpoint(&executor, 2), Ok(2));
    assert_eq!(log.to_vec(), [(2, 11)]);
}

#[test]
fn calls_that_cannot_give_a_true_checkpoint_are_refused() {
    let simulation = Simulation::new();
    let [first, second] = [(); 2].map(|()| create_builder(1).simulated(&simulation).build().unwrap());
    let handle = first.handle();
    let inside_result = first.submit(0, move |()| handle.start_checkpoint(1).unwrap_err().kind()).unwrap().wait();
    assert_eq!(inside_result, Ok(ErrorKind::Invalid));
    assert_eq!(Group::new().start_checkpoint(1).unwrap_err().kind(), ErrorKind::Invalid);

    let group = Group::new().with(&first).with(&second);
    let checkpoint = group.start_checkpoint(1).unwrap();
    assert!(first.start_checkpoint(2).unwrap_err().to_string().contains("the same `Group`"));
    checkpoint.wait().unwrap();
    assert_eq!(fill_queue(|offset| first.start_checkpoint(offset).map(drop)), 4096);
    assert_eq!(first.start_checkpoint(0).unwrap_err().kind(), ErrorKind::Full);
}

#[test]
fn an_inside_broadcast_behind_a_gate_is_rejected() {
    let simulation = Simulation::new();
    let executor = build_counters(create_builder(2).simulated(&simulation), &HookLog::default());
    let producer = Arc::new(Mutex::new(executor.producer()));
    let task_producer = Arc::clone(&producer);
    let reply = executor.submit(0, move |_| task_producer.lock().unwrap().broadcast(|_| ())).unwrap();
    let checkpoint = executor.start_checkpoint(1).unwrap();
    producer.lock().unwrap().execute(At(1), |_| ()).unwrap();
    assert_eq!(reply.wait().unwrap().wait().unwrap_err().kind(), ErrorKind::Invalid);
    assert_eq!(checkpoint.wait(), Ok(1));
    shutdown_and_verify(executor);
}

#[test]
fn only_one_of_two_concurrent_calls_recovers_a_stripe_that_is_not_poisoned() {
    let executor = build_counters(create_builder(1).panic_policy(PanicPolicy::Continue), &HookLog::default());
    executor.submit(0, |_| panic_silently("a lost row")).unwrap().wait().unwrap_err();
    let blocker = block_stripe(&executor, 0);
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| executor.recover(0, |count| *count += 1));
        }
        wait_until("both repairs are queued", || executor.stats().total.queued == 2);
        drop(blocker);
    });
    assert_eq!(executor.submit(0, |count| *count).unwrap().wait(), Ok(1));
}
