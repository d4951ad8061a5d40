//! Resolves the builder's placement settings into a CPU and an idle strategy for each stripe, on the current host.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::claims::{Claim, Claims, CpuLocks, get_advisory_lock_path, get_reservation_path};
use super::cpu_list::format_cpu_list;
use super::lock_holders::describe_holders;
use super::plan::{Intent, Plan, Request};
use super::topology::{Cpu, Topology};
use crate::config::{Idle, SHORT_SPIN_DURATION};
use crate::error::{Error, ErrorKind};
use crate::os::affinity::CAN_PIN;
use crate::placement::status::Placement;

const MAX_STRIPES: usize = 8192;
const DEFAULT_SIMULATED_STRIPES: usize = 4;

#[derive(Clone, Debug)]
pub(crate) enum CpuSelection {
    /// The planner places this many stripes. `None` means one per core, minus one.
    Automatic(Option<usize>),
    /// A user-specified plan, and the name of the setting that supplied it.
    Explicit(Box<Plan>, String),
}

#[derive(Clone, Debug)]
pub(crate) struct PlacementSpec {
    pub cpu_selection: CpuSelection,
    pub intent: Intent,
    pub producer_count: usize,
    pub lock_directory: Option<PathBuf>,
    pub is_strict: bool,
}

/// The CPU, NUMA node and idle strategy of a worker.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WorkerPlacement {
    pub cpu: Option<usize>,
    /// `None` on a single-node host.
    pub node: Option<usize>,
    pub placement: Placement,
    pub idle: Idle,
}

impl WorkerPlacement {
    pub const UNPINNED: Self = Self { cpu: None, node: None, placement: Placement::Surplus, idle: Idle::Park };
}

#[derive(Default)]
pub(crate) struct ResolvedPlacement {
    pub stripes: Vec<(WorkerPlacement, Option<Claim>)>,
    pub plan: Plan,
    /// The affinity of unpinned threads: the CPUs with no hot thread, or all CPUs if each has one.
    pub spare_cpus: Vec<usize>,
    pub monitor_cpus: Vec<usize>,
    /// All the CPUs that the process uses by default.
    pub process_cpus: Vec<usize>,
    /// Whether a caller and a stripe can run at the same time.
    pub is_parallel: bool,
    /// One message for each way in which the placement is worse than requested.
    pub warnings: Vec<String>,
}

pub(crate) fn resolve_placement(spec: &PlacementSpec, idle: Idle) -> Result<ResolvedPlacement, Error> {
    // Stripes on user-specified CPUs use the requested idle strategy, regardless of the cgroup's quota.
    let is_explicit = matches!(spec.cpu_selection, CpuSelection::Explicit(..));
    let process = super::read_process_cpus()?;
    let host = Topology::from_process_cpus(&process);
    let host = if is_explicit { host } else { host.with_quota() };
    // If the user has restricted the CPUs, pinning is attempted even in a sandbox, so that its failure is an error.
    let can_pin = process.can_pin || CAN_PIN && (is_explicit || !spec.is_unrestricted());
    let process_cpus = host.cpus_where(|cpu| cpu.allowed);
    let mut claims = Claims::lock();
    let (stripe_count, mut plan, mut locks) = spec.plan_and_lock_cpus(&host, claims.list_claimed_cpus())?;
    let shared_cpus = Vec::from_iter(
        locks.keys().copied().filter(|cpu| can_pin && locks[cpu].is_shared && plan.stripes.contains(cpu)),
    );
    let is_parallel = process_cpus.len() > 1 || plan.stripes.iter().any(|cpu| !process_cpus.contains(cpu));
    let is_quota_sufficient = host.cpu_quota.is_none_or(|quota| quota > 1.0 && quota >= stripe_count as f64);
    let may_spin = is_explicit || (is_parallel && is_quota_sufficient);
    // Adaptive spinning requires a dedicated CPU.
    let idle = if idle == Idle::Adaptive && !(can_pin && is_parallel) {
        Idle::SpinThenPark(SHORT_SPIN_DURATION)
    } else {
        idle
    };
    let idle_on_cpu = if may_spin { idle } else { Idle::Park };

    let mut stripes = Vec::with_capacity(stripe_count);
    for stripe_index in 0..stripe_count {
        let Some(&cpu) = plan.stripes.get(stripe_index) else {
            stripes.push((WorkerPlacement::UNPINNED, None));
            continue;
        };
        let worker_placement = if can_pin {
            let node = host.cpu(cpu).and_then(|cpu| cpu.node).filter(|_| host.nodes.len() > 1);
            let placement = if may_spin { Placement::Pinned } else { Placement::PinnedWithoutSpinning };
            WorkerPlacement { cpu: Some(cpu), node, placement, idle: idle_on_cpu }
        } else {
            WorkerPlacement { placement: Placement::Unsupported, idle: idle_on_cpu, ..WorkerPlacement::UNPINNED }
        };
        // The first stripe also takes the producers' locks. Without pinning, the locks are released here.
        let mut held_locks = Vec::new();
        for locked_cpu in std::iter::once(&cpu).chain(&plan.producers) {
            if let Some(cpu_locks) = locks.remove(locked_cpu)
                && can_pin
            {
                held_locks.push(cpu_locks);
            }
        }
        stripes.push((worker_placement, Some(claims.claim_cpu(cpu, held_locks))));
    }
    let mut spare_cpus = claims.filter_spare_cpus(&process_cpus);
    if spare_cpus.iter().any(|cpu| !plan.producers.contains(cpu)) {
        spare_cpus.retain(|cpu| !plan.producers.contains(cpu));
    }
    // The monitor is pinned only by an explicit plan: a later executor may need an automatically chosen CPU.
    let monitor_cpus = match plan.monitor {
        Some(cpu) if is_explicit => vec![cpu],
        _ => spare_cpus.clone(),
    };
    drop(claims);
    let mut warnings = collect_warnings(&stripes, idle, &shared_cpus);
    if spec.is_strict && !warnings.is_empty() {
        // Release this build's own locks, so that it is not among the holders.
        drop(stripes);
        drop(locks);
        for cpu in shared_cpus {
            warnings.push(format!("CPU {cpu} is locked by {}", describe_holders(&get_advisory_lock_path(cpu))));
        }
        return Err(Error::new(ErrorKind::Unavailable, format!("`strict_placement`: {}", warnings.join("; "))));
    }
    plan.reasons.extend(warnings.iter().map(|warning| format!("Warning: {warning}.")));
    Ok(ResolvedPlacement { stripes, plan, spare_cpus, monitor_cpus, process_cpus, is_parallel, warnings })
}

