//! Models of parking, draining, lanes, ordering, flushes, deadlock detection and the lock-free containers.
//!
//! loom reports a lost wake-up as a deadlock. A missing `Release` or `Acquire` causes a stale read or a data race.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Poll, Waker};

use loom::sync::atomic::AtomicBool;
use loom::sync::mpsc;

use super::fixture::{BlockingWaker, Fixture, SubmitPath, TaskLog, check_model, spawn, submit_task};
use crate::sync::{Mailbox, Mpmc, Signals, oneshot};
use crate::wait::{GraphWaiter, WaitGraph, WaitKind};
use crate::worker_id::{ExecutorName, WorkerId};
use crate::{Executor, Idle, Order, Producer};

#[test]
fn parking_loses_no_wake_up() {
    check_model(|| {
        let fixture = Fixture::new_fenced(1);
        let mut producer = fixture.make_warm_producer();
        let (completion_sender, completion_receiver) = mpsc::channel();
        let worker_thread = fixture.spawn_worker(0);
        producer.execute_at(0, move |_| completion_sender.send(()).unwrap()).unwrap();
        completion_receiver.recv().unwrap();
        fixture.handle.core().begin_draining();
        worker_thread.join().unwrap();
    });
}

#[test]
fn parked_worker_wakes_for_a_new_lane() {
    check_model(|| {
        let fixture = Fixture::new_fenced(1);
        let (completion_sender, completion_receiver) = mpsc::channel();
        let worker_thread = fixture.spawn_worker(0);
        let mut producer = fixture.handle.producer();
        producer.execute_at(0, move |_| completion_sender.send(()).unwrap()).unwrap();
        completion_receiver.recv().unwrap();
        fixture.handle.core().begin_draining();
        worker_thread.join().unwrap();
    });
}

/// Runs `submit` concurrently with draining, and asserts that its task has run if and only if it returns true.
///
/// Exactly one task must have completed before the call.
fn race_with_draining(fixture: Fixture, submit: impl FnOnce() -> bool + Send + 'static) {
    let submitter_thread = spawn(submit);
    fixture.handle.core().begin_draining();
    fixture.with_worker(0, |worker| worker.run());
    let completed_count = fixture.handle.stats().total.completed;
    let is_accepted = submitter_thread.join().unwrap();
    assert_eq!(completed_count, 1 + u64::from(is_accepted));
}

#[test]
fn draining_runs_or_rejects_a_keyed_task() {
    check_model(|| {
        let fixture = Fixture::new_fenced(1);
        // The producer outlives the submitter's thread, because dropping it would notify the doorbell.
        let producer = Arc::new(std::sync::Mutex::new(fixture.make_warm_producer()));
        let submitter_producer = Arc::clone(&producer);
        race_with_draining(fixture, move || submit_task(&mut submitter_producer.lock().unwrap(), 1));
    });
}

#[test]
fn draining_runs_or_rejects_the_task_of_a_new_lane() {
    check_model(|| {
        let fixture = Fixture::new_fenced(1);
        let _first_producer = fixture.make_warm_producer();
        let handle = fixture.handle.clone();
        race_with_draining(fixture, move || submit_task(&mut handle.producer(), 1));
    });
}

#[test]
fn draining_runs_or_rejects_an_unordered_task() {
    check_model(|| {
        let fixture = Fixture::new_fenced(1);
        let handle = fixture.handle.clone();
        handle.execute_any(|| ()).unwrap();
        fixture.run_rounds(2);
        race_with_draining(fixture, move || handle.execute_any(|| ()).is_ok());
    });
}

#[test]
fn lane_publishes_complete_records() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::PerProducer);
        let mut producer = fixture.make_warm_producer();
        let task_log = fixture.race_with_rounds(2, move || {
            submit_task(&mut producer, 1);
            submit_task(&mut producer, 2);
            producer
        });
        assert_eq!(task_log, [1, 2]);
    });
}

#[test]
fn new_lane_is_found_through_its_notification() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::PerProducer);
        let handle = fixture.handle.clone();
        let task_log = fixture.race_with_rounds(1, move || {
            let mut producer = handle.producer();
            submit_task(&mut producer, 1);
            producer
        });
        assert_eq!(task_log, [1]);
    });
}

