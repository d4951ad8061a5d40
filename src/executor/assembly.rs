//! Creates the components of an executor from a builder's settings. It starts no thread.

use std::sync::{Arc, Mutex};

use super::Builder;
use super::launch::WorkerLauncher;
use crate::config::{Class, Idle, Order, Timing, WhenFull, WhenUnorderedFull};
use crate::error::{Error, UserError};
use crate::lane::{LaneFactories, LaneFactory, LaneSpec, RingSpec};
use crate::metrics::HotKeys;
use crate::os::clock::Clock;
use crate::os::memory::Backing;
use crate::os::thread::RobustCell;
use crate::placement::{ResolvedPlacement, WorkerPlacement};
use crate::pool::{Pool, PoolSpec, TASK_BYTES};
use crate::runtime::{Checkpoints, Core, StripeStatus, WaitStrategy, WorkerStatus};
use crate::simulation::SimulationScheduler;
use crate::stripe::{StateLifecycle, StripeLanes};
use crate::submit::{Handle, Router, RoutingTable, Submitter, make_stripe_index_error};
use crate::sync::{Doorbell, Signals};
use crate::worker_id::{ExecutorName, WorkerId};

/// The default `all_lanes_bytes` is the size of this many lanes at their maximum size.
const DEFAULT_FULL_LANE_COUNT: usize = 64;
const MIN_DEFAULT_ALL_LANES_BYTES: usize = 64 << 20;
const MIN_DEFAULT_DELAYED_BYTES: usize = 1 << 20;

pub(crate) fn assemble_executor<S: 'static>(
    mut builder: Builder<S>,
    placement: ResolvedPlacement,
    clock: Clock,
    make_state: impl Fn(&Handle<S>, usize) -> Result<S, UserError> + Send + Sync + 'static,
) -> Result<(Handle<S>, WorkerLauncher<S>), Error> {
    let name = ExecutorName::intern(&builder.name);
    let stripe_count = placement.stripes.len();
    let routing_table = RoutingTable::new(builder.routing, &builder.dedicated_keys, stripe_count)?;
    let routing_table = routing_table.map(Arc::new);
    let delayed_bytes = builder.delayed_bytes.unwrap_or(builder.inside_bytes.max(MIN_DEFAULT_DELAYED_BYTES));

    let mut workers = Vec::new();
    let mut stripe_statuses = Vec::new();
    let mut stripe_lanes = Vec::new();
    let mut cpu_claims = Vec::new();
    let mut normal_factories = Vec::new();
    let mut urgent_factories = Vec::new();
    for (index, (worker_placement, claim)) in placement.stripes.into_iter().enumerate() {
        let doorbell = Arc::new(Doorbell::default());
        let make_factory =
            |signal| LaneFactory::new(builder.make_lane_spec(&worker_placement, clock, signal), Arc::clone(&doorbell));
        let normal_factory = make_factory(Signals::LANES);
        let urgent_factory = make_factory(Signals::URGENT);
        let registries = [Arc::clone(normal_factory.get_registry()), Arc::clone(urgent_factory.get_registry())];
        workers.push(WorkerStatus::new(WorkerId::new(name, index), worker_placement, Arc::clone(&doorbell)));
        stripe_statuses.push(StripeStatus::new(doorbell, registries, delayed_bytes));
        stripe_lanes.push(RobustCell::new(StripeLanes::new(normal_factory.clone(), urgent_factory.clone())));
        cpu_claims.push(Mutex::new(claim));
        normal_factories.push(normal_factory);
        urgent_factories.push(urgent_factory);
    }
    for index in stripe_count..stripe_count + builder.max_helpers {
        workers.push(WorkerStatus::new(WorkerId::new(name, index), WorkerPlacement::UNPINNED, Arc::default()));
    }

    let supervisor_doorbell = Arc::new(Doorbell::default());
    let scheduler = builder.simulation.and_then(SimulationScheduler::enter);
    let handlers = builder.reporter.take_handler_owner();
    let core = Arc::new(Core {
        pool: Pool::new(builder.make_pool_spec(&workers, stripe_count, clock, &supervisor_doorbell)?),
        name: name.as_str(),
        stripes: stripe_statuses.into(),
        seed: scheduler.as_ref().and_then(|scheduler| scheduler.seed),
        plan: placement.plan,
        clock,
        workers: workers.into(),
        callers: Default::default(),
        are_panics_unhandled: builder.hooks.panic_policy.is_none() && !builder.reporter.panic.is_set(),
        has_send_context: builder.has_send_context,
        reporter: builder.reporter,
        hot_keys: HotKeys::new(builder.timing != Timing::Off),
        #[cfg(feature = "recorder")]
        trigger: builder.recorder_trigger,
        wait_strategy: WaitStrategy::new(placement.is_parallel, builder.simulation),
        starvation_threshold: builder.starvation_threshold,
        monitor_doorbell: Doorbell::default(),
        supervisor_doorbell,
        sampled_at: clock.now().0.into(),
        first_actor: scheduler.map_or(0, |scheduler| scheduler.get_next_actor_number()),
        lifecycle: Default::default(),
        checkpoints: Checkpoints::new(builder.hooks.checkpoint.is_some()),
        pool_waiters: Default::default(),
        exit_waiters: Arc::default(),
    });

    let make_handle = |factories: Vec<LaneFactory<S>>, class, urgent| {
        let factories = LaneFactories::new(factories.into());
        Handle::new(Submitter {
            router: Router::new(routing_table.clone(), stripe_count, factories.are_records_bare()),
            factories,
            core: Arc::clone(&core),
            class,
            has_total_order: class == Class::Normal && builder.order == Order::Submission,
            when_full: builder.when_full,
            when_unordered_full: builder.when_unordered_full.unwrap_or(builder.when_full.into()),
            urgent,
        })
    };
    let urgent_handle = make_handle(urgent_factories, Class::Urgent, None);
    let handle = make_handle(normal_factories, Class::Normal, Some(urgent_handle));

    let captured_handle = handle.clone();
    let make_state = Box::new(move |index| make_state(&captured_handle, index));
    let launcher = WorkerLauncher {
        handlers,
        core,
        stripe_lanes,
        cpu_claims,
        lifecycle: StateLifecycle { make_state, hooks: builder.hooks },
        threads: builder.threads,
        is_timing_enabled: builder.timing != Timing::Off,
        #[cfg(all(feature = "stack", target_os = "linux"))]
        capture_stacks: builder.alarms.capture_stacks,
        #[cfg(feature = "slowest")]
        slowest_tasks: builder.slowest_tasks,
        spare_cpus: placement.spare_cpus,
        monitor_cpus: placement.monitor_cpus,
        process_cpus: placement.process_cpus,
        final_states: Arc::new(builder.final_states),
    };
    Ok((handle, launcher))
}

