use striped_executor::{At, ErrorKind, TaskStatus};

use crate::support::*;

#[test]
fn reply_supports_try_take_and_wait_timeout() {
    let executor = create_builder(1).build_with(|_| 41).unwrap();
    let blocker = block_stripe(&executor, 0);
    let mut reply = executor.submit(0, |state| *state + 1).unwrap();
    assert!(reply.try_take().is_none());
    assert_eq!(reply.wait_timeout(ms(10)).unwrap_err().kind(), ErrorKind::Timeout);
    executor.close();
    drop(blocker);
    assert_eq!(reply.wait_timeout(TEST_TIMEOUT).unwrap(), 42);
    assert_eq!(reply.try_take().unwrap().unwrap_err().kind(), ErrorKind::Invalid);
}

#[test]
fn task_panic_is_counted_before_the_reply_returns_its_error() {
    let executor = create_builder(2).build().unwrap();
    let error = executor.submit(At(1), |()| panic_silently("injected panic")).unwrap().wait().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Panicked);
    assert_eq!(error.stripe(), Some(1));
    assert_eq!(executor.stats().total.panicked, 1);
}

#[test]
fn a_dropped_reply_neither_cancels_its_task_nor_leaks_the_result() {
    let executor = create_builder(1).build().unwrap();
    let tokens = TokenCounter::default();
    let mut rng = fastrand::Rng::with_seed(4);
    for token in (0..20_000).map(|_| tokens.create_token()) {
        let mut reply = executor.submit(0, |()| token).unwrap();
        // A polled reply holds a waker, and dropping it races with the task's completion.
        let _ = std::pin::Pin::new(&mut reply).poll(&mut std::task::Context::from_waker(std::task::Waker::noop()));
        for _ in 0..rng.u32(..40) {
            std::hint::spin_loop();
        }
    }
    assert_eq!(shutdown_and_verify(executor).completed, 20_000);
    assert_eq!(tokens.live_count(), 0);
}

#[test]
fn replies_and_broadcasts_can_be_awaited() {
    let executor = create_builder(3).build_with(|stripe| stripe * 10).unwrap();
    let handle = executor.handle();
    let blocker = block_stripe(&executor, 2);
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        let waiter = tokio::spawn(async move {
            let value = handle.submit(At(2), |state| *state).unwrap().await.unwrap();
            (value, handle.broadcast(|state| *state + 1).await.unwrap())
        });
        tokio::task::yield_now().await;
        drop(blocker);
        assert_eq!(waiter.await.unwrap(), (20, vec![1, 11, 21]));
    });
}

#[test]
fn broadcast_runs_on_no_stripe_if_one_lane_is_full() {
    let executor =
        create_builder(2).lane_bytes(MIN_LANE_BYTES).when_full(striped_executor::WhenFull::Reject).build().unwrap();
    let blocker = block_stripe(&executor, 1);
    fill_queue(|_| executor.execute_at(1, |()| ()));
    let results = Vec::from_iter(executor.broadcast(|()| 3).into_iter().map(|reply| reply?.wait()));
    std::assert_matches!(&results[..], [Err(_), Err(error)] if error.kind() == ErrorKind::Full);
    executor.flush_stripes([0], None).unwrap();
    assert_eq!(executor.stats().stripes[0].completed, 0);
    executor.close();
    assert_eq!(executor.broadcast(|()| 3).wait().unwrap_err().kind(), ErrorKind::Closed);
    drop(blocker);
}

#[test]
fn try_cancel_withdraws_only_a_task_that_has_not_started() {
    let executor = create_builder(1).build_with(|_| 0).unwrap();
    let started = Gate::default();
    let release = Gate::default();
    let task_gates = [started.clone(), release.clone()];
    let block = move |_: &mut u64| {
        task_gates[0].open();
        task_gates[1].wait();
    };
    let running = executor.submit(0, block).unwrap();
    let captured = PanicsOnDrop;
    let mut queued = executor.submit(0, move |_| std::mem::forget(captured)).unwrap();
    started.wait();
    assert!(!running.try_cancel() && queued.try_cancel() && queued.try_cancel());
    let error = queued.try_take().unwrap().unwrap_err();
    assert_eq!((error.kind(), error.task_status()), (ErrorKind::Cancelled, TaskStatus::NotRun));
    assert!(queued.try_cancel());

    release.open();
    assert_eq!(running.wait(), Ok(()));
    assert_eq!(executor.submit(0, |count| *count).unwrap().wait(), Ok(0));
    assert_eq!(executor.stats().total.other_panics, 1);
    assert_eq!(shutdown_and_verify(executor).cancelled, 1);
}

#[test]
fn a_task_runs_exactly_if_a_concurrent_try_cancel_fails() {
    for mode in IdleMode::ALL {
        let executor = mode.create_builder(1).build_with(|_| 0).unwrap();
        let mut expected_count = 0;
        for index in 0..2000 {
            let reply = executor.submit(0, |count| *count += 1).unwrap();
            spin_micros(index % 3);
            expected_count += u64::from(!reply.try_cancel());
        }
        assert_eq!(shutdown_into_state(executor), expected_count);
    }
}
