//! Timers, datagrams and simulated time, compared with tokio and nexus-timer.

use std::hint::black_box;
use std::net::UdpSocket;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use striped_executor::{Builder, Context, Executor, Idle, Simulation};
use striped_peers::{Job, pin_current_thread};
use tokio::runtime::Runtime;
use tokio_util::time::DelayQueue;

use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Metrics, Target, compute_median};
use crate::senders::configure_default;
use crate::workload::{
    LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS, SumJob, TICKS_PER_NS, measure_mid_latency_ns, read_ticks, spin_for_ns,
};

const PENDING_TIMER_COUNT: usize = 100_000;
const TIMEOUT: Duration = Duration::from_secs(30);
const WAKE_COUNT: usize = 40;

struct StripeState {
    context: Context<StripeState>,
}

fn build_with_context(builder: Builder<StripeState>) -> Executor<StripeState> {
    builder.build_with_context(|context| StripeState { context }).expect("cannot build the executor")
}

/// Runs `task` on a stripe of `executor`, and returns its result.
fn run_on_stripe<T: Send + 'static>(
    executor: &Executor<StripeState>,
    task: impl FnOnce(&Context<StripeState>) -> T + Send + 'static,
) -> T {
    executor.submit(0, |state| task(&state.context)).unwrap().wait().unwrap()
}

enum TokioClock {
    Running,
    Paused,
}

fn build_runtime(clock: TokioClock) -> Runtime {
    let is_paused = matches!(clock, TokioClock::Paused);
    tokio::runtime::Builder::new_current_thread().enable_all().start_paused(is_paused).build().unwrap()
}

/// Measures the rate of setting one timer and cancelling another. The first pass gives all timers the same delay and
/// cancels the oldest. The second pass uses random delays and cancels a random timer.
#[inline(always)]
fn measure_timer_churn<Q, T>(
    mut queue: Q,
    set_timer: impl Fn(&mut Q, Duration, u64) -> T,
    cancel_timer: impl Fn(&mut Q, T),
) -> Metrics {
    const STEP_COUNT: usize = 3 * PENDING_TIMER_COUNT;
    let mut rng = fastrand::Rng::with_seed(1);
    let mut pending_timers =
        Vec::from_iter((0..PENDING_TIMER_COUNT as u64).map(|order_id| set_timer(&mut queue, TIMEOUT, order_id)));
    let [oldest_rate, random_rate] = [false, true].map(|is_random| {
        let generate_step = |step_index| {
            if is_random {
                (rng.usize(..PENDING_TIMER_COUNT), TIMEOUT + Duration::from_micros(rng.u64(..10_000_000)))
            } else {
                (step_index % PENDING_TIMER_COUNT, TIMEOUT)
            }
        };
        let steps = Vec::from_iter((0..STEP_COUNT).map(generate_step));
        let start = Instant::now();
        for (index, delay) in steps {
            let replaced_timer =
                std::mem::replace(&mut pending_timers[index], set_timer(&mut queue, delay, index as u64));
            cancel_timer(&mut queue, replaced_timer);
        }
        STEP_COUNT as f64 / start.elapsed().as_secs_f64() / 1e6
    });
    for timer in pending_timers {
        cancel_timer(&mut queue, timer);
    }
    vec![("oldest M/s", oldest_rate), ("any M/s", random_rate)]
}

fn measure_delay_queue(_cpu: usize) -> Metrics {
    build_runtime(TokioClock::Running).block_on(async {
        measure_timer_churn(
            DelayQueue::new(),
            |queue, delay, order_id| queue.insert(order_id, delay),
            |queue, key| _ = queue.remove(&key),
        )
    })
}

fn measure_nexus_timer(read_clock: impl Fn() -> Instant) -> Metrics {
    let wheel = nexus_timer::Wheel::unbounded(4096, read_clock());
    measure_timer_churn(
        wheel,
        |wheel, delay, order_id| wheel.schedule(read_clock() + delay, order_id),
        |wheel, timer| _ = wheel.cancel(timer),
    )
}

