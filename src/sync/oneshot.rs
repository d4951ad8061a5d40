//! A one-shot channel, which returns a task's result from a stripe.
//!
//! The receiver polls the cache line that the value is written to, so each atomic operation on that line can cost two
//! transfers between cores. General-purpose one-shot channels perform several such operations for each send. This one
//! performs one to send: the compare-and-swap to `SENT`. It has no lock, so the stripe never waits for a receiver that
//! is preempted while it registers its waker.
//!
//! ```text
//!        the receiver has           the sender takes
//!        stored a waker             the waker
//! EMPTY <=================> WAITING ----------------> TAKING --> SENT, or EMPTY
//!   '--the sender is dropped--> SENT         any state --the receiver is dropped--> ABANDONED
//! ```
//!
//! The receiver owns the waker cell in `EMPTY`, and the sender owns it in `TAKING`. The endpoint that is dropped last
//! frees the channel.
//!
//! Independently of that, the channel can be *claimed* once: by the sender when its task starts, or by the receiver to
//! withdraw the task.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, OnceLock};
use std::task::{Poll, Waker};

use crate::primitives::{AtomicU32, UnsafeCell, debug_assert_outside_loom};
use crate::warm_up;

const EMPTY: u32 = 0;
const WAITING: u32 = 1;
const TAKING: u32 = 2;
const SENT: u32 = 3;
const ABANDONED: u32 = 4;

const UNCLAIMED: u32 = 0;
const STARTED: u32 = 1;
const WITHDRAWN: u32 = 2;

struct Channel<T, N> {
    state: AtomicU32,
    /// Relaxed throughout: it publishes no data.
    claim: AtomicU32,
    /// The sender owns it until the state is `SENT`.
    value: UnsafeCell<Option<T>>,
    waker: UnsafeCell<Option<Waker>>,
    /// Set at most once by the sender, to tell the receiver why the value is delayed.
    notification: OnceLock<Arc<N>>,
}

impl<T, N> Channel<T, N> {
    /// Changes the state from `expected` to `new`. If the state is not `expected`, returns it as the error.
    #[inline(always)]
    fn try_transition(&self, expected: u32, new: u32) -> Result<u32, u32> {
        // AcqRel and Acquire: pair with the other endpoint's transitions, after which its earlier writes are visible.
        self.state.compare_exchange(expected, new, AcqRel, Acquire)
    }

    /// Returns whether the channel has the given `claim`, now or from an earlier call.
    #[inline(always)]
    fn try_claim(&self, claim: u32) -> bool {
        self.claim.compare_exchange(UNCLAIMED, claim, Relaxed, Relaxed).err().is_none_or(|existing| existing == claim)
    }

    /// Removes the registered waker, if there is one. Only the sender calls this.
    ///
    /// A receiver that registers a waker later sees the writes that the sender made before this call.
    fn take_waker(&self) -> Option<Waker> {
        loop {
            // In `EMPTY` this changes nothing, but its Release publishes the sender's writes.
            if self.try_transition(EMPTY, EMPTY) != Err(WAITING) {
                return None;
            }
            if self.try_transition(WAITING, TAKING).is_ok() {
                break;
            }
        }
        // SAFETY: the sender owns the waker cell in `TAKING`, and in `ABANDONED`, the only state that can interrupt it.
        let waker = self.waker.with_mut(|cell| unsafe { (*cell).take() });
        let _ = self.try_transition(TAKING, EMPTY);
        waker
    }

    /// # Safety
    /// `channel` is the pointer of an endpoint that is being dropped, and the other endpoint has made its last access.
    #[inline(always)]
    unsafe fn deallocate(channel: *mut Self) {
        // SAFETY: the pointer comes from `Box::leak`, and the caller has exclusive access.
        let channel = unsafe { Box::from_raw(channel) };
        debug_assert_outside_loom!(
            matches!(channel.state.load(Relaxed), SENT | ABANDONED),
            "the channel's other endpoint has not been dropped"
        );
        // Dropping the box accesses both cells, which loom checks only if the access is explicit.
        channel.value.with_mut(|_| ());
        channel.waker.with_mut(|_| ());
    }
}

pub(crate) struct Sender<T, N>(NonNull<Channel<T, N>>);
pub(crate) struct Receiver<T, N>(NonNull<Channel<T, N>>);

// SAFETY: the state lets one endpoint at a time access the value and the waker, and the other fields are `Sync`.
unsafe impl<T: Send, N: Send + Sync> Send for Sender<T, N> {}
// SAFETY: as for `Sender`.
unsafe impl<T: Send, N: Send + Sync> Send for Receiver<T, N> {}
// SAFETY: a `&Receiver` gives access only to `notification` and `claim`, which are `Sync`.
unsafe impl<T: Send, N: Send + Sync> Sync for Receiver<T, N> {}

impl<T, N> Unpin for Receiver<T, N> {}

pub(crate) fn channel<T, N>() -> (Sender<T, N>, Receiver<T, N>) {
    let channel = Channel {
        state: AtomicU32::new(EMPTY),
        claim: AtomicU32::new(UNCLAIMED),
        value: UnsafeCell::new(None),
        waker: UnsafeCell::new(None),
        notification: OnceLock::new(),
    };
    let channel = NonNull::from(Box::leak(Box::new(channel)));
    (Sender(channel), Receiver(channel))
}

