//! Shared test utilities: builders, synchronization, timeouts and task accounting.

use std::cell::OnceCell;
use std::io::Write;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, mpsc};
use std::time::{Duration, Instant};

use striped_executor::{At, Builder, Executor, Handle, Idle, Placement, Report};

/// A timeout that expires only if a test hangs.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);
pub const MIN_LANE_BYTES: usize = 1152;

pub const fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

/// Returns a builder whose panic handler does nothing. Also starts a watchdog for the calling test, once per thread.
pub fn create_builder<S: 'static>(stripe_count: usize) -> Builder<S> {
    thread_local!(static WATCHDOG: OnceCell<mpsc::Sender<()>> = const { OnceCell::new() });
    WATCHDOG.with(|watchdog| {
        watchdog.get_or_init(start_watchdog);
    });
    Executor::builder().stripes(stripe_count).on_panic(|_| ())
}

/// Starts a thread that aborts the process unless the returned sender is dropped within twice `TEST_TIMEOUT`.
fn start_watchdog() -> mpsc::Sender<()> {
    let (sender, receiver) = mpsc::channel();
    let test_name = std::thread::current().name().map(str::to_owned);
    let timeout = TEST_TIMEOUT * 2;
    std::thread::spawn(move || {
        if receiver.recv_timeout(timeout) == Err(mpsc::RecvTimeoutError::Timeout) {
            let message = format!("test {test_name:?} timed out after {timeout:?}\n");
            let _ = std::io::stderr().write_all(message.as_bytes());
            std::process::abort();
        }
    });
    sender
}

/// How a stripe idles, which selects the submit path. When tests run in parallel, a stripe from the free function
/// `create_builder` usually has no dedicated CPU, and therefore parks immediately.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdleMode {
    /// The stripe polls continuously. Submits execute no fence and send no notification.
    Spin,
    /// The default: the stripe polls for a limited time, then parks after a grace period.
    SpinThenPark,
    /// The stripe parks immediately. Submits execute a fence.
    Park,
}

impl IdleMode {
    pub const ALL: [Self; 3] = [Self::Spin, Self::SpinThenPark, Self::Park];

    /// Returns a builder of up to `stripe_count` stripes, pinned to explicit CPUs so that this mode takes effect.
    pub fn create_builder<S: 'static>(self, stripe_count: usize) -> Builder<S> {
        let cpus = core_affinity::get_core_ids().unwrap().into_iter().rev().take(stripe_count).map(|core| core.id);
        let idle = match self {
            Self::Spin => Idle::Spin,
            Self::SpinThenPark => Idle::default(),
            Self::Park => Idle::Park,
        };
        create_builder(stripe_count).cores(cpus).idle(idle)
    }

    /// Asserts that every stripe is pinned and idles in this mode. Call it after the executor has run tasks, and before
    /// it is closed.
    #[track_caller]
    pub fn assert_in_effect<S: 'static>(self, handle: &Handle<S>) {
        if self != Self::Spin {
            wait_until("every stripe has parked", || handle.stats().stripes.iter().all(|stripe| stripe.parks > 0));
        }
        for stripe in handle.stats().stripes {
            assert_eq!(stripe.placement, Placement::Pinned, "{self:?}");
            assert_eq!(stripe.parks == 0, self == Self::Spin, "{self:?}");
        }
    }
}

/// Panics with `message` as the payload, without calling the panic hook.
pub fn panic_silently(message: &'static str) {
    std::panic::resume_unwind(Box::new(message));
}

/// Polls `condition` until it returns `true`. Panics with `description` after `TEST_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TEST_TIMEOUT, "timed out after {TEST_TIMEOUT:?} waiting until {description}");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Shuts `executor` down and checks its report with `verify_report`.
#[track_caller]
pub fn shutdown_and_verify<S>(executor: Executor<S>) -> Report {
    verify_report(executor.shutdown())
}

/// Asserts that the executor terminated, and that every accepted task completed, panicked or was cancelled.
#[track_caller]
pub fn verify_report(report: Report) -> Report {
    assert!(report.terminated, "{report}");
    assert_eq!(report.accepted, report.completed + report.panicked + report.cancelled, "{report}");
    report
}

/// A one-shot latch: `wait` blocks until `open` has been called on any clone.
#[derive(Clone, Default)]
pub struct Gate(Arc<(Mutex<bool>, Condvar)>);

impl Gate {
    pub fn open(&self) {
        let (is_open, condvar) = &*self.0;
        *is_open.lock().unwrap() = true;
        condvar.notify_all();
    }