fn collect_warnings(stripes: &[(WorkerPlacement, Option<Claim>)], idle: Idle, shared_cpus: &[usize]) -> Vec<String> {
    let mut warnings = Vec::new();
    let mut add_warning = |placement: Placement, description: &str| {
        let count = stripes.iter().filter(|(worker, _)| worker.placement == placement).count();
        if count > 0 {
            warnings.push(format!("{count} of {} stripes {description}", stripes.len()));
        }
    };
    add_warning(Placement::Surplus, "found no free CPU, and are unpinned");
    add_warning(Placement::Unsupported, "are unpinned, because this system or sandbox can't pin threads");
    if idle != Idle::Park {
        add_warning(Placement::PinnedWithoutSpinning, "park immediately, because there is too little CPU time to spin");
    }
    if !shared_cpus.is_empty() {
        warnings.push(format!("another executor has a hot thread on CPU {} too", format_cpu_list(shared_cpus)));
    }
    warnings
}

impl PlacementSpec {
    /// Returns the placement for a simulation, which doesn't depend on the host.
    pub fn resolve_simulated(&self) -> Result<ResolvedPlacement, Error> {
        let count = match (&self.cpu_selection, &self.intent) {
            (CpuSelection::Explicit(plan, _), _) => plan.stripes.len(),
            (CpuSelection::Automatic(None), Intent::Cpus(listed)) => listed.len(),
            (CpuSelection::Automatic(count), _) => count.unwrap_or(DEFAULT_SIMULATED_STRIPES),
        };
        check_stripe_count(count, "`stripes`")?;
        let worker_placement = WorkerPlacement { placement: Placement::Simulated, ..WorkerPlacement::UNPINNED };
        Ok(ResolvedPlacement {
            stripes: (0..count).map(|_| (worker_placement, None)).collect(),
            ..ResolvedPlacement::default()
        })
    }

    /// Returns the stripe count, the plan for the stripes that get a CPU, and the locks on the plan's hot CPUs.
    fn plan_and_lock_cpus(
        &self,
        host: &Topology,
        mut taken: Vec<usize>,
    ) -> Result<(usize, Plan, BTreeMap<usize, CpuLocks>), Error> {
        let mut locks = BTreeMap::<usize, CpuLocks>::new();
        // The loop terminates because each iteration that doesn't return tries at least one new CPU.
        loop {
            let shared_cpus = Vec::from_iter(locks.iter().filter(|(_, locks)| locks.is_shared).map(|(&cpu, _)| cpu));
            let (stripe_count, plan) = self.plan_avoiding_shared_cpus(host, &taken, &shared_cpus)?;
            let mut needs_retry = false;
            for cpu in plan.hot_cpus() {
                // One thread may be the producer of several executors, so a producer's CPU gets only the advisory lock.
                let directory = self.lock_directory.as_deref().filter(|_| plan.stripes.contains(&cpu));
                if locks.get(&cpu).is_some_and(|held_locks| held_locks.is_reserved() || directory.is_none()) {
                    continue;
                }
                locks.remove(&cpu);
                if let Some(cpu_locks) = CpuLocks::try_acquire(cpu, directory)? {
                    needs_retry |= cpu_locks.is_shared;
                    locks.insert(cpu, cpu_locks);
                } else if let Some(directory) = directory
                    && taken.contains(&cpu)
                {
                    let message = format!(
                        "cannot pin a stripe to CPU {cpu}: another executor has reserved it in {}; it is locked by {}",
                        directory.display(),
                        describe_holders(&get_reservation_path(directory, cpu))
                    );
                    return Err(Error::new(ErrorKind::Unavailable, message));
                } else {
                    taken.push(cpu);
                    needs_retry = true;
                }
            }
            if !needs_retry {
                return Ok((stripe_count, plan, locks));
            }
        }
    }

