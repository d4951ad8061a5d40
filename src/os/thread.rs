//! Kernel-level thread ids, states and statistics. A thread's actual lifetime may differ from what `std` reports.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

pub(crate) use imp::*;

#[cfg(target_os = "linux")]
mod imp {
    use std::os::unix::thread::JoinHandleExt;

    /// Returns the kernel's id of the calling thread, which is never zero.
    pub(crate) fn get_current_thread_id() -> u32 {
        // SAFETY: the call has no arguments, and can't fail.
        unsafe { libc::syscall(libc::SYS_gettid) as u32 }
    }

    pub(crate) fn is_dead(thread_id: u32) -> bool {
        // SAFETY: signal 0 is not delivered. The call only checks that `thread_id` exists in this process.
        let status = unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread_id, 0) };
        status != 0 && std::io::Error::last_os_error().raw_os_error() == Some(libc::ESRCH)
    }

    /// Frees a dead thread's stack. `JoinHandle::join` would panic if the thread never returned.
    pub(crate) fn reap_thread(dead_thread: std::thread::JoinHandle<()>) {
        // SAFETY: `into_pthread_t` consumes the handle, so this is the only join.
        unsafe { libc::pthread_join(dead_thread.into_pthread_t() as _, std::ptr::null_mut()) };
    }

    /// Sets the calling thread's policy to `SCHED_FIFO` with `priority`. Threads that it spawns don't inherit it.
    pub(crate) fn set_real_time_priority(priority: u8) -> Result<(), String> {
        let policy = libc::SCHED_FIFO | libc::SCHED_RESET_ON_FORK;
        let parameter = libc::c_int::from(priority);
        // SAFETY: the kernel's `sched_param` is one integer, which it reads. musl's own wrapper always fails.
        if unsafe { libc::syscall(libc::SYS_sched_setscheduler, 0, policy, &raw const parameter) } == 0 {
            return Ok(());
        }
        let cause = std::io::Error::last_os_error();
        let limit = crate::os::format_soft_limit(libc::RLIMIT_RTPRIO as _);
        Err(format!(
            "{cause}; RLIMIT_RTPRIO is {limit}: raise it (`ulimit -r {priority}`) or grant CAP_SYS_NICE, \
             and check the cgroup's cpu.rt_runtime_us"
        ))
    }

    /// Returns whether `thread_id` has a real-time policy, so that no normal thread can preempt it. A `thread_id` of 0
    /// means the calling thread.
    pub(crate) fn is_real_time(thread_id: u32) -> bool {
        const SCHED_DEADLINE: libc::c_int = 6;
        // SAFETY: the call takes no pointers. musl's own wrapper always fails.
        let policy = unsafe { libc::syscall(libc::SYS_sched_getscheduler, thread_id) } as libc::c_int;
        [libc::SCHED_FIFO, libc::SCHED_RR, SCHED_DEADLINE].contains(&(policy & !libc::SCHED_RESET_ON_FORK))
    }

    /// Returns the id of the CPU-time clock of `thread_id`, encoded as by `pthread_getcpuclockid`.
    pub(crate) fn get_cpu_clock_id(thread_id: u32) -> libc::clockid_t {
        (!thread_id << 3 | 6) as libc::clockid_t
    }

    /// Returns the CPU time that `thread_id` has consumed, or `None` if it is not a live thread of this process.
    pub(crate) fn get_cpu_time_ns(thread_id: u32) -> Option<u64> {
        // SAFETY: all zeros is a valid `timespec`.
        let mut time: libc::timespec = unsafe { std::mem::zeroed() };
        // SAFETY: the kernel writes one `timespec`.
        let status = unsafe { libc::clock_gettime(get_cpu_clock_id(thread_id), &mut time) };
        (status == 0).then(|| time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    pub(crate) fn get_current_thread_id() -> u32 {
        1
    }

    pub(crate) fn is_dead(_thread_id: u32) -> bool {
        false
    }

    pub(crate) fn reap_thread(dead_thread: std::thread::JoinHandle<()>) {
        let _ = dead_thread.join();
    }

    pub(crate) fn set_real_time_priority(_priority: u8) -> Result<(), String> {
        Err("only Linux is supported".into())
    }

    pub(crate) fn is_real_time(_thread_id: u32) -> bool {
        false
    }

    pub(crate) fn get_cpu_time_ns(_thread_id: u32) -> Option<u64> {
        None
    }
}

/// The scheduler state of a thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ThreadState {
    /// Running, or in a run queue.
    Runnable,
    /// Sleeping, with the name of the kernel function (`wchan`) if it is available.
    Blocked(Option<String>),
    Dead,
}