    pub fn wait(&self) {
        let (is_open, condvar) = &*self.0;
        let guard = is_open.lock().unwrap();
        let was_opened = *condvar.wait_timeout_while(guard, TEST_TIMEOUT, |is_open| !*is_open).unwrap().0;
        assert!(was_opened, "the gate was not opened within {TEST_TIMEOUT:?}");
    }
}

/// Keeps a stripe blocked in a task until the guard is dropped.
pub struct BlockGuard(Gate);

impl Drop for BlockGuard {
    fn drop(&mut self) {
        self.0.open();
    }
}

/// Submits a blocking task to `stripe`, and returns once the task has started.
pub fn block_stripe<S: 'static>(handle: &Handle<S>, stripe: usize) -> BlockGuard {
    let started = Gate::default();
    let release = Gate::default();
    let task_started = started.clone();
    let task_release = release.clone();
    let task = move |_: &mut S| {
        task_started.open();
        task_release.wait();
    };
    handle.producer().execute(At(stripe), task).unwrap();
    started.wait();
    BlockGuard(release)
}

/// Calls `submit` with 0, 1, 2 and so on until it returns `Err`. Returns the number of successful calls.
pub fn fill_queue<E>(mut submit: impl FnMut(u64) -> Result<(), E>) -> u64 {
    (0..10_000_000).find(|&index| submit(index).is_err()).expect("the queue is not full after 10,000,000 submits")
}

/// A shared list to which tasks and handlers append entries.
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Log<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Clone for Log<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T: Clone + Send + 'static> Log<T> {
    pub fn push(&self, entry: T) {
        self.0.lock().unwrap().push(entry);
    }

    pub fn to_vec(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }

    pub fn len(&self) -> usize {
        self.0.lock().unwrap().len()
    }

    /// Returns a handler that appends a clone of its argument.
    pub fn create_handler(&self) -> impl Fn(&T) + Send + Sync + use<T> {
        let log = self.clone();
        move |entry| log.push(entry.clone())
    }

    /// Returns a keyed task that appends `entry`.
    pub fn create_task(&self, entry: T) -> impl FnOnce(&mut ()) + Send + use<T> {
        let log = self.clone();
        move |()| log.push(entry)
    }

    /// Returns an unordered task that appends `entry`.
    pub fn create_unordered_task(&self, entry: T) -> impl FnOnce() + Send + use<T> {
        let log = self.clone();
        move || log.push(entry)
    }

    /// Waits until the log has at least `count` entries, and returns the first `count`.
    #[track_caller]
    pub fn wait_for_entries(&self, count: usize) -> Vec<T> {
        wait_until(&format!("the log has {count} entries"), || self.len() >= count);
        self.to_vec()[..count].to_vec()
    }
}

/// Counts the tokens that have been created and not yet dropped, to detect leaks and double drops.
#[derive(Clone, Default)]
pub struct TokenCounter(Arc<AtomicU64>);

pub struct Token(Arc<AtomicU64>);

impl TokenCounter {
    pub fn create_token(&self) -> Token {
        self.0.fetch_add(1, SeqCst);
        Token(Arc::clone(&self.0))
    }

    pub fn live_count(&self) -> u64 {
        self.0.load(SeqCst)
    }
}

impl Drop for Token {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

pub struct PanicsOnDrop;

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        panic_silently("in drop");
    }
}

/// Returns the part of the calling thread's name after the last `-`. For a worker, that is its index.
pub fn get_worker_suffix() -> String {
    std::thread::current().name().and_then(|name| name.rsplit('-').next()).unwrap_or_default().to_owned()
}

/// Shuts `executor` down, verifies its report, and returns the final state of stripe 0.
pub fn shutdown_into_state<S: Send>(executor: Executor<S>) -> S {
    let (report, states) = executor.shutdown_with_states();
    verify_report(report);
    states.into_iter().next().flatten().unwrap()
}

/// Busy-waits for `microseconds`.
pub fn spin_micros(microseconds: u64) {
    let start = Instant::now();
    while start.elapsed() < Duration::from_micros(microseconds) {}
}

/// Grows the calling thread's lane to stripe 0 to its maximum size.
pub fn warm_up_lane<S: 'static>(handle: &Handle<S>) {
    let blocker = block_stripe(handle, 0);
    fill_queue(|_| handle.try_execute(At(0), |_| ()));
    drop(blocker);
    handle.flush().unwrap();
}

pub fn create_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().build().unwrap()
}
