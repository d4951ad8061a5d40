//! The measured workloads.
//!
//! In each round the stripe blocks in a task while the producer fills the lane, and then drains it while the producer
//! blocks. So neither side's instructions depend on how the threads interleave, and neither polls while it is counted.

use std::fmt;
use std::hint::black_box;
use std::sync::Barrier;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use striped_executor::placement::Topology;
use striped_executor::{Executor, Keyed, Order, Placement, Routing, Timing, WhenFull};

use crate::callgrind::{Event, evict_caches, toggle_collection};
use crate::determinism::{SLOWDOWN, get_clock_call_count, is_membarrier_registered};

/// Enough rounds for the lane, the time slices and the interval between key samples to reach their maximum sizes.
const WARM_UP_ROUNDS: usize = 8;
const MEASURED_ROUNDS: usize = 16;
/// Uncounted tasks at the start of a round, in which the stripe returns to full time slices after blocking.
const LEADING_TASKS: usize = 1024;
/// With the leading tasks, these fill three quarters of a default lane at 32 bytes each. Records with a ticket, which
/// are used if the time-stamp counter cannot order submits, take 64 bytes and are rejected.
const COUNTED_TASKS: usize = 2048;
const KEY_COUNT: usize = 64;
const BATCH_TASKS: usize = 16;
/// Measured on the slow clock. The histogram records a wait of twice this duration through a different code path.
const MAX_ROUND_TIME: Duration = Duration::from_nanos(1000);

static BARRIER: Barrier = Barrier::new(2);

/// The work that is counted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Subject {
    /// The instructions of each submit.
    Submit,
    /// The instructions that the stripe executes for each task.
    Stripe,
    /// The cache lines of data that one submit accesses.
    Lines,
    /// The pages of data that one submit accesses.
    Pages,
}

impl Subject {
    pub const ALL: [Self; 4] = [Self::Submit, Self::Stripe, Self::Lines, Self::Pages];

    /// Returns the event to count, and the number of tasks by which to divide its count.
    pub fn get_event(self) -> (Event, usize) {
        match self {
            Self::Submit | Self::Stripe => (Event::Instruction, MEASURED_ROUNDS * COUNTED_TASKS),
            Self::Lines => (Event::DataMiss { line_bytes: 64 }, 1),
            Self::Pages => (Event::DataMiss { line_bytes: 4096 }, 1),
        }
    }

