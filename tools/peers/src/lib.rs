//! One interface over striped-executor and its peers: one thread sends jobs, and one pinned thread runs them.
//!
//! A peer that runs closures is given a closure that captures the job. disruptor-rs is given the job as a typed event.

mod cache_line_latency;
mod closures;
mod lower_bound;
mod typed;

pub use cache_line_latency::measure_cache_line_latency_ns;
pub use closures::{start_boxed_rtrb, start_crossbeam, start_rayon, start_tokio};
pub use lower_bound::start_lower_bound_ring;
pub use typed::{
    start_batched_disruptor, start_disruptor, start_multi_producer_disruptor, start_tuned_disruptor,
    start_two_producer_disruptor,
};

/// The capacity of each peer's queue in jobs. It equals that of a default lane for 24-byte jobs in lean mode.
pub const QUEUE_CAPACITY: usize = 4096;

/// A unit of work. The default value only fills disruptor-rs's ring, and is never run.
pub trait Job: Default + Send + Sync + 'static {
    /// Runs the job on the calling thread.
    fn run(&self);
}

/// The sending end of a running peer. Dropping it stops the worker.
pub trait Sender<J> {
    /// Enqueues `job`, waiting for capacity if the queue is full.
    fn send(&mut self, job: J);

    /// Enqueues `jobs`, using the peer's batch API if it has one.
    #[inline(always)]
    fn send_all(&mut self, jobs: impl ExactSizeIterator<Item = J>) {
        jobs.for_each(|job| self.send(job));
    }

    /// Called whenever the sending thread has no job to send.
    #[inline(always)]
    fn keep_warm(&mut self) {}
}

/// To force a closure to be inlined, pass it to `identity`: a closure argument accepts `#[inline(always)]`.
impl<J, F: FnMut(J)> Sender<J> for F {
    #[inline(always)]
    fn send(&mut self, job: J) {
        self(job);
    }
}

/// Pins the calling thread to `cpu`.
///
/// # Panics
/// Panics if `cpu` is unavailable, because results from an unpinned peer would bias the comparison.
pub fn pin_current_thread(cpu: usize) {
    assert!(core_affinity::set_for_current(core_affinity::CoreId { id: cpu }), "cannot pin a thread to CPU {cpu}");
}

/// The sending end of a queue, and the pinned thread that reads it until that end is dropped.
pub struct QueueWithWorker<T> {
    queue: Option<T>,
    worker: Option<std::thread::JoinHandle<()>>,
}

impl<T> QueueWithWorker<T> {
    /// Starts a thread on `cpu` that calls `run_worker`, which must return once `queue` has been dropped.
    pub fn spawn(queue: T, cpu: usize, run_worker: impl FnOnce() + Send + 'static) -> Self {
        let worker = std::thread::spawn(move || {
            pin_current_thread(cpu);
            run_worker();
        });
        Self { queue: Some(queue), worker: Some(worker) }
    }

    /// Returns the sending end.
    #[inline(always)]
    pub fn queue_mut(&mut self) -> &mut T {
        self.queue.as_mut().expect("`queue` is `None` only during drop")
    }
}

impl<T> Drop for QueueWithWorker<T> {
    fn drop(&mut self) {
        self.queue = None;
        if let Some(worker) = self.worker.take() {
            worker.join().expect("the worker panicked");
        }
    }
}
