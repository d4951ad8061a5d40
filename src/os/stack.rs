//! Captures the stack trace of another thread of this process, by sending it a signal whose handler unwinds the stack.
//!
//! The handler writes only to statics, so a late signal is harmless, even after the executor has been dropped.

use std::fmt::Write;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::thread::{ThreadState, get_cpu_clock_id, get_current_thread_id, read_proc_entry, read_thread_state};

const CAPTURE_TIMEOUT: Duration = Duration::from_millis(250);
const IDLE: u32 = 0;
const UNWINDING: u32 = u32::MAX - 1;
const DONE: u32 = u32::MAX;

/// The state of the current capture: `IDLE`, then the target thread's id, then `UNWINDING`, then `DONE`.
static CAPTURE_STATE: AtomicU32 = AtomicU32::new(IDLE);
/// Return addresses, up to the first zero. Relaxed: `CAPTURE_STATE` orders the accesses.
static FRAMES: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; _];

extern "C" fn record_stack_frames(_signal: libc::c_int) {
    // Acquire: pairs with the Release in `capture_stack_trace`, which has cleared the frames.
    if CAPTURE_STATE.compare_exchange(get_current_thread_id(), UNWINDING, Acquire, Relaxed).is_err() {
        return;
    }
    // The unwinder must not interrupt itself.
    if !std::thread::panicking() {
        let mut slots = FRAMES.iter();
        // SAFETY: `errno` is thread-local. `trace_unsynchronized` neither allocates nor takes the `backtrace` crate's
        // lock, and `CAPTURE_STATE` allows only one thread to unwind at a time.
        unsafe {
            let errno = *libc::__errno_location();
            backtrace::trace_unsynchronized(|frame| {
                let Some(slot) = slots.next() else { return false };
                slot.store(frame.ip().addr(), Relaxed);
                true
            });
            *libc::__errno_location() = errno;
        }
    }
    // Release: pairs with the Acquire in `capture_stack_trace`.
    CAPTURE_STATE.store(DONE, Release);
}

fn get_signal_handler(signal: libc::c_int) -> Option<libc::sighandler_t> {
    // SAFETY: all zeros is a valid `sigaction`, and the call only writes one.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        (libc::sigaction(signal, std::ptr::null(), &mut action) == 0).then_some(action.sa_sigaction)
    }
}

static SIGNAL: LazyLock<Option<(libc::c_int, libc::sighandler_t)>> = LazyLock::new(install_handler);

/// Unblocks the capture signal on the calling thread, which may have inherited a mask that blocks every signal.
pub(crate) fn unblock_capture_signal() {
    let Some((signal, _)) = *SIGNAL else { return };
    // SAFETY: all zeros is an empty signal set. The calls access no memory other than `set`.
    unsafe {
        let mut set: libc::sigset_t = std::mem::zeroed();
        libc::sigaddset(&mut set, signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &set, std::ptr::null_mut());
    }
}

/// Installs the handler on an unused real-time signal, and returns the signal and the handler.
fn install_handler() -> Option<(libc::c_int, libc::sighandler_t)> {
    let handler = record_stack_frames as *const () as libc::sighandler_t;
    // The unwinder initializes itself on first use, which must not happen in a signal handler.
    backtrace::trace(|_| false);
    // Programs typically use the lowest real-time signals, and tools such as valgrind and qemu the highest.
    let signal = (libc::SIGRTMIN()..libc::SIGRTMAX() - 4)
        .rev()
        .find(|&signal| get_signal_handler(signal) == Some(libc::SIG_DFL))?;
    // SAFETY: all zeros is a valid `sigaction` with an empty mask, and the handler has the right signature.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = handler;
        action.sa_flags = libc::SA_RESTART;
        (libc::sigaction(signal, &action, std::ptr::null_mut()) == 0).then_some((signal, handler))
    }
}

/// A one-shot timer on a thread's CPU-time clock, which is deleted on drop. The kernel delivers its signal on return to
/// user mode, so the signal can't interrupt a system call that the thread was about to make.
struct CpuTimer(libc::c_int);

impl CpuTimer {
    fn start(thread_id: u32, signal: libc::c_int) -> Option<Self> {
        // SAFETY: all zeros is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { std::mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = signal;
        event.sigev_notify_thread_id = thread_id as _;
        let mut timer_id = 0;
        // SAFETY: the kernel reads `event` and writes `timer_id`.
        let status = unsafe {
            libc::syscall(libc::SYS_timer_create, get_cpu_clock_id(thread_id), &raw const event, &raw mut timer_id)
        };
        if status != 0 {
            return None;
        }
        let timer = Self(timer_id);

        // SAFETY: all zeros is a valid `itimerspec`.
        let mut expiration: libc::itimerspec = unsafe { std::mem::zeroed() };
        expiration.it_value.tv_nsec = 100_000;
        let old_value = std::ptr::null_mut::<libc::itimerspec>();
        // SAFETY: the kernel only reads `expiration`, and `old_value` may be null.
        let status = unsafe { libc::syscall(libc::SYS_timer_settime, timer_id, 0, &raw const expiration, old_value) };
        (status == 0).then_some(timer)
    }
}