    /// Whether two objects on the heap share a page depends on the host, so pages are counted only for the cases that
    /// access no such pair.
    pub fn applies_to(self, case: Case) -> bool {
        match self {
            Self::Submit | Self::Stripe => true,
            Self::Lines => matches!(case.method, SubmitMethod::Producer | SubmitMethod::Handle),
            Self::Pages => case.method == SubmitMethod::Producer,
        }
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Submit => "submit",
            Self::Stripe => "stripe",
            Self::Lines => "lines",
            Self::Pages => "pages",
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Settings {
    Default,
    Lean,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum SubmitMethod {
    Producer,
    /// A `Producer` of an executor with one stripe, which hashes no key. The other methods have two stripes.
    OneStripe,
    Handle,
    Batch,
    Update,
    Table,
}

#[derive(Clone, Copy)]
pub struct Case {
    settings: Settings,
    method: SubmitMethod,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let settings = match self.settings {
            Settings::Default => "default",
            Settings::Lean => "lean",
        };
        let method = match self.method {
            SubmitMethod::Producer => "producer",
            SubmitMethod::OneStripe => "one-stripe",
            SubmitMethod::Handle => "handle",
            SubmitMethod::Batch => "batch",
            SubmitMethod::Update => "update",
            SubmitMethod::Table => "table",
        };
        write!(f, "{settings}/{method}")
    }
}

/// Returns a task that captures 16 bytes, as much as the key and the closure of the `update` case.
#[inline(always)]
fn make_task(key: u64, quantity: u64) -> impl FnOnce(&mut u64) + Send {
    move |volume| *volume = volume.wrapping_add(key ^ quantity)
}

/// Runs the rounds of one case. Control tasks must use the same lane as measured tasks, so both use `submitter`.
macro_rules! run_rounds {
    ($fixture:expr, $submitter:expr, $submit_all:expr) => {
        $fixture
            .run_rounds($submitter, $submit_all, |submitter, action| submitter.execute_at(0, move |_| action()).is_ok())
    };
}

impl Case {
    pub fn list_all() -> impl Iterator<Item = Self> {
        const METHODS: [SubmitMethod; 6] = [
            SubmitMethod::Producer,
            SubmitMethod::OneStripe,
            SubmitMethod::Handle,
            SubmitMethod::Batch,
            SubmitMethod::Update,
            SubmitMethod::Table,
        ];
        [Settings::Default, Settings::Lean]
            .into_iter()
            .flat_map(|settings| METHODS.map(|method| Self { settings, method }))
    }

    pub fn run(self, subject: Subject) -> anyhow::Result<()> {
        match self.method {
            SubmitMethod::Producer | SubmitMethod::OneStripe | SubmitMethod::Table => {
                let fixture = Fixture::<u64>::new(self, subject)?;
                run_rounds!(fixture, fixture.executor.producer(), |producer, keys, quantity| {
                    keys.iter().all(|&key| producer.execute(key, make_task(key, quantity)).is_ok())
                })
            }
            SubmitMethod::Handle => {
                let fixture = Fixture::<u64>::new(self, subject)?;
                run_rounds!(fixture, fixture.executor.handle(), |handle, keys, quantity| {
                    keys.iter().all(|&key| handle.execute(key, make_task(key, quantity)).is_ok())
                })
            }
            SubmitMethod::Batch => {
                let fixture = Fixture::<u64>::new(self, subject)?;
                run_rounds!(fixture, fixture.executor.producer(), |producer, keys, quantity| {
                    keys.chunks(BATCH_TASKS).all(|keys| {
                        producer
                            .batch(|batch| keys.iter().all(|&key| batch.execute(key, make_task(key, quantity)).is_ok()))
                    })
                })
            }
            SubmitMethod::Update => {
                let fixture = Fixture::<Keyed<u64, u64>>::new(self, subject)?;
                run_rounds!(fixture, fixture.executor.producer(), |producer, keys, quantity| {
                    keys.iter().all(|&key| producer.update(key, move |volume| *volume += quantity).is_ok())
                })
            }
        }
    }
}

struct Fixture<S: 'static> {
    /// Never dropped: a shutdown's timed spins would take minutes on the slow clock.
    executor: &'static Executor<S>,
    subject: Subject,
    /// One key for each counted task of a round. All keys are routed to stripe 0.
    keys: Vec<u64>,
}

impl<S: Default + 'static> Fixture<S> {
    fn new(case: Case, subject: Subject) -> anyhow::Result<Self> {
        let stripe_count = if case.method == SubmitMethod::OneStripe { 1 } else { 2 };
        let cpus = Topology::of_this_host()?.cpus_where(|cpu| cpu.allowed);
        let cpus =
            cpus.get(..stripe_count).with_context(|| format!("{stripe_count} CPUs are required, found {cpus:?}"))?;
        // The producer must not wait at a full lane, because the stripe is blocked.
        let mut builder = Executor::builder().cores(cpus.iter().copied()).when_full(WhenFull::Reject);
        if case.settings == Settings::Lean {
            builder = builder.timing(Timing::Off).order(Order::PerProducer);
        }
        if case.method == SubmitMethod::Table {
            builder = builder.routing(Routing::Table { max_keys: 4096 });
        }
        let executor: &Executor<S> = Box::leak(Box::new(builder.build_with(|_| S::default())?));
        let placement = executor.stats().stripes[0].placement;
        ensure!(placement == Placement::Pinned, "a pinned, polling stripe is required, but it is {placement}");
        ensure!(is_membarrier_registered(), "`membarrier` is unavailable, so submits cannot take the fast path");
        // An idle stripe would poll through most of valgrind's time, so the unmeasured one blocks.
        for stripe in 1..stripe_count {
            ensure!(executor.execute_at(stripe, |_| block_forever()).is_ok(), "stripe {stripe} rejected a task");
        }
        let distinct_keys = Vec::from_iter((0..).filter(|&key: &u64| executor.stripe_of(key) == 0).take(KEY_COUNT));
        Ok(Self { executor, subject, keys: distinct_keys.repeat(COUNTED_TASKS / KEY_COUNT) })
    }

