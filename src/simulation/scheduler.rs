//! A simulation's clock, and its choice of the actor that runs next.
//!
//! Without a seed, each keyed submit appends its stripe's actor to a queue. The actor at the front runs until it has
//! finished the task of that entry, or cannot run. Other work runs when the queue is empty, and periodically before.
//!
//! With a seed, any runnable actor may be chosen. The actors' weights differ widely, and are periodically randomized
//! again, because many bugs require one thread to stall while another makes much progress.
//!
//! A waiting task drives the simulation from inside its own step, and cannot continue before the nested steps have
//! returned. So it first runs the actors that it is waiting for. Any other actor might wait for *that task*, which
//! would be a deadlock here but not on threads.
//!
//! For the same reason, a submit cannot wait for a quiesce to end. So the actors outside the quiesced group are
//! *suspended* during a quiesce, and run only if a wait cannot end without them.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::actor::{Actor, ActorSpec, StepOutcome, StepParameters};
use crate::os::clock::{Clock, VirtualTime};
use crate::worker_id::WorkerId;

/// One step in this many goes to an actor that has no keyed task, so that an endless backlog does not starve it.
const FAIRNESS_INTERVAL_STEPS: u64 = 64;
/// More steps than this without progress are a livelock.
const LIVELOCK_STEPS: u64 = FAIRNESS_INTERVAL_STEPS * FAIRNESS_INTERVAL_STEPS;
/// When no actor is runnable, those with periodic work are woken this many more times. Detecting a cycle of paused
/// stripes takes three polls.
const MAX_IDLE_POLLS: u32 = 3;
/// A task gets one step for this many calls of `yield_step`.
const YIELDS_PER_STEP: u64 = 64;
/// A seeded scheduler picks the task limit of a time slice from these values.
const SLICE_TASK_COUNTS: [u64; 8] = [1, 1, 1, 1, 1, 2, 5, 64];
/// The clock stops at this time, after centuries, so that a timer whose deadline is `u64::MAX` never fires.
const MAX_TIME_NS: u64 = u64::MAX / 2;