/// Reads `/proc/self/task/{thread_id}/{entry}`. Some entries contain the thread's name, which may be invalid UTF-8.
pub(crate) fn read_proc_entry(thread_id: u32, entry: &str) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/self/task/{thread_id}/{entry}")).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// Returns the scheduler state of `thread_id`, or `None` if `/proc` is unavailable.
pub(crate) fn read_thread_state(thread_id: u32) -> Option<ThreadState> {
    let Some(stat) = read_proc_entry(thread_id, "stat") else { return is_dead(thread_id).then_some(ThreadState::Dead) };
    // The state follows the name, which may itself contain parentheses.
    Some(match stat.rsplit_once(')')?.1.trim_start().chars().next()? {
        'R' => ThreadState::Runnable,
        'Z' | 'X' => ThreadState::Dead,
        _ => ThreadState::Blocked(read_proc_entry(thread_id, "wchan").filter(|name| !name.is_empty() && name != "0")),
    })
}

/// Cumulative scheduler statistics of a thread.
#[derive(Clone, Copy)]
pub(crate) struct SchedulerStats {
    /// The time spent running on a CPU.
    pub run_time: Duration,
    /// The time spent runnable but not running.
    pub run_queue_time: Duration,
    /// The number of involuntary context switches.
    pub preemption_count: u64,
}

/// Returns the scheduler statistics of `thread_id`, or `None` if the kernel doesn't collect them.
pub(crate) fn read_scheduler_stats(thread_id: u32) -> Option<SchedulerStats> {
    let schedstat = read_proc_entry(thread_id, "schedstat")?;
    let mut fields = schedstat.split_whitespace().map(|field| field.parse::<u64>().ok());
    let run_time_ns = fields.next()??;
    let run_queue_time_ns = fields.next()??;
    let time_slice_count = fields.next()??;
    let status = read_proc_entry(thread_id, "status")?;
    let switch_count = status.lines().find_map(|line| line.strip_prefix("nonvoluntary_ctxt_switches:"))?;
    if time_slice_count == 0 {
        return None;
    }
    Some(SchedulerStats {
        run_time: Duration::from_nanos(run_time_ns),
        run_queue_time: Duration::from_nanos(run_queue_time_ns),
        preemption_count: switch_count.trim().parse().ok()?,
    })
}

/// Returns the total time for which `cpu` was idle, or was stolen by a hypervisor.
pub(crate) fn read_cpu_idle_time(cpu: usize) -> Option<Duration> {
    let stat = std::fs::read_to_string("/proc/stat").ok()?;
    let prefix = format!("cpu{cpu} ");
    let fields = Vec::from_iter(stat.lines().find_map(|line| line.strip_prefix(&prefix))?.split_whitespace());
    // The `idle`, `iowait` and `steal` fields, in units of 10 ms.
    let idle_ticks: Option<u64> = [3, 4, 7].into_iter().map(|index| fields.get(index)?.parse::<u64>().ok()).sum();
    Some(Duration::from_millis(idle_ticks? * 10))
}

/// A non-blocking robust mutex: if the thread that holds the lock dies, another thread can acquire it.
pub(crate) struct RobustCell<T> {
    /// The id of the thread that holds the lock, or 0 if it is unlocked.
    owner_id: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: `try_lock` grants access to one live thread at a time, as a mutex does.
unsafe impl<T: Send> Sync for RobustCell<T> {}

impl<T> RobustCell<T> {
    pub fn new(value: T) -> Self {
        Self { owner_id: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    /// Acquires the lock. Returns `None` if a live thread holds it.
    pub fn try_lock(&self) -> Option<RobustGuard<T, &Self>> {
        RobustGuard::try_new(self)
    }

    /// Like [`Self::try_lock`], but the guard keeps the cell alive.
    pub fn try_lock_owned(self: &Arc<Self>) -> Option<RobustGuard<T, Arc<Self>>> {
        RobustGuard::try_new(Arc::clone(self))
    }
}

/// Not `Send`: the lock records the id of the thread that acquired it. `P` is a reference or an `Arc`.
pub(crate) struct RobustGuard<T, P: Deref<Target = RobustCell<T>>>(P, PhantomData<*mut T>);

impl<T, P: Deref<Target = RobustCell<T>>> RobustGuard<T, P> {
    fn try_new(cell: P) -> Option<Self> {
        // Relaxed: the `compare_exchange` below validates the value.
        let owner_id = cell.owner_id.load(Relaxed);
        if owner_id != 0 && !is_dead(owner_id) {
            return None;
        }
        // Acquire: pairs with the Release in `drop`. If the owner died, the kernel has ordered its writes before its exit.
        cell.owner_id.compare_exchange(owner_id, get_current_thread_id(), Acquire, Relaxed).ok()?;
        Some(Self(cell, PhantomData))
    }
}

impl<T, P: Deref<Target = RobustCell<T>>> Deref for RobustGuard<T, P> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: this thread holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T, P: Deref<Target = RobustCell<T>>> DerefMut for RobustGuard<T, P> {
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this thread holds the lock.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T, P: Deref<Target = RobustCell<T>>> Drop for RobustGuard<T, P> {
    fn drop(&mut self) {
        // Release: pairs with the Acquire in `try_new`.
        self.0.owner_id.store(0, Release);
    }
}
