//! A stripe's timers, delayed tasks and sources. Only the thread that has its state accesses them, without a lock.
//!
//! User code reaches them through a `Context`, during any task or timer. So no `RefCell` here is borrowed while user
//! code runs or is dropped. The worker caches the time of its next timer check. Setting a timer that is due before that
//! time notifies the stripe's own doorbell, which also ends the current time slice.

mod deadline_clock;
mod delayed;
#[allow(unsafe_code)]
mod lending;
mod sources;
mod wheel;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use deadline_clock::DeadlineClock;
use delayed::{DelayedTask, DelayedTasks};
pub(crate) use lending::with_borrowed_timers;
pub use sources::SourceId;
pub(crate) use sources::Sources;
use wheel::{FiringOrder, Removal, TimerKey, Wheel, WheelStep};

use crate::admission::Reservation;
use crate::os::Ticks;
use crate::os::clock::duration_to_ns;
use crate::runtime::{Core, StripeStatus, WorkerContext, WorkerStatus, get_current_worker};
use crate::sync::Signals;
use crate::task::Callback;

/// A stripe retains the memory for this many timers, and as many delayed tasks. It frees unused memory beyond that.
const RETAINED_TIMERS: usize = 16_384;

/// Identifies a timer, for [`Context::cancel`](crate::Context::cancel). Dropping it doesn't cancel the timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TimerId {
    key: TimerKey,
    owner_id: TimersId,
}

/// Distinguishes a stripe's timers and sources from those of every other stripe. It comes from a process-wide counter,
/// so `Hash` and `Debug` omit it: a simulation must not depend on what ran before it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct TimersId(u32);

impl Hash for TimersId {
    fn hash<H: Hasher>(&self, _: &mut H) {}
}

impl fmt::Debug for TimersId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("..")
    }
}

/// How a periodic timer handles the periods in which it could not fire. It is a `u64` so that a timer is copied in
/// whole words.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(crate) enum MissedPeriodPolicy {
    Skip,
    CatchUp,
}

pub(crate) struct Timer<S> {
    pub callback: Callback<S>,
    /// Zero for a one-shot timer.
    period_ns: u64,
    missed_period_policy: MissedPeriodPolicy,
}

impl<S> Timer<S> {
    #[inline(always)]
    fn new_one_shot(callback: Callback<S>) -> Self {
        Self { callback, period_ns: 0, missed_period_policy: MissedPeriodPolicy::Skip }
    }

    pub fn is_periodic(&self) -> bool {
        self.period_ns != 0
    }
}

impl<S> From<DelayedTask<S>> for Timer<S> {
    fn from(task: DelayedTask<S>) -> Self {
        Self::new_one_shot(task.callback)
    }
}

/// A timer that is due. The caller fires it, and must then pass it to [`Timers::reschedule`].
pub(crate) struct DueTimer<S> {
    pub timer: Timer<S>,
    pub deadline: u64,
    key: TimerKey,
}

/// The progress that [`Timers::take_due_timer`] has made.
pub(crate) enum TimerStep<S> {
    Due(DueTimer<S>),
    /// The wheel has only moved timers between its levels. The caller must call `take_due_timer` again.
    Cascaded,
}

pub(crate) struct Timers<S> {
    wheel: RefCell<Wheel<Timer<S>>>,
    delayed_tasks: RefCell<DelayedTasks<S>>,
    /// The earliest deadline of a delayed task that was still in a lane at the worker's latest check. Delayed tasks
    /// with later deadlines wait for that task.
    pub earliest_queued_deadline: Cell<u64>,
    deadline_clock: DeadlineClock,
    /// The worker checks the timers by this time, even without a notification.
    next_check_ns: Cell<u64>,
    id: TimersId,
    core: Arc<Core>,
    stripe_index: usize,
    pub sources: Sources<S>,
}

