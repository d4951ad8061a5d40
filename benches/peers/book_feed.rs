//! The order-book example at a recorded feed's pace: the time from a parsed message to its updated book.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use disruptor::{BusySpin, build_single_producer};
use foldhash::fast::RandomState;
use striped_executor::{Keyed, Producer};
use striped_peers::{QUEUE_CAPACITY, pin_current_thread};

use crate::book::{Book, Message, Update};
use crate::pacing::{CacheState, GapSequence, LEADING_TASK_COUNT, ROUND_DURATION_NS, WarmUpTimer, wait_for_message};
use crate::rounds::Bound::AtMost;
use crate::rounds::{Case, LATENCY_SAMPLE_METRIC, Metrics, Target};
use crate::senders::configure_default;
use crate::workload::{LATENCY_SAMPLE_COUNT, TICKS_PER_NS, read_ticks};

/// The index of a message whose latency is not used.
const UNUSED_INDEX: usize = LATENCY_SAMPLE_COUNT;

/// Relaxed: the sender reads these after it has joined the worker.
static LATENCY_TICKS: [AtomicU64; LATENCY_SAMPLE_COUNT + 1] = [const { AtomicU64::new(0) }; _];

#[derive(Default)]
struct TimedMessage {
    message: Message,
    sample_index: usize,
    received_at_ticks: u64,
}

impl TimedMessage {
    #[inline(always)]
    fn new(message: Message, sample_index: usize) -> Self {
        Self { message, sample_index, received_at_ticks: read_ticks() }
    }

    #[inline(always)]
    fn apply_to(&self, book: &mut Book) {
        book.apply_message(&self.message);
        LATENCY_TICKS[self.sample_index].store(read_ticks() - self.received_at_ticks, Relaxed);
        assert_eq!(book.checked_count, book.matched_count, "an update was lost or out of order");
    }
}

/// The sending end of a worker that owns the books. Dropping it joins the worker.
trait BookSender {
    fn send(&mut self, pair: &str, message: TimedMessage);

    /// Sends a no-op to the book of `next_pair()`, if one is due.
    fn keep_warm<'a>(&mut self, next_pair: impl FnOnce() -> &'a str);
}

struct DisruptorSender<P> {
    producer: P,
    timer: WarmUpTimer,
}

impl<P: disruptor::Producer<(String, TimedMessage)>> BookSender for DisruptorSender<P> {
    #[inline(never)]
    fn send(&mut self, pair: &str, mut message: TimedMessage) {
        // The slot's previous message is dropped after the publish, so that it does not delay this one.
        self.producer.publish(|(slot_pair, slot_message)| {
            pair.clone_into(slot_pair);
            std::mem::swap(slot_message, &mut message);
        });
    }

    #[inline(always)]
    fn keep_warm<'a>(&mut self, next_pair: impl FnOnce() -> &'a str) {
        if self.timer.poll() {
            self.send(next_pair(), TimedMessage::new(Message::NO_OP, UNUSED_INDEX));
        }
    }
}

fn start_disruptor(cpu: usize) -> impl BookSender {
    type Books = HashMap<String, Book, RandomState>;

    let init_consumer = move || {
        pin_current_thread(cpu);
        Books::default()
    };
    let handle_event = |books: &mut Books, (pair, message): &(String, TimedMessage), _, _| match books.get_mut(pair) {
        Some(book) => message.apply_to(book),
        None => message.apply_to(books.entry(pair.clone()).or_default()),
    };
    let create_slot = || (String::with_capacity(16), TimedMessage::default());
    let builder = build_single_producer(QUEUE_CAPACITY, create_slot, BusySpin);
    let producer = builder.handle_events_and_state_with(handle_event, init_consumer).build();
    DisruptorSender { producer, timer: WarmUpTimer::default() }
}

impl BookSender for Producer<Keyed<String, Book>> {
    #[inline(never)]
    fn send(&mut self, pair: &str, message: TimedMessage) {
        self.update_str(pair, move |book| message.apply_to(book)).expect("task rejected");
    }

    #[inline(always)]
    fn keep_warm<'a>(&mut self, next_pair: impl FnOnce() -> &'a str) {
        Self::keep_warm(self, |producer| producer.send(next_pair(), TimedMessage::new(Message::NO_OP, UNUSED_INDEX)));
    }
}

