//! CPU selection: computes a [`Plan`], with its reasons, from a host's [`Topology`] and a [`Request`].
//!
//! A *hot thread* is a latency-critical thread that gets a dedicated CPU: a stripe, or a planned producer.
//!
//! ```
//! use striped_executor::placement::{Request, Topology};
//!
//! let plan = Topology::of_this_host()?.plan(&Request { stripes: 1, ..Request::default() })?;
//! println!("{plan}");
//! let executor = striped_executor::Executor::builder().plan(plan).build()?;
//! # anyhow::Ok(())
//! ```

mod cgroup;
mod claims;
mod cpu_list;
mod lock_holders;
mod plan;
#[cfg(feature = "plan-file")]
mod plan_file;
mod planner;
mod read;
mod reasons;
mod resolve;
pub(crate) mod status;
mod topology;

use std::sync::mpsc;
use std::thread::JoinHandle;

pub(crate) use claims::Claim;
pub use cpu_list::{format_cpu_list, parse_cpu_list};
pub use plan::{Intent, Plan, PlannedCpu, Request};
pub(crate) use resolve::{CpuSelection, PlacementSpec, ResolvedPlacement, WorkerPlacement, resolve_placement};
pub use topology::{Cpu, Nic, Node, Topology};

use crate::error::{Error, ErrorKind};
use crate::os::{affinity, sysfs::Directory};

/// Pins the calling thread to `cpu`, and verifies the affinity by reading it back from the kernel.
///
/// ```
/// # use striped_executor::ErrorKind;
/// # use striped_executor::placement::pin_current_thread;
/// assert_eq!(pin_current_thread(1 << 20).unwrap_err().kind(), ErrorKind::Unavailable);
/// ```
///
/// # Errors
/// If `cpu` is unavailable, or the system doesn't support pinning.
pub fn pin_current_thread(cpu: usize) -> Result<(), Error> {
    affinity::pin_to_cpu(cpu)
        .map_err(|cause| Error::from_io(ErrorKind::Unavailable, format!("cannot pin a thread to CPU {cpu}"), cause))
}

/// Moves the calling thread to the process's CPUs that have no stripe, or to all of them if there are none.
///
/// A thread inherits its parent's affinity, so call this first in a thread that other code spawns from a task. Under
/// real-time priority such a thread may never be scheduled: use [`spawn_unpinned`] instead.
///
/// ```
/// # use striped_executor::placement::leave_stripe_cpus;
/// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
/// let archive = || leave_stripe_cpus().map(|()| println!("slow work, on a spare CPU"));
/// let archiver = executor.submit("key", move |_| std::thread::spawn(archive))?.wait()?;
/// archiver.join().unwrap()?;
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// If the kernel rejects the affinity change. On systems without pinning, this does nothing and returns `Ok`.
pub fn leave_stripe_cpus() -> Result<(), Error> {
    let process = read_process_cpus()?;
    if !process.can_pin {
        return Ok(());
    }
    let spare_cpus = claims::Claims::lock().filter_spare_cpus(&process.default);
    affinity::set_current_thread_cpus(spare_cpus)
        .map_err(|cause| Error::from_io(ErrorKind::Unavailable, "cannot set the thread's CPU affinity", cause))?;
    Ok(())
}

/// Starts a thread on the process's CPUs that have no stripe, or on all of them if there are none. It can be called
/// from a task, including under real-time priority.
///
/// Threads that `body` starts inherit those CPUs, and a self-sizing thread pool counts them. A pool that a task
/// initializes lazily would have one thread, on the stripe's CPU, so initialize it like this:
///
/// ```
/// # use striped_executor::placement::spawn_unpinned;
/// # let executor = striped_executor::Executor::builder().stripes(1).build()?;
/// let start_pool = || rayon::ThreadPoolBuilder::new().build_global();
/// let starter = executor.submit("key", move |_| spawn_unpinned(start_pool))?.wait()??;
/// starter.join().unwrap()?;
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// If the thread can't be started.
pub fn spawn_unpinned<T: Send + 'static>(body: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>, Error> {
    let process = read_process_cpus()?;
    let spare_cpus = claims::Claims::lock().filter_spare_cpus(&process.default);
    // The new thread blocks until `start_sender` is dropped, so `body` runs only after the affinity has been set.
    let (start_sender, start_receiver) = mpsc::channel::<()>();
    let thread = std::thread::Builder::new().spawn(move || {
        let _ = start_receiver.recv();
        body()
    });
    let thread = thread.map_err(|cause| Error::from_io(ErrorKind::Unavailable, "cannot start a thread", cause))?;
    affinity::set_thread_cpus(&thread, &spare_cpus);
    drop(start_sender);
    Ok(thread)
}

fn read_process_cpus() -> Result<affinity::ProcessCpus, Error> {
    affinity::get_process_cpus()
        .map_err(|cause| Error::from_io(ErrorKind::Unavailable, "cannot read this process's CPUs", cause))
}

/// Returns whether the cgroup's CPU quota covers every pinned stripe of the process spinning, plus one CPU for
/// the other threads if any CPU has no stripe.
pub(crate) fn can_spin_within_quota() -> bool {
    let Some(quota) = cgroup::read_cpu_quota(&Directory::new("/")) else { return true };
    let stripe_cpus = claims::Claims::lock().list_claimed_cpus();
    let default_cpus = affinity::get_process_cpus().map(|process| process.default).unwrap_or_default();
    let has_spare_cpu = default_cpus.iter().any(|cpu| !stripe_cpus.contains(cpu));
    quota >= (stripe_cpus.len() + usize::from(has_spare_cpu)) as f64
}
