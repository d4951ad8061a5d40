//! Decides what a stripe runs next, and for how long. It is pure: the caller passes in the ready work and the time.
//!
//! Work runs in *time slices*. A slice of keyed tasks ends once it has lasted [`SLICE_DURATION`], so it is shorter than
//! twice that duration, or is a single task. The batch-end hook follows each such slice.
//!
//! - Slices of normal tasks alternate with single unordered tasks.
//! - Urgent tasks precede both. After they have run for `SLICE_DURATION`, or [`MAX_URGENT_STREAK`] of them have run
//!   consecutively, one normal task and one unordered task run.
//! - Due timers precede all of those. After they have run for half of `SLICE_DURATION`, one other slice runs.
//! - Sources get a slice of up to half of `SLICE_DURATION` after each other slice.
//!
//! A timed task reads the clock when it ends, so its slice ends on time. Other tasks read no clock, so a slice is also
//! limited to the number of tasks that have recently fitted into `SLICE_DURATION`.

use std::time::Duration;

use crate::config::Class;
use crate::os::Ticks;
use crate::stripe::SliceBudget;

/// Twice this duration, plus the overhead of a slice, is within the documented bound of 100 µs.
pub(super) const SLICE_DURATION: Duration = Duration::from_micros(40);
pub(super) const MAX_SLICE_TASKS: u64 = 1024;
const MAX_URGENT_STREAK: u64 = 64;
/// A slice may have this many times the tasks of one that was measured to fit. A few tasks are too small a sample to
/// predict the cost of the next thousand.
const MAX_GROWTH_FACTOR: u64 = 8;

/// The kinds of work that are ready to run.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ReadyWork {
    pub urgent: bool,
    pub normal: bool,
    pub unordered: bool,
    pub timers: bool,
    /// The stripe has sources. If no other work is ready, the action is `Idle`, and the idle round polls them.
    pub sources: bool,
}

impl ReadyWork {
    /// Sources do not count, because they may have no work.
    pub fn has_task(self) -> bool {
        self.normal || self.urgent || self.unordered || self.timers
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Urgent(SliceBudget),
    Normal(SliceBudget),
    Unordered,
    Timers(SliceBudget),
    Sources(SliceBudget),
    Idle,
}

/// The state of a series of consecutive urgent slices.
#[derive(Clone, Copy)]
enum UrgentStreak {
    None,
    /// Contains the remaining budget of the series.
    Running(SliceBudget),
    /// The series has ended, and a normal task has run if one was ready.
    UnorderedDue,
}

pub(super) struct Scheduler {
    slice_duration: Ticks,
    /// The number of tasks that are likely to fit into a slice, indexed by `Class`.
    task_limits: [u64; 2],
    urgent_streak: UrgentStreak,
    /// It is also set after an idle round. A worker that was woken for an unordered task must run that task first: if
    /// it began a slow keyed task instead, no other worker would be woken for the unordered one.
    is_unordered_next: bool,
    are_sources_next: bool,
    /// The remaining budget of consecutive timers. It is reset when other work has run, or none is ready.
    timer_budget: Option<SliceBudget>,
}

impl Scheduler {
    pub fn new(slice_duration: Ticks) -> Self {
        Self {
            slice_duration,
            task_limits: [1; 2],
            urgent_streak: UrgentStreak::None,
            is_unordered_next: true,
            are_sources_next: false,
            timer_budget: None,
        }
    }

    #[inline(always)]
    pub fn choose_action(&mut self, ready: ReadyWork, now: Ticks) -> Action {
        let has_tasks = ready.urgent || ready.normal || ready.unordered;
        let internal_budget = self.make_internal_budget(now);
        if ready.timers && !self.must_timers_yield(now) {
            return Action::Timers(*self.timer_budget.get_or_insert(internal_budget));
        }
        if ready.sources && (has_tasks || ready.timers) {
            let polls_sources = self.are_sources_next;
            self.are_sources_next = !polls_sources;
            if polls_sources {
                return Action::Sources(internal_budget);
            }
        }
        if ready.timers && !has_tasks {
            self.timer_budget = Some(internal_budget);
            return Action::Timers(internal_budget);
        }
        let action = self.choose_task_action(ready, now);
        if matches!(action, Action::Unordered | Action::Idle) {
            self.timer_budget = None;
        }
        action
    }

