//! The lifecycle of an executor: one state machine for `quiesce`, `drain`, `close` and `abort`.
//!
//! ```text
//!         quiesce
//! Open <-----------> Quiesced
//!   |                   |
//!   '--------.----------'
//!            | Group::drain         close          quiescent, or out of hops        abort
//!            '----------> Closing -------> ShuttingDown -------------------> Draining -----> Aborting
//! ```
//!
//! Apart from the end of a quiesce, the phase only advances, and it may skip phases.
//!
//! | phase | inside submits | outside submits | a stripe |
//! | --- | --- | --- | --- |
//! | `Open` | accepted | accepted | runs everything |
//! | `Quiesced` | accepted | wait, except the quiescing thread's | runs tasks, but no timer, source or idle hook |
//! | `Closing`, `ShuttingDown` | accepted | rejected | runs tasks and due timers; abandons a poisoned state |
//! | `Draining` | rejected | rejected | as before, and exits when no task is left |
//! | `Aborting` | rejected | rejected | cancels its queued tasks, and exits |
//!
//! An *inside* submit comes from a thread that is running user code of this executor, or of another in its `Group`.
//! [`Quiescence`] waits until inside submits have finished. In `Closing` the caller of `Group::drain` polls it, and in
//! `ShuttingDown` the supervisor does.
//!
//! # Why no task is lost
//!
//! The fast path of a submit does not read the phase. It increments its lane's count and then reads the lane's flags
//! (see `lane::writer`); the pool's ledger does the same for unordered tasks. A transition, in [`Core::change_phase`]:
//!
//! 1. stores the new phase;
//! 2. sets a flag on every lane and on the ledger: "check access" before `Draining`, and "closed" from then on;
//! 3. makes every thread of the process execute a fence;
//! 4. signals the workers.
//!
//! After step 3, each concurrent submit either sees the flag, and is checked or rejected, or has its count visible.
//! `Quiescence` and a draining stripe both wait for all visible counts. A stripe learns the phase from the signal of
//! step 4, and never from step 1, so it cannot exit before a count is visible.
//!
//! Transitions hold the same lock as a broadcast, so a broadcast is accepted by all stripes or by none.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::task::Waker;
use std::thread::ThreadId;

use super::{CallerThreads, Core, OnPoison, Quiescence, WorkerStatus, get_current_worker, get_current_worker_id};
use crate::admission::{PushError, Readiness};
use crate::error::ErrorKind;
use crate::os::barrier;
use crate::primitives::{AtomicU32, Mutex, MutexGuard, lock};
use crate::sync::Signals;
use crate::wait::{WaitQueue, WaitReason, WaitRegistration};
use crate::worker_id::WorkerId;

/// The number of generations of inside submits that a shutdown waits for.
const SHUTDOWN_HOPS: u64 = 32;

/// See the module's documentation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Open,
    Quiesced,
    Closing,
    ShuttingDown,
    Draining,
    Aborting,
}

impl Phase {
    const ALL: [Self; 6] =
        [Self::Open, Self::Quiesced, Self::Closing, Self::ShuttingDown, Self::Draining, Self::Aborting];

    /// Returns the signal that announces this phase to the workers.
    fn get_signal(self) -> Signals {
        match self {
            Self::Open | Self::Quiesced => Signals::NONE,
            Self::Closing | Self::ShuttingDown => Signals::CLOSING,
            Self::Draining => Signals::DRAIN,
            Self::Aborting => Signals::ABORT,
        }
    }

    /// Returns the latest phase that `signals` announce, or `Open` if they announce none.
    pub fn from_signals(signals: Signals) -> Self {
        let mut phases = [Self::Aborting, Self::Draining, Self::Closing].into_iter();
        phases.find(|phase| signals.intersects(phase.get_signal())).unwrap_or(Self::Open)
    }
}

/// Another executor of a `Group`, whose submits count as inside submits.
struct GroupMember {
    first_worker: WorkerId,
    callers: Arc<CallerThreads>,
}

impl GroupMember {
    fn new(core: &Core) -> Self {
        Self { first_worker: core.workers[0].id, callers: Arc::clone(&core.callers) }
    }

    fn is_running_on_this_thread(&self) -> bool {
        get_current_worker().is_some_and(|context| context.core.workers[0].id == self.first_worker)
            || get_current_worker_id().is_some_and(|id| lock(&self.callers).iter().any(|&(caller, _)| caller == id))
    }
}

