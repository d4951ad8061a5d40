//! The random settings of one executor, with limits small enough to be reached.

use fastrand::Rng;
use striped_executor::{Builder, Executor, Idle, Order, PanicPolicy, Routing, Timing, WhenFull, WhenUnorderedFull};

#[derive(Clone, Debug)]
pub struct Settings {
    pub stripe_count: usize,
    pub order: Order,
    pub when_full: WhenFull,
    pub when_unordered_full: WhenUnorderedFull,
    pub panic_policy: PanicPolicy,
    pub recovers_in_on_panic: bool,
    pub has_batch_end_hook: bool,
    /// A task panics with a probability of `1 / panic_period`.
    pub panic_period: u32,
    /// The seed of the settings that no check depends on.
    seed: u64,
}

fn choose_one<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

impl Settings {
    pub fn generate(rng: &mut Rng) -> Self {
        use PanicPolicy::{Continue, Poison, Restart, Stop};
        use WhenFull::{Discard, Grow, Reject, Wait};
        use WhenUnorderedFull::{AsLanes, DiscardOldest, RunOnCaller};

        let when_full = choose_one(rng, &[Wait, Wait, Wait, Reject, Discard, Grow { max_bytes: 10_000 }]);
        let panic_policy = choose_one(rng, &[Poison, Poison, Poison, Continue, Restart, Stop]);
        Self {
            stripe_count: rng.usize(1..=3),
            order: choose_one(rng, &[Order::Submission, Order::Submission, Order::PerProducer]),
            when_full,
            when_unordered_full: choose_one(rng, &[AsLanes(when_full), AsLanes(Wait), DiscardOldest, RunOnCaller]),
            panic_policy,
            recovers_in_on_panic: rng.bool(),
            has_batch_end_hook: rng.bool(),
            panic_period: if panic_policy == Stop { 2000 } else { choose_one(rng, &[60, 400, u32::MAX]) },
            seed: rng.u64(..),
        }
    }

    pub fn waits_when_full(&self) -> bool {
        matches!(self.when_full, WhenFull::Wait | WhenFull::Grow { .. })
    }

    pub fn create_builder<S: 'static>(&self) -> Builder<S> {
        let rng = &mut Rng::with_seed(self.seed);
        let lane_bytes = choose_one(rng, &[1152, 2000, 4096]);
        let mut builder = Executor::builder()
            .stripes(self.stripe_count)
            .order(self.order)
            .when_full(self.when_full)
            .when_unordered_full(self.when_unordered_full)
            .panic_policy(self.panic_policy)
            .lane_bytes(lane_bytes)
            .all_lanes_bytes(choose_one(rng, &[3 * lane_bytes, 8 * lane_bytes, 1 << 20]))
            .inside_bytes(choose_one(rng, &[4096, 1 << 20]))
            .delayed_bytes(choose_one(rng, &[2048, 1 << 20]))
            .unordered_capacity(choose_one(rng, &[1, 4, 64]))
            .stealing(rng.bool())
            .helpers(choose_one(rng, &[0, 0, 1])..=choose_one(rng, &[1, 2]))
            .routing(choose_one(rng, &[Routing::Hash, Routing::Table { max_keys: 256 }]))
            .timing(choose_one(rng, &[Timing::Every, Timing::Sampled(3), Timing::Off]))
            .idle(choose_one(rng, &[Idle::Adaptive, Idle::Park]));
        if rng.bool() {
            builder = builder.helpers(0..=0);
        }
        if rng.bool() {
            builder = builder.batch_limit(choose_one(rng, &[1, 5, 1000]), std::time::Duration::from_millis(1));
        }
        // Automatic placement soon runs out of CPUs, and a stripe without one parks immediately. Explicit CPUs keep the
        // spinning paths covered.
        let cpus = core_affinity::get_core_ids().expect("the process has CPUs");
        if rng.bool() && self.stripe_count <= cpus.len() {
            builder = builder.cores(cpus.iter().rev().take(self.stripe_count).map(|cpu| cpu.id));
        }
        builder
    }
}
