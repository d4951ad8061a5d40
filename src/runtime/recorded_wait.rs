//! The flight recorder's entry for a blocking wait on a worker.

use std::rc::Rc;

use super::{WorkerContext, get_current_worker};
use crate::metrics::{Activity, Span};
use crate::os::Ticks;
use crate::task::TaskName;
use crate::warm_up::is_warming_up;

const WAIT_NAME: &TaskName = &TaskName::new("waiting for a reply, a flush or capacity");

/// Records a worker's wait when it is dropped.
pub(crate) struct RecordedWait {
    context: Rc<WorkerContext>,
    started_at: Ticks,
}

impl RecordedWait {
    /// Returns `None` unless the calling thread is a worker of an executor with a flight recorder.
    pub fn begin() -> Option<Self> {
        let context = get_current_worker().filter(|context| context.core.trigger.is_some() && !is_warming_up())?;
        let started_at = context.core.clock.now();
        Some(Self { context, started_at })
    }
}

impl Drop for RecordedWait {
    fn drop(&mut self) {
        let clock = self.context.core.clock;
        let span = Span::between(self.started_at, clock.now());
        self.context.get_worker().make_meter(clock).record_span(Activity::Wait, span, WAIT_NAME);
    }
}