impl<S> Builder<S> {
    fn make_lane_spec(&self, placement: &WorkerPlacement, clock: Clock, signal: Signals) -> LaneSpec {
        let max_bytes = match self.when_full {
            // The cap exceeds any address space, and keeps positions in a lane from overflowing.
            WhenFull::Grow { max_bytes } => max_bytes.min(usize::MAX >> 8),
            _ => self.lane_bytes,
        };
        let backing = Backing { node: placement.node, huge_pages: self.huge_pages };
        let full_lanes_bytes = backing.compute_footprint(max_bytes).saturating_mul(DEFAULT_FULL_LANE_COUNT);
        LaneSpec {
            ring: RingSpec { lane_bytes: self.lane_bytes, max_bytes, backing },
            all_lanes_bytes: self.all_lanes_bytes.unwrap_or(full_lanes_bytes.max(MIN_DEFAULT_ALL_LANES_BYTES)),
            overflow_bytes: self.inside_bytes,
            timing: self.timing,
            order: self.order,
            clock,
            has_grace_period: placement.idle != Idle::Park,
            has_batch_end_hook: self.hooks.batch_end.is_some(),
            signal,
        }
    }

    fn make_pool_spec(
        &self,
        workers: &[WorkerStatus],
        stripe_count: usize,
        clock: Clock,
        supervisor_doorbell: &Arc<Doorbell>,
    ) -> Result<PoolSpec, Error> {
        if let Some(&stripe) = self.reserved_stripes.iter().find(|&&stripe| stripe >= stripe_count) {
            return Err(make_stripe_index_error("reserve_for_keyed", stripe, stripe_count));
        }
        let is_reserved = |index: usize| {
            self.reserved_stripes.contains(&index) || self.dedicated_keys.iter().any(|&(_, stripe)| stripe == index)
        };
        let max_overflow = match self.when_unordered_full.unwrap_or(self.when_full.into()) {
            WhenUnorderedFull::AsLanes(WhenFull::Grow { max_bytes }) => {
                (max_bytes / TASK_BYTES).saturating_sub(self.unordered_capacity)
            }
            _ => 0,
        };
        Ok(PoolSpec {
            doorbells: workers.iter().map(|worker| Arc::clone(&worker.doorbell)).collect(),
            stripe_count,
            pool_workers: (0..workers.len()).filter(|&index| !is_reserved(index)).collect(),
            queue_capacity: self.unordered_capacity,
            max_overflow,
            max_inside_overflow: self.inside_bytes / TASK_BYTES,
            is_stealing_enabled: self.stealing,
            timing: self.timing,
            clock,
            simulation_selector_seed: self
                .simulation
                .and_then(SimulationScheduler::find)
                .map(|scheduler| scheduler.generate_random_bits() as u32),
            supervisor_doorbell: Arc::clone(supervisor_doorbell),
        })
    }
}
