//! Workloads that the library was not tuned for: other task sizes, task types, key types and lane counts, parking,
//! observers, and order-book updates.

use std::convert::identity;
use std::hint::black_box;
use std::sync::{Arc, Barrier, mpsc};
use std::time::{Duration, Instant};

use striped_executor::{Builder, Idle, Order, Producer, WhenFull};
use striped_peers::{self as peers, Job, Sender};

use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Metrics, Target};
use crate::senders::{self, WithExecutor, build_executor, configure_default, configure_lean};
use crate::workload::{
    LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS, SumJob, measure_counted_rate, measure_mid_latency_ns, measure_rate,
};
use crate::{book_job, workload};

/// A job of exactly `N` bytes.
#[derive(Clone, Copy)]
struct SizedJob<const N: usize>([u8; N]);

impl<const N: usize> Default for SizedJob<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> Job for SizedJob<N> {
    #[inline(always)]
    fn run(&self) {
        black_box((self.0.first().copied(), self.0.last().copied()));
        workload::count_completed_job();
    }
}

fn create_generic_sender<J: Job>(builder: Builder) -> impl Sender<J> {
    let executor = build_executor(builder);
    let mut producer = WithExecutor::new(executor.producer(), executor);
    identity(
        #[inline(always)]
        move |job: J| {
            producer.submitter_mut().execute(0, move |()| job.run()).expect("task rejected");
        },
    )
}

/// Creates one case for each of rtrb, crossbeam, default and lean, which passes its sender to `$measure_sender`.
macro_rules! create_peer_cases {
    ($name:expr, $measure_sender:expr) => {
        [
            Case::new(format!("{}: rtrb", $name), |cpu| $measure_sender(peers::start_boxed_rtrb(cpu))),
            Case::new(format!("{}: crossbeam", $name), |cpu| {
                $measure_sender(peers::start_crossbeam(cpu, /* is_spinning */ true))
            }),
            Case::new(format!("{}: default", $name), |cpu| {
                $measure_sender(create_generic_sender(configure_default(cpu)))
            }),
            Case::new(format!("{}: lean", $name), |cpu| $measure_sender(create_generic_sender(configure_lean(cpu)))),
        ]
    };
}

fn measure_sized_jobs<const N: usize>(mut sender: impl Sender<SizedJob<N>>) -> Metrics {
    let job_count = (2_000_000 / (N as u64 + 8)).max(20_000);
    vec![("M tasks/s", measure_counted_rate(job_count, |index| sender.send(SizedJob([index as u8; N]))))]
}

fn measure_book_jobs(mut sender: impl Sender<book_job::BookJob>) -> Metrics {
    let mut jobs = book_job::generate_jobs().into_iter();
    // The first half of the jobs is the warm-up.
    let job_count = jobs.len() as u64 / 2;
    vec![("M tasks/s", measure_counted_rate(job_count, |_| sender.send(jobs.next().expect("`jobs` is exhausted"))))]
}

/// Measures the rate of a random mix of eight closure types with five sizes.
fn measure_mixed_types(builder: Builder) -> Metrics {
    fn send_job<const N: usize>(producer: &mut Producer, key: u64) {
        let job = SizedJob([key as u8; N]);
        producer.execute(key, move |()| job.run()).expect("task rejected");
    }
    let send_functions = [
        send_job::<0>,
        send_job::<8>,
        send_job::<9>,
        send_job::<16>,
        send_job::<24>,
        send_job::<25>,
        send_job::<48>,
        send_job::<100>,
    ];
    let executor = build_executor(builder);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut producer = executor.producer();
    vec![("M tasks/s", measure_counted_rate(50_000, |key| send_functions[rng.usize(..8)](&mut producer, key)))]
}

/// Measures the rate with string keys. The keys are hashed across two stripes, and all are routed to stripe 0.
fn measure_string_keys(builder: Builder) -> Metrics {
    let executor = build_executor(builder);
    let keys = (0..).map(|index| format!("PAIR{index}/USD")).filter(|key| executor.stripe_of(key) == 0);
    let keys = Vec::from_iter(keys.take(64));
    let mut producer = executor.producer();
    let mut sender =
        |job: SumJob| producer.execute(&keys[job.index as usize % 64], move |()| job.run()).expect("task rejected");
    vec![("M tasks/s", measure_rate(&mut sender, 1))]
}

fn measure_rate_and_latency(mut sender: impl Sender<SumJob>) -> Metrics {
    vec![
        ("M tasks/s", measure_rate(&mut sender, 1)),
        ("mid ns", measure_mid_latency_ns(&mut sender, LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS)),
    ]
}

