//! An actor: the replacement for a thread in a simulation.
//!
//! An actor's body is a future only because a stripe borrows from data that its thread owns, and a future can hold both
//! between steps. It yields after each step, and its waker is never used.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use crate::worker_id::WorkerId;

/// The scheduler's choices for one step.
#[derive(Clone, Copy, Default)]
pub(crate) struct StepParameters {
    /// The maximum number of tasks in a time slice.
    pub max_task_count: u64,
    /// Selects the lane at which a round-robin over the lanes starts.
    pub lane_offset: Option<usize>,
    /// The number of times that the simulation has been driven.
    pub drive_count: u64,
}

#[derive(Clone, Copy, Default)]
pub(crate) enum StepOutcome {
    /// The actor has finished a task, a timer or a poll of a source.
    Worked {
        /// The total number of keyed tasks that the actor has finished.
        keyed_count: u64,
    },
    #[default]
    Again,
    /// The actor has no work before a signal, or before the time `until`.
    Idle {
        until: Option<u64>,
        /// On a real thread, the actor would poll again soon even without a signal.
        has_periodic_work: bool,
    },
    Done,
}

/// Passes the parameters of a step from the scheduler to an actor's body, and the outcome back.
#[derive(Default)]
pub(crate) struct StepChannel {
    parameters: Cell<StepParameters>,
    outcome: Cell<StepOutcome>,
}

impl StepChannel {
    /// Ends the first step, which only starts the actor. Then calls `step` each time that the scheduler runs the actor,
    /// until it returns `Done`.
    pub async fn run_steps(&self, mut step: impl FnMut(StepParameters) -> StepOutcome) {
        let mut has_started = false;
        let poll = |_: &mut Context<'_>| {
            if has_started {
                self.outcome.set(step(self.parameters.get()));
            }
            has_started = true;
            if matches!(self.outcome.get(), StepOutcome::Done) { Poll::Ready(()) } else { Poll::Pending }
        };
        std::future::poll_fn(poll).await;
    }

    /// Keeps the actor idle until a step finds that `condition` holds.
    pub async fn idle_until(&self, condition: impl Fn() -> bool) {
        let poll = |_: &mut Context<'_>| {
            if condition() {
                return Poll::Ready(());
            }
            self.outcome.set(StepOutcome::Idle { until: None, has_periodic_work: false });
            Poll::Pending
        };
        std::future::poll_fn(poll).await;
    }
}

pub(crate) struct ActorSpec {
    pub worker_id: Option<WorkerId>,
    pub channel: Rc<StepChannel>,
    pub body: Pin<Box<dyn Future<Output = ()>>>,
    pub is_signalled: Box<dyn Fn() -> bool>,
    /// Makes the actor end within a finite number of steps, without running a task.
    pub abort: Rc<dyn Fn()>,
}

pub(super) struct Actor {
    /// `None` for a supervisor.
    pub worker_id: Option<WorkerId>,
    channel: Rc<StepChannel>,
    /// It is borrowed during a step, in which a waiting task drives the other actors.
    body: RefCell<Option<Pin<Box<dyn Future<Output = ()>>>>>,
    is_signalled: Box<dyn Fn() -> bool>,
    pub abort: Rc<dyn Fn()>,
    /// The number of keyed tasks that have been submitted to the actor.
    pub submitted_count: Cell<u64>,
    /// The number of those whose entry has left the scheduler's `submit_queue`.
    pub dequeued_count: Cell<u64>,
    /// The number of those that have finished.
    pub finished_count: Cell<u64>,
    /// The relative probability that a seeded scheduler chooses the actor.
    pub weight: Cell<u64>,
    /// The number of quiesces in progress whose group excludes the actor.
    pub suspension_count: Cell<u32>,
}

impl Actor {
    pub fn new(spec: ActorSpec) -> Self {
        Self {
            worker_id: spec.worker_id,
            channel: spec.channel,
            body: RefCell::new(Some(spec.body)),
            is_signalled: spec.is_signalled,
            abort: spec.abort,
            submitted_count: Cell::new(0),
            dequeued_count: Cell::new(0),
            finished_count: Cell::new(0),
            weight: Cell::new(1),
            suspension_count: Cell::new(0),
        }
    }

    /// Returns the outcome of the latest step.
    pub fn get_outcome(&self) -> StepOutcome {
        self.channel.outcome.get()
    }

    pub fn has_periodic_work(&self) -> bool {
        matches!(self.get_outcome(), StepOutcome::Idle { has_periodic_work: true, .. })
    }

    pub fn is_in_step(&self) -> bool {
        self.body.try_borrow().is_err()
    }

    pub fn is_suspended(&self) -> bool {
        self.suspension_count.get() > 0
    }

    pub fn wake(&self) {
        if matches!(self.get_outcome(), StepOutcome::Idle { .. }) {
            self.channel.outcome.set(StepOutcome::Again);
        }
    }

    pub fn is_runnable(&self, now_ns: u64) -> bool {
        !self.is_suspended() && self.has_work(now_ns)
    }

    pub fn has_work(&self, now_ns: u64) -> bool {
        if self.is_in_step() {
            return false;
        }
        match self.get_outcome() {
            StepOutcome::Worked { .. } | StepOutcome::Again => true,
            StepOutcome::Idle { until, .. } => until.is_some_and(|until| until <= now_ns) || (self.is_signalled)(),
            StepOutcome::Done => false,
        }
    }

    /// Returns the time at which a timer makes the actor runnable, if it is idle and could then run.
    pub fn get_wake_time(&self) -> Option<u64> {
        match self.get_outcome() {
            StepOutcome::Idle { until, .. } if !self.is_in_step() && !self.is_suspended() => until,
            _ => None,
        }
    }

    pub fn step(&self, parameters: StepParameters) -> StepOutcome {
        self.channel.parameters.set(parameters);
        let mut body = self.body.borrow_mut();
        let is_done = match &mut *body {
            Some(future) => future.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready(),
            None => true,
        };
        if is_done {
            *body = None;
            self.channel.outcome.set(StepOutcome::Done);
        }
        self.get_outcome()
    }
}
