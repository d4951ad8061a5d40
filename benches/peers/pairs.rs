//! Two producers that send to one worker: alternately from one thread, and concurrently from two threads.

use std::convert::identity;
use std::sync::Barrier;
use std::time::Instant;

use striped_executor::Builder;
use striped_peers::{self as peers, Sender};

use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Metrics, Target};
use crate::senders::{WithExecutor, build_executor, configure_default, configure_lean};
use crate::workload::{SumJob, compute_final_sum, measure_sender, wait_for_last_job};

fn measure_alternating_senders(mut senders: [impl Sender<SumJob>; 2]) -> Metrics {
    measure_sender(identity(
        #[inline(always)]
        move |job: SumJob| senders[job.index as usize % 2].send(job),
    ))
}

/// Sends from the calling thread and from a second thread, which is pinned to `other_cpu`.
fn measure_concurrent_senders(
    [mut first_sender, mut second_sender]: [impl Sender<SumJob> + Send; 2],
    other_cpu: usize,
) -> Metrics {
    const TASKS_PER_SENDER: u64 = 500_000;
    let start_barrier = Barrier::new(2);
    let final_sum = compute_final_sum(2 * TASKS_PER_SENDER);
    let start = std::thread::scope(|scope| {
        scope.spawn(|| {
            peers::pin_current_thread(other_cpu);
            start_barrier.wait();
            for index in 1..TASKS_PER_SENDER + 1 {
                second_sender.send(SumJob::new_untimed(TASKS_PER_SENDER + index, final_sum));
            }
        });
        start_barrier.wait();
        let start = Instant::now();
        for index in 1..TASKS_PER_SENDER + 1 {
            first_sender.send(SumJob::new_untimed(index, final_sum));
        }
        start
    });
    wait_for_last_job();
    vec![("M tasks/s", (2 * TASKS_PER_SENDER) as f64 / start.elapsed().as_secs_f64() / 1e6)]
}

pub fn create_cases(other_cpu: usize) -> Vec<Case> {
    let create_senders = |builder: Builder| {
        let executor = std::sync::Arc::new(build_executor(builder));
        [(); 2].map(|()| WithExecutor::new(executor.producer(), std::sync::Arc::clone(&executor)))
    };
    vec![
        Case::new("in turn: disruptor", |cpu| measure_alternating_senders(peers::start_two_producer_disruptor(cpu))),
        Case::new("in turn: default", move |cpu| measure_alternating_senders(create_senders(configure_default(cpu)))),
        Case::new("in turn: lean", move |cpu| measure_alternating_senders(create_senders(configure_lean(cpu)))),
        Case::new("at once: disruptor", move |cpu| {
            measure_concurrent_senders(peers::start_two_producer_disruptor(cpu), other_cpu)
        }),
        Case::new("at once: default", move |cpu| {
            measure_concurrent_senders(create_senders(configure_default(cpu)), other_cpu)
        }),
        Case::new("at once: lean", move |cpu| {
            measure_concurrent_senders(create_senders(configure_lean(cpu)), other_cpu)
        }),
    ]
}

pub const TARGETS: &[Target] = &[
    Target::new("in turn: default", "mid ns", "in turn: disruptor", AtMost(1.0)),
    Target::new("in turn: lean", "M tasks/s", "in turn: disruptor", AtLeast(2.0)),
    Target::new("at once: default", "M tasks/s", "at once: disruptor", AtLeast(2.0)),
];