thread_local! {
    /// The live schedulers of this thread. The last is the one that was most recently created or driven.
    static SCHEDULERS: RefCell<Vec<Rc<SimulationScheduler>>> = const { RefCell::new(Vec::new()) };
    /// It has no destructor, so checking it costs a thread that never simulates only one load.
    static HAS_CREATED_SCHEDULER: Cell<bool> = const { Cell::new(false) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct SimulationId(NonZeroU64);

pub(crate) struct SimulationScheduler {
    pub id: SimulationId,
    pub seed: Option<u64>,
    virtual_time: VirtualTime,
    random_state: Cell<u64>,
    /// The actors that are not done, each with its number, in ascending order.
    actors: RefCell<Vec<(usize, Rc<Actor>)>>,
    next_actor_number: Cell<usize>,
    /// Without a seed: the target of each keyed submit, in submission order.
    submit_queue: RefCell<VecDeque<Rc<Actor>>>,
    step_count: Cell<u64>,
    /// The number of steps that have made progress.
    pub progress_count: Cell<u64>,
    steps_without_progress: Cell<u64>,
    remaining_idle_polls: Cell<u32>,
    drive_count: Cell<u64>,
    /// The number of calls of `yield_step` since the latest step began.
    yield_count: Cell<u64>,
    /// The `Simulation` has not been dropped.
    has_owner: Cell<bool>,
    /// The report of the first panic that no handler or policy handled, until it is raised in the driving call.
    unhandled_panic: RefCell<Option<String>>,
}

/// Resumes the actors that [`SimulationScheduler::suspend_all_except`] suspended, when it is dropped.
pub(crate) struct SuspensionGuard(Vec<Rc<Actor>>);

impl Drop for SuspensionGuard {
    fn drop(&mut self) {
        for actor in &self.0 {
            actor.suspension_count.update(|count| count - 1);
        }
    }
}

impl Drop for SimulationScheduler {
    /// Actors remain only if their thread is exiting, so they cannot be driven again. Their executors reject further
    /// submits, and cancel the queued tasks.
    fn drop(&mut self) {
        for (_, actor) in self.actors.borrow().iter() {
            (actor.abort)();
        }
        self.wake_all();
        while self.step(&[]) {}
    }
}

impl SimulationScheduler {
    pub(super) fn new(seed: Option<u64>) -> Rc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        // Relaxed: the id only has to be unique.
        let id = SimulationId(NonZeroU64::new(NEXT_ID.fetch_add(1, Relaxed)).expect("`NEXT_ID` starts at 1"));
        let scheduler = Rc::new(Self {
            id,
            seed,
            virtual_time: VirtualTime::new(),
            random_state: Cell::new(seed.unwrap_or(0)),
            actors: RefCell::default(),
            next_actor_number: Cell::new(0),
            submit_queue: RefCell::default(),
            step_count: Cell::new(0),
            progress_count: Cell::new(0),
            steps_without_progress: Cell::new(0),
            remaining_idle_polls: Cell::new(0),
            drive_count: Cell::new(0),
            yield_count: Cell::new(0),
            has_owner: Cell::new(true),
            unhandled_panic: RefCell::new(None),
        });
        SCHEDULERS.with_borrow_mut(|schedulers| schedulers.push(Rc::clone(&scheduler)));
        HAS_CREATED_SCHEDULER.set(true);
        scheduler
    }

    /// Returns the live scheduler that this thread has most recently created or driven.
    #[inline]
    pub fn current() -> Option<Rc<Self>> {
        if !HAS_CREATED_SCHEDULER.get() {
            return None;
        }
        SCHEDULERS.try_with(|schedulers| schedulers.borrow().last().cloned()).ok().flatten()
    }

    /// Makes the scheduler `id` the current one, and returns it. Returns `None` on any thread but its own.
    pub fn enter(id: SimulationId) -> Option<Rc<Self>> {
        let move_to_end = |schedulers: &RefCell<Vec<Rc<Self>>>| {
            let mut schedulers = schedulers.borrow_mut();
            let index = schedulers.iter().rposition(|scheduler| scheduler.id == id)?;
            let last_index = schedulers.len() - 1;
            schedulers.swap(index, last_index);
            schedulers.last().cloned()
        };
        SCHEDULERS.try_with(move_to_end).ok().flatten()
    }

    /// As [`Self::enter`], but it does not change the current scheduler.
    pub fn find(id: SimulationId) -> Option<Rc<Self>> {
        let find_by_id = |schedulers: &RefCell<Vec<Rc<Self>>>| {
            schedulers.borrow().iter().find(|scheduler| scheduler.id == id).cloned()
        };
        SCHEDULERS.try_with(find_by_id).ok().flatten()
    }

    pub fn defer_panic(&self, report: String) {
        self.unhandled_panic.borrow_mut().get_or_insert(report);
    }

    /// Raises a deferred panic, unless the caller is a task or is unwinding already.
    #[track_caller]
    pub fn raise_deferred_panic(&self) {
        if self.unhandled_panic.borrow().is_some()
            && !std::thread::panicking()
            && !self.is_in_step()
            && let Some(report) = self.unhandled_panic.take()
        {
            panic!("{report}");
        }
    }

    fn is_in_step(&self) -> bool {
        self.actors.borrow().iter().any(|(_, actor)| actor.is_in_step())
    }

    /// Must be called when the `Simulation` is dropped. The scheduler stays alive until its last actor is done.
    pub(super) fn detach_owner(&self) {
        self.has_owner.set(false);
        self.unregister_if_unused();
    }

    fn unregister_if_unused(&self) {
        if !self.has_owner.get() && self.actors.borrow().is_empty() {
            let _ = SCHEDULERS.try_with(|schedulers| schedulers.borrow_mut().retain(|other| other.id != self.id));
        }
    }

    pub fn get_clock(&self) -> Clock {
        self.virtual_time.get_clock()
    }

    pub fn get_now_ns(&self) -> u64 {
        self.get_clock().now_ns()
    }

    /// SplitMix64. It is implemented here so that a seed gives the same sequence with any version of any dependency.
    pub fn generate_random_bits(&self) -> u64 {
        let mut bits = self.random_state.get().wrapping_add(0x9e37_79b9_7f4a_7c15);
        self.random_state.set(bits);
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    pub fn get_next_actor_number(&self) -> usize {
        self.next_actor_number.get()
    }

    /// Creates actors with consecutive numbers, and then runs the first step of each.
    pub fn add_actors(&self, specs: Vec<ActorSpec>) {
        let first_number = self.next_actor_number.get();
        self.next_actor_number.set(first_number + specs.len());
        let new_actors = Vec::from_iter(specs.into_iter().map(|spec| Rc::new(Actor::new(spec))));
        self.actors.borrow_mut().extend((first_number..).zip(new_actors.iter().cloned()));
        self.randomize_weights();
        for actor in &new_actors {
            self.run_actor(actor);
        }
    }

    pub fn record_submit(&self, actor_number: usize) {
        let actors = self.actors.borrow();
        let Ok(index) = actors.binary_search_by_key(&actor_number, |&(number, _)| number) else { return };
        let (_, actor) = &actors[index];
        actor.wake();
        if self.seed.is_none() {
            // Tasks that another thread submitted have had no entry in `submit_queue`.
            let unrecorded_count = actor.finished_count.get().saturating_sub(actor.submitted_count.get());
            actor.dequeued_count.update(|count| count + unrecorded_count);
            actor.submitted_count.update(|count| count + unrecorded_count + 1);
            self.submit_queue.borrow_mut().push_back(Rc::clone(actor));
        }
    }

    /// Must be called before a series of steps. Since the previous series, the caller may have made a change that only
    /// an actor's periodic work would detect.
    pub fn begin_drive(&self) {
        Self::enter(self.id);
        self.drive_count.update(|count| count + 1);
        self.steps_without_progress.set(0);
        self.remaining_idle_polls.set(MAX_IDLE_POLLS);
    }

    /// Runs one step of one actor, from `preferred_workers` if possible. Returns false if no actor has work.
    pub fn step(&self, preferred_workers: &[WorkerId]) -> bool {
        // On threads, such actors poll each millisecond, however busy the others are.
        let step_count = self.step_count.get();
        // The first condition saves most steps a division.
        if step_count.is_multiple_of(FAIRNESS_INTERVAL_STEPS)
            && (step_count / FAIRNESS_INTERVAL_STEPS).is_multiple_of(self.count_actors().max(1) as u64)
        {
            self.wake_actors(Actor::has_periodic_work);
        }
        loop {
            if let Some(actor) = self.choose_actor(preferred_workers) {
                self.run_actor(&actor);
                return true;
            }
            if self.remaining_idle_polls.get() == 0 {
                return false;
            }
            self.remaining_idle_polls.update(|count| count - 1);
            if !self.wake_actors(Actor::has_periodic_work) {
                return false;
            }
        }
    }

    /// Returns whether the actors have made no progress for many steps, in which they were only woken by each other or
    /// by the driving call.
    pub fn is_livelocked(&self) -> bool {
        self.steps_without_progress.get() > LIVELOCK_STEPS
    }

    /// Runs a step for a caller that may be in a retry loop. If `is_task`, it does so only after many calls, because
    /// the actor that it runs cannot wait for that task.
    pub fn yield_step(&self, is_task: bool) {
        let yield_count = self.yield_count.get() + 1;
        self.yield_count.set(yield_count);
        if !is_task || yield_count.is_multiple_of(YIELDS_PER_STEP) {
            self.remaining_idle_polls.set(MAX_IDLE_POLLS);
            self.step(&[]);
        }
    }

    /// Returns the actors that satisfy `predicate`, which gets each actor and its number.
    fn collect_actors(&self, predicate: impl Fn(usize, &Actor) -> bool) -> Vec<Rc<Actor>> {
        let actors = self.actors.borrow();
        actors.iter().filter(|(number, actor)| predicate(*number, actor)).map(|(_, actor)| Rc::clone(actor)).collect()
    }

    /// Suspends every worker that is not in `members`, until the result is dropped.
    pub fn suspend_all_except(&self, members: &[WorkerId]) -> SuspensionGuard {
        let actors = self.collect_actors(|_, actor| actor.worker_id.is_some_and(|id| !members.contains(&id)));
        for actor in &actors {
            actor.suspension_count.update(|count| count + 1);
        }
        SuspensionGuard(actors)
    }

    /// Runs one step of a suspended actor, from `list_preferred_workers()` if possible. Returns false if no suspended
    /// actor has work.
    pub fn step_suspended(&self, list_preferred_workers: impl Fn() -> Vec<WorkerId>) -> bool {
        let candidates = self.collect_actors(|_, actor| actor.is_suspended() && actor.has_work(self.get_now_ns()));
        let is_preferred =
            |actor: &&Rc<Actor>| actor.worker_id.is_some_and(|id| list_preferred_workers().contains(&id));
        let Some(actor) = candidates.iter().find(is_preferred).or(candidates.first()) else { return false };
        self.run_actor(actor);
        true
    }

    /// Runs the last step of the remaining actors of a terminated executor, because no later call might drive them.
    pub fn finish_actors(&self, actor_numbers: Range<usize>) {
        let actors = self.collect_actors(|number, actor| actor_numbers.contains(&number) && !actor.is_in_step());
        for actor in &actors {
            self.run_actor(actor);
        }
    }

    pub fn wake_all(&self) {
        self.wake_actors(|_| true);
    }

    /// Wakes the actors that satisfy `predicate`, and returns whether there were any.
    fn wake_actors(&self, predicate: impl Fn(&Actor) -> bool) -> bool {
        let mut has_match = false;
        for (_, actor) in self.actors.borrow().iter() {
            if predicate(actor) {
                actor.wake();
                has_match = true;
            }
        }
        has_match
    }

    pub fn count_actors(&self) -> usize {
        self.actors.borrow().len()
    }

    fn choose_actor(&self, preferred_workers: &[WorkerId]) -> Option<Rc<Actor>> {
        let actors = self.actors.borrow();
        let now_ns = self.get_now_ns();
        let step_number = self.step_count.get();
        self.step_count.set(step_number + 1);
        let iter_runnable = || actors.iter().map(|(_, actor)| actor).filter(|actor| actor.is_runnable(now_ns));

        if self.steps_without_progress.get() >= FAIRNESS_INTERVAL_STEPS {
            // The usual choice may be an actor that is repeatedly woken but makes no progress, so use round-robin.
            let index = step_number.checked_rem(iter_runnable().count() as u64)?;
            return iter_runnable().nth(index as usize).cloned();
        }
        let is_preferred = |actor: &&Rc<Actor>| actor.worker_id.is_some_and(|id| preferred_workers.contains(&id));
        if !preferred_workers.is_empty()
            && let Some(actor) = iter_runnable().find(is_preferred)
        {
            return Some(Rc::clone(actor));
        }
        if self.seed.is_some() {
            return self.choose_by_weight(iter_runnable());
        }
        if step_number.is_multiple_of(FAIRNESS_INTERVAL_STEPS) {
            let index = (step_number / FAIRNESS_INTERVAL_STEPS) as usize % actors.len().max(1);
            if let Some((_, actor)) = actors.get(index)
                && actor.is_runnable(now_ns)
                && actor.finished_count.get() >= actor.submitted_count.get()
            {
                return Some(Rc::clone(actor));
            }
        }
        self.choose_in_submission_order(now_ns).or_else(|| iter_runnable().next().cloned())
    }

    /// Chooses one of `candidates` at random. It consumes a random number even if there is no candidate.
    fn choose_by_weight<'a>(&self, candidates: impl Iterator<Item = &'a Rc<Actor>> + Clone) -> Option<Rc<Actor>> {
        let random_bits = self.generate_random_bits();
        let total_weight: u64 = candidates.clone().map(|actor| actor.weight.get()).sum();
        let mut remaining_weight = random_bits.checked_rem(total_weight)?;
        for actor in candidates {
            if remaining_weight < actor.weight.get() {
                return Some(Rc::clone(actor));
            }
            remaining_weight -= actor.weight.get();
        }
        None
    }

    /// Discards the leading entries of `submit_queue` whose task has finished or whose actor cannot run. Returns the
    /// actor of the first remaining entry.
    fn choose_in_submission_order(&self, now_ns: u64) -> Option<Rc<Actor>> {
        let mut queue = self.submit_queue.borrow_mut();
        loop {
            let actor = queue.front()?;
            if actor.finished_count.get() <= actor.dequeued_count.get() && actor.is_runnable(now_ns) {
                return Some(Rc::clone(actor));
            }
            actor.dequeued_count.update(|count| count + 1);
            queue.pop_front();
        }
    }

    fn randomize_weights(&self) {
        if self.seed.is_some() {
            for (_, actor) in self.actors.borrow().iter() {
                actor.weight.set(1 << (2 * (self.generate_random_bits() % 6)));
            }
        }
    }

    /// With a seed, it also randomizes the weights occasionally.
    fn choose_step_parameters(&self) -> StepParameters {
        let mut parameters =
            StepParameters { max_task_count: 1, lane_offset: None, drive_count: self.drive_count.get() };
        if self.seed.is_some() {
            let random_bits = self.generate_random_bits();
            parameters.lane_offset = Some((random_bits >> 40) as usize);
            // A waiting task must continue as soon as it can, because the actor's next task might wait for it.
            if !self.is_in_step() {
                parameters.max_task_count = SLICE_TASK_COUNTS[random_bits as usize % SLICE_TASK_COUNTS.len()];
            }
            // The probability decreases as the simulation progresses, to suit both short and long programs.
            if (random_bits >> 8).is_multiple_of(8 + self.progress_count.get().isqrt() * 4) {
                self.randomize_weights();
            }
        }
        parameters
    }

    /// Runs one step of `actor`.
    fn run_actor(&self, actor: &Rc<Actor>) {
        let parameters = self.choose_step_parameters();
        self.yield_count.set(0);
        match actor.step(parameters) {
            StepOutcome::Again | StepOutcome::Idle { .. } => {
                self.steps_without_progress.update(|count| count + 1);
                return;
            }
            StepOutcome::Worked { keyed_count } => actor.finished_count.set(keyed_count),
            StepOutcome::Done => {
                self.actors.borrow_mut().retain(|(_, other)| !Rc::ptr_eq(other, actor));
                self.unregister_if_unused();
            }
        }
        self.progress_count.update(|count| count + 1);
        self.steps_without_progress.set(0);
        self.remaining_idle_polls.set(MAX_IDLE_POLLS);
    }

    /// Advances the clock of an idle simulation to the next timer, but not past `end_ns`. Returns whether it reached a
    /// timer.
    pub fn advance_time(&self, end_ns: u64) -> bool {
        let end_ns = end_ns.min(MAX_TIME_NS);
        let earliest_wake_time = self.actors.borrow().iter().filter_map(|(_, actor)| actor.get_wake_time()).min();
        let timer_deadline = earliest_wake_time.filter(|&deadline| deadline <= end_ns);
        // The schedule at an instant must not depend on the number of steps before that instant.
        self.step_count.set(1);
        self.steps_without_progress.set(0);
        self.virtual_time.set(timer_deadline.unwrap_or(end_ns).max(self.get_now_ns()));
        timer_deadline.is_some()
    }
}
