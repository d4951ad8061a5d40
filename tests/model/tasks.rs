//! The stripe state of the model, and the behaviour of its tasks.

use std::cell::Cell;
use std::mem::DropGuard;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use striped_executor::{At, ErrorKind, Hop, LookAhead, PanicPolicy, SendContext, SubmitError, TimerId};

use crate::history::{Acceptance, Address, Commit, Source, TaskKind, TaskRecord, Topic};
use crate::joint_tasks::{JointTask, record_joint_acceptance};
use crate::scenario::Scenario;

/// The maximum nesting depth of tasks that submit further tasks.
const MAX_DEPTH: u8 = 3;

thread_local!(static IS_WARMING_UP: Cell<bool> = const { Cell::new(false) });

/// Sets whether the calling thread's new tasks are expected to be warm-up tasks, until the result is dropped.
pub fn expect_warm_ups(is_warming_up: bool) -> impl Drop {
    DropGuard::new(IS_WARMING_UP.replace(is_warming_up), |previous| IS_WARMING_UP.set(previous))
}

pub struct State {
    scenario: Arc<Scenario>,
    executor: usize,
    context: SendContext<State>,
    /// Whether a panic has interrupted an update.
    is_inconsistent: bool,
    uncommitted_tasks: Vec<usize>,
    fails_next_commit: bool,
    /// The timers that have been set, each with the ID of its task.
    timers: Vec<(TimerId, usize)>,
}

/// Panics with `message` as the payload, without calling the panic hook.
pub fn raise_panic(message: &'static str) -> ! {
    std::panic::resume_unwind(Box::new(message))
}

impl State {
    pub fn new(scenario: &Arc<Scenario>, executor: usize, context: SendContext<Self>) -> Self {
        let scenario = Arc::clone(scenario);
        let uncommitted_tasks = Vec::new();
        let timers = Vec::new();
        Self {
            scenario,
            executor,
            context,
            is_inconsistent: false,
            uncommitted_tasks,
            fails_next_commit: false,
            timers,
        }
    }

    pub fn get_stripe(&self) -> usize {
        self.context.index()
    }

    pub fn repair(&mut self) {
        self.scenario.lock_history().executors[self.executor].was_recovered = true;
        self.is_inconsistent = false;
    }

    pub fn commit(&mut self) {
        self.check_consistent();
        if std::mem::take(&mut self.fails_next_commit) {
            self.end_batch(Commit::Failed);
            self.is_inconsistent = true;
            raise_panic("planned, in a hook with the state");
        }
        self.end_batch(Commit::Done);
    }

    fn end_batch(&mut self, commit: Commit) {
        let mut history = self.scenario.lock_history();
        for id in self.uncommitted_tasks.drain(..) {
            history.tasks[id].commit = commit;
        }
    }

    pub fn record_checkpoint(&mut self, offset: u64) -> Result<(), std::convert::Infallible> {
        self.check_consistent();
        let has_batch_end_hook = self.scenario.settings[self.executor].has_batch_end_hook;
        let mut history = self.scenario.lock_history();
        history.check(!has_batch_end_hook || self.uncommitted_tasks.is_empty(), |_| {
            format!("checkpoint {offset} preceded a batch-end hook")
        });
        let time = history.record_event(format!("checkpoint {offset} runs a hook"));
        history.checkpoints[offset as usize].hook_times.push(time);
        history.run_count += 1;
        Ok(())
    }

    pub fn receive_value(&mut self, topic: Topic, value: u64) {
        self.check_consistent();
        let mut history = self.scenario.lock_history();
        history.record_event(format!("{topic:?} delivers {value}"));
        history.run_count += 1;
        history.executors[topic.executor].delivered_count += 1;
        let previous = std::mem::replace(&mut history.topics.entry(topic).or_default().last_delivered, value);
        history.check(previous < value, |_| format!("{topic:?} delivered {value} after {previous}"));
    }