/// The method of `Context` that sets each timer.
enum TimerMethod {
    /// Reads the clock for each timer.
    After,
    /// Takes a deadline that is computed from one earlier clock reading.
    At,
}

fn measure_stripe_timers(cpu: usize, method: TimerMethod) -> Metrics {
    run_on_stripe(&build_with_context(configure_default(cpu)), move |context| {
        let now = context.now();
        let create_callback = |order_id: u64| move |_: &mut StripeState| _ = black_box(order_id);
        let cancel_timer = |context: &mut &Context<_>, timer| _ = context.cancel(timer);
        match method {
            TimerMethod::After => measure_timer_churn(
                context,
                |context, delay, order_id| context.after(delay, create_callback(order_id)),
                cancel_timer,
            ),
            TimerMethod::At => measure_timer_churn(
                context,
                |context, delay, order_id| context.at(now + delay, create_callback(order_id)),
                cancel_timer,
            ),
        }
    })
}

/// Measures the median delay from a deadline to the wake-up. `sleep_until` must return the time of the wake-up.
fn measure_lateness(mut sleep_until: impl FnMut(Instant) -> Instant) -> Metrics {
    let sample_lateness_ns = |_| {
        let deadline = Instant::now() + Duration::from_micros(fastrand::u64(1000..2000));
        (sleep_until(deadline) - deadline).as_nanos() as f64
    };
    vec![(
        "late ns",
        compute_median((0..WAKE_COUNT).map(sample_lateness_ns).collect()).expect("`WAKE_COUNT` is not zero"),
    )]
}

fn measure_stripe_lateness(builder: Builder<StripeState>) -> Metrics {
    let executor = build_with_context(builder);
    let (wake_time_sender, wake_time_receiver) = mpsc::channel();
    measure_lateness(|deadline| {
        let wake_time_sender = wake_time_sender.clone();
        let set_timer = move |state: &mut StripeState| {
            state.context.at(deadline, move |_| wake_time_sender.send(Instant::now()).unwrap());
        };
        executor.execute(0, set_timer).unwrap();
        wake_time_receiver.recv().unwrap()
    })
}

/// Returns the calling thread's CPU time in nanoseconds, or `None` if `/proc` does not provide it.
fn read_thread_cpu_time_ns() -> Option<f64> {
    let schedstat = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    schedstat.split(' ').next()?.parse().ok()
}

/// Measures the lateness and CPU usage of a 10 ms heartbeat. Each timer sets the next one, so that the stripe receives
/// no submits that it could treat as a feed.
fn measure_heartbeat(cpu: usize) -> Metrics {
    fn schedule_heartbeat(
        context: &Context<StripeState>,
        mut samples_ns: Vec<f64>,
        result_sender: mpsc::Sender<Vec<f64>>,
    ) {
        let deadline = context.now() + Duration::from_millis(10);
        context.at(deadline, move |state| {
            samples_ns.push(deadline.elapsed().as_nanos() as f64);
            if samples_ns.len() < WAKE_COUNT {
                schedule_heartbeat(&state.context, samples_ns, result_sender);
            } else {
                result_sender.send(samples_ns).unwrap();
            }
        });
    }
    let executor = build_with_context(configure_default(cpu));
    let (result_sender, result_receiver) = mpsc::channel();
    let initial_cpu_time_ns = run_on_stripe(&executor, move |context| {
        schedule_heartbeat(context, Vec::new(), result_sender);
        read_thread_cpu_time_ns()
    });
    let start = Instant::now();
    let lateness_ns = compute_median(result_receiver.recv().unwrap()).expect("`WAKE_COUNT` is not zero");
    let final_cpu_time_ns = run_on_stripe(&executor, |_| read_thread_cpu_time_ns());
    let cpu_time_ns = final_cpu_time_ns.unwrap_or(f64::NAN) - initial_cpu_time_ns.unwrap_or(f64::NAN);
    vec![("late ns", lateness_ns), ("% of CPU", 100.0 * cpu_time_ns / start.elapsed().as_nanos() as f64)]
}

