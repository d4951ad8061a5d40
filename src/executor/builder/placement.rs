//! The builder's settings for the placement of threads and memory.

use std::path::PathBuf;

use super::{Builder, MAX_LIST_LENGTH};
use crate::error::{Error, ErrorKind};
use crate::os::memory;
use crate::placement::{CpuSelection, Intent, Plan};

/// The number of bytes that `RLIMIT_MEMLOCK` must leave free for threads and lanes that are allocated later.
const LOCKED_MEMORY_HEADROOM_BYTES: usize = 256 << 20;

impl<S: 'static> Builder<S> {
    /// Sets the number of stripes. The default is the number of cores minus one.
    ///
    /// The planner assigns CPUs that no other stripe of the process uses. If there are too few, the remaining stripes
    /// are unpinned, and park as soon as they are idle. It also avoids the CPUs of other processes' stripes if there
    /// are enough CPUs.
    pub fn stripes(mut self, count: usize) -> Self {
        self.placement.cpu_selection = CpuSelection::Automatic(Some(count));
        self
    }

    /// Sets the planner's placement strategy. By default, it places the stripes close together. Building fails if
    /// `intent` names a part of the topology that has too few CPUs.
    pub fn intent(mut self, intent: Intent) -> Self {
        self.placement.intent = intent;
        self
    }

    /// Makes the planner also choose CPUs for `count` producers. See
    /// [`Handle::pin_producer`](crate::Handle::pin_producer).
    pub fn producers(mut self, count: usize) -> Self {
        self.placement.producer_count = count;
        self
    }

    /// Runs one stripe on each of `cpus`, which are the operating system's CPU ids. The planner is not used.
    ///
    /// This method, [`stripes`](Self::stripes) and [`plan`](Self::plan) override each other, so the last call applies.
    /// Building fails if an [`intent`](Self::intent) is also set, or if there are [`producers`](Self::producers)
    /// without a CPU.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// # use striped_executor::placement::Topology;
    /// let cpu = *Topology::of_this_host()?.cpus_where(|cpu| cpu.allowed).last().unwrap();
    /// let executor = Executor::builder().cores([cpu]).build()?;
    /// assert_eq!(executor.plan().stripes, [cpu]);
    /// # anyhow::Ok(())
    /// ```
    pub fn cores(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        let stripes = cpus.into_iter().take(MAX_LIST_LENGTH).collect();
        self.with_explicit_plan(Plan { stripes, ..Plan::default() }, "`cores`".into())
    }

    /// Uses `plan` instead of the planner. If it does not fit this host, building fails with an error that names the
    /// CPU.
    pub fn plan(self, plan: Plan) -> Self {
        self.with_explicit_plan(plan, "`plan`".into())
    }

    /// Like [`plan`](Self::plan), but loads the plan from `path`. `stripectl plan` and `stripectl tune` write such
    /// files.
    ///
    /// Requires the `plan-file` feature.
    #[cfg(feature = "plan-file")]
    pub fn plan_file(self, path: impl AsRef<std::path::Path>) -> Self {
        match Plan::load(&path) {
            Ok(plan) => self.with_explicit_plan(plan, path.as_ref().display().to_string()),
            Err(error) => Self { deferred_error: Some(error), ..self },
        }
    }

    /// `source_name` identifies the setting or the file in error messages.
    fn with_explicit_plan(mut self, plan: Plan, source_name: String) -> Self {
        self.lane_bytes = plan.lane_bytes.unwrap_or(self.lane_bytes);
        self.idle = plan.idle.unwrap_or(self.idle);
        self.placement.cpu_selection = CpuSelection::Explicit(Box::new(plan), source_name);
        self
    }

    /// Reserves the stripes' CPUs with advisory locks on files in `directory`. The reservation applies to other
    /// executors, in any process, that use the same directory. The planner avoids reserved CPUs, and building fails if
    /// a reserved CPU is requested explicitly.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// # use striped_executor::placement::Intent;
    /// # let directory = tempfile::tempdir()?;
    /// let executor = Executor::builder().stripes(1).intent(Intent::Spread).reserve_cpus_in(directory.path()).build()?;
    /// # anyhow::Ok(())
    /// ```
    pub fn reserve_cpus_in(mut self, directory: impl Into<PathBuf>) -> Self {
        self.placement.lock_directory = Some(directory.into());
        self
    }

    /// If `is_strict` is true, building fails if a stripe gets no CPU, shares its CPU with another executor's stripe,
    /// or cannot spin as configured. The error names the processes that hold the lock on a shared CPU.
    ///
    /// By default, these conditions produce a warning in the log and in [`Plan::reasons`].
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// let error = Executor::builder().stripes(8192).strict_placement(true).build().unwrap_err();
    /// assert!(error.to_string().contains("found no free CPU"));
    /// ```
    pub fn strict_placement(mut self, is_strict: bool) -> Self {
        self.placement.is_strict = is_strict;
        self
    }

    /// Locks all current and future memory of the process into RAM (`mlockall`). It stays locked after shutdown.
    ///
    /// `RLIMIT_MEMLOCK` must leave 256 MiB free, because an allocation that reaches that limit aborts the process.
    /// Otherwise building fails, and the program's existing memory locks are unchanged.
    ///
    /// ```
    /// # use striped_executor::{ErrorKind, Executor};
    /// let builder = Executor::builder().stripes(1).lock_memory(true).huge_pages(true).real_time_priority(10);
    /// // These settings require privileges. The error names the one that is missing.
    /// if let Err(error) = builder.build() {
    ///     assert_eq!(error.kind(), ErrorKind::Unavailable);
    /// }
    /// ```
    pub fn lock_memory(self, lock_memory: bool) -> Self {
        Self { lock_memory, ..self }
    }

    /// Requests transparent huge pages for the lanes. Each lane then occupies a whole number of huge pages, whose size
    /// is 2 MiB on x86-64 and up to 512 MiB on Arm.
    pub fn huge_pages(self, huge_pages: bool) -> Self {
        Self { huge_pages, ..self }
    }

    /// Runs pinned stripes under `SCHED_FIFO` at `priority`, from 1 to 99. A stripe that never parks then starves all
    /// other threads on its CPU, including the kernel's.
    pub fn real_time_priority(mut self, priority: u8) -> Self {
        self.threads.real_time_priority = Some(priority);
        self
    }

    pub(super) fn prepare_memory(&self) -> Result<(), Error> {
        let make_error =
            |setting: &str, cause| Error::from_io(ErrorKind::Unavailable, format!("cannot enable `{setting}`"), cause);
        if self.huge_pages {
            memory::check_huge_pages().map_err(|cause| make_error("huge_pages", cause))?;
        }
        if self.lock_memory {
            memory::lock_all_memory(LOCKED_MEMORY_HEADROOM_BYTES).map_err(|cause| make_error("lock_memory", cause))?;
        }
        Ok(())
    }
}
