//! The supervisor thread, which performs every action on the workers from outside.
//!
//! It replaces threads that die, starts helpers under a backlog, tells a worker when it must not spin during a feed,
//! and closes the lanes when a shutdown has become quiescent.

mod contention;
mod threads;

use std::time::Duration;

use contention::CpuContention;
pub(crate) use threads::{Launcher, WorkerThreads};

use crate::runtime::Core;

const IDLE_PERIOD: Duration = Duration::from_millis(100);
/// The period while a thread is waiting to be started, or while a backlog may need a helper.
const BUSY_PERIOD: Duration = Duration::from_millis(1);

/// Runs the supervisor's loop until the executor has terminated, and then joins the workers.
pub(crate) fn run_supervisor(core: &Core, mut threads: WorkerThreads) {
    let mut contention = CpuContention::new(core);
    let mut quiescence = None;
    let waker = core.supervisor_doorbell.make_waker();
    while !core.is_terminated() {
        core.poll_shutdown(&mut quiescence, Some(&waker));
        contention.update_spin_permissions(core);
        let has_pending_work = threads.run_maintenance(core);
        let timeout = if has_pending_work { BUSY_PERIOD } else { IDLE_PERIOD };
        core.supervisor_doorbell.park(timeout, || true);
        core.supervisor_doorbell.take_signals();
    }
}