/// Measures the median latency from before a datagram is sent until its handler runs. `start_listener` receives the
/// socket and the handler, which it must call with each packet.
fn measure_datagram_latency<R>(start_listener: impl FnOnce(UdpSocket, Box<dyn Fn([u8; 8]) + Send>) -> R) -> Metrics {
    const PACKET_COUNT: usize = 100;
    let receiving_socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let sending_socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    receiving_socket.set_nonblocking(true).unwrap();
    sending_socket.connect(receiving_socket.local_addr().unwrap()).unwrap();
    let (latency_sender, latency_receiver) = mpsc::channel();
    let handle_packet = move |packet| latency_sender.send(read_ticks() - u64::from_le_bytes(packet)).unwrap();
    let _listener = start_listener(receiving_socket, Box::new(handle_packet));
    for _ in 0..PACKET_COUNT {
        spin_for_ns(300_000.0);
        sending_socket.send(&read_ticks().to_le_bytes()).unwrap();
    }
    spin_for_ns(300_000.0);
    // An empty datagram marks the end.
    sending_socket.send(&[]).unwrap();
    let latencies_ns = latency_receiver.iter().take(PACKET_COUNT).map(|ticks| ticks as f64 / *TICKS_PER_NS);
    vec![("median ns", compute_median(latencies_ns.collect()).unwrap())]
}

fn measure_tokio_datagrams(cpu: usize) -> Metrics {
    std::thread::scope(|scope| {
        measure_datagram_latency(|socket, handle_packet| {
            let receive_packets = async move {
                let socket = tokio::net::UdpSocket::from_std(socket).unwrap();
                let mut packet = [0; 8];
                while socket.recv(&mut packet).await.unwrap() > 0 {
                    handle_packet(packet);
                }
            };
            scope.spawn(move || {
                pin_current_thread(cpu);
                build_runtime(TokioClock::Running).block_on(receive_packets);
            })
        })
    })
}

fn measure_stripe_datagrams(builder: Builder<StripeState>) -> Metrics {
    measure_datagram_latency(|socket, handle_packet| {
        let executor = build_with_context(builder);
        let mut packet = [0; 8];
        run_on_stripe(&executor, move |context| {
            let descriptor = socket.try_clone().unwrap();
            let receive_packet = move |_: &mut StripeState| {
                let Ok(length) = socket.recv(&mut packet) else { return false };
                if length > 0 {
                    handle_packet(packet);
                }
                true
            };
            context.poll_fd(descriptor, receive_packet).unwrap()
        });
        executor
    })
}

const EVENT_COUNT: u64 = 20_000;
const TIME_STEP: Duration = Duration::from_millis(1);

/// Measures the rate of `run_events`. Each event is a task that sets a timer, and the simulated clock advances by
/// `TIME_STEP` after every ten events.
fn measure_simulated_rate(run_events: impl FnOnce()) -> Metrics {
    let start = Instant::now();
    run_events();
    vec![("M events/s", (2 * EVENT_COUNT) as f64 / start.elapsed().as_secs_f64() / 1e6)]
}

fn measure_paused_tokio(_cpu: usize) -> Metrics {
    let runtime = build_runtime(TokioClock::Paused);
    let mut tasks = tokio::task::JoinSet::new();
    let run_events = async {
        for event in 0..EVENT_COUNT {
            tasks.spawn(async move { tokio::time::sleep(TIME_STEP * (1 + event % 50) as u32).await });
            if event % 10 == 9 {
                tokio::time::sleep(TIME_STEP).await;
                while tasks.try_join_next().is_some() {}
            }
        }
        while tasks.join_next().await.is_some() {}
    };
    measure_simulated_rate(|| runtime.block_on(run_events))
}

fn measure_simulation(simulation: Simulation) -> Metrics {
    let executor = build_with_context(Executor::builder().simulated(&simulation));
    let metrics = measure_simulated_rate(|| {
        for event in 0..EVENT_COUNT {
            let set_timer = move |state: &mut StripeState| {
                state.context.after(TIME_STEP * (1 + event % 50) as u32, |_| ());
            };
            executor.execute(event, set_timer).unwrap();
            if event % 10 == 9 {
                simulation.advance(TIME_STEP);
            }
        }
        simulation.advance(50 * TIME_STEP);
    });
    assert_eq!(executor.shutdown().completed, 2 * EVENT_COUNT);
    metrics
}

