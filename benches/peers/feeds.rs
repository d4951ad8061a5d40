//! Latency at the message rate of a feed: with recorded and generated gaps, with quiet and evicted caches, with and
//! without warm-up tasks, and under CPU contention.

use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use striped_executor::{Executor, Idle, Producer};
use striped_peers::{self as peers, Job, Sender};

use crate::book::Update;
use crate::pacing::{CacheState, GapSequence, LEADING_TASK_COUNT, ROUND_DURATION_NS, WarmUpTimer, wait_for_message};
use crate::rounds::Bound::AtMost;
use crate::rounds::{Case, LATENCY_SAMPLE_METRIC, Metrics, Target};
use crate::senders::{self, build_executor, configure_default, configure_lean};
use crate::workload::{SEND_INTERVAL_NS, SumJob, measure_latencies};

/// A peer that is sent a no-op at the interval of `keep_warm`, through the same code as a real job.
struct WarmedByHand<S> {
    sender: S,
    timer: WarmUpTimer,
}

impl<S: Sender<SumJob>> Sender<SumJob> for WarmedByHand<S> {
    #[inline(never)]
    fn send(&mut self, job: SumJob) {
        self.sender.send(job);
    }

    #[inline(always)]
    fn keep_warm(&mut self) {
        if self.timer.poll() {
            self.send(SumJob::NO_OP);
        }
    }
}

struct WarmedProducer {
    producer: Producer,
    _executor: Executor,
}

impl WarmedProducer {
    fn new(cpu: usize) -> Self {
        let executor = build_executor(configure_default(cpu));
        Self { producer: executor.producer(), _executor: executor }
    }

    #[inline(never)]
    fn handle_message(producer: &mut Producer, job: SumJob) {
        producer.execute(job.index, move |()| job.run()).expect("task rejected");
    }
}

impl Sender<SumJob> for WarmedProducer {
    #[inline(always)]
    fn send(&mut self, job: SumJob) {
        Self::handle_message(&mut self.producer, job);
    }

    #[inline(always)]
    fn keep_warm(&mut self) {
        self.producer.keep_warm(|producer| Self::handle_message(producer, SumJob::NO_OP));
    }
}

/// Starts a bounded photon-ring channel, whose subscriber spins on `cpu`.
fn start_photon_ring(cpu: usize) -> impl Sender<SumJob> {
    let (publisher, subscriptions) = photon_ring::channel_bounded::<[u64; 3]>(peers::QUEUE_CAPACITY, 0);
    let mut subscriber = subscriptions.subscribe();
    let sender_token = Arc::new(());
    let worker_token = Arc::downgrade(&sender_token);
    let mut peer = peers::QueueWithWorker::spawn((publisher, sender_token), cpu, move || {
        while worker_token.strong_count() > 0 {
            if let Ok(words) = subscriber.try_recv() {
                SumJob::from_words(words).run();
            }
        }
    });
    move |job: SumJob| peer.queue_mut().0.publish(job.into_words())
}

fn collect_samples<S: Sender<SumJob>>(mut sender: S, gaps_ns: &[f64], cache_state: CacheState) -> Metrics {
    let wait_before_send =
        |sender: &mut S, task_index: usize| wait_for_message(gaps_ns[task_index], cache_state, || sender.keep_warm());
    // A new thread needs to run on the sender's CPU until it has pinned itself.
    std::thread::sleep(Duration::from_millis(5));
    let samples = measure_latencies(&mut sender, gaps_ns.len(), wait_before_send);
    samples.one_way_ns[LEADING_TASK_COUNT..].iter().map(|&latency_ns| (LATENCY_SAMPLE_METRIC, latency_ns)).collect()
}

/// The conditions under which each sender is measured.
struct Feed {
    name: &'static str,
    gaps: GapSequence,
    cache_state: CacheState,
}

