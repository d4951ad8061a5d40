//! An executor that starts no threads, so that a model can run its stripes on loom's threads.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use loom::thread::{self, JoinHandle};

use super::shims::HAS_MEMBARRIER;
use crate::executor::{WorkerLauncher, assemble_executor};
use crate::lane::LaneRegistry;
use crate::os::clock::Clock;
use crate::placement::{ResolvedPlacement, WorkerPlacement};
use crate::runtime::{RoleGuard, TaskRunner};
use crate::worker::{PoolRunner, StripeWorker};
use crate::{At, Builder, Executor, Handle, Idle, Order, Producer, Timing};

/// The IDs of the tasks that have run, in order. loom does not instrument this lock, so it adds no synchronisation.
pub type TaskLog = Arc<std::sync::Mutex<Vec<u8>>>;

pub fn spawn<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> JoinHandle<T> {
    thread::Builder::new().stack_size(1 << 17).spawn(body).unwrap()
}

/// Runs `body` in each interleaving that has at most two preemptions, unless `LOOM_MAX_PREEMPTIONS` sets another bound.
pub fn check_model(body: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.max_branches = 20_000;
    builder.check(move || spawn(body).join().unwrap());
}

/// The submit path that the producers use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SubmitPath {
    /// Each producer executes its own fences, as on a system without `membarrier`.
    Fenced,
    /// The default path. It relies on `membarrier`, which loom cannot model.
    Unfenced,
}

#[derive(Clone)]
pub struct Fixture {
    pub handle: Handle<TaskLog>,
    pub launch: Arc<WorkerLauncher<TaskLog>>,
    task_log: TaskLog,
    clock_ticks: &'static AtomicU64,
}

impl Fixture {
    /// Creates an executor whose stripes park as soon as they are idle, and whose producers execute fences.
    pub fn new_fenced(stripe_count: usize) -> Self {
        Self::new(Executor::builder().order(Order::PerProducer), stripe_count, Idle::Park, SubmitPath::Fenced)
    }

    /// Creates an executor with one spinning stripe, whose producers execute no fence.
    pub fn new_unfenced(order: Order) -> Self {
        Self::new(Executor::builder().order(order), 1, Idle::Spin, SubmitPath::Unfenced)
    }

    pub fn new(builder: Builder<TaskLog>, stripe_count: usize, idle: Idle, submit_path: SubmitPath) -> Self {
        HAS_MEMBARRIER.set(submit_path == SubmitPath::Unfenced);
        let placement = ResolvedPlacement {
            stripes: (0..stripe_count).map(|_| (WorkerPlacement { idle, ..WorkerPlacement::UNPINNED }, None)).collect(),
            ..ResolvedPlacement::default()
        };
        let builder = builder.lane_bytes(1152).timing(Timing::Off).on_panic(|_| ());
        let (clock, clock_ticks) = Clock::new_manual();
        let task_log = TaskLog::default();
        let state = Arc::clone(&task_log);
        let (handle, launch) =
            assemble_executor(builder, placement, clock, move |_, _| Ok(Arc::clone(&state))).unwrap();
        Self { handle, launch: Arc::new(launch), task_log, clock_ticks }
    }

    /// Returns the registry of the normal lanes of stripe 0.
    pub fn get_registry(&self) -> &Arc<LaneRegistry> {
        &self.launch.core.stripes[0].registries[0]
    }

    /// Calls `action` with the worker of the stripe at `stripe_index`, on the calling thread.
    pub fn with_worker(&self, stripe_index: usize, action: impl FnOnce(&mut StripeWorker<'_, TaskLog>)) {
        let mut lanes = self.launch.stripe_lanes[stripe_index].try_lock().unwrap();
        let runner = TaskRunner::new(&self.launch.core, stripe_index);
        let _role_guard = RoleGuard::enter_worker(&runner.context);
        let mut worker = StripeWorker::new(PoolRunner::new(runner), &mut lanes, &self.launch.lifecycle);
        let is_replacement = false;
        worker.stripe.core.start(is_replacement, || Ok(())).unwrap();
        action(&mut worker);
    }

    /// Spawns a thread that runs the stripe at `stripe_index` until it has drained.
    pub fn spawn_worker(&self, stripe_index: usize) -> JoinHandle<()> {
        let fixture = self.clone();
        spawn(move || fixture.with_worker(stripe_index, |worker| worker.run()))
    }

    /// Runs `round_count` rounds of stripe 0 on the calling thread.
    pub fn run_rounds(&self, round_count: usize) {
        self.with_worker(0, |worker| {
            for _ in 0..round_count {
                worker.step_with_full_slice();
            }
        });
    }

    pub fn advance_clock_ms(&self, milliseconds: u64) {
        self.clock_ticks.fetch_add(milliseconds * 1_000_000, Relaxed);
    }

    /// Returns a producer whose lane stripe 0 is polling, so that its submits do not notify the doorbell.
    pub fn make_warm_producer(&self) -> Producer<TaskLog> {
        let mut producer = self.handle.producer();
        producer.execute_at(0, |_| ()).unwrap();
        self.run_rounds(2);
        producer
    }

    /// Runs the remaining tasks of stripe 0, and returns the task log.
    pub fn run_remaining_tasks(&self) -> Vec<u8> {
        self.run_rounds(6);
        assert_eq!(self.handle.stats().total.queued, 0);
        self.task_log.lock().unwrap().clone()
    }

    /// Runs `body` concurrently with `round_count` rounds of stripe 0, then the remaining tasks. Returns the task log.
    ///
    /// The result of `body` is dropped last. So `body` can return its producers, whose drop would notify the doorbell.
    pub fn race_with_rounds<T: Send + 'static>(
        &self,
        round_count: usize,
        body: impl FnOnce() -> T + Send + 'static,
    ) -> Vec<u8> {
        let body_thread = spawn(body);
        self.run_rounds(round_count);
        let _body_result = body_thread.join().unwrap();
        self.run_remaining_tasks()
    }
}

/// Submits a task to stripe 0 that appends `task_id` to the task log. Returns whether the task was accepted.
pub fn submit_task(producer: &mut Producer<TaskLog>, task_id: u8) -> bool {
    producer.try_execute(At(0), move |task_log| task_log.lock().unwrap().push(task_id)).is_ok()
}

/// A waker on which a model's thread can block.
#[derive(Default)]
pub struct BlockingWaker(loom::sync::Notify);

impl BlockingWaker {
    pub fn wait(&self) {
        self.0.wait();
        thread::yield_now();
    }
}

impl std::task::Wake for BlockingWaker {
    fn wake(self: Arc<Self>) {
        self.0.notify();
    }
}
