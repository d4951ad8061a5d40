use striped_executor::{ErrorKind, Order, PanicPolicy, Timing};

use crate::support::*;

#[test]
fn panic_in_the_middle_of_a_batch_is_counted_and_reported_and_no_task_runs_twice() {
    for (timing, order) in [(Timing::Every, Order::Submission), (Timing::Off, Order::PerProducer)] {
        let panics = Log::default();
        let log = Log::default();
        let tokens = TokenCounter::default();
        let executor = create_builder(1).timing(timing).order(order).on_panic(panics.create_handler()).build().unwrap();
        let blocker = block_stripe(&executor, 0);
        for number in 0..100 {
            let log = log.clone();
            let token = tokens.create_token();
            executor
                .execute(0, move |()| {
                    log.push(number);
                    if number % 10 == 3 {
                        panic_silently("injected panic");
                    }
                    drop(token);
                })
                .unwrap();
        }
        // The queued tasks run during shutdown.
        executor.close();
        drop(blocker);
        executor.flush().unwrap();
        assert_eq!(executor.latency().run.len(), if timing == Timing::Every { 101 } else { 0 });
        let report = shutdown_and_verify(executor);
        assert_eq!(report.completed, 91);
        assert_eq!(report.panicked, 10);
        assert_eq!(tokens.live_count(), 0);
        assert_eq!(log.to_vec(), Vec::from_iter(0..100));
        assert_eq!(panics.len(), 10);
        assert!(
            panics
                .to_vec()
                .iter()
                .all(|panic| panic.message == "injected panic" && panic.task.contains("in_the_middle_of_a_batch"))
        );
    }
}

#[test]
fn a_panic_in_a_payload_a_handler_a_result_or_the_drop_of_the_state_is_contained() {
    let executor =
        create_builder(1).on_panic(|_| panic_silently("in the handler")).build_with(|_| PanicsOnDrop).unwrap();
    let handle = executor.handle();
    let blocker = block_stripe(&executor, 0);
    executor.execute(0, |_| std::panic::resume_unwind(Box::new(PanicsOnDrop))).unwrap();
    executor.execute_any(|| std::panic::resume_unwind(Box::new(PanicsOnDrop))).unwrap();
    drop(executor.submit(0, |_| PanicsOnDrop).unwrap());
    let last_reply = executor.submit(0, |_| 5).unwrap();
    drop(blocker);
    assert_eq!(last_reply.wait().unwrap(), 5);
    assert_eq!(shutdown_and_verify(executor).panicked, 3);
    assert_eq!(handle.stats().stripes[0].other_panics, 1);
}

#[test]
fn panic_in_the_drop_of_a_cancelled_task_does_not_prevent_other_cancellations() {
    let executor = create_builder(1).build().unwrap();
    let handle = executor.handle();
    let blocker = block_stripe(&executor, 0);
    for [keyed, unordered] in (0..5).map(|_| [PanicsOnDrop, PanicsOnDrop]) {
        executor.execute(0, |()| std::mem::forget(keyed)).unwrap();
        executor.execute_any(|| std::mem::forget(unordered)).unwrap();
    }
    executor.abort();
    drop(blocker);
    assert_eq!(shutdown_and_verify(executor).cancelled, 10);
    assert_eq!(handle.stats().stripes[0].other_panics, 10);
}

#[test]
fn restart_rebuilds_the_state_on_the_same_thread_and_preserves_order() {
    let executor = create_builder(1).panic_policy(PanicPolicy::Restart).build_with(|_| 0).unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    for number in 0..9 {
        let log = log.clone();
        executor
            .producer()
            .execute(0, move |run_count| {
                *run_count += 1;
                log.push((number, *run_count, std::thread::current().id()));
                if number % 4 == 2 {
                    panic_silently("restart");
                }
            })
            .unwrap();
    }
    drop(blocker);
    executor.flush().unwrap();
    let thread_id = log.to_vec()[0].2;
    assert_eq!(
        log.to_vec(),
        Vec::from_iter(
            (0..).zip([1, 2, 3, 1, 2, 3, 4, 1, 2]).map(|(number, run_count)| (number, run_count, thread_id))
        )
    );
    assert_eq!(executor.stats().stripes[0].restarts, 2);
    assert_eq!(shutdown_and_verify(executor).panicked, 2);
}

#[test]
fn stop_cancels_queued_tasks_and_rejects_new_ones_with_the_cause() {
    let errors = Log::default();
    let executor = create_builder(2)
        .lane_bytes(2048)
        .panic_policy(PanicPolicy::Stop)
        .on_error(errors.create_handler())
        .build()
        .unwrap();
    let blocker = block_stripe(&executor, 0);
    executor.execute_at(0, |()| panic_silently("the book is corrupt")).unwrap();
    let reply = executor.submit(striped_executor::At(0), |()| ()).unwrap();
    let queued_count = fill_queue(|_| executor.try_execute(striped_executor::At(0), |()| ()));
    drop(blocker);
    assert_eq!(reply.wait().unwrap_err().kind(), ErrorKind::Cancelled);
    for error in [
        executor.execute_at(0, |()| ()).unwrap_err().into(),
        executor.producer().execute_at(0, |()| ()).unwrap_err().into(),
        errors.to_vec().remove(0),
    ] {
        assert_eq!(error.kind(), ErrorKind::Stopped, "{error}");
        assert!(error.to_string().contains("the book is corrupt"), "{error}");
    }
    executor.execute_at(1, |()| ()).unwrap();
    for _ in 0..10 {
        executor.execute_any(|| ()).unwrap();
    }
    assert_eq!(executor.flush().unwrap_err().kind(), ErrorKind::Stopped);
    let (report, states) = executor.shutdown_with_states();
    assert_eq!(report.completed, 12);
    assert_eq!(verify_report(report).cancelled, queued_count + 1);
    assert_eq!(states, vec![None, Some(())]);
}

#[test]
fn a_stripe_whose_state_cannot_be_rebuilt_stops() {
    let build_log = Log::default();
    let create_state = move |_| {
        build_log.push(());
        if build_log.len() > 1 {
            panic_silently("no second state");
        }
    };
    let executor =
        create_builder(1).panic_policy(PanicPolicy::Restart).on_error(|_| ()).build_with(create_state).unwrap();
    assert_eq!(
        executor.submit(0, |()| panic_silently("first")).unwrap().wait().unwrap_err().kind(),
        ErrorKind::Panicked
    );
    wait_until("the stripe has stopped", || {
        executor.stats().stripes[0].stopped.as_ref().is_some_and(|cause| cause.to_string().contains("no second state"))
    });
    shutdown_and_verify(executor);
}