impl Feed {
    fn create_case<S: Sender<SumJob>>(&self, sender_name: &str, create_sender: impl Fn(usize) -> S + 'static) -> Case {
        let gaps = self.gaps.clone();
        let cache_state = self.cache_state;
        Case::new(format!("{}: {sender_name}", self.name), move |cpu| {
            collect_samples(create_sender(cpu), &gaps.take_round(ROUND_DURATION_NS), cache_state)
        })
    }

    fn create_cases(&self, sender_cpu: usize) -> [Case; 8] {
        [
            self.create_case("crossbeam", |cpu| peers::start_crossbeam(cpu, /* is_spinning */ false)),
            self.create_case("photon-ring", start_photon_ring),
            self.create_case("disruptor", peers::start_disruptor),
            self.create_case("default", |cpu| senders::create_producer_sender(configure_default(cpu))),
            self.create_case("one of several", move |cpu| {
                senders::create_general_sender(configure_default, sender_cpu, cpu)
            }),
            self.create_case("lean", |cpu| senders::create_producer_sender(configure_lean(cpu))),
            self.create_case("disruptor, warmed", |cpu| WarmedByHand {
                sender: peers::start_disruptor(cpu),
                timer: WarmUpTimer::default(),
            }),
            self.create_case("keep_warm", WarmedProducer::new),
        ]
    }
}

/// Returns a case that sends two seconds of a feed to a stripe that shares its CPU with a busy-looping thread.
fn create_contention_case(name: &str, idle: Idle) -> Case {
    let gaps = GapSequence::generate_poisson(500e3);
    Case::new(name, move |cpu| {
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                peers::pin_current_thread(cpu);
                // Relaxed: the flag publishes no other data.
                while !is_done.load(Relaxed) {
                    black_box(());
                }
            });
            let sender = senders::create_producer_sender(configure_default(cpu).idle(idle));
            let metrics = collect_samples(sender, &gaps.take_round(2e9), CacheState::Quiet);
            is_done.store(true, Relaxed);
            metrics
        })
    })
}

pub fn create_cases(sender_cpu: usize, captured_updates: Option<&[Update]>) -> Vec<Case> {
    let mut feeds = vec![
        Feed { name: "2 µs", gaps: GapSequence::from_constant(SEND_INTERVAL_NS), cache_state: CacheState::Quiet },
        Feed { name: "200 µs", gaps: GapSequence::generate_poisson(200e3), cache_state: CacheState::Quiet },
        Feed { name: "3 ms", gaps: GapSequence::from_constant(3e6), cache_state: CacheState::Quiet },
        Feed { name: "3 ms, evicted", gaps: GapSequence::from_constant(3e6), cache_state: CacheState::Evicted },
    ];
    match captured_updates.map(GapSequence::from_updates) {
        Some(gaps) => feeds.push(Feed { name: "capture", gaps, cache_state: CacheState::Quiet }),
        None => println!("without --capture, only the generated feeds run"),
    }
    let mut cases = Vec::from_iter(feeds.iter().flat_map(|feed| feed.create_cases(sender_cpu)));
    cases.push(create_contention_case("hog: short spin", Idle::SpinThenPark(Duration::from_micros(50))));
    cases.push(create_contention_case("hog: default", Idle::default()));
    cases
}

pub const TARGETS: &[Target] = &[
    Target::new("capture: default", "mid ns", "capture: disruptor", AtMost(1.1)),
    Target::new("capture: default", "mid ns", "capture: crossbeam", AtMost(0.05)),
    Target::new("3 ms, evicted: default", "mid ns", "3 ms, evicted: disruptor", AtMost(1.1)),
    Target::new("3 ms, evicted: keep_warm", "mid ns", "3 ms, evicted: disruptor", AtMost(0.6)),
    Target::new("3 ms, evicted: keep_warm", "mid ns", "2 µs: default", AtMost(1.15)),
    Target::new("3 ms, evicted: keep_warm", "mid ns", "3 ms, evicted: disruptor, warmed", AtMost(1.0)),
    Target::new("hog: default", "p99 ns", "hog: short spin", AtMost(1.5)),
];
