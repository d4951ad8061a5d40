//! Bursts of short tasks on a small state, where the cost of timing and routing each task is most visible.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::LazyLock;
use std::time::Instant;

use disruptor::{BusySpin, Producer, build_single_producer};
use foldhash::fast::RandomState;
use striped_executor::{Builder, Keyed, Routing};
use striped_peers::{Job, QUEUE_CAPACITY, pin_current_thread};

use crate::account::Account;
use crate::rounds::Bound::{AtLeast, AtMost};
use crate::rounds::{Case, Metrics, Target, compute_median};
use crate::senders::{build_executor, configure_default, configure_lean};
use crate::workload::{SumJob, measure_rate, read_unordered_ticks, spin_for_ns, time_counted_jobs};

const KEY_COUNT: u64 = 1000;
const WORK_NS: f64 = 25.0;
const GAP_NS: f64 = 30_000.0;
/// For each size of burst: its metric, its number of tasks, and the number of such bursts in a round.
const BURSTS: [(&str, u64, usize); 4] =
    [("10 in ns", 10, 200), ("150 in ns", 150, 100), ("1000 in ns", 1000, 30), ("200k in ns", 200_000, 1)];
/// The number of entries in the buffer of the timed floor.
const READING_COUNT: usize = 1024;

/// The number of hash iterations that take `WORK_NS` on this processor.
static ITERATION_COUNT: LazyLock<u32> = LazyLock::new(|| {
    const TRIAL_ITERATIONS: u32 = 1_000_000;
    let time_trial = |_| {
        let start = Instant::now();
        black_box(&mut Account::default()).mix_hash(1, black_box(TRIAL_ITERATIONS));
        start.elapsed().as_nanos() as f64
    };
    let trial_ns = compute_median((0..9).map(time_trial).collect()).expect("there are 9 trials");
    (WORK_NS * f64::from(TRIAL_ITERATIONS) / trial_ns).round() as u32
});

type Accounts = HashMap<u64, Account, RandomState>;

#[derive(Clone, Copy, Default)]
struct Event {
    key: u64,
    amount: u32,
    iteration_count: u32,
}

impl Event {
    #[inline(always)]
    fn apply_to(self, accounts: &mut Accounts) {
        accounts.entry(self.key).or_default().apply_update(self.amount.into(), self.iteration_count);
    }
}

/// Returns the median time from the first send of a burst to the end of its last task, for each size of burst.
#[inline(always)]
fn measure_bursts(mut send_event: impl FnMut(Event)) -> Metrics {
    let iteration_count = *ITERATION_COUNT;
    let mut rng = fastrand::Rng::with_seed(1);
    let keys: [u16; 4096] = std::array::from_fn(|_| rng.u64(..KEY_COUNT) as u16);
    let mut time_burst = |task_count| {
        let first_index = rng.usize(..keys.len());
        spin_for_ns(GAP_NS);
        time_counted_jobs(task_count, |number| {
            let key = keys[(first_index + number as usize) % keys.len()].into();
            send_event(Event { key, amount: number as u32, iteration_count });
        })
    };
    // This creates every account.
    time_burst(20_000);
    let measure_size = |(metric, task_count, burst_count)| {
        let durations_ns = (0..burst_count).map(|_| time_burst(task_count)).collect();
        (metric, compute_median(durations_ns).expect("`burst_count` is not zero"))
    };
    BURSTS.map(measure_size).into()
}

fn measure_disruptor(cpu: usize) -> Metrics {
    let init_consumer = move || {
        pin_current_thread(cpu);
        Accounts::default()
    };
    let mut producer = build_single_producer(QUEUE_CAPACITY, Event::default, BusySpin)
        .handle_events_and_state_with(|accounts, event: &Event, _, _| event.apply_to(accounts), init_consumer)
        .build();
    measure_bursts(|event| producer.publish(|slot| *slot = event))
}

