use striped_executor::{ErrorKind, Handle, Order, Timing, WhenFull};

use crate::support::*;

#[test]
fn urgent_tasks_overtake_a_full_lane_in_their_own_order() {
    let executor = create_builder(1).lane_bytes(4096).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    let quote_count = fill_queue(|number| executor.try_execute(0, log.create_task(("quote", number))));
    for number in 0..10 {
        executor.urgent().producer().execute(0, log.create_task(("cancel", number))).unwrap();
    }
    executor.close();
    assert_eq!(executor.urgent().execute(0, |()| ()).unwrap_err().kind(), ErrorKind::Closed);
    drop(blocker);
    shutdown_and_verify(executor);
    // The number of interleaved normal tasks depends on their run time, which `src/stripe/tests.rs` tests.
    let run_order = log.to_vec();
    let get_numbers = |kind| Vec::from_iter(run_order.iter().filter(|task| task.0 == kind).map(|task| task.1));
    assert_eq!(run_order[0], ("cancel", 0));
    assert_eq!(get_numbers("cancel"), Vec::from_iter(0..10));
    assert_eq!(get_numbers("quote"), Vec::from_iter(0..quote_count));
    assert!(run_order.iter().position(|&task| task == ("cancel", 9)).unwrap() < 19);
}

#[test]
fn an_urgent_task_interrupts_a_series_of_tasks_of_one_type() {
    let executor = create_builder(1).timing(Timing::Off).order(Order::PerProducer).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    for number in 0..500 {
        let urgent = executor.urgent().clone();
        let log = log.clone();
        executor
            .execute(0, move |()| {
                log.push(number);
                if number == 100 {
                    urgent.execute(0, log.create_task(-1)).unwrap();
                }
            })
            .unwrap();
    }
    drop(blocker);
    assert_eq!(log.wait_for_entries(501)[100..103], [100, -1, 101]);
}

#[test]
fn normal_task_runs_after_at_most_64_consecutive_urgent_tasks() {
    for (order, lane_count, should_panic) in
        [(Order::Submission, 1, false), (Order::PerProducer, 8, false), (Order::Submission, 2, true)]
    {
        let executor = create_builder(1).order(order).build().unwrap();
        let log = Log::default();
        let blocker = block_stripe(&executor, 0);
        for _ in 0..5 {
            executor.execute(0, log.create_task("normal")).unwrap();
        }
        let mut urgent = Vec::from_iter((0..lane_count).map(|_| executor.urgent().producer()));
        for number in 0..1000 {
            let log = log.clone();
            let task = move |(): &mut ()| {
                log.push("urgent");
                if should_panic && number % 10 == 9 {
                    panic_silently("in an urgent task");
                }
            };
            urgent[number % lane_count].execute(0, task).unwrap();
        }
        drop(blocker);
        let run_order = log.wait_for_entries(1005);
        let streaks = Vec::from_iter(run_order.split(|&kind| kind == "normal").map(<[_]>::len).take(5));
        assert!(streaks.iter().all(|streak| (1..=64).contains(streak)), "{order:?}, {lane_count} lanes: {streaks:?}");
    }
}

#[test]
fn non_consecutive_urgent_tasks_never_wait_for_another_task() {
    let executor = create_builder(1).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    for _ in 0..300 {
        let urgent = executor.urgent().clone();
        let log = log.clone();
        executor
            .execute_any(move || {
                log.push("any");
                urgent.execute(0, log.create_task("urgent")).unwrap();
            })
            .unwrap();
    }
    drop(blocker);
    assert_eq!(log.wait_for_entries(600), ["any", "urgent"].repeat(300));
}

#[test]
fn open_urgent_batch_runs_first_when_a_close_flushes_it() {
    let executor = create_builder(1).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    executor.urgent().batch(|batch| {
        batch.execute(0, log.create_task(-1)).unwrap();
        for number in 0..500 {
            let handle = executor.handle();
            let log = log.clone();
            executor
                .execute(0, move |()| {
                    log.push(number);
                    if number == 100 {
                        handle.close();
                    }
                })
                .unwrap();
        }
        drop(blocker);
        assert_eq!(log.wait_for_entries(501)[100..103], [100, -1, 101]);
    });
}

#[test]
fn abort_cancels_the_rest_of_an_urgent_backlog() {
    let executor = create_builder(1).build().unwrap();
    let blocker = block_stripe(&executor, 0);
    for number in 0..50 {
        let handle = executor.handle();
        executor
            .urgent()
            .execute(0, move |()| {
                if number == 20 {
                    handle.abort();
                }
            })
            .unwrap();
    }
    drop(blocker);
    executor.wait_terminated(None).unwrap();
    assert_eq!(shutdown_and_verify(executor).cancelled, 29);
}