    /// Returns the budget of a slice of timers or sources.
    #[inline(always)]
    pub fn make_internal_budget(&self, now: Ticks) -> SliceBudget {
        SliceBudget { tasks: MAX_SLICE_TASKS, deadline: now + self.slice_duration / 2 }
    }

    /// Returns whether the timers have used up their budget. A due timer must then not end the next slice early.
    #[inline(always)]
    pub fn must_timers_yield(&self, now: Ticks) -> bool {
        self.timer_budget.is_some_and(|budget| budget.tasks == 0 || now >= budget.deadline)
    }

    pub fn record_timers(&mut self, fired_count: u64) {
        if let Some(budget) = &mut self.timer_budget {
            budget.tasks = budget.tasks.saturating_sub(fired_count);
        }
    }

    /// Makes a slice of other work run before the next timer.
    pub fn exhaust_timer_budget(&mut self) {
        self.timer_budget = Some(SliceBudget { tasks: 0, deadline: Ticks::ZERO });
    }

    /// For a simulation, in which a slice takes no time.
    pub fn set_task_limit(&mut self, task_count: u64) {
        self.task_limits = [task_count; 2];
    }

    /// Chooses among urgent, normal and unordered tasks.
    #[inline(always)]
    fn choose_task_action(&mut self, ready: ReadyWork, now: Ticks) -> Action {
        if ready.urgent {
            return self.choose_action_with_urgent_tasks(ready, now);
        }
        self.urgent_streak = UrgentStreak::None;
        if ready.unordered && (self.is_unordered_next || !ready.normal) {
            self.is_unordered_next = false;
            return Action::Unordered;
        }
        self.is_unordered_next = true;
        let budget =
            SliceBudget { tasks: self.task_limits[Class::Normal as usize], deadline: now + self.slice_duration };
        if ready.normal { Action::Normal(budget) } else { Action::Idle }
    }

    /// Advances `urgent_streak` to the first state whose work is ready. An urgent task must be ready.
    fn choose_action_with_urgent_tasks(&mut self, ready: ReadyWork, now: Ticks) -> Action {
        loop {
            match self.urgent_streak {
                UrgentStreak::None => {
                    let budget = SliceBudget { tasks: MAX_URGENT_STREAK, deadline: now + self.slice_duration };
                    self.urgent_streak = UrgentStreak::Running(budget);
                }
                UrgentStreak::Running(budget) if budget.tasks > 0 && now < budget.deadline => {
                    let tasks = budget.tasks.min(self.task_limits[Class::Urgent as usize]);
                    return Action::Urgent(SliceBudget { tasks, ..budget });
                }
                UrgentStreak::Running(_) => {
                    self.urgent_streak = UrgentStreak::UnorderedDue;
                    if ready.normal {
                        return Action::Normal(SliceBudget { tasks: 1, deadline: now });
                    }
                }
                UrgentStreak::UnorderedDue => {
                    self.urgent_streak = UrgentStreak::None;
                    if ready.unordered {
                        return Action::Unordered;
                    }
                }
            }
        }
    }

    /// Records that a slice of `class` ran `task_count` tasks in at most `elapsed`, and adapts that class's task limit.
    #[inline(always)]
    pub fn record_slice(&mut self, class: Class, task_count: u64, elapsed: Ticks) {
        if let (Class::Urgent, UrgentStreak::Running(budget)) = (class, &mut self.urgent_streak) {
            budget.tasks = budget.tasks.saturating_sub(task_count);
        }
        if task_count > 0 {
            self.timer_budget = None;
        }
        let task_limit = &mut self.task_limits[class as usize];
        let grown_limit = (task_count * MAX_GROWTH_FACTOR).clamp(*task_limit, MAX_SLICE_TASKS);
        // This comparison avoids the division for most slices.
        let fits_in_slice =
            task_count == 0 || grown_limit.saturating_mul(elapsed.0) <= task_count * self.slice_duration.0;
        *task_limit = if fits_in_slice { grown_limit } else { (task_count * self.slice_duration.0 / elapsed.0).max(1) };
    }

