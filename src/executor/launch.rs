//! Starts the executor's threads, and defines the body of each worker thread.

use std::mem::DropGuard;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::final_states::FinalStates;
use crate::error::{Error, ErrorKind, catch_panic};
use crate::metrics::Histograms;
use crate::monitor::{AlarmOptions, PeriodicJob, run_monitor};
use crate::os::thread::{RobustCell, get_current_thread_id, reap_thread, set_real_time_priority};
use crate::os::{affinity, memory};
use crate::placement::Claim;
use crate::report::{HandlerOwner, with_dispatcher};
use crate::runtime::{Core, RoleGuard, TaskRunner};
use crate::stripe::{StateLifecycle, StripeLanes};
use crate::supervisor::{Launcher, WorkerThreads, run_supervisor};
use crate::sync::Signals;
use crate::task::TaskName;
use crate::worker::{HelperWorker, PoolRunner, StripeWorker};

/// The maximum length of a thread name on Linux.
const MAX_THREAD_NAME_BYTES: usize = 15;

/// The address space that must be free in addition to a new thread's stack. The allocator may reserve 64 MiB for each
/// thread.
const THREAD_HEADROOM_BYTES: usize = 144 << 20;

pub(crate) struct ThreadSpec {
    pub stack_bytes: Option<usize>,
    pub start_hook: Option<Box<dyn Fn() + Send + Sync>>,
    pub real_time_priority: Option<u8>,
    pub min_helpers: usize,
    pub helper_keep_alive: Duration,
}

/// Holds everything that is needed to start or replace the workers of one executor.
pub(crate) struct WorkerLauncher<S> {
    pub core: Arc<Core>,
    pub stripe_lanes: Vec<RobustCell<StripeLanes<S>>>,
    pub cpu_claims: Vec<Mutex<Option<Claim>>>,
    pub lifecycle: StateLifecycle<S>,
    pub threads: ThreadSpec,
    pub is_timing_enabled: bool,
    #[cfg(all(feature = "stack", target_os = "linux"))]
    pub capture_stacks: bool,
    #[cfg(feature = "slowest")]
    pub slowest_tasks: usize,
    /// The affinity of the helpers.
    pub spare_cpus: Vec<usize>,
    /// The affinity of the observer threads.
    pub monitor_cpus: Vec<usize>,
    /// The affinity of unpinned stripes.
    pub process_cpus: Vec<usize>,
    pub final_states: Arc<FinalStates<S>>,
    pub handlers: HandlerOwner,
}

/// The channel on which a worker of a new executor reports the result of its startup.
type StartupSender = mpsc::Sender<Result<(), Error>>;

