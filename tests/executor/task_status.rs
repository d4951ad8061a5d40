//! Every error reports whether its task has run, may still run, or will never run.

use std::time::Duration;

use striped_executor::TaskStatus::{NotRun, Partial, Queued, Ran};
use striped_executor::{At, Error, ErrorKind, Executor, Group, Handle, Simulation, TaskStatus};

use crate::support::*;

#[track_caller]
fn assert_error<T: std::fmt::Debug>(result: Result<T, Error>, expected_kind: ErrorKind, expected_status: TaskStatus) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), expected_kind, "{error}");
    assert_eq!(error.task_status(), expected_status, "{error}");
    assert_eq!(error.is_task_queued(), matches!(expected_status, Queued | Partial), "{error}");
}

fn build_counters(stripe_count: usize) -> Executor<u64> {
    create_builder(stripe_count).on_starvation(|_| ()).on_error(|_| ()).build_with(|_| 0).unwrap()
}

fn poison_stripe(handle: &Handle<u64>, stripe: usize) {
    handle.execute(At(stripe), |_| panic_silently("planned")).unwrap();
    assert_error(handle.flush_stripes([stripe], None), ErrorKind::Poisoned, Ran);
}

fn increment(count: &mut u64) {
    *count += 1;
}

#[test]
fn a_task_whose_reply_ends_in_a_deadlock_or_a_timeout_is_queued_and_runs_once() {
    let executor = build_counters(1);
    let handle = executor.handle();
    let wait_for_own_stripe = move |_: &mut u64| handle.submit(0, increment).unwrap().wait();
    assert_error(executor.submit(0, wait_for_own_stripe).unwrap().wait().unwrap(), ErrorKind::Deadlock, Queued);

    let blocker = block_stripe(&executor, 0);
    let mut reply = executor.submit(0, increment).unwrap();
    assert_error(reply.wait_timeout(Duration::ZERO), ErrorKind::Timeout, Queued);
    assert_error(executor.flush_timeout(Duration::ZERO), ErrorKind::Timeout, Queued);
    assert_error(executor.wait_terminated(Some(Duration::ZERO)), ErrorKind::Timeout, Queued);
    assert_error(Group::new().with(&executor).drain(Duration::ZERO), ErrorKind::Timeout, Queued);
    drop(blocker);
    assert_eq!(reply.wait_timeout(TEST_TIMEOUT), Ok(()));
    assert_error(reply.wait(), ErrorKind::Invalid, Ran);
    assert_eq!(shutdown_into_state(executor), 2);
}

#[test]
fn panicked_task_is_reported_as_ran_and_a_rejected_or_cancelled_task_as_not_run() {
    let executor = build_counters(2);
    assert_error(executor.submit(At(0), |_| panic_silently("planned")).unwrap().wait(), ErrorKind::Panicked, Ran);
    assert_error(executor.execute(At(0), increment).map_err(Error::from), ErrorKind::Poisoned, NotRun);
    assert_error(executor.recover(0, |_| panic_silently("planned")), ErrorKind::Panicked, Ran);

    let blocker = block_stripe(&executor, 1);
    let mut reply = executor.submit(At(1), increment).unwrap();
    executor.abort();
    drop(blocker);
    assert_error(reply.wait_timeout(TEST_TIMEOUT), ErrorKind::Cancelled, NotRun);
    assert_error(reply.wait(), ErrorKind::Invalid, NotRun);
    assert_error(executor.broadcast(increment).wait(), ErrorKind::Closed, NotRun);
}

#[test]
fn a_broadcast_that_any_stripe_accepts_is_never_reported_as_not_run() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    for poisoned_stripe in 0..2 {
        let executor = build_counters(2);
        poison_stripe(&executor, poisoned_stripe);
        assert_error(executor.broadcast(increment).wait(), ErrorKind::Poisoned, Partial);
        assert_error(runtime.block_on(executor.broadcast_async(increment)), ErrorKind::Poisoned, Partial);
        assert_eq!(executor.submit(At(1 - poisoned_stripe), |count| *count).unwrap().wait(), Ok(2));
        poison_stripe(&executor, 1 - poisoned_stripe);
        assert_error(executor.broadcast(increment).wait(), ErrorKind::Poisoned, NotRun);
    }
    assert_error(build_counters(1).broadcast(|_| panic_silently("planned")).wait(), ErrorKind::Panicked, Ran);
    assert_error(build_counters(2).broadcast(|_| panic_silently("planned")).wait(), ErrorKind::Panicked, Queued);
}

#[test]
fn flush_that_fails_on_a_poisoned_stripe_accounts_for_tasks_queued_on_other_stripes() {
    let executor = build_counters(2);
    poison_stripe(&executor, 0);
    let _blocker = block_stripe(&executor, 1);
    assert_error(executor.flush(), ErrorKind::Poisoned, Queued);
}

#[test]
fn a_wait_on_the_wrong_thread_leaves_its_task_queued() {
    let simulation = Simulation::new();
    let executor = create_builder(1).simulated(&simulation).build_with(|_| 0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            assert_error(executor.submit(0, increment).unwrap().wait(), ErrorKind::WrongThread, Queued);
            assert_error(executor.flush(), ErrorKind::WrongThread, Queued);
        });
    });
    assert_eq!(shutdown_into_state(executor), 1);
}