    /// Records that a slice ended in a panic, after an unknown number of tasks. The other kinds of work run next.
    pub fn record_interruption(&mut self) {
        if let UrgentStreak::Running(budget) = &mut self.urgent_streak {
            budget.tasks = 0;
        }
        self.task_limits = [1; 2];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE_TICKS: u64 = 40_000;
    const MAX_WAIT_TICKS: u64 = 100_000;
    const ALL_TASKS: ReadyWork =
        ReadyWork { urgent: true, normal: true, unordered: true, timers: false, sources: false };

    /// The kinds of task, as indices into an array of costs.
    const URGENT: usize = 0;
    const NORMAL: usize = 1;
    const UNORDERED: usize = 2;

    /// Whether tasks read the clock, so that a slice can end at its deadline.
    #[derive(Clone, Copy, Debug)]
    enum TaskTiming {
        Timed,
        Untimed,
    }

    struct SliceRecord {
        kind: usize,
        started_at: u64,
        task_count: u64,
    }

    /// Simulates 600 slices with an endless backlog of each kind in `ready`. `costs` has the ticks that one task of
    /// each kind takes.
    fn simulate_slices(ready: ReadyWork, costs: [u64; 3], timing: TaskTiming) -> Vec<SliceRecord> {
        let mut scheduler = Scheduler::new(Ticks(SLICE_TICKS));
        let mut now = 0;
        let mut slices = Vec::new();
        for _ in 0..600 {
            let (kind, budget) = match scheduler.choose_action(ready, Ticks(now)) {
                Action::Urgent(budget) => (URGENT, budget),
                Action::Normal(budget) => (NORMAL, budget),
                Action::Unordered => (UNORDERED, SliceBudget { tasks: 1, deadline: Ticks::ZERO }),
                other => panic!("unexpected action {other:?} with a backlog"),
            };
            let tasks_until_deadline = match timing {
                TaskTiming::Timed => budget.deadline.0.saturating_sub(now).div_ceil(costs[kind]).max(1),
                TaskTiming::Untimed => u64::MAX,
            };
            let task_count = budget.tasks.min(tasks_until_deadline);
            let elapsed = task_count * costs[kind];
            match kind {
                URGENT => scheduler.record_slice(Class::Urgent, task_count, Ticks(elapsed)),
                NORMAL => scheduler.record_slice(Class::Normal, task_count, Ticks(elapsed)),
                _ => {}
            }
            slices.push(SliceRecord { kind, started_at: now, task_count });
            now += elapsed;
        }
        slices
    }

    #[test]
    fn no_kind_of_task_starves_for_any_task_costs() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let costs: [u64; 3] = std::array::from_fn(|_| (random.u64(..2_000_000) >> random.u32(..21)) + 1);
            let ready = ReadyWork { urgent: random.bool(), ..ALL_TASKS };
            let timing = if random.bool() { TaskTiming::Timed } else { TaskTiming::Untimed };
            let slices = simulate_slices(ready, costs, timing);
            let ready_kinds: &[usize] = if ready.urgent { &[URGENT, NORMAL, UNORDERED] } else { &[NORMAL, UNORDERED] };
            for &kind in ready_kinds {
                let own_slices = Vec::from_iter(slices.iter().filter(|slice| slice.kind == kind));
                let get_end_time = |slice: &SliceRecord| slice.started_at + slice.task_count * costs[kind];
                let waits = own_slices.windows(2).map(|pair| pair[1].started_at - get_end_time(pair[0]));
                let max_allowed_wait = if ready.urgent && kind != URGENT {
                    // The wait includes a streak of urgent tasks, and one task of the remaining kind.
                    let remaining_kind = if kind == NORMAL { UNORDERED } else { NORMAL };
                    costs[URGENT].max(2 * SLICE_TICKS) + costs[remaining_kind]
                } else {
                    let other_kinds = ready_kinds.iter().filter(|&&other| other != kind);
                    other_kinds.map(|&other| costs[other]).sum::<u64>().max(MAX_WAIT_TICKS)
                };
                assert!(waits.max().unwrap() <= max_allowed_wait, "kind {kind}, costs {costs:?}, {timing:?}");
            }
        }
    }