/// The threads, other than the executor's own, that may submit while the phase is not `Open`.
#[derive(Default)]
struct AllowedSubmitters {
    group_members: Vec<GroupMember>,
    quiescing_thread: Option<ThreadId>,
}

#[derive(Default)]
pub(crate) struct Lifecycle {
    /// An index into `Phase::ALL`. It is written under both locks.
    phase: AtomicU32,
    /// Held for a whole transition, and across the pushes of a broadcast. It is locked before `allowed_submitters`.
    transition_lock: Mutex<()>,
    allowed_submitters: Mutex<AllowedSubmitters>,
    /// The callers that wait for a quiesce or a checkpoint to end.
    quiesce_waiters: Arc<WaitQueue<Core>>,
}

impl Lifecycle {
    #[inline]
    fn load_phase_index(&self) -> u32 {
        // Acquire: pairs with the Release in `Core::change_phase`.
        self.phase.load(Acquire)
    }

    pub fn get_phase(&self) -> Phase {
        Phase::ALL[self.load_phase_index() as usize]
    }

    #[inline]
    pub fn is_open(&self) -> bool {
        self.load_phase_index() == Phase::Open as u32
    }

    #[inline]
    pub fn is_aborting(&self) -> bool {
        self.load_phase_index() == Phase::Aborting as u32
    }

    /// Excludes transitions and other broadcasts until the guard is dropped.
    pub fn lock_transitions(&self) -> MutexGuard<'_, ()> {
        lock(&self.transition_lock)
    }

    pub(super) fn wake_quiesce_waiters(&self) {
        self.quiesce_waiters.wake_all();
    }

    pub fn is_quiesced_by_caller(&self) -> bool {
        !self.is_open() && lock(&self.allowed_submitters).quiescing_thread == Some(std::thread::current().id())
    }
}

impl Core {
    /// Checks that the calling thread may submit. Returns `Ok(true)` if no later submit needs a check.
    pub fn check_access(&self) -> Result<bool, PushError> {
        Ok(self.check_phase()? && !self.checkpoints.is_in_flight())
    }

    /// Checks that the phase lets the calling thread submit. Returns `Ok(true)` if it lets every thread submit.
    ///
    /// From `Draining` on, an inside submit passes this check and is rejected by its lane or by the ledger.
    pub fn check_phase(&self) -> Result<bool, PushError> {
        if self.lifecycle.is_open() {
            return Ok(true);
        }
        if self.is_caller_inside() {
            return Ok(false);
        }
        let allowed = lock(&self.lifecycle.allowed_submitters);
        match self.lifecycle.get_phase() {
            Phase::Open => Ok(true),
            _ if allowed.group_members.iter().any(GroupMember::is_running_on_this_thread) => Ok(false),
            Phase::Quiesced if allowed.quiescing_thread == Some(std::thread::current().id()) => Ok(false),
            Phase::Quiesced => Err(PushError::Quiesced),
            _ => Err(PushError::Failed(ErrorKind::Closed)),
        }
    }

    /// Registers `waker` to be woken when the current quiesce or checkpoint ends. If there is none, it is woken now.
    pub fn wake_after_quiesce(&self, registration: &mut WaitRegistration<Self>, waker: &Waker) {
        registration.register(&self.lifecycle.quiesce_waiters, WaitReason::Capacity, waker, |_| Readiness::NotReady);
        if self.lifecycle.get_phase() != Phase::Quiesced && !self.checkpoints.has_deferred_tasks() {
            waker.wake_by_ref();
        }
    }

    /// Performs the transition to the phase that `choose_phase` returns. Returns false if that is `None`.
    fn change_phase(&self, choose_phase: impl FnOnce(Phase, &mut AllowedSubmitters) -> Option<Phase>) -> bool {
        let transition_guard = self.lifecycle.lock_transitions();
        let mut allowed = lock(&self.lifecycle.allowed_submitters);
        let Some(phase) = choose_phase(self.lifecycle.get_phase(), &mut allowed) else { return false };
        // Release: pairs with the Acquire in `Lifecycle::load_phase_index`.
        self.lifecycle.phase.store(phase as u32, Release);
        drop(allowed);

        self.set_queue_flags(phase);
        if phase != Phase::Open {
            barrier::fence_all_threads();
        }
        if phase >= Phase::Closing {
            self.notify_all(phase.get_signal());
        }
        drop(transition_guard);

        self.lifecycle.wake_quiesce_waiters();
        if phase >= Phase::Closing {
            // A stripe that is blocked in a task cannot wake its own waiters.
            self.wake_all_waiters();
        }
        true
    }

