//! A rendezvous: each participant *lends* a value, and the last one to do so runs a job on all the values.
//!
//! ```text
//! Gathering --the last value is lent--> Running --the job ends--> Completed, Failed or Cancelled
//!     '--a participant cancels, or is dropped--> Cancelled
//! ```
//!
//! One word holds the stage and two counts: the participants that have not *arrived*, which means lent for the first
//! time, and those whose value is absent. A participant may withdraw its value for other work, but only while another
//! has not arrived. So the job starts once each participant has lent once more after the last arrival.
//!
//! A participant owns its slot, except from the moment that it lends until it has withdrawn or the stage is final. No
//! call blocks.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, OnceLock};
use std::task::Waker;

use crate::primitives::{AtomicBool, AtomicU32, Mutex, UnsafeCell, debug_assert_outside_loom, lock};

const COUNT_BITS: u32 = 12;
pub(crate) const MAX_PARTICIPANTS: usize = (1 << COUNT_BITS) - 1;
const ONE_ABSENT: u32 = 1;
const ABSENT_MASK: u32 = MAX_PARTICIPANTS as u32;
const ONE_NOT_ARRIVED: u32 = 1 << COUNT_BITS;
const NOT_ARRIVED_MASK: u32 = ABSENT_MASK << COUNT_BITS;
/// A participant has asked to be woken when the job ends.
const HAS_WAITER: u32 = 1 << 29;
/// The job has run, and has completed unless a failure is stored.
const HAS_RUN: u32 = 1 << 30;
const CANCELLED: u32 = 1 << 31;

/// The work of a rendezvous on values of type `V`. `N` is the type of a notification, as for a `oneshot` channel.
pub(crate) trait Job<V, N>: Send + 'static {
    /// Returns `false` if the job must be cancelled instead of being run.
    fn claim(&mut self) -> bool;

    /// `values` has the value of each participant, and then `None`s.
    fn run(self, values: &mut [Option<&mut V>]);

    fn notify(&mut self, notification: &Arc<N>) -> Option<Waker>;
}

/// How a rendezvous has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Outcome<E> {
    Completed,
    Failed(E),
    Cancelled,
}

struct Slot<V> {
    value: UnsafeCell<Option<Box<V>>>,
    /// The caller's name for the participant.
    id: u32,
    /// Whether the others are waiting for this participant. Relaxed throughout: it is only used for diagnosis.
    is_awaited: AtomicBool,
}

/// The fields are in this order so that a participant that only waits reads few cache lines.
#[repr(C)]
struct Rendezvous<V, E, J, const SLOT_COUNT: usize> {
    word: AtomicU32,
    participant_count: u32,
    slots: [Slot<V>; SLOT_COUNT],
    failure: OnceLock<E>,
    /// Only a notification, which is rare, can contend with the runner for it.
    job: Mutex<Option<J>>,
}

// SAFETY: `word` lets one thread at a time access a slot's value, and the other fields are `Sync`.
unsafe impl<V: Send, E: Send + Sync, J: Send, const SLOT_COUNT: usize> Sync for Rendezvous<V, E, J, SLOT_COUNT> {}

/// Hides the job's type. It also hides `V: Send`, so that a stripe's code does not require that of every state.
trait ErasedRendezvous<V, E, N>: Send + Sync {
    fn get_word(&self) -> &AtomicU32;
    fn get_slots(&self) -> &[Slot<V>];
    fn get_failure(&self) -> &OnceLock<E>;
    fn notify(&self, notification: &Arc<N>) -> Option<Waker>;
    fn claim_job(&self) -> bool;

    /// # Safety
    /// The stage is `Running`, and the caller is the participant that lent last.
    unsafe fn run_job(&self);
}