impl<S: 'static> WorkerLauncher<S> {
    /// Starts all threads. Returns those of the supervisor, which joins the workers, and of the monitor. After an
    /// error, no thread is left running.
    pub fn start_threads(
        self,
        alarms: AlarmOptions,
        periodic_jobs: Vec<PeriodicJob>,
    ) -> Result<Vec<JoinHandle<()>>, Error> {
        let launcher = Arc::new(self);
        let mut worker_threads = WorkerThreads::new(launcher.clone(), launcher.core.workers.len());
        // Declared after `worker_threads`, so that after an error it closes the executor before they are joined.
        let close_guard = DropGuard::new(&*launcher, |launcher| {
            launcher.final_states.decide_to_drop();
            launcher.core.begin_draining();
        });
        let (startup_sender, startup_receiver) = mpsc::channel();
        for index in 0..launcher.stripe_lanes.len() + launcher.threads.min_helpers {
            let thread = Arc::clone(&launcher).start_worker(index, Some(startup_sender.clone()))?;
            worker_threads.adopt_thread(index, thread);
        }
        drop(startup_sender);

        // The observer threads start concurrently with the workers, but block on a channel until startup cannot fail.
        let (supervisor_sender, supervisor_receiver) = mpsc::channel();
        let supervisor_thread = launcher.spawn_observer("super", move |core| {
            if let Ok(worker_threads) = supervisor_receiver.recv() {
                run_supervisor(core, worker_threads);
            }
        });
        let (monitor_sender, monitor_receiver) = mpsc::channel::<PeriodicJobThreads>();
        let monitor_thread = launcher.spawn_observer("monitor", move |core| {
            if let Ok(job_threads) = monitor_receiver.recv() {
                run_monitor(core, alarms);
                drop(job_threads);
            }
        });
        let spawn_results = [supervisor_thread, monitor_thread];

        let outcome = wait_for_startup(&spawn_results, startup_receiver)
            .and_then(|()| launcher.start_periodic_jobs(periodic_jobs));
        let observer_threads = spawn_results.into_iter().flatten();
        match outcome {
            Ok(job_threads) => {
                supervisor_sender.send(worker_threads).expect("the supervisor thread is blocked on its receiver");
                monitor_sender.send(job_threads).expect("the monitor thread is blocked on its receiver");
                DropGuard::dismiss(close_guard);
                Ok(observer_threads.collect())
            }
            Err(error) => {
                drop(supervisor_sender);
                drop(monitor_sender);
                for thread in observer_threads {
                    reap_thread(thread);
                }
                Err(error)
            }
        }
    }

    fn start_periodic_jobs(&self, jobs: Vec<PeriodicJob>) -> Result<PeriodicJobThreads, Error> {
        let mut job_threads = PeriodicJobThreads::default();
        for job in jobs {
            let (stop_sender, stop_receiver) = mpsc::channel();
            let thread = self.spawn_observer("log", move |core| job.run_until_stopped(core, &stop_receiver))?;
            job_threads.threads.push(thread);
            job_threads.stop_senders.push(stop_sender);
        }
        Ok(job_threads)
    }

    /// Spawns a thread that avoids the stripes' CPUs, and that sends its reports through a dispatcher.
    fn spawn_observer(
        &self,
        role: &'static str,
        body: impl FnOnce(&Core) + Send + 'static,
    ) -> Result<JoinHandle<()>, Error> {
        let core = Arc::clone(&self.core);
        let cpus = self.monitor_cpus.clone();
        let handlers = Arc::clone(&self.handlers);
        self.spawn_thread(role, None, move || {
            // A failure is ignored, because the thread works on any CPU.
            let _ = affinity::set_current_thread_cpus(cpus);
            with_dispatcher(core.workers[0].id, || {
                // `body` ends by dropping user values, such as the hooks or a log's writer, whose destructors may
                // panic.
                if let Err(panic_message) = catch_panic(|| body(&core)) {
                    let error = Error::new(ErrorKind::Panicked, format!("the {role} thread panicked: {panic_message}"));
                    core.reporter.error.report(&error.with_executor(core.get_label()));
                }
            });
            // The panic hook reports any panic in a handler's destructor.
            let _ = catch_panic(|| drop(handlers));
        })
    }

    fn spawn_thread(
        &self,
        role: &str,
        stack_bytes: Option<usize>,
        body: impl FnOnce() + Send + 'static,
    ) -> Result<JoinHandle<()>, Error> {
        // The executor's name is truncated, so that `role` is always visible in `top`.
        let prefix_length = self.core.name.floor_char_boundary(MAX_THREAD_NAME_BYTES.saturating_sub(1 + role.len()));
        let name = format!("{}-{role}", &self.core.name[..prefix_length]);
        let advice = "decrease `stripes`, `helpers` or `stack_bytes`, or increase the process's limits";
        let make_error =
            |cause| Error::from_io(ErrorKind::Unavailable, format!("cannot start thread `{name}` ({advice})"), cause);
        memory::check_address_space(stack_bytes.unwrap_or(0).saturating_add(THREAD_HEADROOM_BYTES))
            .map_err(make_error)?;
        let mut builder = thread::Builder::new().name(name.clone());
        if let Some(stack_bytes) = stack_bytes {
            builder = builder.stack_size(stack_bytes);
        }
        builder.spawn(body).map_err(make_error)
    }

    /// `startup_sender` is `None` for a thread that the supervisor starts.
    fn start_worker(
        self: Arc<Self>,
        index: usize,
        startup_sender: Option<StartupSender>,
    ) -> Result<JoinHandle<()>, Error> {
        let status = &self.core.workers[index];
        let role = match index.checked_sub(self.stripe_lanes.len()) {
            Some(helper_number) => format!("h{helper_number}"),
            None => index.to_string(),
        };
        let had_exited = status.has_exited();
        status.set_exited(false);
        let launcher = Arc::clone(&self);
        let outcome =
            self.spawn_thread(&role, self.threads.stack_bytes, move || launcher.run_worker(index, startup_sender));
        if outcome.is_err() {
            status.set_exited(had_exited);
        }
        outcome.map_err(|error| error.with_stripe(index))
    }

    fn run_worker(&self, index: usize, startup_sender: Option<StartupSender>) {
        let is_replacement = startup_sender.is_none();
        // A startup error is sent to the builder's caller. For a replacement thread, the closure returns it instead.
        let report_startup = |outcome: Result<(), Error>| match startup_sender {
            Some(sender) => {
                let _ = sender.send(outcome);
                None
            }
            None => outcome.err(),
        };
        let setup_outcome = self.set_up_thread(index);
        let prepare_thread = || setup_outcome.and_then(|()| self.run_start_hook(index));
        let runner = TaskRunner::new(&self.core, index);
        let role_guard = RoleGuard::enter_worker(&runner.context);
        if let Some(cell) = self.stripe_lanes.get(index) {
            let mut lanes = cell.try_lock().expect("a stripe gets a new thread only after the previous one has died");
            let mut worker = StripeWorker::new(PoolRunner::new(runner), &mut lanes, &self.lifecycle);
            if let Some(cause) = report_startup(worker.stripe.core.start(is_replacement, prepare_thread)) {
                worker.stripe.core.stop(cause);
            }
            worker.run();
            let state = self.finish_stripe(&mut worker, index);
            self.dispose_of_state(worker, index, state);
            drop(role_guard);
        } else {
            let helper = HelperWorker::new(PoolRunner::new(runner));
            if let Some(cause) = report_startup(prepare_thread()) {
                self.core.reporter.error.report(&cause.with_executor(self.core.get_label()));
            }
            let is_elastic = index >= self.stripe_lanes.len() + self.threads.min_helpers;
            helper.run(if is_elastic { self.threads.helper_keep_alive } else { Duration::MAX });
            drop(role_guard);
        }
        self.mark_exited(index);
    }

    /// Returns the stripe's final state. If the state must be retained, the stripe is marked as exited now.
    pub(super) fn finish_stripe(&self, worker: &mut StripeWorker<'_, S>, index: usize) -> Option<S> {
        let state = worker.stripe.core.finish()?;
        if !self.final_states.is_decided() {
            self.core.stripes[index].set_retains_state(true);
            self.mark_exited(index);
        }
        Some(state)
    }

    /// Blocks until the executor's owner has decided to keep or drop `state`. The caller must then call `mark_exited`.
    pub(super) fn dispose_of_state(&self, mut worker: StripeWorker<'_, S>, index: usize, state: Option<S>) {
        let state_to_drop = state.and_then(|state| self.final_states.store_if_kept(index, state));
        worker.stripe.core.drop_state(state_to_drop);
        drop(worker);
        self.core.stripes[index].set_retains_state(false);
    }

    /// Pins the calling thread, or resets its inherited affinity. Then sets its priority and allocates its histograms.
    fn set_up_thread(&self, index: usize) -> Result<(), Error> {
        let worker = &self.core.workers[index];
        let pin_outcome = match worker.placement.cpu {
            Some(cpu) => affinity::pin_to_cpu(cpu).map_err(|cause| {
                Error::from_io(ErrorKind::Unavailable, format!("cannot pin stripe {index} to CPU {cpu}"), cause)
                    .with_stripe(index)
            }),
            None => {
                let cpus = if index < self.stripe_lanes.len() { &self.process_cpus } else { &self.spare_cpus };
                // After a failure, the thread keeps its current affinity. It is reported as unpinned in both cases.
                let _ = affinity::set_current_thread_cpus(cpus.iter().copied());
                Ok(())
            }
        };
        worker.set_thread_id(get_current_thread_id());
        pin_outcome?;
        #[cfg(all(feature = "stack", target_os = "linux"))]
        if self.capture_stacks {
            crate::os::stack::unblock_capture_signal();
        }
        if let Some(priority) = self.threads.real_time_priority
            && worker.placement.cpu.is_some()
            && let Err(cause) = set_real_time_priority(priority)
        {
            let message = format!("cannot set real-time priority {priority} for stripe {index}: {cause}");
            return Err(Error::new(ErrorKind::Unavailable, message).with_stripe(index));
        }
        self.allocate_histograms(index)
    }

    /// Does nothing if timing is off, or if an earlier thread of worker `index` has allocated them.
    pub(super) fn allocate_histograms(&self, index: usize) -> Result<(), Error> {
        let worker = &self.core.workers[index];
        if !self.is_timing_enabled || worker.histograms.get().is_some() {
            return Ok(());
        }
        let histograms = Histograms::new(worker.placement.node, self.core.clock);
        #[cfg(feature = "slowest")]
        let histograms = histograms.and_then(|histograms| self.attach_history(histograms));
        let Some(histograms) = histograms else {
            let message = "cannot allocate a stripe's histograms; decrease `stripes`, or set `timing` to `Off`";
            return Err(Error::new(ErrorKind::Unavailable, message).with_stripe(index));
        };
        let _ = worker.histograms.set(histograms);
        Ok(())
    }

    /// Returns `None` if the flight recorder's buffer cannot be allocated.
    #[cfg(feature = "slowest")]
    fn attach_history(&self, mut histograms: Histograms) -> Option<Histograms> {
        let make_history = || crate::metrics::History::new(self.slowest_tasks);
        histograms.history = (self.slowest_tasks > 0).then(make_history);
        #[cfg(feature = "recorder")]
        if let Some(trigger) = &self.core.trigger {
            let recorder = crate::metrics::Recorder::new(Arc::clone(trigger))?;
            histograms.history.get_or_insert_with(make_history).recorder = Some(recorder);
        }

        Some(histograms)
    }

    pub(super) fn run_start_hook(&self, index: usize) -> Result<(), Error> {
        const HOOK_NAME: &TaskName = &TaskName::new("the thread's start hook");
        let call_hook = || match &self.threads.start_hook {
            Some(hook) => catch_panic(hook),
            None => Ok(()),
        };
        let outcome = self.core.workers[index].make_meter(self.core.clock).run_hook(HOOK_NAME, call_hook);
        outcome.map_err(|panic_message| {
            let message = format!("the start hook of worker {index} panicked: {panic_message}");
            Error::new(ErrorKind::Panicked, message).with_stripe(index)
        })
    }

    pub(super) fn mark_exited(&self, index: usize) {
        if let Some(claim) = self.cpu_claims.get(index) {
            *claim.lock().unwrap_or_else(PoisonError::into_inner) = None;
        }
        self.core.workers[index].set_thread_id(0);
        self.core.workers[index].set_exited(true);
        if let Some(stripe) = self.core.stripes.get(index) {
            stripe.waiters.wake_all();
        }
        self.core.pool_waiters.queue.wake_all();
        self.core.exit_waiters.wake_all();

        self.core.supervisor_doorbell.notify(Signals::DRAIN);
        self.core.monitor_doorbell.notify(Signals::DRAIN);
    }
}

