//! Models of waiting for a stripe, of reclaiming an idle lane's memory, and of the lifecycle's access check.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use super::fixture::{BlockingWaker, Fixture, SubmitPath, TaskLog, check_model, spawn, submit_task};
use crate::sync::Signals;
use crate::{At, Executor, Idle, Order, Producer};

fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    let blocking_waker = Arc::new(BlockingWaker::default());
    let waker = Waker::from(Arc::clone(&blocking_waker));
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => blocking_waker.wait(),
        }
    }
}

/// Returns a task that is large enough to fill a lane of the fixture.
fn make_large_task() -> impl FnOnce(&mut TaskLog) + Send + 'static {
    let payload = [0_u8; 500];
    move |_| {
        std::hint::black_box(payload);
    }
}

/// Fills a lane, and then calls `wait` with its producer while the stripe runs on another thread.
fn wait_on_full_lane(wait: fn(&mut Producer<TaskLog>)) {
    let fixture = Fixture::new_fenced(1);
    let mut producer = fixture.make_warm_producer();
    while producer.try_execute(At(0), make_large_task()).is_ok() {}
    let worker_thread = fixture.spawn_worker(0);
    wait(&mut producer);
    fixture.handle.core().begin_draining();
    worker_thread.join().unwrap();
}

#[test]
fn waiter_for_capacity_is_woken() {
    check_model(|| wait_on_full_lane(|producer| block_on(producer.execute_async(At(0), make_large_task())).unwrap()));
}

#[test]
fn waiter_for_a_flush_is_woken() {
    check_model(|| wait_on_full_lane(|producer| block_on(producer.flush_async()).unwrap()));
}

#[test]
fn reclaiming_a_lane_loses_no_task() {
    check_model(|| {
        // The memory budget is low as soon as one lane is open. The producer's own fence replaces `membarrier`.
        let builder = Executor::builder().order(Order::PerProducer).all_lanes_bytes(2304);
        let fixture = Fixture::new(builder, 1, Idle::Spin, SubmitPath::Fenced);
        let mut producer = fixture.make_warm_producer();
        fixture.advance_clock_ms(1000);
        fixture.launch.core.notify_all(Signals::RECLAIM);
        let worker_fixture = fixture.clone();
        let submitter_thread = spawn(move || {
            let is_accepted = submit_task(&mut producer, 1);
            (is_accepted, producer)
        });
        let worker_thread = spawn(move || worker_fixture.run_rounds(1));
        let (is_accepted, _producer) = submitter_thread.join().unwrap();
        worker_thread.join().unwrap();
        assert!(is_accepted);
        assert_eq!(fixture.run_remaining_tasks(), [1]);
    });
}

#[test]
fn access_check_rejects_an_outside_submit_unless_its_count_is_visible() {
    fn race_submit_with_closing(make_producer: fn(&Fixture) -> Producer<TaskLog>) {
        let fixture = Fixture::new_fenced(1);
        let mut producer = make_producer(&fixture);
        let submitter_thread = spawn(move || {
            let is_accepted = submit_task(&mut producer, 1);
            (is_accepted, producer)
        });
        fixture.launch.core.begin_closing(&[]);
        let unfinished_count = fixture.get_registry().count_unfinished();
        let (is_accepted, mut producer) = submitter_thread.join().unwrap();
        assert!(unfinished_count == 1 || !is_accepted);
        assert!(!submit_task(&mut producer, 2));
    }
    check_model(|| race_submit_with_closing(Fixture::make_warm_producer));
    check_model(|| race_submit_with_closing(|fixture| fixture.handle.producer()));
}
