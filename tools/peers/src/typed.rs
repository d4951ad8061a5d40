//! Adapters for disruptor-rs, which passes typed events and records no metrics.

use std::hint::spin_loop;

use disruptor::{BusySpin, Producer, build_multi_producer, build_single_producer};

use crate::{Job, QUEUE_CAPACITY, Sender, pin_current_thread};

fn create_single_producer<J: Job>(cpu: usize) -> impl Producer<J> {
    build_single_producer(QUEUE_CAPACITY, J::default, BusySpin)
        .handle_events_and_state_with(|(), job: &J, _, _| job.run(), move || pin_current_thread(cpu))
        .build()
}

/// Starts a single-producer disruptor with its consumer on `cpu`, configured as in its documentation.
pub fn start_disruptor<J: Job>(cpu: usize) -> impl Sender<J> {
    let mut producer = create_single_producer(cpu);
    move |job: J| producer.publish(|event| *event = job)
}

fn create_multi_producer<J: Job>(cpu: usize) -> impl Producer<J> + Clone + Send {
    build_multi_producer(QUEUE_CAPACITY, J::default, BusySpin)
        .handle_events_and_state_with(|(), job: &J, _, _| job.run(), move || pin_current_thread(cpu))
        .build()
}

/// Starts a multi-producer disruptor with its consumer on `cpu`, and returns one sender.
pub fn start_multi_producer_disruptor<J: Job>(cpu: usize) -> impl Sender<J> {
    let mut producer = create_multi_producer(cpu);
    move |job: J| producer.publish(|event| *event = job)
}

/// Starts a multi-producer disruptor with its consumer on `cpu`, and returns two senders.
pub fn start_two_producer_disruptor<J: Job>(cpu: usize) -> [impl Sender<J> + Send; 2] {
    let first_producer = create_multi_producer(cpu);
    [first_producer.clone(), first_producer].map(|mut producer| move |job: J| producer.publish(|event| *event = job))
}

/// Starts a single-producer disruptor with its consumer on `cpu`. The sender's `send_all` uses `batch_publish`.
pub fn start_batched_disruptor<J: Job>(cpu: usize) -> impl Sender<J> {
    struct BatchSender<P>(P);

    impl<J, P: Producer<J>> Sender<J> for BatchSender<P> {
        #[inline(always)]
        fn send(&mut self, job: J) {
            self.0.publish(|event| *event = job);
        }

        #[inline(always)]
        fn send_all(&mut self, jobs: impl ExactSizeIterator<Item = J>) {
            self.0.batch_publish(jobs.len(), |events| events.zip(jobs).for_each(|(event, job)| *event = job));
        }
    }

    BatchSender(create_single_producer(cpu))
}

/// Starts a single-producer disruptor with its consumer on `cpu`, and with this library's optimisations added: the
/// consumer backs off for `backoff_spin_count` spins after a short batch, and the producer prefetches slots and backs
/// off when the ring is full.
pub fn start_tuned_disruptor<J: Job>(cpu: usize, backoff_spin_count: u32) -> impl Sender<J> {
    let handle_event = move |batch_length: &mut u32, job: &J, _, is_batch_end: bool| {
        job.run();
        *batch_length += 1;
        if !is_batch_end {
            return;
        }
        let final_length = std::mem::take(batch_length);
        if (2..256).contains(&final_length) {
            for _ in 0..backoff_spin_count {
                spin_loop();
            }
        }
    };
    let init_consumer = move || {
        pin_current_thread(cpu);
        0
    };
    let mut producer = build_single_producer(QUEUE_CAPACITY, J::default, BusySpin)
        .handle_events_and_state_with(handle_event, init_consumer)
        .build();
    move |job: J| {
        let mut job = Some(job);
        let mut write_event = |event: &mut J| {
            *event = job.take().unwrap_or_default();
            crate::lower_bound::prefetch_for_write(std::ptr::from_mut(event).wrapping_byte_add(768));
        };
        while producer.try_publish(&mut write_event).is_err() {
            for _ in 0..8 {
                spin_loop();
            }
        }
    }
}
