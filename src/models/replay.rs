//! Models of the rendezvous of a multi-key task, the ring of an ordered channel, and the gates of a checkpoint.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::task::{Poll, Waker};

use loom::cell::UnsafeCell;
use loom::thread::yield_now;

use super::fixture::{BlockingWaker, Fixture, SubmitPath, TaskLog, check_model, spawn, submit_task};
use crate::sync::rendezvous::{Job, Outcome, Participant, Participants};
use crate::sync::result_ring::create_ring;
use crate::{At, Executor, Idle, Order};

/// loom checks that every access to it happens before or after each other.
#[derive(Default)]
struct TrackedCount(UnsafeCell<u8>);

impl TrackedCount {
    fn increment(&mut self) -> u8 {
        // SAFETY: loom fails the model if this access is a data race.
        self.0.with_mut(|count| unsafe {
            *count += 1;
            *count
        })
    }
}

struct IncrementAll;

impl Job<TrackedCount, ()> for IncrementAll {
    fn claim(&mut self) -> bool {
        true
    }

    fn run(self, values: &mut [Option<&mut TrackedCount>]) {
        for value in values.iter_mut().flatten() {
            value.increment();
        }
    }

    fn notify(&mut self, _: &Arc<()>) -> Option<Waker> {
        None
    }
}

/// Lends a value, withdraws it once if it can, and asserts that the job has incremented it once unless it was cancelled.
fn take_part(mut participant: Participant<TrackedCount, (), ()>) -> Outcome<()> {
    let mut value = Box::new(TrackedCount::default());
    let mut own_count = value.increment();
    participant.lend(value);
    if let Some(mut value) = participant.try_withdraw() {
        own_count = value.increment();
        participant.lend(value);
    }
    if participant.is_running() {
        participant.run_job();
        participant.finish_job(Outcome::Completed);
    }
    let mut value = loop {
        match participant.reclaim_value() {
            Some(value) => break value,
            None => yield_now(),
        }
    };
    let final_count = value.increment();
    let outcome = participant.get_outcome().unwrap();
    assert_eq!(final_count, own_count + 1 + u8::from(outcome == Outcome::Completed));
    outcome
}

#[test]
fn rendezvous_runs_its_job_once_on_all_values_or_is_cancelled() {
    fn race_participants(is_second_dropped: bool) {
        let mut participants = Participants::<_, _, _, 2>::new(&[0, 1], IncrementAll);
        let [first, second] = [(); 2].map(|()| participants.create_next());
        let first_thread = spawn(move || take_part(first));
        let second_outcome = if is_second_dropped {
            drop(second);
            Outcome::Cancelled
        } else {
            take_part(second)
        };
        assert_eq!(first_thread.join().unwrap(), second_outcome);
        assert_eq!(second_outcome == Outcome::Cancelled, is_second_dropped);
    }
    check_model(|| race_participants(false));
    check_model(|| race_participants(true));
}

/// Calls `poll` until it returns a value, and blocks after each unsuccessful call that had a waker.
fn block_on<T>(mut poll: impl FnMut(Option<&Waker>) -> Option<T>) -> T {
    let blocking_waker = Arc::new(BlockingWaker::default());
    let waker = Waker::from(Arc::clone(&blocking_waker));
    loop {
        if let Some(value) = poll(None).or_else(|| poll(Some(&waker))) {
            return value;
        }
        blocking_waker.wait();
    }
}

#[test]
fn result_ring_reuses_a_slot_and_wakes_both_ends() {
    check_model(|| {
        let (mut writer, mut reader) = create_ring(1);
        let writer_thread = spawn(move || {
            for value in 0..2 {
                block_on(|waker| writer.poll_capacity(waker).then_some(()));
                writer.reserve(0).send(value);
            }
            writer
        });
        for expected in 0..2 {
            let value =
                block_on(|waker| if let Poll::Ready(value) = reader.poll_value(waker) { Some(value) } else { None });
            assert_eq!(value, Ok(expected));
        }
        drop(writer_thread.join().unwrap());
        assert!(reader.is_finished());
    });
}

#[test]
fn result_ring_drops_an_unread_value_once() {
    check_model(|| {
        let (mut writer, reader) = create_ring(2);
        assert!(writer.poll_capacity(None));
        let promise = writer.reserve(0);
        // loom detects a leak of its own `Arc`.
        let threads = [spawn(move || promise.send(loom::sync::Arc::new(()))), spawn(move || drop(writer))];
        drop(reader);
        for thread in threads {
            thread.join().unwrap();
        }
    });
}

const HOOK_ID: u8 = 9;

fn create_checkpoint_fixture(order: Order) -> Fixture {
    let log_hook = |task_log: &mut TaskLog, _| {
        task_log.lock().unwrap().push(HOOK_ID);
        Ok::<(), std::convert::Infallible>(())
    };
    Fixture::new(Executor::builder().order(order).on_checkpoint(log_hook), 1, Idle::Spin, SubmitPath::Unfenced)
}

fn finish_checkpoint(fixture: &Fixture) -> Vec<u8> {
    fixture.run_rounds(12);
    fixture.run_remaining_tasks()
}

#[test]
fn checkpoint_hook_runs_between_the_earlier_and_the_later_task() {
    check_model(|| {
        let fixture = create_checkpoint_fixture(Order::PerProducer);
        let mut producer = fixture.make_warm_producer();
        let producer_thread = spawn(move || {
            submit_task(&mut producer, 0);
            let reply = producer.start_checkpoint(0).unwrap();
            submit_task(&mut producer, 1);
            (producer, reply)
        });
        fixture.run_rounds(3);
        let (_producer, mut reply) = producer_thread.join().unwrap();
        assert_eq!(finish_checkpoint(&fixture), [0, HOOK_ID, 1]);
        assert_eq!(reply.try_take(), Some(Ok(0)));
    });
}

#[test]
fn checkpoint_keeps_the_order_of_concurrent_submits_to_two_lanes() {
    check_model(|| {
        let fixture = create_checkpoint_fixture(Order::Submission);
        let mut producers = [(); 2].map(|()| fixture.make_warm_producer());
        let producer_thread = spawn(move || {
            for task_id in 0..2 {
                submit_task(&mut producers[usize::from(task_id)], task_id);
            }
            producers
        });
        let _reply = fixture.handle.start_checkpoint(0).unwrap();
        let mut producers = producer_thread.join().unwrap();
        producers[0].execute(At(0), |task_log| task_log.lock().unwrap().push(2)).unwrap();
        let mut task_log = finish_checkpoint(&fixture);
        assert_eq!(task_log.last(), Some(&2));
        task_log.retain(|&task_id| task_id != HOOK_ID);
        assert_eq!(task_log, [0, 1, 2]);
    });
}