impl<S: 'static> Timers<S> {
    pub fn new(context: &WorkerContext) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        // Relaxed: the id only has to differ from those of the other live stripes.
        let id = TimersId(NEXT_ID.fetch_add(1, Relaxed));
        Self {
            wheel: RefCell::new(Wheel::new()),
            delayed_tasks: RefCell::new(DelayedTasks::new()),
            earliest_queued_deadline: Cell::new(u64::MAX),
            deadline_clock: DeadlineClock::new(context.core.clock),
            next_check_ns: Cell::new(u64::MAX),
            id,
            core: Arc::clone(&context.core),
            stripe_index: context.index,
            sources: Sources::new(id, Arc::clone(&context.get_worker().doorbell)),
        }
    }

    /// Returns the timers of the stripe that `context` belongs to.
    pub fn get_or_create(context: &WorkerContext) -> Rc<Self> {
        let create_timers = || -> Rc<dyn Any> { Rc::new(Self::new(context)) };
        let timers = Rc::clone(context.stripe_locals.timers.borrow_mut().get_or_insert_with(create_timers));
        timers.downcast().expect("`S` is the type of the stripe's state")
    }

    /// Returns the timers of the calling thread's stripe.
    pub fn current() -> Rc<Self> {
        Self::get_or_create(&get_current_worker().expect("`Timers::current` is called on a stripe's thread"))
    }

    #[inline(always)]
    pub fn get_stripe(&self) -> &StripeStatus {
        &self.core.stripes[self.stripe_index]
    }

    /// Counts all the stripe's timers and delayed tasks as dropped, and releases the memory that they had reserved.
    pub fn count_all_as_dropped(&self) {
        self.get_worker().counters.drop_pending_timers();
        self.get_stripe().release_delayed_bytes(self.get_stripe().delayed_bytes_held.get());
    }

    #[inline(always)]
    pub fn get_worker(&self) -> &WorkerStatus {
        &self.core.workers[self.stripe_index]
    }

    #[inline(always)]
    pub fn compute_deadline(&self, delay: Duration) -> u64 {
        self.deadline_clock.get_upper_bound_ns().saturating_add(duration_to_ns(delay))
    }

    #[inline(always)]
    pub fn set_one_shot_timer<F: FnOnce(&mut S) + 'static>(&self, deadline: u64, task: F) -> TimerId {
        let callback = Callback::new::<F, _>(Self::wrap_fn_once(task));
        self.insert_timer(deadline, Timer::new_one_shot(callback))
    }

    /// Returns an `FnMut` that runs `task` at its first call, and does nothing afterwards.
    #[inline(always)]
    fn wrap_fn_once(task: impl FnOnce(&mut S) + 'static) -> impl FnMut(&mut S) + 'static {
        let mut task = Some(task);
        move |state| {
            if let Some(task) = task.take() {
                task(state);
            }
        }
    }

    /// Returns the bytes that a delayed task of type `F` occupies until it fires.
    pub const fn get_delayed_task_bytes<F>() -> usize {
        size_of::<DelayedTask<S>>() + Callback::<S>::get_boxed_bytes::<Option<F>>()
    }

    pub fn add_delayed_task<F: FnOnce(&mut S) + 'static>(&self, deadline: u64, task: F, reservation: Reservation) {
        let callback = Callback::new::<F, _>(Self::wrap_fn_once(task));
        let order = self.wheel.borrow_mut().allocate_firing_order(deadline);
        let reserved_bytes = reservation.into_bytes();
        self.get_stripe().delayed_bytes_held.add(reserved_bytes as u64);
        self.delayed_tasks.borrow_mut().push(DelayedTask { order, callback, reserved_bytes });
        self.record_new_timer(deadline);
    }

    /// Counts the delayed tasks that have ever left the lanes.
    pub fn count_arrived_delayed_tasks(&self) -> u64 {
        self.delayed_tasks.borrow().pushed_count
    }

    /// Returns whether some delayed task has reserved memory, and has not left its lane yet.
    pub fn has_queued_delayed_tasks(&self) -> bool {
        self.get_stripe().delayed_budget.get_used_bytes() as u64 > self.get_stripe().delayed_bytes_held.get()
    }

    pub fn set_periodic_timer<F: FnMut(&mut S) + 'static>(
        &self,
        period: Duration,
        policy: MissedPeriodPolicy,
        task: F,
    ) -> TimerId {
        assert!(!period.is_zero(), "a timer's `period` must not be zero");
        let deadline = self.compute_deadline(period);
        let callback = Callback::new::<F, _>(task);
        self.insert_timer(deadline, Timer { callback, period_ns: duration_to_ns(period), missed_period_policy: policy })
    }

    #[inline(always)]
    fn insert_timer(&self, deadline: u64, timer: Timer<S>) -> TimerId {
        let mut wheel = self.wheel.borrow_mut();
        let needs_drop = timer.callback.needs_drop();
        wheel.advance_base(|| self.deadline_clock.get_upper_bound_ns());
        let (key, due_at) = wheel.insert(deadline, timer, needs_drop);
        self.record_new_timer(due_at);
        TimerId { key, owner_id: self.id }
    }

    #[inline(always)]
    fn record_new_timer(&self, due_at: u64) {
        self.get_worker().counters.timers_pending.increment();
        if due_at < self.next_check_ns.get() {
            self.notify_worker();
        }
    }

    #[cold]
    fn notify_worker(&self) {
        let worker = self.get_worker();
        self.next_check_ns.set(0);
        self.get_stripe().set_has_internal_tasks();
        // The histogram is allocated now, so that firing the first timer allocates nothing.
        if let Some(histograms) = worker.histograms.get() {
            histograms.lateness.get_or_allocate(worker.placement.node);
        }
        worker.doorbell.notify(Signals::TIMERS);
    }

    /// Returns whether `timer` was pending on this stripe.
    #[inline(always)]
    pub fn cancel(&self, timer: TimerId) -> bool {
        timer.owner_id == self.id && self.remove_timer(timer.key)
    }

    /// Returns whether the timer was pending.
    #[inline(always)]
    fn remove_timer(&self, key: TimerKey) -> bool {
        // The timer's destructor is user code. It runs when this function returns, after the borrow has ended.
        let Removal::Removed(_timer) = self.wheel.borrow_mut().remove(key) else { return false };
        self.get_worker().counters.timers_pending.decrement();
        true
    }

    /// Returns when the worker must call this again, or `None` if a timer is due. Until then, the worker is notified
    /// only of timers that are due earlier.
    pub fn compute_next_check_time(&self) -> Option<Ticks> {
        let Some(deadline) = self.get_next_deadline() else {
            self.next_check_ns.set(u64::MAX);
            return Some(Ticks::MAX);
        };
        let check_time = self.deadline_clock.compute_check_time(deadline);
        self.next_check_ns.set(if check_time.is_some() { deadline } else { 0 });
        check_time
    }

    pub fn get_next_deadline(&self) -> Option<u64> {
        let wheel_deadline = self.get_next_wheel_deadline();
        let delayed_deadline = self.peek_delayed_order().map(|order| order.deadline);
        wheel_deadline.into_iter().chain(delayed_deadline).min()
    }

    /// As [`Self::get_next_deadline`], without the delayed tasks.
    pub fn get_next_wheel_deadline(&self) -> Option<u64> {
        self.wheel.borrow_mut().get_next_due_time()
    }

    /// Returns the sort key of the first delayed task, unless an earlier one is still in a lane.
    fn peek_delayed_order(&self) -> Option<FiringOrder> {
        self.delayed_tasks.borrow().peek_order().filter(|order| order.deadline <= self.earliest_queued_deadline.get())
    }

    /// Takes the first timer or delayed task that is due at `now_ns`, but no timer of the wheel whose deadline is after
    /// `max_wheel_deadline`. Returns `None` if there is nothing to do.
    #[inline(always)]
    pub fn take_due_timer(&self, now_ns: u64, max_wheel_deadline: u64) -> Option<TimerStep<S>> {
        let delayed_order = self.peek_delayed_order().filter(|order| order.deadline <= now_ns);
        let end = delayed_order.unwrap_or(FiringOrder::make_upper_bound(now_ns.min(max_wheel_deadline)));
        let Some(step) = self.wheel.borrow_mut().take_due_timer(end) else {
            return if delayed_order.is_some() { self.pop_delayed_task().map(TimerStep::Due) } else { None };
        };
        let WheelStep::Due { key, deadline, value: timer } = step else { return Some(TimerStep::Cascaded) };
        if !timer.is_periodic() {
            self.remove_timer(key);
        }
        Some(TimerStep::Due(DueTimer { timer, deadline, key }))
    }

    fn pop_delayed_task(&self) -> Option<DueTimer<S>> {
        let task = self.delayed_tasks.borrow_mut().pop()?;
        self.get_stripe().release_delayed_bytes(task.reserved_bytes as u64);
        self.get_worker().counters.timers_pending.decrement();
        Some(DueTimer { deadline: task.order.deadline, timer: Timer::from(task), key: TimerKey::NONE })
    }

    /// Reinserts a periodic timer. If its next deadline is after `last_deadline`, it stays pending but never fires.
    /// Returns the timer if it has cancelled itself, for the caller to drop.
    #[inline(always)]
    pub fn reschedule(
        &self,
        DueTimer { timer, deadline, key }: DueTimer<S>,
        now_ns: u64,
        last_deadline: u64,
    ) -> Option<Timer<S>> {
        // A one-shot timer returns here, because its period is zero.
        let missed_count = now_ns.saturating_sub(deadline).checked_div(timer.period_ns)?;
        let period_count = if timer.missed_period_policy == MissedPeriodPolicy::Skip { missed_count + 1 } else { 1 };
        let next_deadline = deadline.saturating_add(timer.period_ns.saturating_mul(period_count));
        let next_deadline = if next_deadline > last_deadline { u64::MAX } else { next_deadline };
        self.wheel.borrow_mut().reinsert(key, next_deadline, timer).err()
    }

    /// Frees a small part of the memory that is left from an earlier peak of timers. Returns whether there was any.
    pub fn release_memory(&self) -> bool {
        self.wheel.borrow_mut().release_memory()
    }

    /// Removes and returns all timers and delayed tasks, and counts them as dropped.
    pub fn take_timers(&self) -> Vec<Timer<S>> {
        self.count_all_as_dropped();
        let delayed_tasks = self.delayed_tasks.borrow_mut().take_all();
        self.wheel.borrow_mut().take_all().chain(delayed_tasks.into_iter().map(Timer::from)).collect()
    }
}
