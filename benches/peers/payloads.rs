//! Quotes that are conflated for a slow reader, and packets that are copied to their worker.

use std::collections::{HashMap, VecDeque};
use std::hint::black_box;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use foldhash::fast::RandomState;
use striped_executor::Builder;
use striped_peers::{self as peers, QUEUE_CAPACITY};

use crate::rounds::Bound::AtLeast;
use crate::rounds::{Case, Metrics, Target};
use crate::senders::{build_executor, configure_default, configure_lean};
use crate::workload::{count_completed_job, measure_counted_rate, spin_for_ns};

const KEY_COUNT: usize = 1000;
/// The time that the slow reader spends on each quote.
const READ_DURATION_NS: f64 = 2000.0;

type Quote = [u64; 3];

fn read_quote(quote: Quote) {
    black_box(quote);
    spin_for_ns(READ_DURATION_NS);
}

/// Measures the rate of `publish_quote` in the second of two passes.
fn measure_publish_rate(mut publish_quote: impl FnMut(usize, Quote)) -> Metrics {
    const QUOTE_COUNT: u64 = 300_000;
    let mut rng = fastrand::Rng::with_seed(1);
    let [_warm_up_rate, rate] = [(); 2].map(|()| {
        let start = Instant::now();
        for price in 0..QUOTE_COUNT {
            publish_quote(rng.usize(..KEY_COUNT), [price, price + 1, 7]);
        }
        QUOTE_COUNT as f64 / start.elapsed().as_secs_f64() / 1e6
    });
    vec![("M quotes/s", rate)]
}

/// Calls `run_sender` while a thread pinned to `cpu` calls `poll` in a loop.
fn run_with_poller<R>(cpu: usize, mut poll: impl FnMut() + Send, run_sender: impl FnOnce() -> R) -> R {
    let is_done = crossbeam_utils::CachePadded::new(AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            peers::pin_current_thread(cpu);
            while !is_done.load(Relaxed) {
                poll();
            }
        });
        let result = run_sender();
        is_done.store(true, Relaxed);
        result
    })
}

fn measure_locked_map(cpu: usize) -> Metrics {
    let map_and_queue = Mutex::<(HashMap<usize, Quote, RandomState>, VecDeque<usize>)>::default();
    let take_quote = || {
        let (map, queue) = &mut *map_and_queue.lock().unwrap();
        map.remove(&queue.pop_front()?)
    };
    let publish_quote = |key, quote| {
        let (map, queue) = &mut *map_and_queue.lock().unwrap();
        if map.insert(key, quote).is_none() {
            queue.push_back(key);
        }
    };
    let poll = || {
        if let Some(quote) = take_quote() {
            read_quote(quote);
        }
    };
    run_with_poller(cpu, poll, || measure_publish_rate(publish_quote))
}

fn measure_tokio_watch(cpu: usize) -> Metrics {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let (senders, receivers): (HashMap<_, _, RandomState>, Vec<_>) = (0..KEY_COUNT)
        .map(|key| {
            let (sender, receiver) = tokio::sync::watch::channel(Quote::default());
            ((key, sender), receiver)
        })
        .unzip();
    let mut readers = tokio::task::JoinSet::new();
    for mut receiver in receivers {
        let reader = async move {
            while receiver.changed().await.is_ok() {
                let quote = *receiver.borrow_and_update();
                read_quote(quote);
                // Without this yield, one key's reader would run until it exhausted tokio's cooperative budget.
                tokio::task::yield_now().await;
            }
        };
        readers.spawn_on(reader, runtime.handle());
    }
    std::thread::scope(|scope| {
        scope.spawn(move || {
            peers::pin_current_thread(cpu);
            runtime.block_on(readers.join_all());
        });
        measure_publish_rate(move |key, quote| _ = senders[&key].send_replace(quote))
    })
}

fn measure_latest(cpu: usize, is_merging: bool) -> Metrics {
    let executor = build_executor(configure_default(cpu));
    let mut quotes = executor.latest(|(), _: &usize, quote| read_quote(quote));
    if is_merging {
        quotes = quotes.merging(|old, new| [new[0], new[1], old[2] + new[2]]);
    }
    measure_publish_rate(|key, quote| quotes.publish(key, quote).unwrap())
}

/// Reads one byte from each cache line of `packet`.
#[inline(always)]
fn parse_packet(packet: &[u8]) {
    black_box(packet.iter().step_by(64).chain(packet.last()).fold(0, |checksum, byte| checksum ^ byte));
    count_completed_job();
}

fn measure_packet_rate(mut send_packet: impl FnMut(&[u8])) -> Metrics {
    let buffer = black_box([7; 1400]);
    let mut rng = fastrand::Rng::with_seed(1);
    vec![("M tasks/s", measure_counted_rate(50_000, |_| send_packet(&buffer[..rng.usize(40..=1400)])))]
}

fn measure_rtrb_packets(cpu: usize) -> Metrics {
    let (mut producer, mut consumer) = rtrb::RingBuffer::<Vec<u8>>::new(QUEUE_CAPACITY);
    let send_packet = |packet: &[u8]| {
        while producer.is_full() {}
        producer.push(packet.to_vec()).unwrap();
    };
    let poll = move || {
        if let Ok(packet) = consumer.pop() {
            parse_packet(&packet);
        }
    };
    run_with_poller(cpu, poll, || measure_packet_rate(send_packet))
}

fn measure_crossbeam_packets(cpu: usize) -> Metrics {
    let (sender, receiver) = crossbeam_channel::bounded::<Vec<u8>>(QUEUE_CAPACITY);
    let poll = || {
        if let Ok(packet) = receiver.try_recv() {
            parse_packet(&packet);
        }
    };
    run_with_poller(cpu, poll, || measure_packet_rate(|packet| sender.send(packet.to_vec()).unwrap()))
}

fn measure_producer_packets(builder: Builder) -> Metrics {
    let executor = build_executor(builder);
    let mut producer = executor.producer();
    measure_packet_rate(|packet| producer.execute_with_bytes(0, packet, |(), packet| parse_packet(packet)).unwrap())
}

fn measure_handle_packets(cpu: usize) -> Metrics {
    let executor = build_executor(configure_default(cpu));
    measure_packet_rate(|packet| executor.execute_with_bytes(0, packet, |(), packet| parse_packet(packet)).unwrap())
}

pub fn create_cases() -> Vec<Case> {
    vec![
        Case::new("quotes: locked map", measure_locked_map),
        Case::new("quotes: tokio watch", measure_tokio_watch),
        Case::new("quotes: latest", |cpu| measure_latest(cpu, /* is_merging */ false)),
        Case::new("quotes: latest, merging", |cpu| measure_latest(cpu, /* is_merging */ true)),
        Case::new("packets: rtrb", measure_rtrb_packets),
        Case::new("packets: crossbeam", measure_crossbeam_packets),
        Case::new("packets: default", |cpu| measure_producer_packets(configure_default(cpu))),
        Case::new("packets: default, handle", measure_handle_packets),
        Case::new("packets: lean", |cpu| measure_producer_packets(configure_lean(cpu))),
    ]
}

pub const TARGETS: &[Target] = &[
    Target::new("quotes: latest", "M quotes/s", "quotes: locked map", AtLeast(3.0)),
    Target::new("quotes: latest", "M quotes/s", "quotes: tokio watch", AtLeast(3.0)),
    Target::new("packets: default", "M tasks/s", "packets: rtrb", AtLeast(3.0)),
    Target::new("packets: default", "M tasks/s", "packets: crossbeam", AtLeast(3.0)),
];