    /// Like `compute_plan`, but avoids as many of `shared_cpus` as possible without leaving a stripe unpinned.
    fn plan_avoiding_shared_cpus(
        &self,
        host: &Topology,
        taken: &[usize],
        shared_cpus: &[usize],
    ) -> Result<(usize, Plan), Error> {
        let (stripe_count, plan) = self.compute_plan(host, taken)?;
        let eligible_cpus = host.find_eligible_cpus(&self.intent).map(|(cpus, _)| cpus).unwrap_or_default();
        let free_count = eligible_cpus.iter().filter(|id| !taken.contains(id)).count();
        let surplus_count = free_count.saturating_sub(plan.hot_cpus().count());
        let avoided_cpus = &shared_cpus[..shared_cpus.len().min(surplus_count)];
        if avoided_cpus.is_empty() {
            return Ok((stripe_count, plan));
        }
        self.compute_plan(host, &[taken, avoided_cpus].concat())
    }

    /// Returns the stripe count, and the plan for the stripes that get a CPU.
    fn compute_plan(&self, host: &Topology, taken: &[usize]) -> Result<(usize, Plan), Error> {
        let count = match &self.cpu_selection {
            CpuSelection::Explicit(plan, setting) => {
                check_stripe_count(plan.stripes.len(), setting)?;
                if self.intent != Intent::default() || self.producer_count > plan.producers.len() {
                    return Err(Error::new_invalid(format!(
                        "`intent` and `producers` are for the planner, which {setting} overrides; \
                         omit them, or use `.stripes(n).intent(Intent::Cpus(..))`"
                    )));
                }
                if let Err(error) = plan.check(host) {
                    let message = format!("{error} (from {setting}; use `.stripes(n)` for automatic placement)");
                    return Err(Error::new(error.kind(), message));
                }
                return Ok((plan.stripes.len(), Plan::clone(plan)));
            }
            CpuSelection::Automatic(Some(count)) => *count,
            CpuSelection::Automatic(None) => self.compute_default_stripe_count(host),
        };
        check_stripe_count(count, "`stripes`")?;
        let mut request = Request {
            stripes: count,
            producers: self.producer_count,
            intent: self.intent.clone(),
            taken: taken.to_vec(),
            share_cores: true,
            ..Request::default()
        };
        // With an unrestricted intent and no producers, surplus stripes are unpinned. Otherwise they are an error.
        if self.is_unrestricted() && self.producer_count == 0 {
            request.stripes = count.min(host.cpus_where(|cpu| cpu.allowed && !taken.contains(&cpu.id)).len());
        }
        let plan = if request.stripes == 0 { Plan::default() } else { host.plan(&request)? };
        Ok((count, plan))
    }

    /// Returns whether the intent permits every CPU in the process's affinity mask.
    fn is_unrestricted(&self) -> bool {
        matches!(self.intent, Intent::Pack | Intent::Spread)
    }

    /// Returns the number of eligible cores, limited by the CPU quota, minus the cores for other threads; at least 1.
    fn compute_default_stripe_count(&self, host: &Topology) -> usize {
        let core_count = match &self.intent {
            Intent::Cpus(listed) => listed.len(),
            intent => {
                let eligible_cpus = host.find_eligible_cpus(intent).map(|(cpus, _)| cpus).unwrap_or_default();
                BTreeSet::from_iter(eligible_cpus.into_iter().filter_map(|id| host.cpu(id).map(Cpu::core_or_id))).len()
            }
        };
        // If the whole affinity mask is eligible, the program's own threads need a core even if they aren't planned.
        let reserved_count = self.producer_count.max(self.is_unrestricted().into());
        let quota_limit = host.cpu_quota.map_or(usize::MAX, |quota| quota as usize);
        core_count.min(quota_limit).saturating_sub(reserved_count).max(1)
    }
}

fn check_stripe_count(stripe_count: usize, setting: &str) -> Result<(), Error> {
    if (1..=MAX_STRIPES).contains(&stripe_count) {
        return Ok(());
    }
    Err(Error::new_invalid(format!(
        "{setting} specifies {stripe_count} stripes; the count must be from 1 to {MAX_STRIPES}"
    )))
}
