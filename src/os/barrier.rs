//! An asymmetric memory fence: one thread issues it for the whole process, so that the other threads need no fence.

use std::sync::atomic::Ordering::SeqCst;

use crate::primitives::fence;

/// Returns whether [`fence_all_threads`] affects other threads. If not, each thread must issue its own fences.
pub(crate) fn can_fence_all_threads() -> bool {
    #[cfg(all(target_os = "linux", not(striped_loom)))]
    {
        static IS_REGISTERED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
        *IS_REGISTERED.get_or_init(|| {
            !super::is_facility_disabled("membarrier")
                && call_membarrier(libc::MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED)
        })
    }
    #[cfg(striped_loom)]
    return crate::models::shims::HAS_MEMBARRIER.get();
    #[cfg(not(any(target_os = "linux", striped_loom)))]
    false
}

/// Issues a `SeqCst` fence on the calling thread and, if `can_fence_all_threads` returns `true`, on every running
/// thread of the process.
pub(crate) fn fence_all_threads() {
    if !try_fence_all_threads() {
        // No store stays in a store buffer for this long.
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
}

/// Like [`fence_all_threads`], but returns `false` if `membarrier` fails: the kernel is out of memory, or a seccomp
/// filter was installed after registration.
pub(crate) fn try_fence_all_threads() -> bool {
    // SeqCst: pairs with the fence in `Writer::load_state_with_fence`.
    fence(SeqCst);
    cfg_select! {
        all(target_os = "linux", not(striped_loom)) => {
            !can_fence_all_threads() || call_membarrier(libc::MEMBARRIER_CMD_PRIVATE_EXPEDITED)
        }
        _ => true,
    }
}

#[cfg(all(target_os = "linux", not(striped_loom)))]
fn call_membarrier(command: libc::c_int) -> bool {
    // SAFETY: the call takes no pointers.
    unsafe { libc::syscall(libc::SYS_membarrier, command, 0, 0) == 0 }
}
