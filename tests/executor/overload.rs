//! Waiting for capacity: fairness between waiters, blocking behaviour, and wait-time accounting.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Waker};
use std::time::Instant;

use striped_executor::{At, ErrorKind, Executor, WhenFull};

use crate::support::*;

/// Builds an executor whose only stripe is blocked and fills the calling thread's lane. The state is 0.
fn build_with_full_lane() -> (Executor<u64>, BlockGuard) {
    let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).build_with(|_| 0).unwrap();
    let blocker = block_stripe(&executor, 0);
    fill_queue(|_| executor.try_execute(0, |_| ()));
    (executor, blocker)
}

#[test]
fn async_senders_on_one_runtime_are_served_fairly() {
    // The lane stays congested with the slow tasks, and has ample capacity with the others.
    for task_micros in [10, 0] {
        assert_async_senders_get_equal_shares(task_micros);
    }
}

fn assert_async_senders_get_equal_shares(task_micros: u64) {
    const SENDER_COUNT: usize = 100;
    let executor = create_builder(1).lane_bytes(4096).build_with(|_| [0_u64; SENDER_COUNT]).unwrap();
    let runtime = create_runtime();
    let total_sent = Arc::new(AtomicU64::new(0));
    let blocker = block_stripe(&executor, 0);
    fill_queue(|_| executor.try_execute(0, |_| ()));
    let senders = Vec::from_iter((0..SENDER_COUNT).map(|sender| {
        let handle = executor.handle();
        let total_sent = Arc::clone(&total_sent);
        runtime.spawn(async move {
            while total_sent.fetch_add(1, SeqCst) < 20_000 {
                let task = move |sent_counts: &mut [u64; SENDER_COUNT]| {
                    spin_micros(task_micros);
                    sent_counts[sender] += 1;
                };
                handle.execute_async(0, task).await.unwrap();
            }
        })
    }));
    runtime.spawn(async move {
        drop(blocker);
        // As if the runtime's thread were preempted between the senders' wake-up and their next poll.
        std::thread::sleep(ms(30));
    });
    for sender in senders {
        runtime.block_on(sender).unwrap();
    }
    let sent_counts = shutdown_into_state(executor);
    assert!(sent_counts.iter().all(|&count| count >= 150), "{task_micros} µs: {sent_counts:?}");
}

#[test]
fn unpolled_future_blocks_no_sender_and_submits_nothing_when_dropped() {
    let (executor, blocker) = build_with_full_lane();
    let mut abandoned_future = Box::pin(executor.execute_async(0, |count| *count += 100));
    assert!(abandoned_future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    drop(blocker);
    create_runtime().block_on(async {
        for _ in 0..1000 {
            executor.execute_async(0, |count| *count += 1).await.unwrap();
        }
    });
    drop(abandoned_future);
    assert_eq!(shutdown_into_state(executor), 1000);
}

#[test]
fn no_async_call_blocks_at_a_full_lane() {
    let (executor, blocker) = build_with_full_lane();
    assert_eq!(executor.try_submit(0, |_| ()).unwrap_err().kind(), ErrorKind::Full);
    let runtime = create_runtime();
    let [submit_handle, broadcast_handle, flush_handle] = [(); 3].map(|()| executor.handle());
    let submit = runtime.spawn(async move {
        submit_handle
            .submit_async(0, |count| {
                *count += 1;
                7
            })
            .await
    });
    let broadcast = runtime.spawn(async move {
        broadcast_handle
            .broadcast_async(|count| {
                *count += 1;
                8
            })
            .await
    });
    let flush = runtime.spawn(async move { flush_handle.flush_async().await });
    // The runtime's only thread runs this task only if the three tasks above have yielded.
    runtime.spawn(async move { drop(blocker) });
    let results = runtime.block_on(async { (submit.await.unwrap(), broadcast.await.unwrap(), flush.await.unwrap()) });
    assert_eq!(results, (Ok(7), Ok(vec![8]), Ok(())));
    assert_eq!(shutdown_into_state(executor), 2);
}

#[test]
fn capacity_is_released_per_task_not_per_block() {
    let executor = create_builder(1).build().unwrap();
    let mut producer = executor.producer();
    let blocker = block_stripe(&executor, 0);
    let gate = Gate::default();
    for _ in 0..10 {
        producer.execute(0, |()| std::thread::sleep(ms(2))).unwrap();
    }
    let task_gate = gate.clone();
    producer.execute(0, move |()| task_gate.wait()).unwrap();
    fill_queue(|_| producer.try_execute(0, |()| ()));
    drop(blocker);
    producer.execute_timeout(0, TEST_TIMEOUT / 2, |()| ()).unwrap();
    gate.open();
    shutdown_and_verify(executor);
}

#[test]
fn waiting_for_capacity_counts_as_wait_time() {
    type Submit = fn(&Executor);
    let submit_methods: [Submit; 4] = [
        |executor| executor.execute(0, |()| ()).unwrap(),
        |executor| create_runtime().block_on(executor.execute_async(0, |()| ())).unwrap(),
        |executor| executor.execute_any(|| ()).unwrap(),
        |executor| {
            executor.broadcast(|()| ()).wait().unwrap();
        },
    ];
    for (method_index, submit) in submit_methods.into_iter().enumerate() {
        let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).unordered_capacity(4).build().unwrap();
        let blocker = block_stripe(&executor, 0);
        let queued_count = if method_index == 2 {
            for _ in 0..4 {
                executor.execute_any(|| ()).unwrap();
            }
            4
        } else {
            fill_queue(|_| executor.try_execute(0, |()| ()))
        };
        let release_thread = std::thread::spawn(move || {
            std::thread::sleep(ms(300));
            drop(blocker);
        });
        let start = Instant::now();
        submit(&executor);
        let wait_time = start.elapsed();
        release_thread.join().unwrap();
        executor.flush().unwrap();
        let long_wait_count = executor.latency().wait.count_between(wait_time.as_nanos() as u64 / 2, 60_000_000_000);
        assert!(
            long_wait_count > queued_count,
            "method {method_index}: {long_wait_count} of {queued_count} + 1 tasks waited about {wait_time:?}"
        );
    }
}

