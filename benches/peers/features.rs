//! Features other than a keyed submit, each compared with a peer that has an equivalent.

use std::hint::black_box;
use std::sync::atomic::{AtomicUsize, Ordering::AcqRel};
use std::sync::{Arc, mpsc};
use std::time::Instant;

use striped_executor::{Executor, Origin};
use striped_peers::{self as peers, pin_current_thread};

use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Metrics, Target, compute_trimmed_mean};
use crate::senders::{self, build_executor, configure_default, configure_lean};
use crate::workload::{TICKS_PER_NS, measure_sender, read_ticks, spin_for_ns};

/// Measures the trimmed mean duration of `make_call`, which is called about every 2 µs.
pub fn measure_call_time(mut make_call: impl FnMut(u64)) -> Metrics {
    let mut durations_ns = Vec::from_iter((0..2000).map(|index| {
        spin_for_ns(1500.0);
        let start_ticks = read_ticks();
        make_call(index);
        (read_ticks() - start_ticks) as f64 / *TICKS_PER_NS
    }));
    durations_ns.sort_by(f64::total_cmp);
    vec![("call ns", compute_trimmed_mean(&durations_ns))]
}

/// Measures a request and its reply. Both threads busy-poll, and all requests share one reply channel.
fn measure_crossbeam_round_trip(cpu: usize) -> Metrics {
    #[derive(Default)]
    struct Request(Option<(u64, crossbeam_channel::Sender<u64>)>);
    impl peers::Job for Request {
        fn run(&self) {
            if let Some((index, reply_sender)) = &self.0 {
                reply_sender.send(index + 1).expect("the reply receiver was dropped");
            }
        }
    }
    let mut request_sender = peers::start_crossbeam(cpu, /* is_spinning */ true);
    let (reply_sender, reply_receiver) = crossbeam_channel::bounded(1);
    measure_call_time(|index| {
        peers::Sender::send(&mut request_sender, Request(Some((index, reply_sender.clone()))));
        let reply = loop {
            if let Ok(reply) = reply_receiver.try_recv() {
                break reply;
            }
        };
        assert_eq!(reply, index + 1);
    })
}

fn measure_submit_round_trip(cpu: usize) -> Metrics {
    let executor = build_executor(configure_default(cpu));
    let mut producer = executor.producer();
    measure_call_time(|index| {
        assert_eq!(producer.submit(index, move |()| index + 1).expect("task rejected").wait().ok(), Some(index + 1))
    })
}

fn measure_executor_call(cpu: usize, make_call: fn(&Executor)) -> Metrics {
    let executor = build_executor(configure_default(cpu));
    measure_call_time(|_| make_call(&executor))
}

/// Measures the rate at which a task submits to a second executor, whose tasks record their end-to-end latency.
fn measure_stage_to_stage(sender_cpu: usize, cpu: usize) -> Metrics {
    const TASK_COUNT: u64 = 200_000;
    let upstream = build_executor(configure_default(sender_cpu));
    let downstream = build_executor(configure_default(cpu));
    let mut downstream_producer = downstream.producer();
    let start = Instant::now();
    let forward_tasks = move |(): &mut ()| {
        let origin = Origin::of_task();
        for key in 0..TASK_COUNT {
            downstream_producer.execute(key, move |()| _ = origin.record()).expect("task rejected");
        }
    };
    upstream.submit(0, forward_tasks).expect("task rejected").wait().expect("task failed");
    downstream.flush().expect("flush failed");
    vec![("M tasks/s", TASK_COUNT as f64 / start.elapsed().as_secs_f64() / 1e6)]
}

/// Measures the milliseconds to complete 2,000 tasks. One in twenty takes 100 µs, and the others take 1 µs.
fn measure_uneven_tasks(spawn_task: impl Fn(Box<dyn FnOnce() + Send>)) -> Metrics {
    const TASK_COUNT: usize = 2000;
    let remaining_count = Arc::new(AtomicUsize::new(TASK_COUNT));
    let (done_sender, done_receiver) = mpsc::channel();
    let mut rng = fastrand::Rng::with_seed(2);
    let start = Instant::now();
    for _ in 0..TASK_COUNT {
        let step_count = if rng.u8(..20) == 0 { 100_000 } else { 1000 };
        let remaining_count = Arc::clone(&remaining_count);
        let done_sender = done_sender.clone();
        spawn_task(Box::new(move || {
            // A fixed computation is used because a timed spin would also progress while the thread is descheduled.
            black_box((0..step_count).fold(1_u64, |hash, step| black_box(hash.wrapping_mul(31) ^ step)));
            // AcqRel: pairs with the same operation in other tasks, so that they all happen before the last one.
            if remaining_count.fetch_sub(1, AcqRel) == 1 {
                done_sender.send(()).expect("`done_receiver` was dropped");
            }
        }));
    }
    done_receiver.recv().expect("the last task did not signal completion");
    vec![("total ms", start.elapsed().as_secs_f64() * 1e3)]
}

pub fn create_cases(sender_cpu: usize) -> Vec<Case> {
    vec![
        Case::new("rayon spawn", |cpu| measure_sender(peers::start_rayon(cpu, /* is_fifo */ false))),
        Case::new("execute_any", |cpu| measure_sender(senders::create_unordered_sender(configure_default(cpu)))),
        Case::new("execute_any, lean", |cpu| measure_sender(senders::create_unordered_sender(configure_lean(cpu)))),
        Case::new("round trip, crossbeam", measure_crossbeam_round_trip),
        Case::new("round trip, submit", measure_submit_round_trip),
        Case::new("round trip, broadcast", |cpu| {
            measure_executor_call(cpu, |executor| _ = executor.broadcast(|()| 1).wait().expect("task failed"))
        }),
        Case::new("round trip, flush", |cpu| {
            measure_executor_call(cpu, |executor| {
                executor.execute(0, |()| ()).expect("task rejected");
                executor.flush().expect("flush failed");
            })
        }),
        Case::new("stage to stage", move |cpu| measure_stage_to_stage(sender_cpu, cpu)),
        Case::new("uneven, rayon", move |cpu| {
            let builder = rayon::ThreadPoolBuilder::new()
                .num_threads(2)
                .start_handler(move |index| pin_current_thread([sender_cpu, cpu][index]));
            let pool = builder.build().expect("cannot start rayon");
            pool.broadcast(|_| ());
            measure_uneven_tasks(|task| pool.spawn(task))
        }),
        Case::new("uneven, two stripes", move |cpu| {
            let executor = build_executor(configure_default(cpu).cores([sender_cpu, cpu]));
            // The first task allocates the queues, so it runs before timing starts. rayon allocates them in `build`.
            executor.execute_any(|| ()).expect("task rejected");
            executor.flush().expect("flush failed");
            measure_uneven_tasks(|task| executor.execute_any(task).expect("task rejected"))
        }),
    ]
}

pub const TARGETS: &[Target] = &[
    Target::new("execute_any", "M tasks/s", "rayon spawn", AtLeast(2.0)),
    Target::new("round trip, submit", "call ns", "round trip, crossbeam", AtMost(0.7)),
    Target::new("uneven, two stripes", "total ms", "uneven, rayon", AtMost(1.1)),
];
