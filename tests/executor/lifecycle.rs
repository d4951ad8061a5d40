use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use striped_executor::{At, ErrorKind, Executor, Group, Handle, Simulation};

use crate::support::*;

#[test]
fn shutdown_and_drop_both_drain() {
    for uses_drop in [false, true] {
        let executor = create_builder(2).build().unwrap();
        let log = Log::default();
        for number in 0..2000 {
            executor.execute(number, log.create_task(number)).unwrap();
        }
        for number in 0..500 {
            executor.execute_any(log.create_unordered_task(number)).unwrap();
        }
        if uses_drop {
            drop(executor);
        } else {
            assert_eq!(shutdown_and_verify(executor).completed, 2500);
        }
        assert_eq!(log.len(), 2500);
    }
}

#[test]
fn submits_that_race_with_shutdown_either_run_or_are_rejected() {
    for round in 0..60 {
        let mode = IdleMode::ALL[round as usize % 3];
        let executor = mode.create_builder(2).lane_bytes(4096).unordered_capacity(64).build().unwrap();
        executor.broadcast(|()| ()).wait().unwrap();
        mode.assert_in_effect(&executor);
        let warm_up_count = executor.stripe_count() as u64;
        let run_count = Arc::new(AtomicU64::new(0));
        let tokens = TokenCounter::default();
        let submitters = [0, 1, 2, 3].map(|submit_method| {
            let handle = executor.handle();
            let run_count = Arc::clone(&run_count);
            let tokens = tokens.clone();
            thread::spawn(move || {
                let mut producer = handle.producer();
                let mut replies = Vec::new();
                let accepted_count = fill_queue(|key| {
                    let run_count = Arc::clone(&run_count);
                    let token = tokens.create_token();
                    let task = move || {
                        run_count.fetch_add(1, SeqCst);
                        drop(token);
                    };
                    let result = match submit_method {
                        0 => producer.execute(key, |()| task()).map_err(|rejection| rejection.kind()),
                        1 => handle
                            .producer()
                            .batch(|batch| batch.execute(key, |()| task()))
                            .map_err(|rejection| rejection.kind()),
                        2 => handle.execute_any(task).map_err(|rejection| rejection.kind()),
                        _ => match handle.urgent().submit(key, |()| task()) {
                            Ok(reply) => {
                                replies.push(reply);
                                Ok(())
                            }
                            Err(rejection) => Err(rejection.kind()),
                        },
                    };
                    if let Err(kind) = result {
                        assert_eq!(kind, ErrorKind::Closed);
                        assert!(handle.is_shutdown());
                    }
                    result
                });
                for reply in replies {
                    reply.wait().unwrap();
                }
                accepted_count
            })
        });
        wait_until("more than `round` tasks have run", || run_count.load(SeqCst) > round);
        let report = shutdown_and_verify(executor);
        let accepted_count: u64 = submitters.into_iter().map(|submitter| submitter.join().unwrap()).sum();
        assert_eq!(report.completed - warm_up_count, accepted_count);
        assert_eq!(run_count.load(SeqCst), accepted_count);
        assert_eq!(tokens.live_count(), 0);
    }
}