/// Measures the least that timing each task can cost: a disruptor that reads the clock once on each thread, and only
/// appends the readings to a buffer.
fn measure_timed_floor(cpu: usize) -> Metrics {
    type State = (Accounts, Box<[[u64; 2]; READING_COUNT]>);

    let init_consumer = move || {
        pin_current_thread(cpu);
        (Accounts::default(), Box::new([[0; 2]; READING_COUNT]))
    };
    let handle_event = |(accounts, readings): &mut State, &(event, sent_at_ticks): &(Event, u64), sequence: i64, _| {
        event.apply_to(accounts);
        readings[sequence as usize % READING_COUNT] = [sent_at_ticks, read_unordered_ticks()];
        black_box(readings);
    };
    let mut producer = build_single_producer(QUEUE_CAPACITY, Default::default, BusySpin)
        .handle_events_and_state_with(handle_event, init_consumer)
        .build();
    measure_bursts(|event| producer.publish(|slot| *slot = (event, read_unordered_ticks())))
}

fn measure_execute(builder: Builder<Accounts>) -> Metrics {
    let executor = builder.build_with(|_| Accounts::default()).expect("cannot build the executor");
    let mut producer = executor.producer();
    measure_bursts(|event| producer.execute(event.key, move |accounts| event.apply_to(accounts)).unwrap())
}

fn measure_update(cpu: usize) -> Metrics {
    let executor = configure_default(cpu).build_with(|_| Keyed::new()).expect("cannot build the executor");
    let mut producer = executor.producer();
    measure_bursts(|Event { key, amount, iteration_count }| {
        producer.update(key, move |account: &mut Account| account.apply_update(amount.into(), iteration_count)).unwrap()
    })
}

/// Measures the rate of tasks that do almost nothing, with keys that `builder` routes to the first of its two stripes.
fn measure_routing(builder: Builder) -> Metrics {
    let executor = build_executor(builder);
    let mut first_stripe_keys = (0_u64..).filter(|&key| executor.stripe_of(key) == 0);
    let keys: [u64; 1024] = std::array::from_fn(|_| first_stripe_keys.next().expect("the range is endless"));
    let mut producer = executor.producer();
    let mut sender =
        |job: SumJob| producer.execute(keys[job.index as usize % keys.len()], move |()| job.run()).unwrap();
    vec![("M tasks/s", measure_rate(&mut sender, 1))]
}

pub fn create_cases(sender_cpu: usize) -> Vec<Case> {
    let mut cases = vec![
        Case::new("disruptor", measure_disruptor),
        Case::new("timed floor", measure_timed_floor),
        Case::new("default", |cpu| measure_execute(configure_default(cpu))),
        Case::new("default, update", measure_update),
        Case::new("lean", |cpu| measure_execute(configure_lean(cpu))),
    ];
    for (name, configure) in [("default", configure_default as fn(usize) -> Builder), ("lean", configure_lean)] {
        let configure = move |cpu| configure(cpu).cores([cpu, sender_cpu]);
        cases.extend([
            Case::new(format!("hash: {name}"), move |cpu| measure_routing(configure(cpu))),
            Case::new(format!("table: {name}"), move |cpu| {
                measure_routing(configure(cpu).routing(Routing::Table { max_keys: 4096 }))
            }),
            Case::new(format!("dedicate: {name}"), move |cpu| measure_routing(configure(cpu).dedicate(u64::MAX, 1))),
        ]);
    }
    cases
}

pub const TARGETS: &[Target] = &[
    Target::new("default", "10 in ns", "timed floor", AtMost(1.1)),
    Target::new("default", "150 in ns", "timed floor", AtMost(1.1)),
    Target::new("default", "1000 in ns", "timed floor", AtMost(1.1)),
    Target::new("default", "200k in ns", "timed floor", AtMost(1.1)),
    Target::new("table: default", "M tasks/s", "hash: default", AtLeast(0.8)),
    Target::new("dedicate: default", "M tasks/s", "hash: default", AtLeast(0.8)),
];
