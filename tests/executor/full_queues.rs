use std::thread;

use striped_executor::{ErrorKind, Executor, WhenFull, WhenUnorderedFull};

use crate::support::*;

fn build_with_small_queues(policy: WhenFull) -> Executor {
    create_builder(1).lane_bytes(2048).unordered_capacity(8).when_full(policy).build().unwrap()
}

fn build_with_unordered_policy(policy: WhenUnorderedFull) -> Executor {
    create_builder(1).unordered_capacity(8).when_unordered_full(policy).build().unwrap()
}

#[test]
fn full_lane_rejects_times_out_or_waits_by_default_and_preserves_order() {
    let executor = build_with_small_queues(WhenFull::default());
    let log = Log::default();
    let mut producer = executor.producer();
    let blocker = block_stripe(&executor, 0);
    let queued_count = fill_queue(|number| producer.try_execute(0, log.create_task(number)));
    let rejection = producer.try_execute(0, log.create_task(queued_count)).unwrap_err();
    assert_eq!(rejection.kind(), ErrorKind::Full);
    assert_eq!(rejection.stripe(), Some(0));
    let rejection = producer.execute_timeout(0, ms(10), rejection.into_task()).unwrap_err();
    assert_eq!(rejection.kind(), ErrorKind::Timeout);
    assert_eq!(executor.stats().stripes[0].rejected, 3);
    assert_eq!(log.len(), 0);
    let waiter = thread::spawn(move || producer.execute(0, rejection.into_task()).unwrap());
    drop(blocker);
    waiter.join().unwrap();
    shutdown_and_verify(executor);
    assert_eq!(log.to_vec(), Vec::from_iter(0..=queued_count));
}

#[test]
fn reject_policy_returns_keyed_and_unordered_tasks() {
    let executor = build_with_small_queues(WhenFull::Reject);
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    let keyed_count = fill_queue(|_| executor.execute(0, |()| ()));
    assert_eq!(fill_queue(|_| executor.execute_any(log.create_unordered_task("queued"))), 8);
    executor.execute_any(log.create_unordered_task("returned")).unwrap_err().into_task()();
    let large_payload = [7_u8; 4096];
    let rejection = executor.submit(0, move |()| large_payload[9]).unwrap_err();
    assert_eq!(rejection.kind(), ErrorKind::Full);
    assert_eq!(rejection.into_task()(&mut ()), 7);
    assert_eq!(log.to_vec(), vec!["returned"]);
    drop(blocker);
    let report = shutdown_and_verify(executor);
    assert_eq!(report.completed, keyed_count + 9);
    assert_eq!(report.rejected, 4);
}

#[test]
fn discard_drops_the_new_task_and_counts_it() {
    let executor = build_with_small_queues(WhenFull::Discard);
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    let retained_count = fill_queue(|number| executor.try_execute(0, log.create_task(number)));
    fill_queue(|_| executor.try_execute(0, |()| ()));
    for _ in 0..10 {
        executor.execute(0, log.create_task(u64::MAX)).unwrap();
    }
    assert_eq!(executor.submit(0, |()| [0_u8; 64]).unwrap().wait().unwrap_err().kind(), ErrorKind::Cancelled);
    for _ in 0..12 {
        executor.execute_any(|| ()).unwrap();
    }
    assert_eq!(executor.stats().stripes[0].discarded, 11);
    assert_eq!(executor.stats().total.discarded, 15);
    executor.close();
    assert_eq!(executor.execute(0, |()| ()).unwrap_err().kind(), ErrorKind::Closed);
    drop(blocker);
    assert_eq!(shutdown_and_verify(executor).cancelled, 15);
    assert_eq!(log.to_vec(), Vec::from_iter(0..retained_count));
}

#[test]
fn a_lane_grows_to_its_limit_in_order_and_can_grow_again_once_drained() {
    let executor = build_with_small_queues(WhenFull::Grow { max_bytes: 20 * 2048 });
    let mut producer = executor.producer();
    for _ in 0..3 {
        let log = Log::default();
        let blocker = block_stripe(&executor, 0);
        let queued_count = fill_queue(|number| producer.try_execute(0, log.create_task(number)));
        // Each record takes 32 bytes, or 64 bytes with a ticket.
        assert!((17 * 2048 / 64..20 * 2048 / 32).contains(&queued_count), "{queued_count}");
        drop(blocker);
        executor.flush().unwrap();
        assert_eq!(log.to_vec(), Vec::from_iter(0..queued_count));
    }
    shutdown_and_verify(executor);
}

#[test]
fn an_abort_frees_the_tasks_of_a_grown_lane() {
    let executor = build_with_small_queues(WhenFull::Grow { max_bytes: 1 << 20 });
    let tokens = TokenCounter::default();
    let blocker = block_stripe(&executor, 0);
    for token in (0..5000).map(|_| tokens.create_token()) {
        executor.execute(0, |()| std::mem::forget(token)).unwrap();
    }
    executor.abort();
    drop(blocker);
    assert_eq!(shutdown_and_verify(executor).cancelled, 5000);
    assert_eq!(tokens.live_count(), 0);
}