#[test]
fn lane_is_retired_only_when_empty() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::PerProducer);
        let mut producer = fixture.make_warm_producer();
        let other_producer = fixture.handle.producer();
        // The notification from this drop makes the stripe check for abandoned lanes.
        drop(other_producer);
        assert_eq!(fixture.race_with_rounds(1, move || submit_task(&mut producer, 1)), [1]);
    });
}

#[test]
fn lane_reuses_the_status_of_a_retired_lane() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::PerProducer);
        let mut first_producer = fixture.make_warm_producer();
        let handle = fixture.handle.clone();
        submit_task(&mut first_producer, 1);
        drop(first_producer);
        let submitter_thread = spawn(move || submit_task(&mut handle.producer(), 2));
        fixture.run_rounds(1);
        // The signal makes the stripe retire the first lane.
        fixture.launch.core.notify_all(Signals::LANES);
        fixture.run_rounds(1);
        submitter_thread.join().unwrap();
        assert_eq!(fixture.run_remaining_tasks(), [1, 2]);
        assert_eq!(fixture.get_registry().count_finished(), 3);
    });
}

/// Submits one task to each of two idle lanes in sequence, while the stripe scans its lanes for the oldest task.
fn race_with_lane_scan<const BUSY_LANE_COUNT: usize>() {
    let fixture = Fixture::new_unfenced(Order::Submission);
    let mut first_producer = fixture.make_warm_producer();
    let mut second_producer = fixture.make_warm_producer();
    let mut busy_producers: [_; BUSY_LANE_COUNT] = std::array::from_fn(|_| fixture.make_warm_producer());
    for producer in &mut busy_producers {
        submit_task(producer, 0);
    }
    let task_log = fixture.race_with_rounds(2, move || {
        submit_task(&mut first_producer, 1);
        submit_task(&mut second_producer, 2);
        (first_producer, second_producer)
    });
    assert_eq!(task_log[BUSY_LANE_COUNT..], [1, 2]);
}

#[test]
fn order_holds_across_polled_lanes_with_one_busy_lane() {
    check_model(race_with_lane_scan::<1>);
}

#[test]
fn order_holds_across_polled_lanes_with_two_busy_lanes() {
    check_model(race_with_lane_scan::<2>);
}

#[test]
fn order_holds_when_the_earlier_task_is_in_a_new_lane() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::Submission);
        let mut warm_producer = fixture.make_warm_producer();
        let mut new_producer = fixture.handle.producer();
        submit_task(&mut warm_producer, 0);
        let task_log = fixture.race_with_rounds(2, move || {
            submit_task(&mut new_producer, 1);
            submit_task(&mut warm_producer, 2);
            (warm_producer, new_producer)
        });
        assert_eq!(task_log, [0, 1, 2]);
    });
}

#[test]
fn order_holds_while_a_second_lane_opens() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::Submission);
        let mut first_producer = fixture.make_warm_producer();
        let handle = fixture.handle.clone();
        submit_task(&mut first_producer, 0);
        let task_log = fixture.race_with_rounds(1, move || {
            let second_thread = spawn(move || {
                let mut second_producer = handle.producer();
                submit_task(&mut second_producer, 1);
                second_producer
            });
            let second_producer = second_thread.join().unwrap();
            submit_task(&mut first_producer, 2);
            (second_producer, first_producer)
        });
        assert_eq!(task_log, [0, 1, 2]);
    });
}

#[test]
fn order_holds_within_a_counted_backlog() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::Submission);
        let mut idle_producer = fixture.make_warm_producer();
        let mut busy_producer = fixture.make_warm_producer();
        // The stripe counts this producer's backlog, because its lane is the second busy one.
        let mut counted_producer = fixture.make_warm_producer();
        submit_task(&mut busy_producer, 1);
        submit_task(&mut counted_producer, 2);
        let task_log = fixture.race_with_rounds(1, move || {
            submit_task(&mut idle_producer, 3);
            submit_task(&mut counted_producer, 4);
            (idle_producer, counted_producer)
        });
        assert_eq!(task_log, [1, 2, 3, 4]);
    });
}