    fn check_consistent(&self) {
        let is_allowed =
            !self.is_inconsistent || self.scenario.settings[self.executor].panic_policy == PanicPolicy::Continue;
        self.scenario
            .lock_history()
            .check(is_allowed, |_| format!("executor {} used an inconsistent state", self.executor));
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.end_batch(Commit::Failed);
    }
}

impl LookAhead<u8> for State {
    fn look_ahead(&self, _: &u8, _: Hop) -> bool {
        self.check_consistent();
        true
    }
}

/// A task of the model. Both its run and its drop are recorded in the history.
pub struct Task {
    pub id: usize,
    scenario: Arc<Scenario>,
    /// The seed that determines the task's actions.
    seed: u64,
    depth: u8,
    /// A published value that must be delivered before this task runs.
    pub preceding_value: Option<(Topic, u64)>,
}

impl Drop for Task {
    fn drop(&mut self) {
        let mut history = self.scenario.lock_history();
        let was_dropped = std::mem::replace(&mut history.tasks[self.id].is_dropped, true);
        history.check_task(self.id, !was_dropped, "was dropped twice");
    }
}

impl Task {
    /// Creates a task and records the start of its submit. Call it immediately before the submit.
    pub fn new(scenario: &Arc<Scenario>, rng: &mut Rng, address: Address, kind: TaskKind) -> Self {
        let mut history = scenario.lock_history();
        let id = history.tasks.len();
        let submit_interval = history.record_event(format!("task {id} is submitted"))..u64::MAX;
        history.tasks.push(TaskRecord {
            address,
            kind,
            is_warm_up: IS_WARMING_UP.get(),
            parent: None,
            is_joint: false,
            is_withdrawn: false,
            acceptance: Acceptance::Unknown,
            submit_interval,
            deadline: None,
            has_no_delay: false,
            is_reported_not_run: false,
            ran_at: None,
            has_panicked: false,
            is_dropped: false,
            commit: Commit::Pending,
        });
        Self { id, scenario: Arc::clone(scenario), seed: rng.u64(..), depth: 0, preceding_value: None }
    }

    /// Runs the task on `state` and returns the task's ID.
    pub fn run_keyed(&self, state: &mut State) -> usize {
        if self.run_actions(state) {
            self.record_panic(state);
            raise_panic("planned, in a task with the state");
        }
        self.id
    }

    pub fn record_panic(&self, state: &mut State) {
        self.scenario.lock_history().tasks[self.id].has_panicked = true;
        state.is_inconsistent = true;
    }

    /// Does all that the task does on `state` except to panic, and returns whether it must panic.
    pub fn run_actions(&self, state: &mut State) -> bool {
        state.check_consistent();
        let rng = &mut Rng::with_seed(self.seed);
        let record = self.record_run();
        let _mode_guard = expect_warm_ups(record.runs_as_warm_up());
        let is_on_expected_stripe =
            (state.executor, state.get_stripe()) == (record.address.executor, record.address.stripe);
        let is_early = record.deadline.as_ref().is_some_and(|deadline| state.context.now() < *deadline.start());
        self.scenario.lock_history().check_task(
            self.id,
            is_on_expected_stripe && !is_early,
            "ran on another stripe, or early",
        );
        state.uncommitted_tasks.push(self.id);

        self.set_or_cancel_timer(rng, state);
        // A multi-key task may run on another stripe's thread, and so submit through that stripe's lanes.
        self.submit_children(rng, (!record.is_joint).then_some(&*state));
        let settings = &self.scenario.settings[state.executor];

        state.fails_next_commit |= rng.u32(..settings.panic_period) == 0;
        self.decide_to_panic(rng, state.executor)
    }

    pub fn run_unordered(&self) {
        let rng = &mut Rng::with_seed(self.seed);
        let record = self.record_run();
        let _mode_guard = expect_warm_ups(record.runs_as_warm_up());
        self.submit_children(rng, None);
        if self.decide_to_panic(rng, record.address.executor) {
            raise_panic("planned, in an unordered task");
        }
    }