    #[test]
    fn endless_timers_sources_and_tasks_do_not_starve_each_other() {
        let mut scheduler = Scheduler::new(Ticks(SLICE_TICKS));
        let ready = ReadyWork { normal: true, timers: true, sources: true, ..ReadyWork::default() };
        let mut now = 0;
        // The end of the latest slice of normal tasks, of timers and of sources.
        let mut end_times = [0; 3];
        for _ in 0..100 {
            let (index, budget) = match scheduler.choose_action(ready, Ticks(now)) {
                Action::Normal(budget) => {
                    scheduler.record_slice(Class::Normal, 1, Ticks(SLICE_TICKS));
                    (0, budget)
                }
                Action::Timers(budget) => (1, budget),
                Action::Sources(budget) => (2, budget),
                other => panic!("unexpected action {other:?}"),
            };
            now = budget.deadline.0;
            end_times[index] = now;
            assert!(end_times.iter().all(|end_time| now - end_time <= MAX_WAIT_TICKS), "{end_times:?}");
        }
        assert!(now >= 100 * SLICE_TICKS / 2);
    }

    #[test]
    fn slices_of_short_tasks_grow_to_the_maximum() {
        let ready = ReadyWork { normal: true, ..ReadyWork::default() };
        let slices = simulate_slices(ready, [2; 3], TaskTiming::Untimed);
        let task_counts = Vec::from_iter(slices[..6].iter().map(|slice| slice.task_count));
        assert_eq!(task_counts, [1, 8, 64, 512, 1024, 1024]);
    }

    #[test]
    fn one_slow_slice_reduces_the_task_limit() {
        let mut scheduler = Scheduler { task_limits: [MAX_SLICE_TASKS; 2], ..Scheduler::new(Ticks(SLICE_TICKS)) };
        scheduler.record_slice(Class::Normal, 16, Ticks(16 * SLICE_TICKS / 5));
        let ready = ReadyWork { normal: true, ..ReadyWork::default() };
        assert_eq!(
            scheduler.choose_action(ready, Ticks(7)),
            Action::Normal(SliceBudget { tasks: 5, deadline: Ticks(7 + SLICE_TICKS) })
        );
    }

    #[test]
    fn after_64_urgent_tasks_one_normal_and_one_unordered_task_run() {
        let slices = simulate_slices(ALL_TASKS, [1; 3], TaskTiming::Timed);
        let actual = Vec::from_iter(slices[..8].iter().map(|slice| (slice.kind, slice.task_count)));
        let first_cycle = [(URGENT, 1), (URGENT, 8), (URGENT, 55), (NORMAL, 1), (UNORDERED, 1)];
        let second_cycle = [(URGENT, 64), (NORMAL, 1), (UNORDERED, 1)];
        assert_eq!(actual[..5], first_cycle);
        assert_eq!(actual[5..], second_cycle);
    }

    #[test]
    fn after_an_idle_round_an_unordered_task_runs_before_a_normal_one() {
        let mut scheduler = Scheduler::new(Ticks(SLICE_TICKS));
        let both_kinds = ReadyWork { urgent: false, ..ALL_TASKS };
        assert_eq!(scheduler.choose_action(both_kinds, Ticks::ZERO), Action::Unordered);
        assert_eq!(scheduler.choose_action(ReadyWork::default(), Ticks::ZERO), Action::Idle);
        assert_eq!(scheduler.choose_action(both_kinds, Ticks::ZERO), Action::Unordered);
        std::assert_matches!(scheduler.choose_action(both_kinds, Ticks::ZERO), Action::Normal(_));
    }
}
