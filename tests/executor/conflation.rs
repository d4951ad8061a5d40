//! `Handle::latest`: the newest value of each key is delivered at the queue position of its first undelivered publish.

use striped_executor::{ErrorKind, Handle, Order, Simulation, WhenFull};

use crate::support::*;

type Deliveries = Vec<(u64, u64)>;

fn record_delivery(deliveries: &mut Deliveries, key: &u64, value: u64) {
    deliveries.push((*key, value));
}

#[test]
fn every_value_is_delivered_without_a_backlog() {
    let executor = create_builder(1).build_with(|_| Deliveries::new()).unwrap();
    let mut publisher = executor.latest(record_delivery);
    for value in 0..50 {
        publisher.publish(7, value).unwrap();
        executor.flush().unwrap();
    }
    assert_eq!(executor.stats().total.conflated, 0);
    assert_eq!(shutdown_into_state(executor), Vec::from_iter((0..50).map(|value| (7, value))));
}

#[test]
fn key_keeps_its_queue_position_with_a_full_lane_a_dropped_publisher_and_a_close() {
    for (order, policy) in [(Order::Submission, WhenFull::Wait), (Order::PerProducer, WhenFull::Discard)] {
        let builder = create_builder(1).lane_bytes(MIN_LANE_BYTES).order(order).when_full(policy);
        let executor = builder.keep_states().build_with(|_| Deliveries::new()).unwrap();
        let mut publisher = executor.latest(record_delivery);
        let blocker = block_stripe(&executor, 0);
        publisher.publish(0, 0).unwrap();
        let task_count = fill_queue(|_| executor.try_execute(0, |deliveries| deliveries.push((u64::MAX, 0))));
        for value in 1..=3 {
            for key in (0..5000).rev() {
                publisher.publish(key, value).unwrap();
            }
        }
        assert!(publisher.remove(&9));
        assert!(!publisher.remove(&9));
        drop(publisher);
        executor.close();
        drop(blocker);
        executor.wait_terminated(None).unwrap();
        assert_eq!(executor.stats().total.conflated, 2 * 5000 + 1);
        let filler_entries = std::iter::repeat_n((u64::MAX, 0), task_count as usize);
        let expected = [(0, 3)].into_iter().chain(filler_entries).chain((1..5000).rev().map(|key| (key, 3)));
        assert!(shutdown_into_state(executor).into_iter().eq(expected));
    }
}

#[test]
fn concurrent_deliveries_are_monotonic_and_precede_later_submits() {
    for mode in IdleMode::ALL {
        let executor = mode.create_builder(1).build_with(|_| ([0; 3], 0)).unwrap();
        let mut publisher =
            executor.latest(|(prices, deliveries): &mut ([u64; 3], u64), key: &usize, price: Box<u64>| {
                assert!(std::mem::replace(&mut prices[*key], *price) < *price);
                *deliveries += 1;
            });
        for price in 1..=60_000 {
            let key = price as usize % 3;
            publisher.publish(key, Box::new(price)).unwrap();
            if price % 16 == 0 {
                executor.execute(key, move |(prices, _)| assert!(prices[key] >= price)).unwrap();
            }
        }
        executor.flush().unwrap();
        let conflated = executor.stats().total.conflated;
        let (prices, deliveries) = shutdown_into_state(executor);
        assert_eq!(prices, [60_000, 59_998, 59_999]);
        assert_eq!(deliveries + conflated, 60_000);
    }
}

#[test]
fn concurrently_merged_deltas_are_applied_once_and_in_order() {
    for mode in IdleMode::ALL {
        let executor = mode.create_builder(1).build_with(|_| 0).unwrap();
        let extend_range = |end: &mut u64, _: &String, (from, to)| assert_eq!(std::mem::replace(end, to), from);
        let mut publisher = executor.latest(extend_range).merging(|old, new| {
            assert_eq!(old.1, new.0);
            (old.0, new.1)
        });
        for from in 0..60_000 {
            publisher.publish_ref("XBT", (from, from + 1)).unwrap();
            if from % 16 == 0 {
                executor.execute("XBT", move |end| assert!(*end > from)).unwrap();
            }
        }
        assert_eq!(shutdown_into_state(executor), 60_000);
    }
}