#[test]
fn order_holds_while_a_lane_becomes_dormant() {
    check_model(|| {
        // The producers' own fences replace `membarrier`.
        let fixture = Fixture::new(Executor::builder().order(Order::Submission), 1, Idle::Spin, SubmitPath::Fenced);
        let mut idle_producer = fixture.make_warm_producer();
        let mut busy_producer = fixture.make_warm_producer();
        let submitter_thread = spawn(move || {
            submit_task(&mut idle_producer, 1);
            idle_producer
        });
        // The first maintenance pass enables the idle lane's notifications, and the second may stop polling the lane.
        fixture.with_worker(0, |worker| {
            for _ in 0..2 {
                busy_producer.execute_at(0, |_| ()).unwrap();
                fixture.advance_clock_ms(2);
                worker.step();
            }
        });
        let _idle_producer = submitter_thread.join().unwrap();
        submit_task(&mut busy_producer, 2);
        assert_eq!(fixture.run_remaining_tasks(), [1, 2]);
    });
}

/// Returns two references to one new flag, which is false.
fn make_shared_flag() -> (Arc<AtomicBool>, Arc<AtomicBool>) {
    let flag = Arc::new(AtomicBool::new(false));
    (Arc::clone(&flag), flag)
}

#[test]
fn flush_sees_the_effects_of_finished_tasks() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::PerProducer);
        let mut producer = fixture.make_warm_producer();
        let (keyed_flag, has_keyed_task_run) = make_shared_flag();
        let (unordered_flag, has_unordered_task_run) = make_shared_flag();
        let core = Arc::clone(&fixture.launch.core);
        let registry = Arc::clone(fixture.get_registry());
        producer.execute_at(0, move |_| keyed_flag.store(true, Relaxed)).unwrap();
        fixture.handle.execute_any(move || unordered_flag.store(true, Relaxed)).unwrap();
        // The stripe needs one round for each kind of task, and one for the doorbell.
        fixture.race_with_rounds(3, move || {
            if registry.iter_lanes().all(|lane| lane.has_finished(2)) {
                assert!(has_keyed_task_run.load(Relaxed));
            }
            if core.pool.has_flushed(&core.pool.begin_flush()) {
                assert!(has_unordered_task_run.load(Relaxed));
            }
        });
    });
}

#[test]
fn flush_sees_the_effects_of_the_batch_end_hook() {
    check_model(|| {
        let (hook_flag, has_hook_run) = make_shared_flag();
        let builder =
            Executor::builder().order(Order::PerProducer).on_batch_end(move |_| hook_flag.store(true, Relaxed));
        let fixture = Fixture::new(builder, 1, Idle::Spin, SubmitPath::Unfenced);
        let mut producer = fixture.handle.producer();
        let registry = Arc::clone(fixture.get_registry());
        submit_task(&mut producer, 1);
        fixture.race_with_rounds(2, move || {
            if registry.iter_live_lanes().all(|lane| lane.has_committed(1)) {
                assert!(has_hook_run.load(Relaxed));
            }
        });
    });
}

#[test]
fn flush_sees_the_effects_of_a_retired_lane() {
    check_model(|| {
        let fixture = Fixture::new_unfenced(Order::PerProducer);
        let (task_flag, has_task_run) = make_shared_flag();
        let registry = Arc::clone(fixture.get_registry());
        fixture.handle.producer().execute_at(0, move |_| task_flag.store(true, Relaxed)).unwrap();
        let flush_thread = spawn(move || {
            if registry.iter_live_lanes().count() == 0 {
                assert!(has_task_run.load(Relaxed));
            }
        });
        fixture.run_rounds(2);
        // The signal makes the stripe retire the lane.
        fixture.launch.core.notify_all(Signals::LANES);
        fixture.run_rounds(1);
        flush_thread.join().unwrap();
        assert_eq!(fixture.get_registry().iter_live_lanes().count(), 0);
    });
}

#[test]
fn stealing_wakes_a_parked_stripe_for_the_task_of_a_blocked_stripe() {
    check_model(|| {
        // The tasks are queued on stripe 0, which never runs.
        let fixture = Fixture::new_fenced(2);
        let (completion_sender, completion_receiver) = mpsc::channel();
        fixture.handle.execute_any(|| ()).unwrap();
        fixture.with_worker(1, |worker| {
            worker.step();
        });
        let stealing_thread = fixture.spawn_worker(1);
        fixture.handle.execute_any(move || completion_sender.send(()).unwrap()).unwrap();
        completion_receiver.recv().unwrap();
        fixture.handle.core().begin_draining();
        stealing_thread.join().unwrap();
        assert_eq!(fixture.handle.stats().stripes[1].stolen, 2);
    });
}

