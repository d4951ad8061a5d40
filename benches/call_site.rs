//! Measures a submit as an application calls it: through a small wrapper, with no forced inlining in any case. Run it
//! in cargo's default release profile: `cargo bench --profile release --bench call_site`.

#[path = "peers/rounds.rs"]
#[allow(dead_code)]
mod rounds;

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::Context;
use disruptor::BusySpin;
use rounds::{Bound::AtLeast, Case, Metrics, Target};
use striped_executor::{Executor, Handle, Order, Producer, Timing};
use striped_peers::{QUEUE_CAPACITY, pin_current_thread};

/// An instrument, a quantity, and a pass number. The pass number is zero except in the last event of a pass.
type Event = [u64; 3];

const EVENT_COUNT: u64 = 500_000;

/// The number of the last completed pass. Accesses are Relaxed, because it publishes no other data.
static COMPLETED_PASS: AtomicU64 = AtomicU64::new(0);

fn apply_event(volume: &mut u64, [instrument, quantity, pass_number]: Event) {
    *volume = volume.wrapping_add(instrument ^ quantity);
    if pass_number != 0 {
        black_box(*volume);
        COMPLETED_PASS.store(pass_number, Relaxed);
    }
}

trait EventSender {
    fn send(&mut self, event: Event);
}

impl EventSender for Producer<u64> {
    fn send(&mut self, event: Event) {
        self.execute(event[0], move |volume| apply_event(volume, event)).expect("task rejected");
    }
}

impl EventSender for Handle<u64> {
    fn send(&mut self, event: Event) {
        self.execute(event[0], move |volume| apply_event(volume, event)).expect("task rejected");
    }
}

struct DisruptorSender<P>(P);

impl<P: disruptor::Producer<Event>> EventSender for DisruptorSender<P> {
    fn send(&mut self, event: Event) {
        self.0.publish(|slot| *slot = event);
    }
}

/// Returns the rate in millions of events per second, measured in the second of two passes.
fn measure_rate(sender: &mut (impl EventSender + ?Sized)) -> f64 {
    COMPLETED_PASS.store(0, Relaxed);
    let [_warm_up_rate, rate] = [1, 2].map(|pass_number| {
        let start = Instant::now();
        for number in 1..black_box(EVENT_COUNT) {
            sender.send([number % 64, number, 0]);
        }
        sender.send([0, 0, pass_number]);
        wait_for_pass(pass_number);
        EVENT_COUNT as f64 / start.elapsed().as_secs_f64() / 1e6
    });
    rate
}

/// Like `measure_rate`, but calls a closure from two loops, which makes the compiler less likely to inline it.
fn measure_closure_rate(mut send_event: impl FnMut(Event)) -> f64 {
    COMPLETED_PASS.store(0, Relaxed);
    for number in 1..black_box(EVENT_COUNT) {
        send_event([number % 64, number, u64::from(number == EVENT_COUNT - 1)]);
    }
    wait_for_pass(1);
    let start = Instant::now();
    for number in 1..black_box(EVENT_COUNT) {
        send_event([number % 64, number, 2 * u64::from(number == EVENT_COUNT - 1)]);
    }
    wait_for_pass(2);
    EVENT_COUNT as f64 / start.elapsed().as_secs_f64() / 1e6
}

fn wait_for_pass(pass_number: u64) {
    while COMPLETED_PASS.load(Relaxed) != pass_number {
        std::hint::spin_loop();
    }
}

/// Measures `sender` with static dispatch, where the compiler may inline the wrapper, and with dynamic dispatch.
fn measure_dispatch_rates(mut sender: impl EventSender) -> Metrics {
    vec![
        ("direct M/s", measure_rate(&mut sender)),
        ("FnMut M/s", measure_closure_rate(|event| sender.send(event))),
        ("dyn M/s", measure_rate(black_box(&mut sender as &mut dyn EventSender))),
    ]
}

fn measure_executor<F: EventSender>(
    cpu: usize,
    (timing, order): (Timing, Order),
    create_sender: fn(&Executor<u64>) -> F,
) -> Metrics {
    let builder = Executor::builder().cores([cpu]).timing(timing).order(order);
    let executor = builder.build_with(|_| 0).expect("cannot build the executor");
    measure_dispatch_rates(create_sender(&executor))
}

fn measure_disruptor(cpu: usize) -> Metrics {
    let init_consumer = move || {
        pin_current_thread(cpu);
        0
    };
    let builder = disruptor::build_single_producer(QUEUE_CAPACITY, Event::default, BusySpin);
    measure_dispatch_rates(DisruptorSender(
        builder.handle_events_and_state_with(|volume, event, _, _| apply_event(volume, *event), init_consumer).build(),
    ))
}

fn main() -> anyhow::Result<()> {
    const LEAN: (Timing, Order) = (Timing::Off, Order::PerProducer);
    const TARGETS: &[Target] = &[
        Target::new("lean", "direct M/s", "disruptor", AtLeast(2.0)),
        Target::new("lean", "FnMut M/s", "disruptor", AtLeast(2.0)),
        Target::new("lean", "dyn M/s", "disruptor", AtLeast(2.0)),
    ];
    if !std::env::args().any(|argument| argument == "--bench") {
        println!("run this with `cargo bench --profile release --bench call_site`");
        return Ok(());
    }
    let duration_seconds = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(20);
    let cpus = core_affinity::get_core_ids().unwrap_or_default();
    let [sender_cpu, worker_cpu] = cpus.last_chunk().context("the benchmark needs two CPUs")?;
    pin_current_thread(sender_cpu.id);
    let cases = [
        Case::new("disruptor", measure_disruptor),
        Case::new("default", |cpu| measure_executor(cpu, Default::default(), |executor| executor.producer())),
        Case::new("lean", |cpu| measure_executor(cpu, LEAN, |executor| executor.producer())),
        Case::new("lean, handle", |cpu| measure_executor(cpu, LEAN, Executor::handle)),
    ];
    rounds::compare_cases(&cases, TARGETS, worker_cpu.id, Duration::from_secs(duration_seconds));
    Ok(())
}