    /// `submit_all` submits a task with a quantity for each key, and `submit_control` one that calls a function. Both
    /// return whether the tasks were accepted.
    fn run_rounds<P>(
        &self,
        mut submitter: P,
        submit_all: fn(&mut P, &[u64], u64) -> bool,
        submit_control: fn(&mut P, fn()) -> bool,
    ) -> anyhow::Result<()> {
        // An indirect call ensures that the loop is compiled once, and is not inlined into this function.
        let submit_all = black_box(submit_all);
        // The measured task runs first, so that no other task takes its slot in the stripe's table of task kinds.
        ensure!(submit_all(&mut submitter, &self.keys[..1], 1), "the first task was rejected");
        for round in 0..WARM_UP_ROUNDS + MEASURED_ROUNDS {
            let is_measured = round >= WARM_UP_ROUNDS;
            let get_toggle = |subject| if is_measured && subject == self.subject { toggle_collection } else { || () };
            let toggle_submit: fn() = get_toggle(Subject::Submit);
            let toggle_stripe: fn() = get_toggle(Subject::Stripe);
            let start = Instant::now();

            ensure!(submit_control(&mut submitter, block_stripe), "the blocking task was rejected");
            BARRIER.wait();
            let mut is_accepted = submit_all(&mut submitter, &self.keys[..LEADING_TASKS], 1);
            is_accepted &= submit_control(&mut submitter, toggle_stripe);
            if round == WARM_UP_ROUNDS && matches!(self.subject, Subject::Lines | Subject::Pages) {
                let key = [self.keys[0]];
                // The control tasks have another type, which would make this submit look up its call site.
                ensure!(submit_all(&mut submitter, &key, 1), "the lane is full");
                evict_caches();
                toggle_collection();
                let is_accepted = submit_all(&mut submitter, &key, 1);
                toggle_collection();
                ensure!(is_accepted, "the lane is full");
                return Ok(());
            }
            let clock_calls_before = get_clock_call_count();
            toggle_submit();
            is_accepted &= submit_all(&mut submitter, &self.keys, 1);
            toggle_submit();
            ensure!(
                get_clock_call_count() == clock_calls_before,
                "a submit called `clock_gettime`; the kernel's clocksource must be `tsc`, and \
                 STRIPED_EXECUTOR_AVOID unset"
            );
            is_accepted &= submit_control(&mut submitter, toggle_stripe);
            is_accepted &= submit_control(&mut submitter, wait_at_barrier);
            ensure!(
                is_accepted,
                "the lane is full: records take over 32 bytes, as they do if the time-stamp counter cannot \
                 order submits"
            );
            BARRIER.wait();
            // The stripe drains the lane between these two waits.
            BARRIER.wait();

            let round_time = start.elapsed();
            ensure!(
                !is_measured || round_time <= MAX_ROUND_TIME,
                "the host stalled: round {round} took {:?}, and the limit is {:?}",
                round_time * SLOWDOWN,
                MAX_ROUND_TIME * SLOWDOWN
            );
        }
        let park_count = self.executor.stats().stripes[0].parks;
        ensure!(park_count == 0, "a polling stripe is required, but it parked {park_count} times");
        Ok(())
    }
}

fn wait_at_barrier() {
    BARRIER.wait();
}

/// Signals to the producer that the stripe is blocked, and waits until the lane is filled.
fn block_stripe() {
    BARRIER.wait();
    BARRIER.wait();
}

fn block_forever() {
    loop {
        std::thread::park();
    }
}
