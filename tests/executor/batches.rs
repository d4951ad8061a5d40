use std::panic::{AssertUnwindSafe, catch_unwind};

use striped_executor::{ErrorKind, Order, Timing, WhenFull};

use crate::support::*;

#[test]
fn a_batch_is_published_when_it_ends() {
    let executor = create_builder(2).build().unwrap();
    let log = Log::default();
    executor.producer().batch(|batch| {
        for key in 0..20 {
            batch.execute(key, log.create_task(key)).unwrap();
        }
        std::thread::sleep(ms(20));
        assert_eq!(log.len(), 0);
    });
    log.wait_for_entries(20);
    shutdown_and_verify(executor);
}

#[test]
fn a_batch_larger_than_a_lane_runs_in_order() {
    for (policy, order) in [
        (WhenFull::Wait, Order::Submission),
        (WhenFull::Wait, Order::PerProducer),
        (WhenFull::Grow { max_bytes: 9000 }, Order::Submission),
    ] {
        let executor = create_builder(2)
            .lane_bytes(MIN_LANE_BYTES)
            .when_full(policy)
            .order(order)
            .timing(Timing::Off)
            .build_with(|_| Vec::new())
            .unwrap();
        let create_task = |number: usize| move |values: &mut Vec<usize>| values.push(number);
        executor
            .batch(|batch| {
                (0..5000).try_for_each(|number| batch.execute(striped_executor::At(number), create_task(number)))
            })
            .unwrap();
        assert_eq!(shutdown_into_state(executor), Vec::from_iter((0..5000).step_by(2)));
    }
}

#[test]
fn accepted_tasks_of_a_batch_run_after_a_panic_or_a_rejection() {
    let executor = create_builder(1).lane_bytes(2048).when_full(WhenFull::Reject).build().unwrap();
    let mut producer = executor.producer();
    let log = Log::default();
    let panic_in_batch = || {
        producer.batch(|batch| {
            batch.execute(0, log.create_task(0)).unwrap();
            panic_silently("in the batch");
        });
    };
    assert!(catch_unwind(AssertUnwindSafe(panic_in_batch)).is_err());
    log.wait_for_entries(1);
    let blocker = block_stripe(&executor, 0);
    let accepted_count = producer.batch(|batch| fill_queue(|number| batch.execute(0, log.create_task(number + 1))));
    drop(blocker);
    assert_eq!(log.wait_for_entries(accepted_count as usize + 1), Vec::from_iter(0..=accepted_count));
}

#[test]
fn flush_reply_later_submit_and_shutdown_inside_a_batch_do_not_wait_for_its_end() {
    let executor = create_builder(1).lane_bytes(2048).build().unwrap();
    let log = Log::default();
    let handle = executor.handle();
    let mut other_producer = executor.producer();
    handle.batch(|batch| {
        // The lane wraps around several times, and each iteration forces the batch's unpublished record to run.
        for number in 0..300 {
            batch.execute(0, log.create_task(number)).unwrap();
            match number / 100 {
                0 => handle.flush().unwrap(),
                1 => handle.submit(0, |()| ()).unwrap().wait().unwrap(),
                _ => other_producer.submit(0, |()| ()).unwrap().wait().unwrap(),
            }
            assert_eq!(log.len(), number + 1);
        }
        batch.execute(0, log.create_task(300)).unwrap();
        assert_eq!(shutdown_and_verify(executor).completed, 501);
        assert_eq!(batch.execute(0, |()| ()).unwrap_err().kind(), ErrorKind::Closed);
    });
    assert_eq!(log.to_vec(), Vec::from_iter(0..=300));
}

#[test]
fn open_batch_runs_before_it_can_raise_an_alarm() {
    let (builder, alarms, _) = crate::alarms::create_monitored_builder(1, ms(800));
    let log = Log::default();
    let executor = builder.build().unwrap();
    executor.batch(|batch| {
        batch.execute(0, log.create_task(1)).unwrap();
        log.wait_for_entries(1);
    });
    shutdown_and_verify(executor);
    assert_eq!(alarms.len(), 0);
}
