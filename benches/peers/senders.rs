//! Adapters that implement `Sender` for each of this library's submit interfaces.

use std::convert::identity;

use striped_executor::{Builder, Executor, Order, Timing};
use striped_peers::{Job, Sender};

use crate::workload::SumJob;

/// Returns a builder for one stripe on `cpu`, which orders tasks by timestamp and records their wait and run times.
pub fn configure_default<S: 'static>(cpu: usize) -> Builder<S> {
    Executor::builder().cores([cpu])
}

/// Returns a builder with the same guarantees as the peers: no timing, and no ordering across producers.
pub fn configure_lean<S: 'static>(cpu: usize) -> Builder<S> {
    configure_default(cpu).timing(Timing::Off).order(Order::PerProducer)
}

/// Returns a builder whose flight recorder is never triggered, so that it records continuously and writes no file.
#[cfg(feature = "recorder")]
pub fn configure_flight_recorder(cpu: usize) -> Builder {
    configure_default(cpu).flight_recorder(
        std::env::temp_dir(),
        std::time::Duration::MAX,
        striped_executor::Traces::Latest(1),
    )
}

pub fn build_executor(builder: Builder) -> Executor {
    builder.build().expect("cannot build the executor")
}

/// A submitter, such as a `Producer` or a `Handle`, that keeps its executor alive.
pub struct WithExecutor<T, E = Executor> {
    submitter: T,
    _executor: E,
}

impl<T, E> WithExecutor<T, E> {
    pub fn new(submitter: T, executor: E) -> Self {
        Self { submitter, _executor: executor }
    }

    /// A closure that calls this method captures the executor too. One that accessed the field directly would not.
    pub fn submitter_mut(&mut self) -> &mut T {
        &mut self.submitter
    }
}

impl<E> Sender<SumJob> for WithExecutor<striped_executor::Producer, E> {
    #[inline(always)]
    fn send(&mut self, job: SumJob) {
        self.submitter.execute(job.index, move |()| job.run()).expect("task rejected");
    }

    #[inline(always)]
    fn send_all(&mut self, jobs: impl ExactSizeIterator<Item = SumJob>) {
        self.submitter.batch(|batch| {
            for job in jobs {
                batch.execute(job.index, move |()| job.run()).expect("task rejected");
            }
        });
    }
}

impl Sender<SumJob> for WithExecutor<striped_executor::Handle> {
    #[inline(always)]
    fn send(&mut self, job: SumJob) {
        self.submitter.execute(job.index, move |()| job.run()).expect("task rejected");
    }
}

pub fn create_producer_sender(builder: Builder) -> impl Sender<SumJob> {
    let executor = build_executor(builder);
    WithExecutor::new(executor.producer(), executor)
}

/// Returns a sender for the general case of several stripes and producers. A second stripe, which receives no task,
/// forces key hashing. A second producer, which has submitted one task and is still polled, forces ordering across
/// producers.
pub fn create_general_sender(configure: fn(usize) -> Builder, sender_cpu: usize, cpu: usize) -> impl Sender<SumJob> {
    let executor = build_executor(configure(cpu).cores([cpu, sender_cpu]));
    let mut keys = (0_u64..).filter(|&key| executor.stripe_of(key) == 0);
    let keys: [u64; 64] = std::array::from_fn(|_| keys.next().expect("half of all keys are routed to stripe 0"));
    let mut producers = WithExecutor::new([executor.producer(), executor.producer()], executor);
    producers.submitter_mut()[1].submit(keys[0], |()| ()).expect("task rejected").wait().expect("task failed");
    identity(
        #[inline(always)]
        move |job: SumJob| {
            producers.submitter_mut()[0]
                .execute(keys[job.index as usize % 64], move |()| job.run())
                .expect("task rejected")
        },
    )
}

pub fn create_urgent_sender(builder: Builder) -> impl Sender<SumJob> {
    let executor = build_executor(builder);
    WithExecutor::new(executor.urgent().producer(), executor)
}

pub fn create_unordered_sender(builder: Builder) -> impl Sender<SumJob> {
    let executor = build_executor(builder);
    move |job: SumJob| executor.execute_any(move || job.run()).expect("task rejected")
}

pub fn create_handle_sender(builder: Builder) -> impl Sender<SumJob> {
    let executor = build_executor(builder);
    WithExecutor::new(executor.handle(), executor)
}
