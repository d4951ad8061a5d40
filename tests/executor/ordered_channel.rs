//! Ordered channels: their order, their capacity, errors in position, and dropping either end.

use std::pin::pin;
use std::task::{Context, Waker};

use striped_executor::{At, ErrorKind, OrderedReceiver, PanicPolicy, Simulation, TaskStatus, WhenFull};

use crate::support::*;

fn collect_results<T>(receiver: &mut OrderedReceiver<T>) -> Vec<Result<T, ErrorKind>> {
    Vec::from_iter(std::iter::from_fn(|| receiver.recv()).map(|result| result.map_err(|error| error.kind())))
}

#[test]
fn results_arrive_in_submit_order_through_a_small_channel() {
    const TASK_COUNT: usize = 5000;
    for (mode, capacity) in IdleMode::ALL.into_iter().zip([64, 3, 1]) {
        let executor = mode.create_builder(2).build().unwrap();
        let (mut sender, mut receiver) = executor.create_ordered_channel_with_capacity(capacity).unwrap();
        let task_count = TASK_COUNT.min(300 * capacity);
        let reader = std::thread::spawn(move || collect_results(&mut receiver));
        for index in 0..task_count {
            if index % 50 == 0 {
                sender.submit_multi([At(0), At(1)], move |_| index).unwrap();
            } else {
                sender.submit(index, move |()| index).unwrap();
            }
        }
        drop(sender);
        assert_eq!(reader.join().unwrap(), Vec::from_iter((0..task_count).map(Ok)));
        shutdown_and_verify(executor);
    }
}

#[test]
fn a_full_channel_rejects_the_sender_and_never_stops_a_stripe() {
    let executor = create_builder(2).build().unwrap();
    let (mut sender, mut receiver) = executor.create_ordered_channel_with_capacity(4).unwrap();
    let blocker = block_stripe(&executor, 0);
    assert_eq!(fill_queue(|index| sender.try_submit(At(index as usize), move |()| index)), 4);
    executor.flush_stripes([1], None).unwrap();
    assert!(receiver.try_recv().is_none() && !receiver.is_finished());
    drop(blocker);
    executor.flush().unwrap();

    let submit_from_stripe = move |(): &mut ()| (sender.submit(At(1), |()| 9).unwrap_err().kind(), sender);
    let (kind, mut sender) = executor.submit(At(0), submit_from_stripe).unwrap().wait().unwrap();
    assert_eq!(kind, ErrorKind::Full);
    assert_eq!(receiver.try_recv(), Some(Ok(0)));
    sender.try_submit_multi([At(0), At(1)], |_| 4).unwrap();
    drop(sender);
    assert_eq!(collect_results(&mut receiver), [1, 2, 3, 4].map(Ok));
    assert!(receiver.is_finished());
}

#[test]
fn a_rejected_task_takes_no_position_and_a_discarded_one_is_an_error() {
    let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).when_full(WhenFull::Discard).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    let (mut sender, mut receiver) = executor.create_ordered_channel();
    let accepted_count = fill_queue(|index| sender.try_submit(0, move |()| index));
    let late_value = u64::MAX;
    sender.submit(0, move |()| late_value).unwrap();
    {
        let mut future = pin!(sender.submit_async(0, move |()| late_value));
        assert!(future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    }
    drop(blocker);
    executor.flush().unwrap();
    sender.submit(0, |()| 7).unwrap();
    executor.close();
    assert_eq!(sender.submit(0, |()| 8).unwrap_err().kind(), ErrorKind::Closed);
    drop(sender);
    let expected = Vec::from_iter((0..accepted_count).map(Ok).chain([Err(ErrorKind::Cancelled), Ok(7)]));
    assert_eq!(collect_results(&mut receiver), expected);
}

#[test]
fn a_panic_and_a_cancellation_are_errors_in_their_positions() {
    let executor = create_builder(2).panic_policy(PanicPolicy::Continue).build().unwrap();
    let (mut sender, mut receiver) = executor.create_ordered_channel();
    sender.submit(At(0), |()| panic_silently("single")).unwrap();
    sender.submit(At(1), |()| ()).unwrap();
    sender.submit_multi([At(0), At(1)], |_| panic_silently("joint")).unwrap();
    executor.flush().unwrap();
    let blocker = block_stripe(&executor, 1);
    sender.submit(At(1), |()| ()).unwrap();
    executor.abort();
    drop((blocker, sender));
    let expected = [Err(ErrorKind::Panicked), Ok(()), Err(ErrorKind::Panicked), Err(ErrorKind::Cancelled)];
    assert_eq!(collect_results(&mut receiver), expected);
}