impl<T, N> Sender<T, N> {
    /// Stores `value`. The drop of `self` at the end of this call publishes it.
    #[inline]
    pub fn send(self, value: T) {
        // SAFETY: the channel is allocated, and the sender owns the value cell, until `drop` sets `SENT`. The cell
        // holds `None`, so overwriting it leaks nothing.
        unsafe { self.0.as_ref().value.with_mut(|cell| cell.write(Some(value))) };
    }

    /// Returns `false` if the receiver has withdrawn the task. Otherwise it no longer can.
    #[inline(always)]
    pub fn try_start(&self) -> bool {
        // SAFETY: as in `notify`.
        unsafe { self.0.as_ref() }.try_claim(STARTED)
    }

    /// Attaches `notification`, unless one is attached already. The caller must wake the returned waker.
    pub fn notify(&mut self, notification: &Arc<N>) -> Option<Waker> {
        // SAFETY: the receiver frees the channel only after `SENT`, which `drop` sets.
        let channel = unsafe { self.0.as_ref() };
        channel.notification.get_or_init(|| Arc::clone(notification));
        channel.take_waker()
    }
}

impl<T, N> Drop for Sender<T, N> {
    #[inline]
    fn drop(&mut self) {
        let channel = self.0.as_ptr();
        let mut waker = None;
        let mut expected_state = EMPTY;
        // SAFETY: the receiver frees the channel only after `SENT`, and setting that is the sender's last access. In
        // `ABANDONED` the receiver has made its own last access. The sender owns the waker cell in `TAKING`.
        unsafe {
            // AcqRel and Acquire: as in `Channel::try_transition`, whose `&self` could outlive the channel here.
            while let Err(state) = (*channel).state.compare_exchange(expected_state, SENT, AcqRel, Acquire) {
                if state == ABANDONED {
                    Channel::deallocate(channel);
                    return;
                }
                if state == WAITING && (*channel).try_transition(WAITING, TAKING).is_ok() {
                    waker = (*channel).waker.with_mut(|cell| (*cell).take());
                    expected_state = TAKING;
                }
            }
        }
        // A waker is user code, but it is not part of the task and cannot access the stripe's state. So its panic must
        // not poison the stripe, and only the panic hook reports it.
        if let Some(waker) = waker {
            let _ = catch_unwind(AssertUnwindSafe(|| warm_up::wake_outside_warm_up(waker)));
        }
    }
}

impl<T, N> Receiver<T, N> {
    /// Takes the value. If it returns `Pending`, `waker` will be woken.
    ///
    /// Returns `Ready(None)` if the sender was dropped without sending, or if the value has already been taken.
    #[inline]
    pub fn poll(&mut self, waker: Option<&Waker>) -> Poll<Option<T>> {
        // SAFETY: the sender frees the channel only after `ABANDONED`, which `drop` sets.
        let channel = unsafe { self.0.as_ref() };
        if let Some(waker) = waker {
            match channel.try_transition(WAITING, EMPTY) {
                Ok(_) | Err(EMPTY) => {
                    let new_waker = Some(waker.clone());
                    // SAFETY: the receiver owns the waker cell in `EMPTY`, and in `SENT`, the only state that the
                    // sender can change it to.
                    let previous_waker = channel.waker.with_mut(|cell| unsafe { cell.replace(new_waker) });
                    let _ = channel.try_transition(EMPTY, WAITING);
                    drop(previous_waker);
                }
                // The sender is taking the previous waker and is about to leave `TAKING`, so request another poll.
                Err(TAKING) => waker.wake_by_ref(),
                Err(_) => {}
            }
        }
        // Acquire: pairs with the compare-and-swap in `Sender::drop`.
        if channel.state.load(Acquire) != SENT {
            return Poll::Pending;
        }
        // SAFETY: the receiver owns the value cell in `SENT`.
        Poll::Ready(channel.value.with_mut(|cell| unsafe { (*cell).take() }))
    }

    /// Returns `false` if the task has started. Otherwise it never will.
    pub fn try_withdraw(&self) -> bool {
        // SAFETY: as in `poll`.
        unsafe { self.0.as_ref() }.try_claim(WITHDRAWN)
    }

    #[inline]
    pub fn is_withdrawn(&self) -> bool {
        // SAFETY: as in `poll`.
        unsafe { self.0.as_ref() }.claim.load(Relaxed) == WITHDRAWN
    }

    /// Returns the notification that [`Sender::notify`] attached, if any.
    #[inline]
    pub fn get_notification(&self) -> Option<&N> {
        // SAFETY: as in `poll`.
        let channel = unsafe { self.0.as_ref() };
        channel.notification.get().map(Arc::as_ref)
    }
}

impl<T, N> Drop for Receiver<T, N> {
    #[inline]
    fn drop(&mut self) {
        let channel = self.0.as_ptr();
        // SAFETY: the channel is allocated until the swap. It is accessed afterwards only if the sender has set `SENT`,
        // which is the sender's last access.
        unsafe {
            // Acquire and AcqRel: pair with the compare-and-swap in `Sender::drop`. The load avoids the cache line
            // transfer that the swap would cause.
            if (*channel).state.load(Acquire) == SENT || (*channel).state.swap(ABANDONED, AcqRel) == SENT {
                Channel::deallocate(channel);
            }
        }
    }
}