/// Measures the latency of one active producer while the other lanes are idle after one task. Then builds a backlog in
/// all `lane_count` lanes, and measures the time per task for the stripe to merge them.
fn measure_lanes(builder: Builder, lane_count: usize) -> Metrics {
    const BACKLOG_SIZE: usize = 1 << 15;
    let executor = build_executor(builder.lane_bytes((2 * BACKLOG_SIZE * 32 / lane_count).max(16 << 10)));
    let mut producers = Vec::from_iter((0..lane_count).map(|_| executor.producer()));
    for producer in &mut producers {
        producer.execute(0, |()| ()).expect("task rejected");
    }
    let mut active_sender =
        |job: SumJob| producers[lane_count / 2].execute(job.index, move |()| job.run()).expect("task rejected");
    let [_warm_up_ns, latency_ns] =
        [(); 2].map(|()| measure_mid_latency_ns(&mut active_sender, LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS));

    let barrier = Arc::new(Barrier::new(2));
    let mut rng = fastrand::Rng::with_seed(1);
    let stripe_barrier = Arc::clone(&barrier);
    let block_stripe = move |(): &mut ()| {
        stripe_barrier.wait();
        Instant::now()
    };
    let merge_start = executor.submit(0, block_stripe).expect("task rejected");
    for key in 0..BACKLOG_SIZE {
        producers[rng.usize(..lane_count)].execute(key, |()| ()).expect("task rejected");
    }
    barrier.wait();
    executor.flush().expect("flush failed");
    let ns_per_task = merge_start.wait().expect("task failed").elapsed().as_nanos() as f64 / BACKLOG_SIZE as f64;
    vec![("mid ns", latency_ns), ("merge ns", ns_per_task)]
}

/// Measures latency over four intervals of 8 ms. If `is_observed` is true, the sender's thread takes a snapshot of the
/// statistics before each interval.
fn measure_observer_cost(cpu: usize, is_observed: bool) -> Metrics {
    let executor = build_executor(configure_default(cpu));
    let mut producer = executor.producer();
    let mut sender = |job: SumJob| producer.execute(job.index, move |()| job.run()).expect("task rejected");
    let mut total_latency_ns = 0.0;
    for _ in 0..4 {
        let _snapshots = black_box(is_observed.then(|| (executor.stats(), executor.latency())));
        total_latency_ns += measure_mid_latency_ns(&mut sender, LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS);
    }
    vec![("mid ns", total_latency_ns / 4.0)]
}

/// Measures the duration of a submit to a lane that is full or, with `WhenFull::Grow`, growing.
fn measure_full_lane(cpu: usize, policy: WhenFull) -> Metrics {
    let executor = build_executor(configure_default(cpu).when_full(policy));
    let mut producer = executor.producer();
    let (resume_sender, resume_receiver) = mpsc::channel::<()>();
    producer.execute(0, move |()| _ = resume_receiver.recv()).expect("task rejected");
    let mut submit_tasks = |task_count| {
        for key in 0..task_count {
            _ = black_box(producer.execute(key, move |()| _ = black_box(key)));
        }
    };
    submit_tasks(10_000);
    let start = Instant::now();
    submit_tasks(50_000);
    let elapsed = start.elapsed();
    drop(resume_sender);
    vec![("call ns", elapsed.as_nanos() as f64 / 50_000.0)]
}

/// Measures the mean time to call `create_value` and drop its result.
fn measure_create_and_drop<T>(create_value: impl Fn() -> T) -> Metrics {
    let start = Instant::now();
    for _ in 0..5 {
        black_box(create_value());
    }
    vec![("µs", start.elapsed().as_secs_f64() * 1e6 / 5.0)]
}

/// Measures the time to start a pool, run one job and drop the pool. Only rayon does not wait for its thread to exit.
fn measure_pool_lifecycle<S: Sender<SizedJob<0>>>(start_pool: impl Fn() -> S) -> Metrics {
    measure_create_and_drop(|| {
        let mut pool = start_pool();
        // The sender yields, because a new thread may need to run on the sender's CPU until it has pinned itself.
        workload::send_and_yield_until_complete(|| pool.send(SizedJob([])));
    })
}

