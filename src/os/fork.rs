//! Detects that the process is a forked child, in which an inherited executor has no threads.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crossbeam_utils::CachePadded;

use super::HOT_LOCALS;

/// These bits are zero in every generation number, so that one word can hold both a generation and flags.
pub(crate) const FLAG_BITS: u32 = 0xfff;

/// The cached generation of a thread that has none. It equals no generation, even with flags. loom's threads share their
/// thread-local variables between executions, so there it is the only generation that a model has.
pub(super) const NO_GENERATION: u32 = if cfg!(striped_loom) { 0 } else { u32::MAX };

static GENERATION: CachePadded<AtomicU32> = CachePadded::new(AtomicU32::new(0));

/// Returns a number that differs between a process and its forked child, once `register_fork_handler` has been called.
#[inline(always)]
pub(crate) fn get_generation() -> u32 {
    // Relaxed: it only changes while the process has one thread.
    GENERATION.load(Relaxed)
}

/// Returns the generation that [`cache_generation`] has stored for the calling thread, or else `NO_GENERATION`. Unlike
/// [`get_generation`], it reads no cache line that a submit would not read anyway.
#[inline(always)]
pub(crate) fn get_cached_generation() -> u32 {
    HOT_LOCALS.with(|locals| locals.fork_generation.get())
}

pub(crate) fn cache_generation() {
    HOT_LOCALS.with(|locals| locals.fork_generation.set(get_generation()));
}

/// Registers the handler that increments the generation in a forked child. Later calls have no effect.
pub(crate) fn register_fork_handler() {
    #[cfg(unix)]
    {
        extern "C" fn increment_generation() {
            GENERATION.fetch_add(FLAG_BITS + 1, Relaxed);
            // The child has no other thread, so no stale copy remains.
            cache_generation();
        }
        static REGISTER_ONCE: std::sync::Once = std::sync::Once::new();
        REGISTER_ONCE.call_once(|| {
            // SAFETY: the handler only updates an atomic and a thread-local `Cell`. Where the first access to that allocates,
            // as on macOS, the C library has already made its allocator usable in the child.
            unsafe { libc::pthread_atfork(None, None, Some(increment_generation)) };
        });
    }
}