/// Each normal task submits an urgent one, which must run before the next normal task does.
#[test]
fn urgent_tasks_run_first_across_lanes_and_bursts() {
    for (order, burst_length) in [(Order::PerProducer, 1), (Order::PerProducer, 12), (Order::Submission, 12)] {
        let executor = create_builder(1).order(order).build_with(|_| Vec::new()).unwrap();
        let blocker = block_stripe(&executor, 0);
        let mut producers = [(); 6].map(|()| executor.producer());
        for number in 0..600 {
            let urgent = executor.urgent().clone();
            let quote = move |history: &mut Vec<&str>| {
                history.push("quote");
                submit_cancel_chain(urgent, burst_length);
            };
            producers[number % 6].execute(0, quote).unwrap();
        }
        drop(blocker);
        for _ in 0..=burst_length {
            executor.flush().unwrap();
        }
        let history = shutdown_into_state(executor);
        let consecutive_quotes = history.windows(2).filter(|pair| pair == &["quote"; 2]).count();
        assert_eq!(history.len(), 600 * (1 + burst_length), "{order:?}: {consecutive_quotes}");
        assert_eq!(consecutive_quotes, 0, "{order:?}: {consecutive_quotes}");
    }
}

/// Submits a chain of `count` urgent tasks. Each submits the next, so each runs in a separate scheduling round.
fn submit_cancel_chain(urgent: Handle<Vec<&'static str>>, count: usize) {
    if count > 0 {
        urgent
            .clone()
            .execute(0, move |history| {
                history.push("cancel");
                submit_cancel_chain(urgent, count - 1);
            })
            .unwrap();
    }
}

#[test]
fn urgent_task_is_detected_at_any_delay_after_a_burst() {
    let executor = IdleMode::SpinThenPark.create_builder(1).build().unwrap();
    let mut urgent = executor.urgent().producer();
    for pause_us in (0..600).map(|iteration| iteration % 150) {
        for _ in 0..200 {
            urgent.execute(0, |()| ()).unwrap();
        }
        urgent.submit(0, |()| ()).unwrap().wait().unwrap();
        let start = std::time::Instant::now();
        while start.elapsed().as_micros() < pause_us {}
        urgent.submit(0, |()| ()).unwrap().wait().unwrap();
    }
    IdleMode::SpinThenPark.assert_in_effect(&executor);
    assert_eq!(executor.stats().stripes[0].backstop_wakes, 0);
    shutdown_and_verify(executor);
}

#[test]
fn urgent_unordered_task_overtakes_both_backlogs_and_has_its_own_queue() {
    let executor = create_builder(1).unordered_capacity(8).when_full(WhenFull::Reject).build().unwrap();
    let log = Log::default();
    let blocker = block_stripe(&executor, 0);
    for _ in 0..20 {
        executor.execute(0, log.create_task("keyed")).unwrap();
    }
    assert_eq!(fill_queue(|_| executor.execute_any(log.create_unordered_task("unordered"))), 8);
    executor.urgent().execute_any(log.create_unordered_task("urgent")).unwrap();
    assert_eq!(fill_queue(|_| executor.urgent().execute_any(|| ())), 7);
    assert_eq!(executor.stats().total.queued, 36);
    drop(blocker);
    executor.flush().unwrap();
    assert_eq!(log.to_vec()[0], "urgent");
    assert_eq!(log.len(), 29);
}

#[test]
fn an_urgent_unordered_task_runs_on_a_paused_stripe() {
    let first = create_builder(1).build().unwrap();
    let second = create_builder(1).lane_bytes(MIN_LANE_BYTES).build().unwrap();
    let blocker = block_stripe(&second, 0);
    let next_stage = second.handle();
    let log = Log::default();
    let flood = move |(): &mut ()| {
        for _ in 0..1000 {
            next_stage.execute(0, |()| ()).unwrap();
        }
    };
    first.submit(0, flood).unwrap().wait().unwrap();
    first.execute_any(log.create_unordered_task("normal")).unwrap();
    first.urgent().execute_any(log.create_unordered_task("urgent")).unwrap();
    assert_eq!(log.wait_for_entries(1), ["urgent"]);
    drop(blocker);
    assert_eq!(log.wait_for_entries(2), ["urgent", "normal"]);
}