/// One case's replay of a capture. Each round continues where the previous one ended.
struct Replay {
    updates: Rc<[Update]>,
    gaps: GapSequence,
    cache_state: CacheState,
    sends_warm_ups: bool,
}

impl Replay {
    /// Returns the number of latencies that the worker has been asked to record.
    fn send_round(&self, mut sender: impl BookSender) -> usize {
        let first_index = self.gaps.get_position() % self.updates.len();
        let gaps_ns = self.gaps.take_round(ROUND_DURATION_NS);
        let mut pairs = Vec::from_iter(self.updates.iter().map(|update| update.pair.as_str()));
        pairs.sort_unstable();
        pairs.dedup();
        let mut pair_cycle = pairs.iter().cycle();
        let mut next_pair = || *pair_cycle.next().expect("the capture is not empty");

        let (earlier_updates, later_updates) = self.updates.split_at(first_index);
        for update in earlier_updates {
            sender.send(&update.pair, TimedMessage::new(update.message.clone(), UNUSED_INDEX));
        }
        std::thread::sleep(Duration::from_millis(20));
        let (leading_gaps_ns, gaps_ns) = gaps_ns.split_at(LEADING_TASK_COUNT);
        for &gap_ns in leading_gaps_ns {
            wait_for_message(gap_ns, self.cache_state, || ());
            sender.send(next_pair(), TimedMessage::new(Message::NO_OP, UNUSED_INDEX));
        }
        for (sample_index, (update, &gap_ns)) in later_updates.iter().zip(gaps_ns).enumerate() {
            wait_for_message(gap_ns, self.cache_state, || {
                if self.sends_warm_ups {
                    sender.keep_warm(&mut next_pair);
                }
            });
            // A parser has just written a real message, so it is in the sender's cache.
            let pair = update.pair.clone();
            sender.send(&pair, TimedMessage::new(update.message.clone(), sample_index));
        }
        later_updates.len().min(gaps_ns.len())
    }

    fn measure_disruptor(&self, cpu: usize) -> Metrics {
        read_samples(self.send_round(start_disruptor(cpu)))
    }

    fn measure_executor(&self, cpu: usize) -> Metrics {
        let executor = configure_default(cpu).build_with(|_| Keyed::new()).expect("cannot build the executor");
        let sample_count = self.send_round(executor.producer());
        assert_eq!(executor.shutdown().panicked, 0);
        read_samples(sample_count)
    }
}

fn read_samples(sample_count: usize) -> Metrics {
    let convert_sample = |ticks: &AtomicU64| (LATENCY_SAMPLE_METRIC, ticks.load(Relaxed) as f64 / *TICKS_PER_NS);
    LATENCY_TICKS[..sample_count].iter().map(convert_sample).collect()
}

pub fn create_cases(updates: &Rc<[Update]>) -> Vec<Case> {
    let mut cases = Vec::new();
    for (state_name, cache_state) in [("books", CacheState::Quiet), ("books, evicted", CacheState::Evicted)] {
        let create_case = |sender_name: &str, sends_warm_ups, measure: fn(&Replay, usize) -> Metrics| {
            let gaps = GapSequence::from_updates(updates);
            let replay = Replay { updates: Rc::clone(updates), gaps, cache_state, sends_warm_ups };
            Case::new(format!("{state_name}: {sender_name}"), move |cpu| measure(&replay, cpu))
        };
        cases.extend([
            create_case("disruptor", /* sends_warm_ups */ false, Replay::measure_disruptor),
            create_case("default", /* sends_warm_ups */ false, Replay::measure_executor),
            create_case("disruptor, warmed", /* sends_warm_ups */ true, Replay::measure_disruptor),
            create_case("keep_warm", /* sends_warm_ups */ true, Replay::measure_executor),
        ]);
    }
    cases
}

pub const TARGETS: &[Target] = &[
    Target::new("books: keep_warm", "mid ns", "books: disruptor", AtMost(0.5)),
    Target::new("books, evicted: keep_warm", "mid ns", "books, evicted: disruptor", AtMost(0.5)),
];
