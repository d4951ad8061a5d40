//! The sequence of a worker's activities, and the cause of each task's wait that is derived from it.
//!
//! The list of slowest tasks and the flight recorder consume the same spans. A slow task is explained when it ends. A
//! recording is explained later, by replaying it through another [`WaitExplainer`].

use crossbeam_utils::atomic::AtomicCell;

use super::slowest::{Explanation, SlowestTasks};
use crate::os::{Ticks, TicksCell};
use crate::task::TaskName;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Activity {
    /// An interval that has no timed work, or that was not recorded.
    #[default]
    Gap,
    Task,
    /// A hook, a timer or a poll of a source.
    Hook,
    Park,
    /// A blocking wait for a reply, a flush or queue capacity, nested in a task or a hook.
    #[cfg(feature = "recorder")]
    Wait,
}

/// The timestamps of one activity. Except for a task, `submitted_at` equals `started_at`.
#[derive(Clone, Copy)]
pub(crate) struct Span {
    pub submitted_at: Ticks,
    pub started_at: Ticks,
    pub ended_at: Ticks,
}

impl Span {
    pub fn between(started_at: Ticks, ended_at: Ticks) -> Self {
        Self { submitted_at: started_at, started_at, ended_at }
    }

    #[inline(always)]
    pub fn compute_latency(self) -> Ticks {
        self.ended_at.saturating_sub(self.submitted_at)
    }
}

/// Tracks the longest span during which the next tasks may have waited. Only one thread accesses it.
///
/// The first four fields describe that span.
#[derive(Default)]
pub(crate) struct WaitExplainer {
    activity: AtomicCell<Activity>,
    name: AtomicCell<Option<&'static TaskName>>,
    started_at: TicksCell,
    ended_at: TicksCell,
    /// The end time of the most recent span.
    previous_ended_at: TicksCell,
    /// The submit time of the most recent task. Earlier time is ignored, because later tasks were submitted after it.
    last_submitted_at: TicksCell,
}

impl WaitExplainer {
    /// Processes the worker's next span. If it is a task and `needs_explanation` is true, returns its explanation and
    /// the name of the longest span during its wait.
    #[inline(always)]
    pub fn process_span(
        &self,
        activity: Activity,
        span: Span,
        name: &'static TaskName,
        needs_explanation: bool,
    ) -> Option<(Explanation, Option<&'static TaskName>)> {
        match activity {
            Activity::Task => self.last_submitted_at.set(span.submitted_at),
            #[cfg(feature = "recorder")]
            Activity::Wait => return None,
            _ => {}
        }
        self.update_longest_span(Activity::Gap, self.previous_ended_at.get(), span.started_at, name);
        let explanation =
            (needs_explanation && activity == Activity::Task).then(|| (self.explain_task(span), self.name.load()));
        if activity != Activity::Task
            && (activity == Activity::Park || matches!(self.activity.load(), Activity::Gap | Activity::Park))
        {
            // Discard the longest span: a task that this span delays may have been submitted after that one ended.
            self.ended_at.set(Ticks::ZERO);
        }
        self.update_longest_span(activity, span.started_at, span.ended_at, name);
        self.previous_ended_at.set(span.ended_at);
        explanation
    }

    #[inline(always)]
    fn update_longest_span(&self, activity: Activity, started_at: Ticks, ended_at: Ticks, name: &'static TaskName) {
        let compute_length = |start: Ticks, end: Ticks| end.saturating_sub(start.max(self.last_submitted_at.get()));
        if compute_length(started_at, ended_at) >= compute_length(self.started_at.get(), self.ended_at.get()) {
            self.activity.store(activity);
            self.name.store(Some(name));
            self.started_at.set(started_at);
            self.ended_at.set(ended_at);
        }
    }