#[test]
fn shutdown_timeout_names_the_blocked_stripe_and_returns_the_task_of_a_blocked_producer() {
    let executor = create_builder(2).lane_bytes(MIN_LANE_BYTES).build().unwrap();
    let log = Log::default();
    let handle = executor.handle();
    let mut producer = executor.producer();
    let blocker = block_stripe(&executor, 1);
    let queued_count = fill_queue(|_| producer.try_execute(At(1), log.create_task("queued")));
    let task = log.create_task("blocked");
    let blocked_producer = thread::spawn(move || producer.execute_at(1, task).unwrap_err());

    let error = executor.shutdown_timeout(ms(50)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(error.stripe(), Some(1));
    assert!(error.to_string().ends_with("stripe 1"), "{error}");
    let rejection = blocked_producer.join().unwrap();
    assert_eq!(rejection.kind(), ErrorKind::Closed);
    rejection.into_task()(&mut ());
    assert_eq!(log.to_vec(), ["blocked"]);
    assert!(handle.is_shutdown());
    assert!(!handle.is_terminated());

    drop(blocker);
    handle.wait_terminated(None).unwrap();
    assert_eq!(log.len() as u64, queued_count + 1);
}

#[test]
fn any_handle_can_close_the_executor_and_wait_for_termination() {
    let executor = create_builder(2).build().unwrap();
    let handle = executor.handle();
    assert!(!handle.is_shutdown());
    assert!(!handle.is_terminated());
    assert_eq!(handle.wait_terminated(Some(ms(10))).unwrap_err().kind(), ErrorKind::Timeout);
    handle.close();
    handle.wait_terminated(Some(TEST_TIMEOUT)).unwrap();
    assert!(executor.is_shutdown());
    assert!(executor.is_terminated());
    assert_eq!(handle.producer().execute(0, |()| ()).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(shutdown_and_verify(executor).rejected, 1);
    handle.flush().unwrap();
}

#[test]
fn an_abort_drops_each_queued_task_once_and_counts_it() {
    let executor = create_builder(1).build().unwrap();
    let tokens = TokenCounter::default();
    let blocker = block_stripe(&executor, 0);
    for _ in 0..300 {
        let [keyed, urgent, unordered] = [(); 3].map(|()| tokens.create_token());
        executor.execute(0, |()| std::mem::forget(keyed)).unwrap();
        executor.urgent().execute(0, |()| std::mem::forget(urgent)).unwrap();
        executor.execute_any(|| std::mem::forget(unordered)).unwrap();
    }
    let reply = executor.submit(0, |()| 1).unwrap();
    executor.abort();
    drop(blocker);
    let report = verify_report(executor.shutdown_now());
    assert_eq!(report.completed, 1);
    assert_eq!(report.cancelled, 901);
    assert_eq!(tokens.live_count(), 0);
    assert_eq!(reply.wait().unwrap_err().kind(), ErrorKind::Cancelled);
}

#[test]
fn shutdown_returns_the_states_after_a_handle_closed_the_executor() {
    let executor = create_builder(3).keep_states().build_with(|stripe| vec![stripe]).unwrap();
    executor.execute_at(4, |state| state.push(9)).unwrap();
    executor.close();
    executor.wait_terminated(None).unwrap();
    assert_eq!(executor.shutdown_with_states().1, [Some(vec![0]), Some(vec![1, 9]), Some(vec![2])]);
}

#[test]
fn an_executor_can_be_shut_down_or_dropped_inside_its_own_task_or_handler() {
    for call_site in ["keyed", "unordered", "panic handler", "alarm handler"] {
        let executor_slot = Arc::new(Mutex::new(None::<Executor>));
        let log = Log::default();
        let callback_slot = Arc::clone(&executor_slot);
        let reports = Log::default();
        let callback_reports = reports.clone();
        let shut_down = move || {
            let executor = callback_slot.lock().unwrap().take();
            if let Some(executor) = executor {
                if call_site == "unordered" { drop(executor) } else { callback_reports.push(executor.shutdown()) }
            }
        };
        let on_panic = shut_down.clone();
        let on_alarm = shut_down.clone();
        let gate = Gate::default();
        let mut builder = create_builder(2).on_panic(move |_| on_panic());
        if call_site == "alarm handler" {
            let gate = gate.clone();
            builder = builder.starvation_threshold(ms(20)).on_starvation(move |_| {
                gate.open();
                on_alarm();
            });
        }
        let executor = builder.build().unwrap();
        let handle = executor.handle();
        for key in 0..100 {
            handle.execute(key, log.create_task(key)).unwrap();
        }
        handle.flush().unwrap();
        *executor_slot.lock().unwrap() = Some(executor);
        match call_site {
            "keyed" => handle.execute(0, move |()| shut_down()).unwrap(),
            "unordered" => handle.execute_any(shut_down).unwrap(),
            "panic handler" => handle.execute(0, |()| panic_silently("for the handler")).unwrap(),
            _ => handle.execute(0, move |()| gate.wait()).unwrap(),
        }
        handle.wait_terminated(Some(TEST_TIMEOUT)).unwrap();
        assert_eq!(log.len(), 100);
        assert_eq!(handle.stats().total.panicked, u64::from(call_site == "panic handler"));
        if call_site != "unordered" {
            assert_eq!(reports.wait_for_entries(1)[0].terminated, call_site == "alarm handler", "{call_site}");
        }
    }
}

#[test]
fn a_flush_waits_for_earlier_tasks_and_not_for_later_ones() {
    for is_keyed in [true, false] {
        let executor = create_builder(2).build().unwrap();
        let log = Log::default();
        let earlier_gate = Gate::default();
        let later_gate = Gate::default();
        let submit = |task: Box<dyn FnOnce() + Send>| {
            if is_keyed { executor.execute_at(0, |()| task()).unwrap() } else { executor.execute_any(task).unwrap() }
        };
        let gate = earlier_gate.clone();
        let log_task = log.create_unordered_task("first");
        submit(Box::new(move || {
            gate.wait();
            log_task();
        }));
        // Other tasks that complete in the meantime must not be counted in place of the blocked task.
        for _ in 0..50 {
            executor.execute_any(|| ()).unwrap();
        }
        assert_eq!(executor.flush_timeout(ms(20)).unwrap_err().kind(), ErrorKind::Timeout);

        // The start of a flush is not observable, so sleep long enough for it to start.
        let flush_result = thread::scope(|scope| {
            let flusher = scope.spawn(|| {
                log.push("flusher");
                executor.flush().map(|()| log.to_vec())
            });
            wait_until("the flushing thread has started", || log.len() == 1);
            thread::sleep(ms(300));
            let gate = later_gate.clone();
            submit(Box::new(move || gate.wait()));
            earlier_gate.open();
            let flush_result = flusher.join().unwrap();
            later_gate.open();
            flush_result
        });
        assert_eq!(flush_result.unwrap(), ["flusher", "first"]);
        assert_eq!(shutdown_and_verify(executor).panicked, 0);
    }
}

#[test]
fn flush_stripes_waits_only_for_the_given_stripes() {
    let executor = create_builder(3).lane_bytes(MIN_LANE_BYTES).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 1);
    fill_queue(|_| executor.try_execute(At(1), |()| ()));
    for stripe in [0, 2] {
        executor.execute_at(stripe, log.create_task(stripe)).unwrap();
    }
    executor.flush_stripes([0, 2], None).unwrap();
    assert_eq!(log.len(), 2);
    let error = executor.flush_stripes(0..3, Some(ms(20))).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(error.stripe(), Some(1));
    assert_eq!(executor.flush_stripes([3], None).unwrap_err().kind(), ErrorKind::Invalid);
    executor.close();
    drop(blocker);
    executor.flush_stripes([1], None).unwrap();
    assert_eq!(executor.stats().total.queued, 0);
}

#[test]
fn final_states_are_returned_after_close_abort_or_drain() {
    let stop_actions: [fn(&Handle<u64>); 3] =
        [Handle::close, Handle::abort, |handle| Group::new().with(handle).drain(TEST_TIMEOUT).unwrap()];
    for stop in stop_actions {
        for simulation in [None, Some(Simulation::new())] {
            let executor = create_builder(2).simulated(simulation.as_ref()).build_with(|_| 0).unwrap();
            executor.submit(At(1), |count| *count += 5).unwrap().wait().unwrap();
            stop(&executor);
            executor.wait_terminated(None).unwrap();
            assert_eq!(executor.shutdown_with_states().1, [Some(0), Some(5)]);
        }
    }
}

#[test]
fn non_send_state_outlives_a_drain_and_is_dropped_on_its_own_thread() {
    struct ThreadBound(Log<String>, std::marker::PhantomData<*mut ()>);
    impl Drop for ThreadBound {
        fn drop(&mut self) {
            self.0.push(get_worker_suffix());
        }
    }
    let events = Log::default();
    let log = events.clone();
    let builder = create_builder(1).on_stripe_stop(|_, state: &mut ThreadBound| state.0.push("stopped".into()));
    let executor = builder.build_with(move |_| ThreadBound(log.clone(), std::marker::PhantomData)).unwrap();
    Group::new().with(&executor).drain(TEST_TIMEOUT).unwrap();
    assert_eq!(events.to_vec(), ["stopped"]);
    drop(executor);
    assert_eq!(events.to_vec(), ["stopped", "0"]);
}