#[test]
fn unordered_submit_at_the_limit_waits_for_capacity_or_shutdown() {
    for (policy, limit, should_close) in
        [(WhenFull::Wait, 8, false), (WhenFull::Wait, 8, true), (WhenFull::Grow { max_bytes: 6400 }, 100, true)]
    {
        let executor = build_with_small_queues(policy);
        let log = Log::default();
        let blocker = block_stripe(&executor, 0);
        for number in 0..limit {
            executor.execute_any(log.create_unordered_task(number)).unwrap();
        }
        thread::scope(|scope| {
            let waiter = scope
                .spawn(|| executor.execute_any(log.create_unordered_task(limit)).map_err(|rejection| rejection.kind()));
            thread::sleep(ms(20));
            assert_eq!(executor.stats().total.queued, limit);
            if should_close {
                executor.close();
            }
            drop(blocker);
            assert_eq!(waiter.join().unwrap(), if should_close { Err(ErrorKind::Closed) } else { Ok(()) });
        });
        shutdown_and_verify(executor);
        assert_eq!(log.to_vec(), Vec::from_iter(0..limit + u64::from(!should_close)));
    }
}

#[test]
fn discard_oldest_keeps_the_newest_unordered_tasks() {
    let executor = build_with_unordered_policy(WhenUnorderedFull::DiscardOldest);
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    let panics_on_drop = PanicsOnDrop;
    executor.execute_any(|| std::mem::forget(panics_on_drop)).unwrap();
    for number in 0..20 {
        executor.execute_any(log.create_unordered_task(number)).unwrap();
    }
    drop(blocker);
    assert_eq!(shutdown_and_verify(executor).cancelled, 13);
    assert_eq!(log.to_vec(), Vec::from_iter(12..20));
}

#[test]
fn run_on_caller_runs_and_counts_overflow_tasks_and_catches_their_panics() {
    let executor = build_with_unordered_policy(WhenUnorderedFull::RunOnCaller);
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    let handle = executor.handle();
    let task_log = log.clone();
    for _ in 0..8 {
        executor.execute_any(|| ()).unwrap();
    }
    executor.execute_any(move || task_log.push((thread::current().id(), handle.flush().unwrap_err().kind()))).unwrap();
    executor.execute_any(|| panic_silently("on the caller")).unwrap();
    assert_eq!(log.to_vec(), [(thread::current().id(), ErrorKind::Deadlock)]);
    executor.close();
    assert_eq!(executor.execute_any(|| ()).unwrap_err().kind(), ErrorKind::Closed);
    drop(blocker);
    let report = shutdown_and_verify(executor);
    assert_eq!(report.completed, 10);
    assert_eq!(report.panicked, 1);
}

#[test]
fn async_callers_wait_for_capacity_without_blocking_their_runtime() {
    for should_close in [false, true] {
        let executor = build_with_small_queues(WhenFull::Reject);
        let log = Log::default();
        let blocker = block_stripe(&executor, 0);
        let handle = executor.handle();
        let sender_log = log.clone();
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        let send_result = runtime.block_on(async {
            let sender = tokio::spawn(async move {
                for number in 0..2000 {
                    handle
                        .execute_async(0, sender_log.create_task(number))
                        .await
                        .map_err(|rejection| (rejection.kind(), number))?;
                }
                Ok(())
            });
            // The yield returns only because the sender has reached a full lane and is pending.
            tokio::task::yield_now().await;
            assert!(executor.stats().total.queued > 0);
            assert!(!sender.is_finished());
            if should_close {
                executor.close();
                // The stripe stays blocked until the sender has finished.
                let send_result = sender.await.unwrap();
                drop(blocker);
                send_result
            } else {
                drop(blocker);
                sender.await.unwrap()
            }
        });
        shutdown_and_verify(executor);
        assert_eq!(send_result.map_err(|(kind, _)| kind), if should_close { Err(ErrorKind::Closed) } else { Ok(()) });
        let accepted_count = match send_result {
            Ok(()) => 2000,
            Err((_, rejected_number)) => rejected_number,
        };
        assert_eq!(log.to_vec(), Vec::from_iter(0..accepted_count));
    }
}

#[test]
fn large_tasks_are_boxed_when_the_lane_has_a_backlog() {
    let executor = create_builder(1).build_with(|_| Vec::new()).unwrap();
    let blocker = block_stripe(&executor, 0);
    let accepted_count = fill_queue(|number| {
        let payload = [number; 512];
        executor.try_execute(0, move |values| values.push(payload[number as usize % 512])).map_err(drop)
    });
    drop(blocker);
    // The lane would hold only 24 of these tasks if they were stored inline.
    assert!(accepted_count > 1000, "{accepted_count}");
    assert_eq!(shutdown_into_state(executor), Vec::from_iter(0..accepted_count));
}