    fn explain_task(&self, Span { submitted_at, started_at, ended_at }: Span) -> Explanation {
        let wait_time = started_at.saturating_sub(submitted_at);
        if ended_at.saturating_sub(started_at) >= wait_time {
            return Explanation::LongItself;
        }
        let longest_overlap = self.ended_at.get().saturating_sub(self.started_at.get().max(submitted_at));
        if longest_overlap * 2 < wait_time {
            return Explanation::BehindBacklog;
        }
        let name = self.name.load().map_or("", TaskName::as_str);
        match self.activity.load() {
            Activity::Task => Explanation::BehindLongTask(name),
            Activity::Hook => Explanation::BehindHook(name),
            Activity::Park => Explanation::WokenFromParking,
            _ => Explanation::InTransit,
        }
    }
}

/// The consumers of one worker's spans.
#[repr(align(128))]
pub(crate) struct History {
    explainer: WaitExplainer,
    pub slowest: Option<SlowestTasks>,
    #[cfg(feature = "recorder")]
    pub recorder: Option<super::recorder::Recorder>,
}

impl History {
    pub fn new(slowest_task_count: usize) -> Self {
        Self {
            explainer: WaitExplainer::default(),
            slowest: (slowest_task_count > 0).then(|| SlowestTasks::new(slowest_task_count)),
            #[cfg(feature = "recorder")]
            recorder: None,
        }
    }

    #[inline(always)]
    pub fn record_span(&self, activity: Activity, span: Span, name: &'static TaskName) {
        #[cfg(feature = "recorder")]
        if let Some(recorder) = &self.recorder {
            recorder.record_span(activity, span, name);
        }
        if let Some(slowest) = &self.slowest {
            self.update_slowest_tasks(slowest, activity, span, name);
        }
    }

    #[inline(never)]
    fn update_slowest_tasks(&self, slowest: &SlowestTasks, activity: Activity, span: Span, name: &'static TaskName) {
        let needs_explanation = slowest.is_above_threshold(span);
        if let Some((explanation, _)) = self.explainer.process_span(activity, span, name, needs_explanation) {
            slowest.insert_task(span, name, explanation);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn explanation_names_the_activity_that_dominates_the_latency() {
        const SHORT_NAME: &TaskName = &TaskName::new("short");
        const LONG_NAME: &TaskName = &TaskName::new("long");
        let explainer = WaitExplainer::default();
        let needs_explanation = true;
        let explain_task = |submit, start, end, name| {
            let span = Span { submitted_at: Ticks(submit), started_at: Ticks(start), ended_at: Ticks(end) };
            let (explanation, _) = explainer.process_span(Activity::Task, span, name, needs_explanation).unwrap();
            explanation
        };
        let add_span = |activity, start, end, name| {
            explainer.process_span(activity, Span::between(Ticks(start), Ticks(end)), name, needs_explanation);
        };
        assert_eq!(explain_task(100, 110, 1000, LONG_NAME), Explanation::LongItself);
        assert_eq!(explain_task(200, 1000, 1010, SHORT_NAME), Explanation::BehindLongTask("long"));
        assert_eq!(explain_task(300, 1010, 1020, SHORT_NAME), Explanation::BehindLongTask("long"));
        assert_eq!(explain_task(995, 1020, 1030, SHORT_NAME), Explanation::BehindBacklog);
        assert_eq!(explain_task(2000, 2500, 2510, SHORT_NAME), Explanation::InTransit);
        add_span(Activity::Park, 2600, 3400, SHORT_NAME);
        assert_eq!(explain_task(3000, 3500, 3510, SHORT_NAME), Explanation::WokenFromParking);
        // A long idle interval, then a long hook, then a short hook.
        add_span(Activity::Hook, 50_000, 52_000, LONG_NAME);
        add_span(Activity::Hook, 52_001, 52_005, SHORT_NAME);
        assert_eq!(explain_task(50_500, 52_010, 52_020, SHORT_NAME), Explanation::BehindHook("long"));
    }
}