    fn record_run(&self) -> TaskRecord {
        let mut history = self.scenario.lock_history();
        let ran_at = history.record_event(format!("task {} runs", self.id));
        let earlier_run = history.tasks[self.id].ran_at.replace(ran_at);
        history.run_count += 1;
        history.check_task(self.id, earlier_run.is_none(), "ran twice");
        if let Some((topic, value)) = self.preceding_value {
            let is_delivered = history.topics[&topic].last_delivered >= value;
            history.check_task(self.id, is_delivered, "overtook a published value");
        }
        history.tasks[self.id].clone()
    }

    fn decide_to_panic(&self, rng: &mut Rng, executor: usize) -> bool {
        let should_panic = rng.u32(..self.scenario.settings[executor].panic_period) == 0;
        self.scenario.lock_history().tasks[self.id].has_panicked = should_panic;
        should_panic
    }

    fn create_child(&self, rng: &mut Rng, address: Address, kind: TaskKind, depth: u8) -> Self {
        let mut child = Self::new(&self.scenario, rng, address, kind);
        child.depth = depth;
        self.scenario.lock_history().tasks[child.id].parent = Some(self.id);
        child
    }

    fn set_or_cancel_timer(&self, rng: &mut Rng, state: &mut State) {
        match rng.u8(..40) {
            0..3 if self.depth < MAX_DEPTH => {
                let address =
                    Address { executor: state.executor, stripe: state.get_stripe(), is_urgent: false, source: None };
                let timer = self.create_child(rng, address, TaskKind::Timer, self.depth + 1);
                let id = timer.id;
                let delay = choose_delay(rng, /* may_be_long */ true);
                let schedule = || state.context.after(delay, move |state| _ = timer.run_keyed(state));
                let timer_id = record_deadline(&self.scenario, id, delay, || Some(state.context.now()), schedule);
                state.timers.push((timer_id, id));
                record_acceptance(&self.scenario, id, Acceptance::Accepted);
            }
            3..5 if let Some((timer, id)) = state.timers.pop() => {
                let was_pending = state.context.cancel(timer);
                let mut history = self.scenario.lock_history();
                let has_fired = history.tasks[id].ran_at.is_some();
                history.check_task(id, was_pending != has_fired, "is inconsistent with the result of `cancel`");
                if was_pending {
                    history.tasks[id].acceptance = Acceptance::Rejected;
                }
            }
            _ => {}
        }
    }

    fn submit_children(&self, rng: &mut Rng, state: Option<&State>) {
        let (child_count, depth) = match rng.u8(..100) {
            _ if self.depth == MAX_DEPTH => return,
            // Enough children to fill a lane. Their depth is raised by two, to bound the total number of tasks.
            0 if self.depth < 2 => (rng.usize(20..90), self.depth + 2),
            0..25 => (rng.usize(1..=2), self.depth + 1),
            _ => return,
        };
        let executor = rng.usize(..self.scenario.settings.len());
        let address = Address {
            executor,
            stripe: rng.usize(..self.scenario.settings[executor].stripe_count),
            is_urgent: rng.u8(..6) == 0,
            source: state.map(|state| Source::Stripe { executor: state.executor, stripe: state.get_stripe() }),
        };
        let call_selector = rng.u8(..if child_count > 2 { 10 } else { 11 });
        for _ in 0..child_count {
            self.submit_child(rng, address, depth, call_selector, state);
        }
    }

