//! An overloaded worker: blocked threads, async senders, callers that await replies, and a cycle of stages.
//!
//! Every sender runs on the sender's CPU.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use kameo::actor::{ActorRef, Spawn};
use striped_executor::{Group, Handle};
use striped_peers::pin_current_thread;

use crate::rounds::Bound::AtLeast;
use crate::rounds::{Case, Metrics, Target};
use crate::senders::{build_executor, configure_default};

type BoxedTask = Box<dyn FnOnce() + Send>;

const CHANNEL_CAPACITY: usize = 4096;
const MEASUREMENT_WINDOW: Duration = Duration::from_millis(300);

static COMPLETED_COUNT: AtomicU64 = AtomicU64::new(0);
static IS_ROUND_FINISHED: AtomicBool = AtomicBool::new(false);

/// Spins for `duration_micros`. Returns immediately once the round has finished, so that the backlog drains quickly.
fn simulate_work(duration_micros: u64) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_micros(duration_micros) && !IS_ROUND_FINISHED.load(Relaxed) {}
    COMPLETED_COUNT.store(COMPLETED_COUNT.load(Relaxed) + 1, Relaxed);
}

fn build_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().build().unwrap()
}

/// Calls `run_round` while a thread pinned to `cpu` calls `run_worker`, which must return once the round has finished.
fn run_with_worker(cpu: usize, run_worker: impl FnOnce() + Send, run_round: impl FnOnce() -> Metrics) -> Metrics {
    thread::scope(|scope| {
        scope.spawn(move || {
            pin_current_thread(cpu);
            run_worker();
        });
        run_round()
    })
}

/// Sleeps for `warm_up_time` while the queues fill, measures the worker's rate, and ends the round.
fn measure_saturated_rate(warm_up_time: Duration) -> Metrics {
    thread::sleep(warm_up_time);
    let start = Instant::now();
    let initial_count = COMPLETED_COUNT.load(Relaxed);
    thread::sleep(MEASUREMENT_WINDOW);
    let rate = (COMPLETED_COUNT.load(Relaxed) - initial_count) as f64 / start.elapsed().as_secs_f64();
    IS_ROUND_FINISHED.store(true, Relaxed);
    vec![("k tasks/s", rate / 1e3)]
}

fn measure_blocked_threads(thread_count: usize, send_task: impl Fn() + Sync) -> Metrics {
    IS_ROUND_FINISHED.store(false, Relaxed);
    thread::scope(|scope| {
        for _ in 0..thread_count {
            scope.spawn(|| {
                while !IS_ROUND_FINISHED.load(Relaxed) {
                    send_task();
                }
            });
        }
        measure_saturated_rate(MEASUREMENT_WINDOW)
    })
}

/// Measures the worker's rate with 100 async senders, and their fairness: the lowest send count relative to the mean.
fn measure_async_senders<F: Future<Output = ()> + Send>(send_task: impl Fn() -> F + Clone + Send + 'static) -> Metrics {
    IS_ROUND_FINISHED.store(false, Relaxed);
    let runtime = build_runtime();
    let measuring_thread = thread::spawn(|| measure_saturated_rate(MEASUREMENT_WINDOW / 10));
    // The first sender to run fills the queue, so sends during the warm-up are excluded from the fairness metric.
    let warm_up_end = Instant::now() + MEASUREMENT_WINDOW / 10;
    let senders = Vec::from_iter(std::iter::repeat_n(send_task, 100).map(|send_task| {
        runtime.spawn(async move {
            let mut send_count = 0.0;
            while !IS_ROUND_FINISHED.load(Relaxed) {
                send_task().await;
                send_count += f64::from(Instant::now() > warm_up_end);
            }
            send_count
        })
    }));
    let send_counts = Vec::from_iter(senders.into_iter().map(|sender| runtime.block_on(sender).unwrap()));
    let min_count = send_counts.iter().copied().fold(f64::MAX, f64::min);
    let mean_count = send_counts.iter().sum::<f64>() / send_counts.len() as f64;
    let mut metrics = measuring_thread.join().unwrap();
    metrics.push(("least, %", 100.0 * min_count / mean_count));
    metrics
}

fn measure_async_callers<F: Future<Output = u64> + Send>(
    runtime: &tokio::runtime::Runtime,
    make_call: impl Fn(u64) -> F + Clone + Send + 'static,
) -> Metrics {
    const CALLER_COUNT: usize = 64;
    const CALLS_PER_CALLER: u64 = 2000;
    let start = Instant::now();
    let callers = Vec::from_iter(std::iter::repeat_n(make_call, CALLER_COUNT).map(|make_call| {
        runtime.spawn(async move {
            for number in 0..CALLS_PER_CALLER {
                assert_eq!(make_call(number).await, number + 1);
            }
        })
    }));
    for caller in callers {
        runtime.block_on(caller).unwrap();
    }
    vec![("M calls/s", (CALLER_COUNT as u64 * CALLS_PER_CALLER) as f64 / start.elapsed().as_secs_f64() / 1e6)]
}