impl Drop for CpuTimer {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointers.
        unsafe { libc::syscall(libc::SYS_timer_delete, self.0) };
    }
}

/// Returns whether a signal can safely interrupt the system call in `syscall_line`, from the thread's `syscall` entry.
///
/// `SA_RESTART` does not cover `poll`, `epoll_wait` or a socket with a timeout, among others: see signal(7).
fn can_be_interrupted(syscall_line: &str) -> bool {
    let mut fields = syscall_line.split_whitespace();
    match fields.next().map(str::parse::<libc::c_long>) {
        Some(Ok(libc::SYS_futex | libc::SYS_clock_nanosleep | libc::SYS_nanosleep)) => true,
        Some(Ok(libc::SYS_read | libc::SYS_write)) => {
            let descriptor = fields.next().and_then(|hex| u32::from_str_radix(hex.trim_start_matches("0x"), 16).ok());
            let target =
                descriptor.and_then(|descriptor| std::fs::read_link(format!("/proc/self/fd/{descriptor}")).ok());
            // An interrupted `write` may be partial, so only `read` is safe.
            syscall_line.starts_with(&format!("{} ", libc::SYS_read))
                && target.is_some_and(|target| !target.to_string_lossy().starts_with("socket:"))
        }
        _ => false,
    }
}

/// Returns the symbolized stack trace of `thread_id`, innermost frame first, or the reason why it is unavailable.
pub(crate) fn capture_stack_trace(thread_id: u32) -> Result<String, &'static str> {
    static CAPTURE_LOCK: Mutex<()> = Mutex::new(());
    let _guard = CAPTURE_LOCK.lock().unwrap_or_else(PoisonError::into_inner);
    let (signal, handler) = SIGNAL.ok_or("no real-time signal is free")?;
    if get_signal_handler(signal) != Some(handler) {
        return Err("the program has replaced the signal handler");
    }
    // Acquire: pairs with the Release in the handler, which may still be running after a capture timed out.
    if CAPTURE_STATE.load(Acquire) == UNWINDING {
        return Err("an earlier capture has not finished");
    }
    let (is_running, can_be_interrupted) = match (read_proc_entry(thread_id, "syscall"), read_thread_state(thread_id)) {
        (Some(syscall_line), _) => (syscall_line.starts_with("running"), can_be_interrupted(&syscall_line)),
        // After `setuid`, or with file capabilities, only root may read the `syscall` entry.
        (None, Some(ThreadState::Runnable)) => (true, false),
        (None, Some(ThreadState::Blocked(Some(function)))) => {
            (false, ["futex", "nanosleep", "pipe_read"].iter().any(|name| function.contains(name)))
        }
        (None, _) => return Err("the thread's state is not available in /proc"),
    };
    if !is_running && !can_be_interrupted {
        return Err("a signal could make the thread's system call fail");
    }
    for slot in &FRAMES {
        slot.store(0, Relaxed);
    }
    // Release: pairs with the Acquire in the handler.
    CAPTURE_STATE.store(thread_id, Release);
    let _timer = if is_running {
        CpuTimer::start(thread_id, signal)
    } else {
        // SAFETY: the target is a thread of this process, and the handler of `signal` was verified above.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread_id, signal) };
        None
    };
    let start = Instant::now();
    // Acquire: pairs with the Release in the handler.
    while CAPTURE_STATE.load(Acquire) != DONE {
        if start.elapsed() > CAPTURE_TIMEOUT {
            // Relaxed: this only cancels the request if the handler has not started.
            let _ = CAPTURE_STATE.compare_exchange(thread_id, IDLE, Relaxed, Relaxed);
            return Err("timed out waiting for the thread's signal handler");
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    let stack_trace = symbolize_frames();
    if stack_trace.is_empty() {
        return Err("the thread is panicking");
    }
    Ok(stack_trace)
}

fn symbolize_frames() -> String {
    let mut text = String::new();
    for address in FRAMES.iter().map(|slot| slot.load(Relaxed)).take_while(|&address| address != 0) {
        let previous_len = text.len();
        backtrace::resolve(std::ptr::without_provenance_mut(address), |symbol| {
            if let Some(name) = symbol.name() {
                let _ = write!(text, "\n    at {name:#}");
            }
            if let (Some(file), Some(line)) = (symbol.filename(), symbol.lineno()) {
                let _ = write!(text, " ({}:{line})", file.display());
            }
        });
        if text.len() == previous_len {
            let _ = write!(text, "\n    at {address:#x}");
        } else if text[previous_len..].contains("record_stack_frames") {
            // All frames up to this one belong to the signal handler.
            text.clear();
        }
    }
    text.trim_start_matches('\n').to_owned()
}