    fn submit_child(&self, rng: &mut Rng, address: Address, depth: u8, call_selector: u8, state: Option<&State>) {
        let scenario = &self.scenario;
        let handle = scenario.get_handle(address.executor);
        let handle = if address.is_urgent { handle.urgent() } else { handle };
        let create_part = |rng: &mut Rng, address, kind| self.create_child(rng, address, kind, depth);
        if call_selector == 5
            && let Some(task) = JointTask::new(scenario, rng, address, create_part)
        {
            let ids = task.list_ids();
            let submit_result = handle.execute_multi(task.keys, move |states| _ = task.run(states));
            record_joint_acceptance(scenario, &ids, submit_result.is_ok());
            return;
        }
        let key = At(address.stripe);
        let kind = match call_selector {
            0..3 => TaskKind::Unordered,
            3 => TaskKind::Delayed,
            _ => TaskKind::Keyed,
        };
        let child = self.create_child(rng, address, kind, depth);
        let id = child.id;
        let rejection = match call_selector {
            0..3 => record_submit(scenario, id, handle.execute_any(move || child.run_unordered())).err(),
            3 => {
                let delay = choose_delay(rng, /* may_be_long */ false);
                let run = move |state: &mut State| _ = child.run_keyed(state);
                let send = || record_submit(scenario, id, handle.execute_after(key, delay, run));
                record_deadline(scenario, id, delay, || state.map(|state| state.context.now()), send).err()
            }
            4 => record_submit(scenario, id, handle.try_execute(key, move |state| _ = child.run_keyed(state))).err(),
            5..10 => record_submit(scenario, id, handle.execute(key, move |state| _ = child.run_keyed(state))).err(),
            _ => {
                let submit_result =
                    record_submit(scenario, id, handle.submit(key, move |state| child.run_keyed(state)));
                match submit_result {
                    Ok(reply) => {
                        crate::submits::record_result(scenario, id, reply.wait());
                        None
                    }
                    Err(kind) => Some(kind),
                }
            }
        };
        let mut history = scenario.lock_history();
        let may_be_closed = history.executors.iter().any(|executor| executor.is_closed_individually);
        let is_allowed = rejection != Some(ErrorKind::Closed) || may_be_closed;
        history.check_task(id, is_allowed, "was rejected although it was an inside submit during a drain");
    }
}

pub fn choose_delay(rng: &mut Rng, may_be_long: bool) -> Duration {
    match rng.u8(..8) {
        0 if may_be_long => Duration::from_secs(3600),
        0..4 => Duration::ZERO,
        _ => Duration::from_micros(rng.u64(..2000)),
    }
}

/// Calls `schedule`, which schedules task `id` to run after `delay`, and records the bounds of its deadline.
/// `read_clock` returns the executors' current time, or `None` if the caller cannot read it.
pub fn record_deadline<R>(
    scenario: &Scenario,
    id: usize,
    delay: Duration,
    read_clock: impl Fn() -> Option<Instant>,
    schedule: impl FnOnce() -> R,
) -> R {
    let earliest = read_clock().map(|now| now + delay);
    let store_deadline = |latest: Option<Instant>| {
        let task = &mut scenario.lock_history().tasks[id];
        task.deadline = earliest.zip(latest).map(|(earliest, latest)| earliest..=latest);
        task.has_no_delay = delay.is_zero();
    };
    // The task may run before `schedule` returns, and its check needs only the lower bound.
    store_deadline(earliest);
    let result = schedule();
    store_deadline(read_clock().map(|now| now + delay));
    result
}

pub fn record_acceptance(scenario: &Scenario, id: usize, acceptance: Acceptance) {
    let mut history = scenario.lock_history();
    history.tasks[id].submit_interval.end = history.record_event(format!("task {id} is {acceptance:?}"));
    history.tasks[id].acceptance = acceptance;
}

/// Records the result of the submit of task `id`, and drops the task if it was rejected.
pub fn record_submit<T, F>(
    scenario: &Scenario,
    id: usize,
    submit_result: Result<T, SubmitError<F>>,
) -> Result<T, ErrorKind> {
    record_acceptance(scenario, id, if submit_result.is_ok() { Acceptance::Accepted } else { Acceptance::Rejected });
    submit_result.map_err(|rejection| rejection.kind())
}