fn make_wait_graph() -> &'static WaitGraph {
    Box::leak(Box::default())
}

/// Returns an ID that differs from all earlier ones.
fn make_worker_id() -> WorkerId {
    WorkerId::new(ExecutorName::intern(""), 0)
}

#[test]
fn deadlock_cycle_has_exactly_one_victim() {
    struct CycleMember {
        waiter: GraphWaiter<'static>,
        blocker_id: WorkerId,
        is_victim: bool,
    }

    impl CycleMember {
        fn check_deadlock(&mut self) {
            if !self.is_victim {
                self.is_victim = self.waiter.is_deadlocked(vec![vec![self.blocker_id]]);
            }
        }
    }

    check_model(|| {
        let graph = make_wait_graph();
        let first_id = make_worker_id();
        let second_id = make_worker_id();
        let threads = [(first_id, second_id), (second_id, first_id)].map(|(worker_id, blocker_id)| {
            spawn(move || {
                let waiter = GraphWaiter::new(graph, worker_id, WaitKind::Unbounded, None);
                let mut member = CycleMember { waiter, blocker_id, is_victim: false };
                member.check_deadlock();
                member.check_deadlock();
                member
            })
        });
        let mut members = threads.map(|thread| thread.join().unwrap());
        for _ in 0..2 {
            for member in &mut members {
                member.check_deadlock();
            }
        }
        assert_eq!(members.iter().filter(|member| member.is_victim).count(), 1);
    });
}

#[test]
fn cycle_with_a_stale_edge_has_no_victim() {
    check_model(|| {
        let graph = make_wait_graph();
        let requester_id = make_worker_id();
        let responder_id = make_worker_id();
        let (response_flag, has_response) = make_shared_flag();
        // The responder responds and then waits for the requester, which may not have seen the response yet.
        let responder_thread = spawn(move || {
            response_flag.store(true, Relaxed);
            let mut waiter = GraphWaiter::new(graph, responder_id, WaitKind::Unbounded, None);
            for _ in 0..3 {
                assert!(!waiter.is_deadlocked(vec![vec![requester_id]]));
            }
        });
        let mut waiter = GraphWaiter::new(graph, requester_id, WaitKind::Unbounded, None);
        for _ in 0..3 {
            if has_response.load(Relaxed) {
                break;
            }
            assert!(!waiter.is_deadlocked(vec![vec![responder_id]]));
        }
        drop(waiter);
        responder_thread.join().unwrap();
    });
}

#[test]
fn poisoned_stripe_rejects_every_later_submit() {
    /// If `open_producer` returns `None`, the submitter's thread creates the producer.
    fn race_submit_with_panic(open_producer: fn(&Fixture) -> Option<Producer<TaskLog>>) {
        let fixture = Fixture::new_unfenced(Order::PerProducer);
        let mut first_producer = fixture.make_warm_producer();
        let handle = fixture.handle.clone();
        first_producer.execute_at(0, |_| std::panic::resume_unwind(Box::new(()))).unwrap();
        let existing_producer = open_producer(&fixture);
        let submitter_thread = spawn(move || {
            let mut producer = existing_producer.unwrap_or_else(|| handle.producer());
            submit_task(&mut producer, 1);
            producer
        });
        let has_panicked = || fixture.handle.stats().total.panicked > 0;
        fixture.with_worker(0, |worker| {
            for _ in 0..2 {
                if !has_panicked() {
                    worker.step();
                }
            }
        });
        let mut second_producer = submitter_thread.join().unwrap();
        if has_panicked() {
            assert!(!submit_task(&mut second_producer, 2));
        }
    }
    check_model(|| race_submit_with_panic(|fixture| Some(fixture.handle.producer())));
    check_model(|| race_submit_with_panic(|_| None));
}