/// If `actor_cpu` is `None`, the actor runs as a task on the callers' runtime.
fn measure_tokio_actor(actor_cpu: Option<usize>) -> Metrics {
    let (request_sender, mut request_receiver) =
        tokio::sync::mpsc::channel::<(u64, tokio::sync::oneshot::Sender<u64>)>(CHANNEL_CAPACITY);
    let actor = async move {
        while let Some((number, reply_sender)) = request_receiver.recv().await {
            reply_sender.send(number + 1).unwrap();
        }
    };
    let make_call = move |number| {
        let request_sender = request_sender.clone();
        let (reply_sender, reply_receiver) = tokio::sync::oneshot::channel();
        async move {
            request_sender.send((number, reply_sender)).await.unwrap();
            reply_receiver.await.unwrap()
        }
    };
    let caller_runtime = build_runtime();
    match actor_cpu {
        Some(cpu) => run_with_worker(
            cpu,
            || build_runtime().block_on(actor),
            || measure_async_callers(&caller_runtime, make_call),
        ),
        None => {
            let _actor_task = caller_runtime.spawn(actor);
            measure_async_callers(&caller_runtime, make_call)
        }
    }
}

fn measure_crossfire_actor(cpu: usize) -> Metrics {
    let (request_sender, request_receiver) =
        crossfire::mpsc::bounded_async_blocking::<(u64, crossfire::oneshot::TxOneshot<u64>)>(CHANNEL_CAPACITY);
    let run_actor = move || {
        while let Ok((number, reply_sender)) = request_receiver.recv() {
            reply_sender.send(number + 1);
        }
    };
    // The count of an `Arc` stays in the callers' cache, whereas the channel's own count is shared with the actor.
    let request_sender = Arc::new(request_sender);
    let make_call = move |number| {
        let request_sender = Arc::clone(&request_sender);
        let (reply_sender, reply_receiver) = crossfire::oneshot::oneshot();
        async move {
            assert!(request_sender.send((number, reply_sender)).await.is_ok());
            reply_receiver.await.unwrap()
        }
    };
    run_with_worker(cpu, run_actor, || measure_async_callers(&build_runtime(), make_call))
}

struct Adder;

impl kameo::Actor for Adder {
    type Args = Self;
    type Error = kameo::error::Infallible;

    async fn on_start(adder: Self, _: ActorRef<Self>) -> Result<Self, Self::Error> {
        Ok(adder)
    }
}

impl kameo::message::Message<u64> for Adder {
    type Reply = u64;

    async fn handle(&mut self, number: u64, _: &mut kameo::message::Context<Self, u64>) -> u64 {
        number + 1
    }
}

fn measure_kameo_actor(cpu: usize) -> Metrics {
    let actor_runtime = build_runtime();
    let (stop_sender, stop_receiver) = tokio::sync::oneshot::channel::<()>();
    let adder = actor_runtime.block_on(async { Adder::spawn(Adder) });
    let make_call = move |number: u64| {
        let adder = adder.clone();
        async move { adder.ask(number).await.unwrap() }
    };
    let run_round = || {
        let metrics = measure_async_callers(&build_runtime(), make_call);
        drop(stop_sender);
        metrics
    };
    run_with_worker(cpu, || _ = actor_runtime.block_on(stop_receiver), run_round)
}

const ORDER_COUNT: u64 = 100_000;

/// Measures a cycle of two stages: `manager` sends all its orders from one task, and `gateway` replies to each order
/// with two reports.
fn measure_cycle(manager: impl Stage, gateway: impl Stage) -> Metrics {
    let start = Instant::now();
    let (end_time_sender, end_time_receiver) = mpsc::channel();
    let end_time_sender: &'static mpsc::Sender<Instant> = Box::leak(Box::new(end_time_sender));
    let create_report_task = move |report_index: u64| {
        move || {
            if report_index == 2 * ORDER_COUNT - 1 {
                _ = end_time_sender.send(Instant::now());
            }
        }
    };
    let create_order_task = move |order_index: u64| {
        move || {
            for offset in 0..2 {
                manager.send(create_report_task(2 * order_index + offset));
            }
        }
    };
    manager.send(move || {
        for order_index in 0..ORDER_COUNT {
            gateway.send(create_order_task(order_index));
        }
    });
    let elapsed = end_time_receiver.recv().unwrap() - start;
    vec![("M tasks/s", (3 * ORDER_COUNT) as f64 / elapsed.as_secs_f64() / 1e6)]
}

/// A reference to the sending end of a stage. The referent is leaked, so that no case pays for reference counting.
trait Stage: Copy + Send + Sync + 'static {
    fn send(self, task: impl FnOnce() + Send + 'static);
}

impl Stage for &'static Handle {
    fn send(self, task: impl FnOnce() + Send + 'static) {
        self.execute(0, move |()| task()).expect("task rejected");
    }
}

impl Stage for &'static crossbeam_channel::Sender<Option<BoxedTask>> {
    fn send(self, task: impl FnOnce() + Send + 'static) {
        crossbeam_channel::Sender::send(self, Some(Box::new(task))).unwrap();
    }
}

