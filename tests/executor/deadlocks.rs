use std::sync::{Arc, Barrier, OnceLock};

use striped_executor::{At, Builder, ErrorKind, Executor, Handle, WhenUnorderedFull};

use crate::support::*;

/// Submits 2,000 tasks to `stripe`, which exceeds the lane's capacity. Returns the first rejection's kind, if any.
fn flood_stripe(target: &Handle, stripe: usize) -> Option<ErrorKind> {
    (0..2000).find_map(|_| target.execute_at(stripe, |()| ()).err()).map(|rejection| rejection.kind())
}

/// Returns a task that submits to `target`, waits for the reply, and appends the result to `log`.
fn create_round_trip_task(target: Handle, log: Log<Result<(), ErrorKind>>) -> impl FnOnce() + Send {
    move || log.push(target.submit(0, |()| ()).unwrap().wait().map_err(|error| error.kind()))
}

#[test]
fn waiting_for_the_current_stripe_returns_a_deadlock_error() {
    let executor = create_builder(2).lane_bytes(2048).build().unwrap();
    let handle = executor.handle();
    let task = move |(): &mut ()| {
        let wait_results = [
            handle.submit(At(0), |()| ()).unwrap().wait(),
            handle.flush(),
            handle.flush_stripes([0], None),
            handle.wait_terminated(None),
            handle.broadcast(|()| ()).wait().map(drop),
        ];
        assert_eq!(wait_results.map(|result| result.unwrap_err().kind()), [ErrorKind::Deadlock; 5]);
        assert_eq!(flood_stripe(&handle, 0), None);
        assert_eq!(flood_stripe(&handle, 1), None);
        assert_eq!(handle.flush_stripes([1], None), Ok(()));
    };
    executor.submit(At(0), task).unwrap().wait().unwrap();
    shutdown_and_verify(executor);
}

#[test]
fn stripes_that_flood_each_other_in_a_cycle_have_no_task_rejected() {
    let first = create_builder(2).lane_bytes(2048).build().unwrap();
    let second = create_builder(1).lane_bytes(2048).build().unwrap();
    for ring in
        [vec![(&first, 0), (&first, 1)], vec![(&first, 0), (&second, 0)], vec![(&first, 0), (&second, 0), (&first, 1)]]
    {
        let barrier = Arc::new(Barrier::new(ring.len()));
        let mut replies = Vec::new();
        for (index, &(source, source_stripe)) in ring.iter().enumerate() {
            let (target, target_stripe) = ring[(index + 1) % ring.len()];
            let target = target.handle();
            let barrier = Arc::clone(&barrier);
            let task = move |(): &mut ()| {
                barrier.wait();
                flood_stripe(&target, target_stripe)
            };
            replies.push(source.submit(At(source_stripe), task).unwrap());
        }
        let error_kinds: Vec<_> = replies.into_iter().filter_map(|reply| reply.wait().unwrap()).collect();
        assert_eq!(error_kinds, []);
    }
    assert_eq!(shutdown_and_verify(first).completed + shutdown_and_verify(second).completed, 7 * 2001);
}

#[test]
fn consecutive_waits_in_opposite_directions_are_not_a_deadlock() {
    let executor = create_builder(2).build().unwrap();
    for _ in 0..100 {
        let handle = executor.handle();
        let (reply_sender, reply_receiver) = std::sync::mpsc::channel();
        let outer_reply = executor.submit(At(0), move |()| {
            // Stripe 1 replies and immediately waits for stripe 0, which may not have observed the reply yet.
            let first_reply = handle.submit(At(1), |()| std::thread::sleep(ms(1))).unwrap();
            let inner_handle = handle.clone();
            reply_sender
                .send(handle.submit(At(1), move |()| inner_handle.submit(At(0), |()| ()).unwrap().wait()).unwrap())
                .unwrap();
            first_reply.wait()
        });
        outer_reply.unwrap().wait().unwrap().unwrap();
        reply_receiver.recv().unwrap().wait().unwrap().unwrap();
    }
    shutdown_and_verify(executor);
}

#[test]
fn deadlock_through_an_unordered_task_and_a_flush_is_detected() {
    let first = create_builder(1).build().unwrap();
    let second = create_builder(2).build().unwrap();
    let log = Log::default();
    let first_handle = first.handle();
    let second_handle = second.handle();
    let task_log = log.clone();
    let task = move |(): &mut ()| {
        second_handle.execute_any(create_round_trip_task(first_handle, task_log.clone())).unwrap();
        task_log.push(second_handle.flush().map_err(|error| error.kind()));
    };
    first.execute(0, task).unwrap();
    let results = log.wait_for_entries(2);
    assert!(results.contains(&Err(ErrorKind::Deadlock)), "{results:?}");
    assert!(results.contains(&Ok(())), "{results:?}");
    shutdown_and_verify(first);
    shutdown_and_verify(second);
}

#[test]
fn key_hash_function_can_submit_a_task() {
    struct SubmittingKey(Handle);
    impl std::hash::Hash for SubmittingKey {
        fn hash<H: std::hash::Hasher>(&self, _: &mut H) {
            self.0.execute(0, |()| ()).unwrap();
        }
    }
    let executor = create_builder(2).build().unwrap();
    executor.execute(SubmittingKey(executor.handle()), |()| ()).unwrap();
    assert_eq!(shutdown_and_verify(executor).completed, 2);
}