/// Blocks until every worker has reported its startup. Returns the first error, starting with those in `spawn_results`.
fn wait_for_startup(
    spawn_results: &[Result<JoinHandle<()>, Error>],
    startup_receiver: mpsc::Receiver<Result<(), Error>>,
) -> Result<(), Error> {
    for result in spawn_results {
        if let Err(error) = result {
            return Err(error.clone());
        }
    }
    startup_receiver.into_iter().collect()
}

impl<S: 'static> Launcher for WorkerLauncher<S> {
    fn start_thread(self: Arc<Self>, index: usize) -> Result<JoinHandle<()>, Error> {
        self.start_worker(index, None)
    }

    fn cancel_queued_tasks(&self, index: usize, cause: &Error) {
        let status = &self.core.workers[index];
        let runner = TaskRunner::new(&self.core, index);
        let _role_guard = RoleGuard::enter_worker(&runner.context);
        let pool = PoolRunner::for_cancelling(runner);
        let Some(mut lanes) = self.stripe_lanes.get(index).and_then(RobustCell::try_lock) else {
            HelperWorker::new(pool).run(Duration::ZERO);
            status.set_exited(true);
            return;
        };
        let mut worker = StripeWorker::new(pool, &mut lanes, &self.lifecycle);
        if self.core.stripes[index].health.get_stop_cause().is_none() {
            worker.stripe.core.stop(cause);
        }
        let is_replacement = true;
        // A stopped stripe builds no state, so this cannot fail.
        let _ = worker.stripe.core.start(is_replacement, || Ok(()));
        if worker.run_until_idle() && !status.has_exited() {
            // The other workers may be parked, waiting for the task in which this stripe's thread died.
            self.core.notify_all(Signals::WAKE);
            self.mark_exited(index);
        }
    }
}

/// The threads of the periodic jobs. Dropping this runs each job one last time, and joins its thread.
#[derive(Default)]
struct PeriodicJobThreads {
    /// Dropping a sender stops its job.
    stop_senders: Vec<mpsc::Sender<()>>,
    threads: Vec<JoinHandle<()>>,
}

impl Drop for PeriodicJobThreads {
    fn drop(&mut self) {
        // All jobs are signalled before any is joined, so that a stalled job does not delay the others.
        self.stop_senders.clear();
        for thread in self.threads.drain(..) {
            reap_thread(thread);
        }
    }
}