#[test]
fn a_result_behind_a_poisoned_stripe_arrives_after_the_repair() {
    let executor = create_builder(1).build_with(|_| 0_u64).unwrap();
    let (mut sender, mut receiver) = executor.create_ordered_channel();
    let blocker = block_stripe(&executor, 0);
    let panic = |_: &mut u64| {
        panic_silently("first");
        0
    };
    sender.submit(0, panic).unwrap();
    sender.submit(0, |value| *value).unwrap();
    drop(blocker);
    assert_eq!(receiver.recv().unwrap().unwrap_err().kind(), ErrorKind::Panicked);
    for _ in 0..2 {
        let error = receiver.recv().unwrap().unwrap_err();
        assert_eq!((error.kind(), error.task_status()), (ErrorKind::Poisoned, TaskStatus::Queued));
    }
    executor.recover(0, |value| *value = 5).unwrap();
    assert_eq!(receiver.recv(), Some(Ok(5)));
}

#[test]
fn dropping_the_ends_in_any_order_runs_every_task_and_leaks_no_result() {
    for drops_sender_first in [false, true] {
        let executor = create_builder(2).build().unwrap();
        let tokens = TokenCounter::default();
        let blocker = block_stripe(&executor, 0);
        let (mut sender, receiver) = executor.create_ordered_channel();
        for index in 0..10 {
            let token = tokens.create_token();
            sender.submit(At(index), move |()| token).unwrap();
        }
        executor.flush_stripes([1], None).unwrap();
        if drops_sender_first {
            drop((sender, receiver));
        } else {
            drop(receiver);
            assert_eq!(sender.submit(0, |()| unreachable!()).unwrap_err().kind(), ErrorKind::Closed);
            drop(sender);
        }
        assert_eq!(tokens.live_count(), 5);
        drop(blocker);
        assert_eq!(shutdown_and_verify(executor).completed, 11);
        assert_eq!(tokens.live_count(), 0);
    }
}

#[test]
fn dropping_the_receiver_wakes_a_blocked_sender() {
    let executor = create_builder(1).build().unwrap();
    let (mut sender, receiver) = executor.create_ordered_channel_with_capacity(1).unwrap();
    sender.submit(0, |()| ()).unwrap();
    let writer = std::thread::spawn(move || sender.submit(0, |()| ()).unwrap_err().kind());
    std::thread::sleep(ms(5));
    drop(receiver);
    assert_eq!(writer.join().unwrap(), ErrorKind::Closed);
}

#[test]
fn both_ends_work_on_one_async_thread() {
    let executor = create_builder(2).lane_bytes(MIN_LANE_BYTES).build().unwrap();
    let (mut sender, mut receiver) = executor.create_ordered_channel_with_capacity(64).unwrap();
    create_runtime().block_on(async {
        tokio::spawn(async move {
            for index in 0..500_usize {
                sender.submit_async(index, move |()| 2 * index).await.unwrap();
                sender.submit_multi_async([index, 0], move |_| 2 * index + 1).await.unwrap();
            }
        });
        for expected in 0..1000 {
            assert_eq!(receiver.recv_async().await, Some(Ok(expected)));
        }
        assert_eq!(receiver.recv_async().await, None);
    });
}

#[test]
fn a_wait_that_cannot_end_is_a_deadlock() {
    let executor = create_builder(1).build().unwrap();
    let (mut sender, mut receiver) = executor.create_ordered_channel();
    let receive_own_result = move |(): &mut ()| {
        sender.submit(0, |()| ()).unwrap();
        receiver.recv().unwrap().unwrap_err().kind()
    };
    assert_eq!(executor.submit(0, receive_own_result).unwrap().wait(), Ok(ErrorKind::Deadlock));

    let simulation = Simulation::new();
    let executor = create_builder(1).simulated(&simulation).build().unwrap();
    let (mut sender, _receiver) = executor.create_ordered_channel_with_capacity(1).unwrap();
    sender.submit(0, |()| ()).unwrap();
    assert_eq!(sender.submit(0, |()| ()).unwrap_err().kind(), ErrorKind::Deadlock);
}

#[test]
fn a_capacity_out_of_range_is_invalid() {
    let executor = create_builder(1).build().unwrap();
    for capacity in [0, usize::MAX] {
        let error = executor.create_ordered_channel_with_capacity::<()>(capacity).unwrap_err();
        assert!(error.to_string().contains(&format!("`capacity` of an ordered channel is {capacity}")), "{error}");
    }
}
