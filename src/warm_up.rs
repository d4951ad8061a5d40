//! Whether the calling thread is *warming up*: running the closure of `keep_warm`, or a task that descends from it.
//!
//! Each task that such a thread submits is tagged as a *warm-up task*. It takes the same path as any other task, which
//! is its purpose. The worker that runs it is warming up meanwhile, and uses a meter that records no times.
//!
//! A warm-up task does not wake a parked worker, so it can wait for up to the park's timeout, or behind a long task.
//! `keep_warm` skips its closure while the caller's own lanes have a backlog, but it cannot see other queues. So a thread
//! that adds a warm-up task to a long queue *requests a pause*. A worker passes the request on, through a flag in the
//! queue of its current task, until it reaches the caller of `keep_warm`.

use std::cell::Cell;
use std::mem::DropGuard;
use std::task::Waker;

use crate::os::HOT_LOCALS;

/// A warm-up task that is added to a queue of more tasks than this causes a pause.
const MAX_BACKLOG: u64 = 32;

thread_local!(static IS_PAUSE_REQUESTED: Cell<bool> = const { Cell::new(false) });

#[inline(always)]
pub(crate) fn is_warming_up() -> bool {
    HOT_LOCALS.with(|locals| locals.is_warming_up.get())
}

#[inline(always)]
pub(crate) fn set_warming_up(is_warming_up: bool) {
    HOT_LOCALS.with(|locals| locals.is_warming_up.set(is_warming_up));
}

/// Calls `code` with the thread's mode set to `is_warm_up`, and then restores the previous mode.
#[inline(always)]
pub(crate) fn run_in_mode<R>(is_warm_up: bool, code: impl FnOnce() -> R) -> R {
    let _restore_guard = DropGuard::new(is_warming_up(), set_warming_up);
    set_warming_up(is_warm_up);
    code()
}

/// A waker may schedule its future by submitting a task, which must not become a warm-up task.
#[inline]
pub(crate) fn wake_outside_warm_up(waker: Waker) {
    run_in_mode(/* is_warm_up */ false, || waker.wake());
}

/// Requests a pause if the thread is warming up, and the queue that it submits to is long.
#[inline(always)]
pub(crate) fn check_backlog(count_queued: impl FnOnce() -> u64) {
    if is_warming_up() && count_queued() > MAX_BACKLOG {
        request_pause();
    }
}

pub(crate) fn request_pause() {
    IS_PAUSE_REQUESTED.set(true);
}

pub(crate) fn take_pause_request() -> bool {
    IS_PAUSE_REQUESTED.take()
}