fn measure_task_latency(cpu: usize, pending_timer_count: usize) -> Metrics {
    let executor = build_with_context(configure_default(cpu));
    run_on_stripe(&executor, move |context| {
        for _ in 0..pending_timer_count {
            context.after(TIMEOUT, |_| ());
        }
    });
    let mut producer = executor.producer();
    let mut sender = |job: SumJob| producer.execute(0, move |_| job.run()).unwrap();
    vec![("mid ns", measure_mid_latency_ns(&mut sender, LATENCY_SAMPLE_COUNT, SEND_INTERVAL_NS))]
}

pub fn create_cases() -> Vec<Case> {
    let start = Instant::now();
    vec![
        Case::new("after: DelayQueue", measure_delay_queue),
        Case::new("after: nexus-timer", |_| measure_nexus_timer(Instant::now)),
        Case::new("after: default", |cpu| measure_stripe_timers(cpu, TimerMethod::After)),
        Case::new("at: nexus-timer", move |_| measure_nexus_timer(|| start)),
        Case::new("at: default", |cpu| measure_stripe_timers(cpu, TimerMethod::At)),
        Case::new("late: tokio", |_| {
            let runtime = build_runtime(TokioClock::Running);
            measure_lateness(|deadline| {
                runtime.block_on(async {
                    tokio::time::sleep_until(deadline.into()).await;
                    Instant::now()
                })
            })
        }),
        Case::new("late: thread::sleep", |_| {
            measure_lateness(|deadline| {
                std::thread::sleep(deadline - Instant::now());
                Instant::now()
            })
        }),
        Case::new("late: spinning", |cpu| measure_stripe_lateness(configure_default(cpu).idle(Idle::Spin))),
        Case::new("late: heartbeat", measure_heartbeat),
        Case::new("udp: tokio", measure_tokio_datagrams),
        Case::new("udp: parked", |cpu| {
            measure_stripe_datagrams(configure_default(cpu).idle(Idle::SpinThenPark(Duration::from_micros(50))))
        }),
        Case::new("udp: default", |cpu| measure_stripe_datagrams(configure_default(cpu))),
        Case::new("simulated: tokio", measure_paused_tokio),
        Case::new("simulated: in order", |_| measure_simulation(Simulation::new())),
        Case::new("simulated: seeded", |_| measure_simulation(Simulation::seeded(1))),
        Case::new("task: no timers", |cpu| measure_task_latency(cpu, 0)),
        Case::new("task: timers pending", |cpu| measure_task_latency(cpu, PENDING_TIMER_COUNT)),
    ]
}

pub const TARGETS: &[Target] = &[
    Target::new("after: default", "oldest M/s", "after: DelayQueue", AtLeast(2.0)),
    Target::new("after: default", "any M/s", "after: DelayQueue", AtLeast(2.0)),
    Target::new("after: default", "oldest M/s", "after: nexus-timer", AtLeast(1.0)),
    Target::new("after: default", "any M/s", "after: nexus-timer", AtLeast(1.0)),
    Target::new("at: default", "oldest M/s", "at: nexus-timer", AtLeast(1.0)),
    Target::new("at: default", "any M/s", "at: nexus-timer", AtLeast(1.0)),
    Target::new("late: spinning", "late ns", "late: tokio", AtMost(0.001)),
    Target::new("late: heartbeat", "late ns", "late: thread::sleep", AtMost(0.1)),
    Target::new("udp: parked", "median ns", "udp: tokio", AtMost(1.0)),
    Target::new("udp: default", "median ns", "udp: tokio", AtMost(0.5)),
    Target::new("simulated: in order", "M events/s", "simulated: tokio", AtLeast(3.0)),
    Target::new("task: timers pending", "mid ns", "task: no timers", AtMost(1.05)),
];
