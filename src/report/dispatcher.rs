//! Delivers the reports of an observer thread, such as the monitor, on a separate dispatcher thread.
//!
//! A handler may run for any length of time. It may also wait for the executor, which may need the supervisor to start
//! a thread.

use std::cell::{Cell, RefCell};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use crate::worker_id::WorkerId;

/// While this many reports are queued, further reports are logged instead of delivered.
const QUEUE_CAPACITY: usize = 4096;

type ReportCallback = Box<dyn FnOnce() + Send>;

struct DispatcherThread {
    sender: SyncSender<ReportCallback>,
    handle: JoinHandle<()>,
}

impl DispatcherThread {
    /// Returns `None` if the thread cannot be started.
    fn try_spawn(executor_id: WorkerId) -> Option<Self> {
        let (sender, receiver) = sync_channel::<ReportCallback>(QUEUE_CAPACITY);
        let run_deliveries = move || {
            OBSERVED_EXECUTOR.set(Some(executor_id));
            for delivery in receiver {
                delivery();
            }
        };
        let handle = std::thread::Builder::new().name("stripe-reports".into()).spawn(run_deliveries).ok()?;
        Some(Self { sender, handle })
    }
}

struct Dispatcher {
    /// The id of the executor's first worker, which identifies the executor.
    executor_id: WorkerId,
    /// Started at the first report.
    thread: Option<DispatcherThread>,
}

thread_local! {
    static DISPATCHER: RefCell<Option<Dispatcher>> = const { RefCell::new(None) };
    static OBSERVED_EXECUTOR: Cell<Option<WorkerId>> = const { Cell::new(None) };
}

/// Calls `run_observer`, and sends its reports to a dispatcher thread. Returns when all of them have been delivered.
pub(crate) fn with_dispatcher(executor_id: WorkerId, run_observer: impl FnOnce()) {
    OBSERVED_EXECUTOR.set(Some(executor_id));
    DISPATCHER.set(Some(Dispatcher { executor_id, thread: None }));
    run_observer();
    if let Some(Dispatcher { thread: Some(thread), .. }) = DISPATCHER.take() {
        drop(thread.sender);
        // Each delivery catches its own panics, so the join cannot fail.
        let _ = thread.handle.join();
    }
}

/// Returns whether the calling thread is an observer of the executor `executor_id`, or the dispatcher of one.
pub(crate) fn is_observer_of(executor_id: WorkerId) -> bool {
    OBSERVED_EXECUTOR.get() == Some(executor_id)
}

/// Queues `delivery` on the calling thread's dispatcher, or runs it immediately if there is none.
///
/// Returns false if `delivery` could not be queued, and was dropped.
pub(super) fn try_dispatch(delivery: impl FnOnce() + Send + 'static) -> bool {
    let sender = DISPATCHER.try_with(|dispatcher| {
        let mut dispatcher = dispatcher.borrow_mut();
        let Dispatcher { executor_id, thread } = dispatcher.as_mut()?;
        if thread.is_none() {
            *thread = DispatcherThread::try_spawn(*executor_id);
        }
        Some(thread.as_ref()?.sender.clone())
    });
    if let Ok(Some(sender)) = sender {
        return sender.try_send(Box::new(delivery)).is_ok();
    }
    delivery();
    true
}