#[test]
fn merge_does_not_block_the_stripe_and_its_panic_preserves_earlier_values() {
    let executor = create_builder(1).build_with(|_| Deliveries::new()).unwrap();
    let mut blocker = Some(block_stripe(&executor, 0));
    let handle = executor.handle();
    let mut publisher = executor.latest(record_delivery).merging(move |old, new| {
        match new {
            13 => panic_silently("in a merge"),
            4 => {
                drop(blocker.take());
                handle.flush().unwrap();
            }
            _ => {}
        }
        old + new
    });
    for delta in [1, 2] {
        publisher.publish(0, delta).unwrap();
    }
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| publisher.publish(0, 13))).is_err());
    publisher.publish(0, 4).unwrap();
    assert_eq!(shutdown_into_state(executor), [(0, 3), (0, 4)]);
}

#[test]
fn every_value_is_dropped_once_and_a_rejected_value_is_returned() {
    let executor = create_builder(1).build().unwrap();
    let tokens = TokenCounter::default();
    let mut publisher = executor.latest(|(), _: &u64, _: (u64, Token)| ());
    let blocker = block_stripe(&executor, 0);
    for value in 0..100 {
        publisher.publish(value % 10, (value, tokens.create_token())).unwrap();
    }
    assert_eq!(tokens.live_count(), 10);
    executor.abort();
    drop(blocker);
    let handle = executor.handle();
    assert_eq!(shutdown_and_verify(executor).cancelled, 10);
    assert_eq!(handle.stats().total.conflated, 90);
    assert_eq!(tokens.live_count(), 0);
    for key in [0, 0, 77] {
        let rejection = publisher.publish(key, (key, tokens.create_token())).unwrap_err();
        assert_eq!(rejection.kind(), ErrorKind::Closed);
        assert_eq!(rejection.into_task().0, key);
    }
    assert_eq!(tokens.live_count(), 0);
}

#[test]
fn delivery_panic_names_the_receiver_and_delivery_resumes_after_recovery() {
    fn on_quote(deliveries: &mut Deliveries, key: &u64, value: u64) {
        if value == 1 { panic_silently("bad quote") } else { record_delivery(deliveries, key, value) }
    }
    let executor = create_builder(1).build_with(|_| Deliveries::new()).unwrap();
    let mut publisher = executor.latest(on_quote);
    publisher.publish(0, 1).unwrap();
    assert!(executor.flush().unwrap_err().to_string().contains("on_quote"));
    assert_eq!(publisher.publish(0, 2).unwrap_err().kind(), ErrorKind::Poisoned);
    executor.recover(0, |_| ()).unwrap();
    publisher.publish(0, 3).unwrap();
    assert_eq!(shutdown_into_state(executor), [(0, 3)]);
}

#[test]
fn replacing_publish_is_rejected_like_a_submit() {
    type StopAction = fn(&Handle<u8>, &Simulation);
    let cases: [(StopAction, ErrorKind); 3] = [
        (|handle, _| handle.abort(), ErrorKind::Closed),
        (|handle, _| handle.close(), ErrorKind::Closed),
        (|_, simulation| simulation.run_until_idle(), ErrorKind::Poisoned),
    ];
    for (stop, expected_kind) in cases {
        let simulation = Simulation::new();
        let executor = create_builder(1).simulated(&simulation).on_error(|_| ()).build_with(|_| 0).unwrap();
        let mut publisher = executor.latest(|state, _: &u8, price: u8| *state = price);
        executor.execute(0, |_| panic_silently("planned")).unwrap();
        publisher.publish(0, 1).unwrap();
        stop(&executor, &simulation);
        let rejection = publisher.publish(0, 2).unwrap_err();
        assert_eq!(rejection.kind(), expected_kind);
        assert_eq!(rejection.into_task(), 2);
    }
}

#[test]
fn value_precedes_a_later_submit_after_the_publisher_moves_to_another_thread() {
    let executor = create_builder(1).order(Order::PerProducer).build_with(|_| Vec::new()).unwrap();
    let mut publisher = executor.latest(|deliveries: &mut Vec<u8>, _: &u8, price: u8| deliveries.push(price));
    let blocker = block_stripe(&executor, 0);
    // Queue more tasks than one time slice takes from this thread's lane, so that the other lane is read first.
    for _ in 0..3000 {
        executor.execute(0, |_| ()).unwrap();
    }
    publisher.publish(0, 1).unwrap();
    let publish_and_read = || {
        publisher.publish(0, 2).unwrap();
        publisher.publish(0, 3).unwrap();
        executor.submit(0, |deliveries| deliveries.clone()).unwrap()
    };
    let reply = std::thread::scope(|scope| scope.spawn(publish_and_read).join().unwrap());
    drop(blocker);
    assert_eq!(reply.wait().unwrap(), [3]);
    executor.flush().unwrap();
    assert_eq!(executor.stats().total.conflated, 2);
    assert_eq!(shutdown_into_state(executor), vec![3]);
}