pub fn create_cases(sender_cpu: usize) -> Vec<Case> {
    let mut cases = Vec::new();
    cases.extend(create_peer_cases!("0 bytes", measure_sized_jobs::<0>));
    cases.extend(create_peer_cases!("8 bytes", measure_sized_jobs::<8>));
    cases.extend(create_peer_cases!("64 bytes", measure_sized_jobs::<64>));
    cases.extend(create_peer_cases!("256 bytes", measure_sized_jobs::<256>));
    cases.extend(create_peer_cases!("512 bytes", measure_sized_jobs::<512>));
    cases.extend(create_peer_cases!("4096 bytes", measure_sized_jobs::<4096>));
    cases.extend(create_peer_cases!("books", measure_book_jobs));
    // Long enough for the worker to park between jobs.
    let parking_gap_ns = Duration::from_micros(300).as_nanos() as f64;
    cases.extend([
        Case::new("books: disruptor", |cpu| measure_book_jobs(peers::start_disruptor(cpu))),
        Case::new("eight types: default", |cpu| measure_mixed_types(configure_default(cpu))),
        Case::new("eight types: lean", |cpu| measure_mixed_types(configure_lean(cpu))),
        Case::new("string keys: default", move |cpu| {
            measure_string_keys(configure_default(cpu).cores([cpu, sender_cpu]))
        }),
        Case::new("string keys: lean", move |cpu| measure_string_keys(configure_lean(cpu).cores([cpu, sender_cpu]))),
        Case::new("24 bytes: rtrb", |cpu| measure_rate_and_latency(peers::start_boxed_rtrb(cpu))),
        Case::new("24 bytes: crossbeam", |cpu| {
            measure_rate_and_latency(peers::start_crossbeam(cpu, /* is_spinning */ true))
        }),
        Case::new("urgent: default", |cpu| {
            measure_rate_and_latency(senders::create_urgent_sender(configure_default(cpu)))
        }),
        Case::new("urgent: lean", |cpu| measure_rate_and_latency(senders::create_urgent_sender(configure_lean(cpu)))),
        Case::new("after parking: crossbeam", move |cpu| {
            vec![(
                "mid ns",
                measure_mid_latency_ns(&mut peers::start_crossbeam(cpu, /* is_spinning */ false), 60, parking_gap_ns),
            )]
        }),
        Case::new("after parking: default", move |cpu| {
            let builder = configure_default(cpu).idle(Idle::SpinThenPark(Duration::from_micros(50)));
            vec![("mid ns", measure_mid_latency_ns(&mut senders::create_producer_sender(builder), 60, parking_gap_ns))]
        }),
        Case::new("unobserved", |cpu| measure_observer_cost(cpu, /* is_observed */ false)),
        Case::new("observed", |cpu| measure_observer_cost(cpu, /* is_observed */ true)),
        Case::new("full: reject", |cpu| measure_full_lane(cpu, WhenFull::Reject)),
        Case::new("full: discard", |cpu| measure_full_lane(cpu, WhenFull::Discard)),
        Case::new("full: grow", |cpu| measure_full_lane(cpu, WhenFull::Grow { max_bytes: 1 << 30 })),
        Case::new("build and end: rayon", |cpu| {
            measure_pool_lifecycle(|| peers::start_rayon(cpu, /* is_fifo */ true))
        }),
        Case::new("build and end: tokio", |cpu| measure_pool_lifecycle(|| peers::start_tokio(cpu))),
        Case::new("build and end: rtrb", |cpu| measure_pool_lifecycle(|| peers::start_boxed_rtrb(cpu))),
        Case::new("build and end: crossbeam", |cpu| {
            measure_pool_lifecycle(|| peers::start_crossbeam(cpu, /* is_spinning */ true))
        }),
        Case::new("build and end: default", |cpu| {
            measure_pool_lifecycle(|| create_generic_sender(configure_default(cpu)))
        }),
        Case::new("build and end: lean", |cpu| measure_pool_lifecycle(|| create_generic_sender(configure_lean(cpu)))),
        Case::new("make a producer", |cpu| {
            let executor = build_executor(configure_default(cpu));
            measure_create_and_drop(|| executor.producer())
        }),
    ]);
    for (order_name, order) in [("in order", Order::Submission), ("per producer", Order::PerProducer)] {
        cases.extend([1, 8, 64, 512].map(|lane_count| {
            Case::new(format!("lanes {order_name}: {lane_count}"), move |cpu| {
                measure_lanes(configure_default(cpu).order(order), lane_count)
            })
        }));
    }
    cases
}

pub const TARGETS: &[Target] = &[
    Target::new("lanes in order: 64", "mid ns", "lanes in order: 1", AtMost(1.5)),
    Target::new("lanes per producer: 64", "mid ns", "lanes per producer: 1", AtMost(1.5)),
    // The merge cost should be logarithmic in the lane count, and log(512) = 3 * log(8).
    Target::new("lanes in order: 512", "merge ns", "lanes in order: 8", AtMost(3.0)),
    Target::new("observed", "mid ns", "unobserved", AtMost(1.05)),
    Target::new("after parking: default", "mid ns", "after parking: crossbeam", AtMost(1.0)),
    Target::new("books: lean", "M tasks/s", "books: disruptor", AtLeast(1.0)),
];