impl<V: Send, E: Send + Sync, N, J: Job<V, N>, const SLOT_COUNT: usize> ErasedRendezvous<V, E, N>
    for Rendezvous<V, E, J, SLOT_COUNT>
{
    fn get_word(&self) -> &AtomicU32 {
        &self.word
    }

    fn get_slots(&self) -> &[Slot<V>] {
        &self.slots[..self.participant_count as usize]
    }

    fn get_failure(&self) -> &OnceLock<E> {
        &self.failure
    }

    fn notify(&self, notification: &Arc<N>) -> Option<Waker> {
        lock(&self.job).as_mut()?.notify(notification)
    }

    fn claim_job(&self) -> bool {
        lock(&self.job).as_mut().is_some_and(J::claim)
    }

    unsafe fn run_job(&self) {
        debug_assert_outside_loom!(self.word.load(Relaxed) & (ABSENT_MASK | HAS_RUN | CANCELLED) == 0);
        let Some(job) = lock(&self.job).take() else { return };
        // SAFETY: in `Running` only the runner accesses the slots, and `Job::run` cannot keep the references.
        let mut values =
            self.slots.each_ref().map(|slot| slot.value.with_mut(|value| unsafe { (*value).as_deref_mut() }));
        job.run(&mut values);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    NotArrived,
    Lending,
    /// It has arrived, and owns its slot.
    Withdrawn,
    /// It has lent last, and must call `finish_job`.
    Running,
}

/// The only token for one slot of a rendezvous. Dropping it cancels a rendezvous whose job has not started.
pub(crate) struct Participant<V, E, N> {
    rendezvous: Arc<dyn ErasedRendezvous<V, E, N>>,
    index: usize,
    role: Role,
}

/// Creates the participants of one rendezvous, one at a time.
pub(crate) struct Participants<V, E, J, const SLOT_COUNT: usize> {
    rendezvous: Arc<Rendezvous<V, E, J, SLOT_COUNT>>,
    created_count: usize,
}

impl<V: Send + 'static, E: Send + Sync + 'static, J, const SLOT_COUNT: usize> Participants<V, E, J, SLOT_COUNT> {
    /// # Panics
    /// If `ids` is empty, or longer than `SLOT_COUNT`.
    pub fn new(ids: &[u32], job: J) -> Self {
        const { assert!(SLOT_COUNT <= MAX_PARTICIPANTS) };
        assert!((1..=SLOT_COUNT).contains(&ids.len()), "{} participants do not fit {SLOT_COUNT} slots", ids.len());
        let participant_count = ids.len() as u32;
        let make_slot = |index: usize| Slot {
            value: UnsafeCell::new(None),
            id: ids.get(index).copied().unwrap_or_default(),
            is_awaited: AtomicBool::new(true),
        };
        let rendezvous = Rendezvous {
            word: AtomicU32::new(participant_count * (ONE_ABSENT + ONE_NOT_ARRIVED)),
            participant_count,
            slots: std::array::from_fn(make_slot),
            failure: OnceLock::new(),
            job: Mutex::new(Some(job)),
        };
        Self { rendezvous: Arc::new(rendezvous), created_count: 0 }
    }

    /// # Panics
    /// If every participant has been created.
    pub fn create_next<N>(&mut self) -> Participant<V, E, N>
    where
        J: Job<V, N>,
    {
        let index = self.created_count;
        assert!(index < self.rendezvous.participant_count as usize, "participant {index} does not exist");
        self.created_count += 1;
        Participant { rendezvous: self.rendezvous.clone(), index, role: Role::NotArrived }
    }

    /// Returns the job, if it has not started. A participant must have been dropped, so that it never does.
    pub fn into_job(self) -> Option<J> {
        lock(&self.rendezvous.job).take()
    }
}

impl<V, E, N> Participant<V, E, N> {
    fn get_slot(&self) -> &Slot<V> {
        &self.rendezvous.get_slots()[self.index]
    }

    pub fn is_lending(&self) -> bool {
        self.role == Role::Lending
    }

    pub fn is_running(&self) -> bool {
        self.role == Role::Running
    }

    /// Lends `value`. If [`Self::is_running`] is then true, the caller must run and finish the job.
    ///
    /// # Panics
    /// If the participant is lending already.
    pub fn lend(&mut self, value: Box<V>) {
        let decrement = match self.role {
            Role::NotArrived => ONE_ABSENT + ONE_NOT_ARRIVED,
            Role::Withdrawn => ONE_ABSENT,
            Role::Lending | Role::Running => panic!("a participant cannot lend two values"),
        };
        let slot = self.get_slot();
        // SAFETY: this participant is counted as absent, so the job has not started, and it owns its slot.
        slot.value.with_mut(|cell| unsafe { *cell = Some(value) });
        slot.is_awaited.store(false, Relaxed);
        // AcqRel: pairs with the other participants' calls, so that the last one sees every value.
        let word = self.rendezvous.get_word().fetch_sub(decrement, AcqRel);
        if word & (ABSENT_MASK | HAS_RUN | CANCELLED) == ONE_ABSENT {
            slot.is_awaited.store(true, Relaxed);
            self.role = Role::Running;
        } else {
            self.role = Role::Lending;
        }
    }

    /// Returns the lent value if another participant has not arrived, so that the job cannot have used it.
    pub fn try_withdraw(&mut self) -> Option<Box<V>> {
        if !self.is_lending() {
            return None;
        }
        let add_absent = |word| (word & NOT_ARRIVED_MASK != 0).then_some(word + ONE_ABSENT);
        // Relaxed: no other thread has accessed the slot, and the next `lend` publishes it again.
        self.rendezvous.get_word().try_update(Relaxed, Relaxed, add_absent).ok()?;
        self.role = Role::Withdrawn;
        let slot = self.get_slot();
        slot.is_awaited.store(true, Relaxed);
        // SAFETY: the job had not started, and cannot start while this participant is counted as absent.
        slot.value.with_mut(|cell| unsafe { (*cell).take() })
    }

    /// Returns the lent value if the stage is final.
    pub fn reclaim_value(&mut self) -> Option<Box<V>> {
        // Acquire: pairs with the Release in `finish_job`, after which the job's writes are visible.
        let word = self.rendezvous.get_word().load(Acquire);
        if word & (HAS_RUN | CANCELLED) == 0 {
            return None;
        }
        // SAFETY: in a final stage, each participant owns its slot.
        self.get_slot().value.with_mut(|cell| unsafe { (*cell).take() })
    }

    /// Runs the job. Returns `false` if the job has refused its claim. [`Self::finish_job`] must follow, even after a
    /// panic.
    ///
    /// # Panics
    /// If the participant is not the runner.
    pub fn run_job(&mut self) -> bool {
        assert!(self.is_running(), "only the participant that lent last may run the job");
        let is_claimed = self.rendezvous.claim_job();
        if is_claimed {
            // SAFETY: asserted above.
            unsafe { self.rendezvous.run_job() };
        }
        is_claimed
    }

    /// Publishes the runner's `outcome`. Returns whether the caller must wake the other participants.
    ///
    /// # Panics
    /// If the participant is not the runner.
    pub fn finish_job(&mut self, outcome: Outcome<E>) -> bool {
        assert!(self.is_running(), "only the participant that lent last may finish the job");
        let stage = if matches!(outcome, Outcome::Cancelled) { CANCELLED } else { HAS_RUN };
        if let Outcome::Failed(failure) = outcome {
            let _ = self.rendezvous.get_failure().set(failure);
        }
        self.role = Role::Lending;
        // Release: pairs with the Acquire in `reclaim_value` and `get_outcome`.
        self.rendezvous.get_word().fetch_or(stage, Release) & HAS_WAITER != 0
    }

    /// Returns `None` until the stage is final.
    pub fn get_outcome(&self) -> Option<Outcome<E>>
    where
        E: Clone,
    {
        // Acquire: pairs with the Release in `finish_job`.
        let word = self.rendezvous.get_word().load(Acquire);
        if word & HAS_RUN != 0 {
            return Some(self.rendezvous.get_failure().get().cloned().map_or(Outcome::Completed, Outcome::Failed));
        }
        (word & CANCELLED != 0).then_some(Outcome::Cancelled)
    }

    /// Cancels the rendezvous, unless its job has started. It wakes no participant, so those that sleep must poll.
    pub fn cancel(&self) {
        let cancel = |word| (word & ABSENT_MASK != 0 && word & (HAS_RUN | CANCELLED) == 0).then_some(word | CANCELLED);
        // Relaxed: it publishes no data, because each participant takes only its own value back.
        let _ = self.rendezvous.get_word().try_update(Relaxed, Relaxed, cancel);
    }

    /// Asks the runner for a wake-up. Returns `false` if the stage is final, so that the caller must not sleep.
    pub fn request_wake_up(&self) -> bool {
        // Relaxed: either this or the runner's read-modify-write sees the other.
        self.rendezvous.get_word().fetch_or(HAS_WAITER, Relaxed) & (HAS_RUN | CANCELLED) == 0
    }

    /// Iterates over the ids of the other participants, and whether this one is waiting for each.
    pub fn iter_others(&self) -> impl Iterator<Item = (u32, bool)> {
        let other_slots = self.rendezvous.get_slots().iter().enumerate().filter(|&(index, _)| index != self.index);
        other_slots.map(|(_, slot)| (slot.id, slot.is_awaited.load(Relaxed)))
    }

    /// Calls [`Job::notify`], unless the job has started.
    pub fn notify(&self, notification: &Arc<N>) -> Option<Waker> {
        self.rendezvous.notify(notification)
    }
}

impl<V, E, N> Drop for Participant<V, E, N> {
    fn drop(&mut self) {
        self.cancel();
    }
}