#[test]
fn a_task_can_shut_down_an_executor_whose_handler_is_waiting_for_that_task() {
    let other = create_builder(1).build().unwrap();
    let handler_started = Gate::default();
    let log = Log::default();
    let other_handle = other.handle();
    let handler_gate = handler_started.clone();
    let handler_log = log.clone();
    let on_alarm = move |_: &_| {
        handler_gate.open();
        handler_log.push(other_handle.submit(0, |()| ()).unwrap().wait().is_ok());
    };
    let monitored =
        create_builder(1).starvation_threshold(ms(20)).on_starvation(on_alarm).on_recovery(|_| ()).build().unwrap();
    let other_blocker = block_stripe(&other, 0);
    let blocker = block_stripe(&monitored, 0);
    let report_reply = other
        .submit(0, move |()| {
            handler_started.wait();
            drop(blocker);
            shutdown_and_verify(monitored)
        })
        .unwrap();
    drop(other_blocker);
    assert_eq!(report_reply.wait().unwrap().completed, 1);
    assert_eq!(log.wait_for_entries(1), vec![true]);
}

/// Builds an executor with a full unordered queue, so that its next unordered task runs on the caller. The queue stays
/// full until the returned guard is dropped.
fn build_saturated_executor(builder: Builder) -> (Executor, BlockGuard) {
    let executor = builder.unordered_capacity(1).when_unordered_full(WhenUnorderedFull::RunOnCaller).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    executor.execute_any(|| ()).unwrap();
    (executor, blocker)
}

#[test]
fn flush_in_the_panic_handler_of_a_caller_run_task_returns_a_deadlock_error() {
    let handle_slot = Arc::new(OnceLock::<Handle>::new());
    let log = Log::default();
    let handler_slot = Arc::clone(&handle_slot);
    let handler_log = log.clone();
    let (executor, _blocker) = build_saturated_executor(
        create_builder(1).on_panic(move |_| handler_log.push(handler_slot.get().unwrap().flush().unwrap_err().kind())),
    );
    handle_slot.set(executor.handle()).unwrap();
    executor.execute_any(|| panic_silently("on the caller")).unwrap();
    assert_eq!(log.to_vec(), [ErrorKind::Deadlock]);
}

#[test]
fn wait_terminated_detects_a_deadlock_with_any_worker_that_waits_for_the_caller() {
    for waiter in ["a helper", "the second stripe"] {
        let first = create_builder(1).build().unwrap();
        let log = Log::default();
        let second = create_builder(2).reserve_for_keyed([0, 1]).helpers(1..=1).build().unwrap();
        let first_handle = first.handle();
        let second_handle = second.handle();
        let task_log = log.clone();
        let wait_for_termination = move |(): &mut ()| {
            let round_trip = create_round_trip_task(first_handle, task_log.clone());
            let closing_handle = second_handle.clone();
            let wait_then_close = move || {
                round_trip();
                closing_handle.close();
            };
            if waiter == "a helper" {
                second_handle.execute_any(wait_then_close).unwrap();
            } else {
                second_handle.execute_at(1, move |()| wait_then_close()).unwrap();
            }
            task_log.push(second_handle.wait_terminated(None).map_err(|error| error.kind()));
        };
        first.execute(0, wait_for_termination).unwrap();
        assert_eq!(log.wait_for_entries(2), [Err(ErrorKind::Deadlock), Ok(())], "{waiter}");
    }
}

#[test]
fn flush_of_a_caller_run_task_deadlocks_only_if_that_task_waits_for_the_flusher() {
    for caller_waits in [false, true] {
        let flusher = create_builder(1).build().unwrap();
        let (target, blocker) = build_saturated_executor(create_builder(1));
        let log = Log::default();
        let caller_run_task = {
            let target_handle = target.handle();
            let flusher_handle = flusher.handle();
            let task_log = log.clone();
            move || {
                drop(blocker);
                wait_until("all other tasks have completed", || target_handle.stats().total.completed == 2);
                let flush_handle = target_handle.clone();
                let flush_log = task_log.clone();
                let flush_started = Gate::default();
                let flush_gate = flush_started.clone();
                flusher_handle
                    .execute(0, move |()| {
                        flush_gate.open();
                        flush_log.push(flush_handle.flush().map_err(|error| error.kind()));
                    })
                    .unwrap();
                // The start of a flush is not observable, so sleep long enough for it to start.
                flush_started.wait();
                std::thread::sleep(ms(300));
                let round_trip = create_round_trip_task(flusher_handle, task_log);
                if caller_waits {
                    round_trip();
                } else {
                    target_handle.execute_any(round_trip).unwrap();
                    std::thread::sleep(ms(100));
                }
            }
        };
        target.execute_any(caller_run_task).unwrap();
        let expected_first = if caller_waits { Err(ErrorKind::Deadlock) } else { Ok(()) };
        assert_eq!(log.wait_for_entries(2), [expected_first, Ok(())]);
    }
}