    /// Step 2 of a transition. In `Open`, each producer clears its own lane's flag at its next submit.
    fn set_queue_flags(&self, phase: Phase) {
        let registries = self.iter_registries();
        if phase >= Phase::Draining {
            self.pool.close();
            for registry in registries {
                registry.close();
            }
        } else if phase == Phase::Open {
            self.pool.require_access_check(false);
        } else {
            self.pool.require_access_check(true);
            for registry in registries {
                registry.require_access_check();
            }
        }
    }

    /// Advances to `phase`, unless the executor has reached it. The submits of `group` become inside submits.
    fn advance_phase(&self, phase: Phase, group: &[&Core]) {
        // In a forked child, a thread of the parent may have held the locks.
        if self.wait_strategy.is_forked() {
            return;
        }
        self.change_phase(|current, allowed| {
            allowed.group_members.extend(group.iter().map(|core| GroupMember::new(core)));
            allowed.quiescing_thread = None;
            (current < phase).then_some(phase)
        });
    }

    /// Enters `Quiesced` for the calling thread. Returns false if the phase is not `Open`.
    pub fn begin_quiesce(&self, group: &[&Core]) -> bool {
        self.change_phase(|current, allowed| {
            if current != Phase::Open {
                return None;
            }
            allowed.group_members = group.iter().map(|core| GroupMember::new(core)).collect();
            allowed.quiescing_thread = Some(std::thread::current().id());
            Some(Phase::Quiesced)
        })
    }

    /// Returns from `Quiesced` to `Open`, unless the phase has advanced meanwhile.
    pub fn end_quiesce(&self) {
        self.change_phase(|current, allowed| {
            if current != Phase::Quiesced {
                return None;
            }
            *allowed = AllowedSubmitters::default();
            Some(Phase::Open)
        });
        for stripe in self.stripes.iter().filter(|stripe| stripe.has_internal_tasks()) {
            stripe.doorbell.notify(Signals::TIMERS);
        }
    }

    /// Enters `Closing`. The caller waits for quiescence, and then calls [`Self::begin_draining`].
    pub fn begin_closing(&self, group: &[&Core]) {
        self.advance_phase(Phase::Closing, group);
    }

    /// Enters `ShuttingDown`, and returns without waiting. An idle executor enters `Draining` at once.
    pub fn shut_down(&self) {
        if self.is_closed() {
            return;
        }
        self.advance_phase(Phase::ShuttingDown, &[]);
        self.poll_shutdown(&mut None, None);
        self.supervisor_doorbell.notify(Signals::CLOSING);
    }

    /// Advances from `ShuttingDown` to `Draining` if the executor is quiescent. The caller keeps `quiescence` between
    /// calls.
    pub fn poll_shutdown<'a>(&'a self, quiescence: &mut Option<Quiescence<'a>>, waker: Option<&Waker>) {
        if self.lifecycle.get_phase() != Phase::ShuttingDown {
            return;
        }
        let quiescence = quiescence.get_or_insert_with(|| {
            // The transition may still be setting the lanes' flags.
            drop(self.lifecycle.lock_transitions());
            Quiescence::new(vec![self], OnPoison::Wait, SHUTDOWN_HOPS)
        });
        if quiescence.poll(waker).is_some() {
            self.begin_draining();
        }
    }

    pub fn begin_draining(&self) {
        self.advance_phase(Phase::Draining, &[]);
    }

    pub fn abort(&self) {
        self.advance_phase(Phase::Aborting, &[]);
    }

    /// If this returns true, every later submit is rejected.
    pub fn is_closed(&self) -> bool {
        if self.wait_strategy.is_forked() {
            return true;
        }
        if self.lifecycle.get_phase() < Phase::Draining {
            return false;
        }
        // The transition may still be setting the lanes' flags.
        drop(self.lifecycle.lock_transitions());
        true
    }

    /// Returns whether outside submits are rejected. It is true as soon as one has been rejected for that reason.
    pub fn is_shut_down(&self) -> bool {
        self.is_closed() || self.lifecycle.get_phase() >= Phase::Closing
    }

    /// Returns whether every stripe has exited. A stripe exits only after the last unordered task, so the helpers are
    /// idle.
    pub fn is_terminated(&self) -> bool {
        self.get_stripe_workers().iter().all(WorkerStatus::has_exited)
    }
}
