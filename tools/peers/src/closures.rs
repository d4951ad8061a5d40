//! Adapters for the peers that run closures.

use std::convert::identity;

use crossbeam_channel::TryRecvError;

use crate::{Job, QUEUE_CAPACITY, QueueWithWorker, Sender, pin_current_thread};

type BoxedTask = Box<dyn FnOnce() + Send>;

/// Starts a worker on `cpu` that receives boxed closures from a bounded crossbeam-channel. The worker busy-polls the
/// channel if `is_spinning` is true, and blocks otherwise.
pub fn start_crossbeam<J: Job>(cpu: usize, is_spinning: bool) -> impl Sender<J> {
    let (sender, receiver) = crossbeam_channel::bounded::<BoxedTask>(QUEUE_CAPACITY);
    let mut peer = QueueWithWorker::spawn(sender, cpu, move || {
        if !is_spinning {
            for task in &receiver {
                task();
            }
            return;
        }
        loop {
            match receiver.try_recv() {
                Ok(task) => task(),
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => return,
            }
        }
    });
    identity(
        #[inline(always)]
        move |job: J| peer.queue_mut().send(Box::new(move || job.run())).expect("the worker has exited"),
    )
}

/// Starts a worker on `cpu` that busy-polls an rtrb ring buffer of boxed closures.
pub fn start_boxed_rtrb<J: Job>(cpu: usize) -> impl Sender<J> {
    let (producer, mut consumer) = rtrb::RingBuffer::<BoxedTask>::new(QUEUE_CAPACITY);
    let mut peer = QueueWithWorker::spawn(producer, cpu, move || {
        loop {
            match consumer.pop() {
                Ok(task) => task(),
                Err(_) if consumer.is_abandoned() && consumer.is_empty() => return,
                Err(_) => {}
            }
        }
    });
    identity(
        #[inline(always)]
        move |job: J| {
            let ring = peer.queue_mut();
            while ring.is_full() {}
            assert!(ring.push(Box::new(move || job.run())).is_ok());
        },
    )
}

/// Starts a rayon pool with one thread on `cpu`. Jobs are sent with `spawn_fifo` if `is_fifo` is true, and with `spawn`
/// otherwise.
pub fn start_rayon<J: Job>(cpu: usize, is_fifo: bool) -> impl Sender<J> {
    let builder = rayon::ThreadPoolBuilder::new().num_threads(1).start_handler(move |_| pin_current_thread(cpu));
    let pool = builder.build().expect("cannot start rayon");
    move |job: J| if is_fifo { pool.spawn_fifo(move || job.run()) } else { pool.spawn(move || job.run()) }
}

/// Starts a tokio runtime with one worker on `cpu`. Each job is spawned as a task.
pub fn start_tokio<J: Job>(cpu: usize) -> impl Sender<J> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime =
        builder.worker_threads(1).on_thread_start(move || pin_current_thread(cpu)).build().expect("cannot start tokio");
    move |job: J| {
        runtime.spawn(async move { job.run() });
    }
}