#[test]
fn oneshot_wakes_its_receiver_and_is_freed_once_in_either_drop_order() {
    #[derive(PartialEq)]
    enum WhenPending {
        Wait,
        DropReceiver,
    }

    fn race_send_with_poll(when_pending: WhenPending) {
        let (sender, mut receiver) = oneshot::channel::<_, ()>();
        // With its own `Arc`, loom detects a leak, and a drop that does not happen after the write.
        let flag = loom::sync::Arc::new(AtomicBool::new(false));
        let sender_thread = spawn(move || {
            flag.store(true, Relaxed);
            sender.send(flag);
        });
        let blocking_waker = Arc::new(BlockingWaker::default());
        let waker = Waker::from(Arc::clone(&blocking_waker));
        let mut poll_result = receiver.poll(None);
        if poll_result.is_pending() {
            poll_result = receiver.poll(Some(&waker));
        }
        while when_pending == WhenPending::Wait && poll_result.is_pending() {
            blocking_waker.wait();
            poll_result = receiver.poll(Some(&waker));
        }
        if let Poll::Ready(received_flag) = poll_result {
            assert!(received_flag.unwrap().load(Relaxed));
        }
        drop(receiver);
        sender_thread.join().unwrap();
    }
    check_model(|| race_send_with_poll(WhenPending::Wait));
    check_model(|| race_send_with_poll(WhenPending::DropReceiver));
}

#[test]
fn oneshot_notification_takes_the_waker_without_a_data_race() {
    check_model(|| {
        let (mut sender, mut receiver) = oneshot::channel::<(), ()>();
        let sender_thread = spawn(move || {
            let _waker = sender.notify(&Arc::new(()));
            sender
        });
        for _ in 0..2 {
            assert!(receiver.poll(Some(Waker::noop())).is_pending());
        }
        let _sender = sender_thread.join().unwrap();
    });
}

/// Two threads each set a flag and `push` it to `queue`. `drain` runs concurrently with them, and again afterwards.
fn race_pushes_with_drain<Q: Send + Sync + 'static>(
    queue: Q,
    push: fn(&Q, Arc<AtomicBool>),
    drain: fn(&Q) -> Vec<Arc<AtomicBool>>,
) {
    let queue = Arc::new(queue);
    let producer_threads: [_; 2] = std::array::from_fn(|_| {
        let queue = Arc::clone(&queue);
        let flag = Arc::new(AtomicBool::new(false));
        spawn(move || {
            flag.store(true, Relaxed);
            push(&queue, flag);
        })
    });
    // The consumer is spawned last. loom tracks only the latest load of an atomic, so a producer's own load would hide
    // an earlier one of the consumer, and the two would never be reordered.
    let consumer_queue = Arc::clone(&queue);
    let consumer_thread = spawn(move || {
        let flags = drain(&consumer_queue);
        for flag in &flags {
            assert!(flag.load(Relaxed));
        }
        flags.len()
    });
    for thread in producer_threads {
        thread.join().unwrap();
    }
    let consumed_count = consumer_thread.join().unwrap();
    assert_eq!(consumed_count + drain(&queue).len(), 2);
}

#[test]
fn mpmc_delivers_each_value_once_even_if_a_slot_is_skipped() {
    check_model(|| {
        race_pushes_with_drain(
            Mpmc::new(3).unwrap(),
            |queue, flag| assert!(queue.push(flag).is_ok()),
            |queue| std::iter::from_fn(|| queue.pop()).collect(),
        )
    });
}

#[test]
fn mpmc_overwrites_a_slot_only_after_its_value_was_read() {
    check_model(|| {
        let queue = Arc::new(Mpmc::new(1).unwrap());
        queue.push(1).unwrap();
        let consumer_queue = Arc::clone(&queue);
        let consumer_thread = spawn(move || consumer_queue.pop());
        // The producer is spawned last, for the reason that `race_pushes_with_drain` gives.
        let producer_queue = Arc::clone(&queue);
        let producer_thread = spawn(move || producer_queue.push(2).is_ok());
        assert_eq!(consumer_thread.join().unwrap(), Some(1));
        let is_pushed = producer_thread.join().unwrap();
        assert_eq!(queue.pop(), is_pushed.then_some(2));
    });
}

#[test]
fn mailbox_delivers_each_value_once() {
    check_model(|| race_pushes_with_drain(Mailbox::default(), Mailbox::post, |mailbox| mailbox.take_all().collect()));
}