fn measure_crossbeam_cycle(cpus: [usize; 2]) -> Metrics {
    let [(manager, manager_thread), (gateway, gateway_thread)] = cpus.map(|cpu| {
        let (sender, receiver) = crossbeam_channel::unbounded::<Option<BoxedTask>>();
        let worker = thread::spawn(move || {
            pin_current_thread(cpu);
            while let Ok(Some(task)) = receiver.recv() {
                task();
            }
        });
        (&*Box::leak(Box::new(sender)), worker)
    });
    let metrics = measure_cycle(manager, gateway);
    for stage in [manager, gateway] {
        crossbeam_channel::Sender::send(stage, None).unwrap();
    }
    for worker in [manager_thread, gateway_thread] {
        worker.join().unwrap();
    }
    metrics
}

fn measure_striped_cycle(cpus: [usize; 2]) -> Metrics {
    let stages = cpus.map(|cpu| build_executor(configure_default(cpu)));
    let [manager, gateway] = stages.each_ref().map(|stage| &*Box::leak(Box::new(stage.handle())));
    let metrics = measure_cycle(manager, gateway);
    Group::new().with(manager).with(gateway).drain(Duration::from_secs(60)).unwrap();
    metrics
}

pub fn create_cases(sender_cpu: usize) -> Vec<Case> {
    let build_without_alarms =
        |cpu| Arc::new(build_executor(configure_default(cpu).on_starvation(|_| ()).on_recovery(|_| ())));
    let mut cases = Vec::new();
    for thread_count in [500, 2000] {
        cases.push(Case::new(format!("{thread_count} blocked: sync_channel"), move |cpu| {
            let (sender, receiver) = mpsc::sync_channel::<BoxedTask>(CHANNEL_CAPACITY);
            let run_round =
                move || measure_blocked_threads(thread_count, || sender.send(Box::new(|| simulate_work(20))).unwrap());
            let run_worker = || {
                for task in receiver {
                    task();
                }
            };
            run_with_worker(cpu, run_worker, run_round)
        }));
        cases.push(Case::new(format!("{thread_count} blocked: default"), move |cpu| {
            let executor = build_without_alarms(cpu);
            measure_blocked_threads(thread_count, || executor.execute(0, |()| simulate_work(20)).unwrap())
        }));
    }
    cases.extend([
        Case::new("async senders: tokio mpsc", |cpu| {
            let (sender, mut receiver) = tokio::sync::mpsc::channel::<BoxedTask>(CHANNEL_CAPACITY);
            let send_task = move || {
                let sender = sender.clone();
                async move { sender.send(Box::new(|| simulate_work(10))).await.unwrap() }
            };
            let run_worker = || {
                while let Some(task) = receiver.blocking_recv() {
                    task();
                }
            };
            run_with_worker(cpu, run_worker, || measure_async_senders(send_task))
        }),
        Case::new("async senders: default", move |cpu| {
            let executor = build_without_alarms(cpu);
            measure_async_senders(move || {
                let executor = Arc::clone(&executor);
                async move { executor.execute_async(0, |()| simulate_work(10)).await.unwrap() }
            })
        }),
        Case::new("replies: tokio actor", |cpu| measure_tokio_actor(Some(cpu))),
        Case::new("replies: tokio actor, same thread", |_| measure_tokio_actor(None)),
        Case::new("replies: crossfire", measure_crossfire_actor),
        Case::new("replies: kameo", measure_kameo_actor),
        Case::new("replies: default", move |cpu| {
            let executor = build_without_alarms(cpu);
            measure_async_callers(&build_runtime(), move |number| {
                let executor = Arc::clone(&executor);
                async move { executor.submit_async(0, move |()| number + 1).await.unwrap() }
            })
        }),
        Case::new("cycle: crossbeam", move |cpu| measure_crossbeam_cycle([cpu, sender_cpu])),
        Case::new("cycle: default", move |cpu| measure_striped_cycle([cpu, sender_cpu])),
    ]);
    cases
}

pub const TARGETS: &[Target] = &[
    Target::new("500 blocked: default", "k tasks/s", "500 blocked: sync_channel", AtLeast(1.0)),
    Target::new("2000 blocked: default", "k tasks/s", "2000 blocked: sync_channel", AtLeast(1.0)),
    Target::new("async senders: default", "k tasks/s", "async senders: tokio mpsc", AtLeast(1.0)),
    Target::new("replies: default", "M calls/s", "replies: tokio actor", AtLeast(2.0)),
    Target::new("replies: default", "M calls/s", "replies: tokio actor, same thread", AtLeast(2.0)),
    Target::new("replies: default", "M calls/s", "replies: crossfire", AtLeast(2.0)),
    Target::new("replies: default", "M calls/s", "replies: kameo", AtLeast(2.0)),
    Target::new("cycle: default", "M tasks/s", "cycle: crossbeam", AtLeast(2.0)),
];