#[test]
fn short_lived_submitters_share_lanes_and_are_subject_to_the_full_policy() {
    let executor = create_builder(1).lane_bytes(4096).when_full(WhenFull::Reject).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    let submit_from_new_thread =
        || std::thread::scope(|scope| scope.spawn(|| executor.execute(0, |()| ()).is_ok()).join());
    let thread_submit_count = (0..1000).filter(|_| submit_from_new_thread().unwrap()).count();
    let producer_submit_count = (0..1000).filter(|_| executor.producer().execute(0, |()| ()).is_ok()).count();
    assert!(thread_submit_count > 0, "{thread_submit_count} {producer_submit_count}");
    assert!(thread_submit_count + producer_submit_count < 1000, "{thread_submit_count} {producer_submit_count}");
    drop(blocker);
    assert_eq!(shutdown_and_verify(executor).rejected as usize, 2000 - thread_submit_count - producer_submit_count);
}

#[test]
fn all_lanes_bytes_is_enforced_and_idle_lanes_block_no_producer() {
    let executor = create_builder(1).lane_bytes(16 << 10).all_lanes_bytes(64 << 10).build_with(|_| 0).unwrap();
    let blocker = block_stripe(&executor, 0);
    let mut producers = Vec::from_iter((0..100).map(|_| executor.producer()));
    let fill_lane = |producer: &mut striped_executor::Producer<u64>| {
        fill_queue(|number| producer.try_execute(0, move |count| *count += u64::from(number < u64::MAX)))
    };
    let accepted_count: u64 = producers.iter_mut().map(fill_lane).sum();
    // Each task takes at least 24 bytes.
    assert!((500..(64 << 10) / 24).contains(&accepted_count), "{accepted_count}");
    executor.urgent().try_execute(0, |count| *count += 1).unwrap();
    drop(blocker);
    for _ in 0..3 {
        for producer in producers.iter_mut() {
            producer.execute(0, |count| *count += 1).unwrap();
        }
    }
    assert_eq!(shutdown_into_state(executor), accepted_count + 301);
}

#[test]
fn retries_are_counted_separately_among_rejections() {
    let executor = create_builder(1).lane_bytes(MIN_LANE_BYTES).when_full(WhenFull::Reject).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    fill_queue(|_| executor.execute(0, |()| ()));
    for _ in 0..5 {
        _ = executor.try_execute(0, |()| ()).unwrap_err();
    }
    drop(blocker);
    let report = shutdown_and_verify(executor);
    assert_eq!(report.rejected, 6);
    assert_eq!(report.retries, 5);
}

#[test]
fn dropped_broadcast_releases_its_lane_memory() {
    const THREAD_COUNT: usize = 12;
    let executor = create_builder(2).lane_bytes(4096).all_lanes_bytes(16 << 10).build().unwrap();
    let _blocker = block_stripe(&executor, 1);
    let poll_results = Log::default();
    let done = Gate::default();
    std::thread::scope(|scope| {
        for index in 0..THREAD_COUNT {
            scope.spawn(|| {
                fill_queue(|_| executor.try_execute(At(1), |()| ()));
                let mut context = std::task::Context::from_waker(std::task::Waker::noop());
                let is_pending = Box::pin(executor.broadcast_async(|()| ())).as_mut().poll(&mut context).is_pending();
                poll_results.push(is_pending);
                done.wait();
            });
            poll_results.wait_for_entries(index + 1);
        }
        let result = executor.try_execute(At(0), |()| ()).map_err(|rejection| rejection.kind());
        done.open();
        assert_eq!(result, Ok(()));
        assert_eq!(poll_results.to_vec(), vec![true; THREAD_COUNT]);
    });
}
