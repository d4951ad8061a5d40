//! The host checks of `stripectl doctor`. Each check reads files under the host's root directory, and writes nothing.
//!
//! A check returns `None` if the files that it requires are unreadable.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Read;

use striped_executor::placement::{Cpu, format_cpu_list, parse_cpu_list};

use super::doctor::{Finding, Host, Observation};
use super::process;

const CPU_DIRECTORY: &str = "sys/devices/system/cpu";
const HUGE_PAGES_DIRECTORY: &str = "sys/kernel/mm/transparent_hugepage";
const FAIR_SERVER_DIRECTORY: &str = "sys/kernel/debug/sched/fair_server";
const CLOCKSOURCE_FILE: &str = "sys/devices/system/clocksource/clocksource0/current_clocksource";
/// An idle state with a higher exit latency significantly delays the first task after a stripe parks.
const MAX_EXIT_LATENCY_US: u64 = 10;

pub fn run_host_checks(host: &Host<'_>) -> Vec<Finding> {
    let cpus = format_cpu_list(&host.cpus);
    let other_cpus = format_cpu_list(&host.topology.cpus_where(|cpu| !host.cpus.contains(&cpu.id)));
    vec![
        Finding::new(
            "isolcpus",
            host.check_cpu_property("isolated", "isolated", |cpu| cpu.isolated),
            "the scheduler runs other threads on these CPUs, for milliseconds at a time",
            format!("boot with isolcpus=managed_irq,domain,{cpus}"),
        ),
        Finding::new(
            "nohz_full",
            host.check_cpu_property("nohz_full", "tickless", |cpu| cpu.tickless),
            "the timer tick interrupts these CPUs up to 1,000 times per second",
            format!(
                "boot with nohz_full={cpus}, on a kernel with CONFIG_NO_HZ_FULL; the boot CPU always keeps its tick"
            ),
        ),
        Finding::new(
            "rcu_nocbs",
            host.check_rcu_offload(),
            "the kernel runs RCU callbacks on these CPUs",
            format!("boot with rcu_nocbs={cpus}, on a kernel with CONFIG_RCU_NOCB_CPU"),
        ),
        Finding::new(
            "interrupts",
            host.check_interrupts(),
            "each device interrupt preempts a hot thread for microseconds",
            format!(
                "stop irqbalance, and write {other_cpus} to /proc/irq/*/smp_affinity_list; for kernel-managed IRQs, \
                 which reject the write, boot with isolcpus=managed_irq,domain,{cpus}"
            ),
        ),
        Finding::new(
            "other threads",
            process::check_cpu_contention(host),
            "a hot thread is descheduled during their time slices",
            format!("isolate the CPUs, or run `taskset -acp {other_cpus} PID` for each process"),
        ),
        Finding::new(
            "governor",
            host.check_governor(),
            "the CPU frequency drops while a stripe is parked, and takes milliseconds to recover",
            format!("cpupower -c {cpus} frequency-set -g performance"),
        ),
        Finding::new(
            "idle states",
            host.check_idle_states(),
            "the first task after parking waits for the CPU to exit its idle state",
            format!("cpupower -c {cpus} idle-set -D {}, or hold /dev/cpu_dma_latency at 0", MAX_EXIT_LATENCY_US + 1),
        ),
        Finding::new(
            "SMT",
            host.check_smt_siblings(),
            "a thread on a sibling CPU shares the core's execution units and caches",
            format!("echo off > /{CPU_DIRECTORY}/smt/control, or isolate the siblings and leave them idle"),
        ),
        Finding::new(
            "transparent huge pages",
            host.check_huge_pages(),
            "a page fault can stall for compaction, and khugepaged causes interrupts",
            format!(
                "echo madvise > /{HUGE_PAGES_DIRECTORY}/enabled, \
                 and to each hugepages-*/enabled in that directory that is set to `always`"
            ),
        ),
        Finding::new(
            "NUMA balancing",
            host.check_setting("proc/sys/kernel/numa_balancing", &["0"]),
            "the kernel unmaps pages to sample accesses, which causes page faults in hot threads",
            "sysctl kernel.numa_balancing=0",
        ),
        Finding::new(
            "clocksource",
            host.check_setting(CLOCKSOURCE_FILE, &["tsc", "arch_sys_counter", "timebase"]),
            "each clock read is slower, and on x86 so is ordering across producers",
            format!(
                "write tsc, or on Arm arch_sys_counter, to /{CLOCKSOURCE_FILE}; \
                 if it is not available, `dmesg | grep -i clocksource` shows the reason"
            ),
        ),
        Finding::new(
            "cgroup quota",
            host.check_cgroup_quota(),
            "when the quota is exhausted, every thread is throttled until the next period",
            "remove the limit (`echo max > cpu.max`), and use a cpuset instead",
        ),
        Finding::new(
            "real-time throttling",
            host.check_real_time_throttling(),
            "a stripe that spins at real-time priority is stopped for part of every second; others are not affected",
            if host.has_fair_server() {
                format!(
                    "sysctl kernel.sched_rt_runtime_us=-1, and with debugfs mounted, write 0 to \
                     /{FAIR_SERVER_DIRECTORY}/cpuN/runtime for CPUs {cpus}; \
                     normal-priority threads on those CPUs can then starve"
                )
            } else {
                "sysctl kernel.sched_rt_runtime_us=-1".into()
            },
        ),
        Finding::new(
            "virtualisation",
            host.check_virtualisation(),
            "the hypervisor can migrate or pause a virtual CPU, and the reported topology may be synthetic",
            "use bare metal, or configure the hypervisor to pin each virtual CPU to a dedicated core",
        ),
    ]
}

/// Returns `ok_message` if `failing_cpus` is empty, and otherwise a warning of those CPUs followed by `problem`.
fn report_failing_cpus(failing_cpus: &[usize], ok_message: &str, problem: &str) -> Observation {
    if failing_cpus.is_empty() {
        Observation::Ok(ok_message.into())
    } else {
        Observation::Warn(format!("CPU {} {problem}", format_cpu_list(failing_cpus)))
    }
}

impl Host<'_> {
    fn check_setting(&self, path: &str, accepted_values: &[&str]) -> Option<Observation> {
        let value = self.read_text(path)?;
        Some(Observation::new(accepted_values.contains(&value.as_str()), value))
    }

    fn check_huge_pages(&self) -> Option<Observation> {
        let global_modes = self.read_text(&format!("{HUGE_PAGES_DIRECTORY}/enabled"))?;
        // Each page size has its own setting, which can override the global one.
        let is_always_enabled = |size: &String| {
            let modes = self.read_text(&format!("{HUGE_PAGES_DIRECTORY}/{size}/enabled"));
            modes.is_some_and(|modes| modes.contains("[always]"))
        };
        Some(match self.list_directory(HUGE_PAGES_DIRECTORY).into_iter().filter(is_always_enabled).min() {
            Some(size) => Observation::Warn(format!("{size} is set to `always`")),
            None => Observation::new(!global_modes.contains("[always]"), global_modes),
        })
    }

    fn check_real_time_throttling(&self) -> Option<Observation> {
        let runtime = self.read_text("proc/sys/kernel/sched_rt_runtime_us")?;
        let period = self.read_text("proc/sys/kernel/sched_rt_period_us").unwrap_or_else(|| "1000000".into());
        let is_unthrottled = runtime == "-1" || runtime == period;
        let message = format!("sched_rt_runtime_us is {runtime}, in a period of {period}");
        if !self.has_fair_server() {
            return Some(Observation::new(is_unthrottled, message));
        }
        Some(match self.read_max_fair_server_runtime_ns() {
            Some(0) => Observation::new(is_unthrottled, format!("{message}; the fair server is off")),
            Some(runtime_ns) => Observation::Warn(format!(
                "{message}; the fair server takes {} ms of each period",
                runtime_ns as f64 / 1e6
            )),
            None => Observation::Warn(format!(
                "{message}; the fair server takes 50 ms per second by default, and only root can read its setting"
            )),
        })
    }

    /// Returns `None` if the setting of any audited CPU is unreadable.
    fn read_max_fair_server_runtime_ns(&self) -> Option<u64> {
        let mut max_runtime_ns = 0;
        for cpu in &self.cpus {
            let runtime = self.read_text(&format!("{FAIR_SERVER_DIRECTORY}/cpu{cpu}/runtime"))?;
            max_runtime_ns = runtime.parse::<u64>().ok()?.max(max_runtime_ns);
        }
        Some(max_runtime_ns)
    }

    /// Since Linux 6.12, the fair server reserves time on each CPU for normal-priority threads, regardless of
    /// `sched_rt_runtime_us`.
    fn has_fair_server(&self) -> bool {
        let release = self.read_text("proc/sys/kernel/osrelease").unwrap_or_default();
        let version = release.split(['.', '-']).map_while(|component| component.parse::<u32>().ok());
        version.ge([6, 12])
    }

    /// Returns the last value of the kernel parameter `name`. Arguments after `--` belong to init, and are ignored.
    fn read_boot_parameter(&self, name: &str) -> Option<String> {
        let command_line = self.read_text("proc/cmdline")?;
        let arguments = command_line.split_whitespace().take_while(|&argument| argument != "--");
        let parameters = arguments.filter_map(|argument| argument.split_once('='));
        let (_, value) = parameters.filter(|(key, _)| key.replace('-', "_") == name).last()?;
        Some(value.into())
    }

    fn filter_audited_cpus(&self, predicate: impl Fn(&Cpu) -> bool) -> Vec<usize> {
        self.topology.cpus_where(|cpu| self.cpus.contains(&cpu.id) && predicate(cpu))
    }

    /// Checks that `has_property` is true for every audited CPU. The topology reads `property` from `file_name`.
    fn check_cpu_property(
        &self,
        file_name: &str,
        property: &str,
        has_property: fn(&Cpu) -> bool,
    ) -> Option<Observation> {
        // A kernel without the feature lacks the file. If `proc/cmdline` is readable, that absence is conclusive.
        if self.read_text(&format!("{CPU_DIRECTORY}/{file_name}")).is_none() && self.read_text("proc/cmdline").is_none()
        {
            return None;
        }
        let failing_cpus = self.filter_audited_cpus(|cpu| !has_property(cpu));
        Some(report_failing_cpus(&failing_cpus, &format!("all are {property}"), &format!("not {property}")))
    }

    fn check_rcu_offload(&self) -> Option<Observation> {
        // The kernel threads show the combined effect of the command line and the kernel's configuration. They are not
        // visible in a container, where only the command line is checked.
        let kernel_threads = process::list_kernel_thread_names(self);
        let failing_cpus = if kernel_threads.is_empty() {
            self.read_text("proc/cmdline")?;
            let cpu_list = self.read_boot_parameter("rcu_nocbs").unwrap_or_default();
            let last_cpu = self.topology.cpus.last()?.id;
            let expanded_list = cpu_list.replace("all", "0-N").replace('N', &last_cpu.to_string());
            let offloaded_cpus = parse_cpu_list(&expanded_list).ok()?;
            // `nohz_full` implies `rcu_nocbs`.
            self.filter_audited_cpus(|cpu| !cpu.tickless && !offloaded_cpus.contains(&cpu.id))
        } else {
            self.filter_audited_cpus(|cpu| {
                !["rcuop", "rcuos"].iter().any(|name| kernel_threads.contains(&format!("{name}/{}", cpu.id)))
            })
        };
        Some(report_failing_cpus(&failing_cpus, "callbacks are offloaded", "not offloaded"))
    }

    fn read_irq_affinity(&self, irq: u32, file_name: &str) -> Option<Vec<usize>> {
        parse_cpu_list(&self.read_text(&format!("proc/irq/{irq}/{file_name}"))?).ok()
    }

    /// Whether the kernel manages the affinity of `irq`, which it indicates by making the file read-only.
    fn is_managed_irq(&self, irq: u32) -> bool {
        let path = self.root_directory.join(format!("proc/irq/{irq}/smp_affinity_list"));
        path.metadata().is_ok_and(|metadata| metadata.permissions().readonly())
    }

    fn check_interrupts(&self) -> Option<Observation> {
        // With `managed_irq`, a managed IRQ that remains on an isolated CPU fires only for that CPU's own requests.
        let isolates_managed_irqs =
            self.read_boot_parameter("isolcpus").is_some_and(|flags| flags.contains("managed_irq"))
                && self.filter_audited_cpus(|cpu| !cpu.isolated).is_empty();
        let interrupt_table = self.read_text("proc/interrupts");
        let is_in_use = |irq: u32| {
            interrupt_table
                .as_ref()
                .is_none_or(|table| table.lines().any(|line| line.trim_start().starts_with(&format!("{irq}:"))))
        };
        let has_audited_cpu = |cpus: &[usize]| cpus.iter().any(|cpu| self.cpus.contains(cpu));
        let is_isolated = |&id: &usize| self.topology.cpu(id).is_none_or(|cpu| cpu.isolated);

        let mut has_readable_irq = false;
        let mut has_managed_irq = false;
        let mut targets_only_isolated_cpus = true;
        let mut routed_irqs = Vec::new();
        for irq in self.list_numbered_entries("proc/irq", "") {
            let Some(affinity) = self.read_irq_affinity(irq, "smp_affinity_list") else { continue };
            let is_managed = self.is_managed_irq(irq);
            has_readable_irq = true;
            has_managed_irq |= is_managed;
            // The effective affinity is updated only at the next interrupt, so both lists must have an audited CPU.
            let is_routed = has_audited_cpu(&affinity)
                && self.read_irq_affinity(irq, "effective_affinity_list").is_none_or(|cpus| has_audited_cpu(&cpus));
            if is_routed && is_in_use(irq) && !(isolates_managed_irqs && is_managed) {
                routed_irqs.push(irq as usize);
                targets_only_isolated_cpus &= affinity.iter().all(is_isolated);
            }
        }
        if !has_readable_irq {
            return None;
        }
        if routed_irqs.is_empty() {
            return Some(Observation::Ok("no IRQ is routed to these CPUs".into()));
        }
        // An older kernel does not mark managed IRQs. An IRQ whose affinity has only isolated CPUs may be one of them.
        if isolates_managed_irqs && !has_managed_irq && targets_only_isolated_cpus {
            return None;
        }
        Some(Observation::Warn(format!("IRQ {} routed to these CPUs", format_cpu_list(&routed_irqs))))
    }

    /// Returns the PM QoS limit on the exit latency of `cpu`, which programs such as tuned set, or `u64::MAX` if there
    /// is none. Only root can read the system-wide limit.
    fn read_latency_limit_us(&self, cpu: usize) -> u64 {
        let mut bytes = [0; 4];
        let device_path = self.root_directory.join("dev/cpu_dma_latency");
        let global_limit_us = match File::open(device_path).and_then(|mut device| device.read_exact(&mut bytes)) {
            Ok(()) => u32::from_ne_bytes(bytes).into(),
            Err(_) => u64::MAX,
        };
        // In the per-CPU file, 0 means no limit, and "n/a" means a limit of 0.
        let cpu_limit =
            self.read_text(&format!("{CPU_DIRECTORY}/cpu{cpu}/power/pm_qos_resume_latency_us")).unwrap_or_default();
        match cpu_limit.parse::<u64>() {
            Ok(limit_us) if limit_us > 0 => limit_us.min(global_limit_us),
            Err(_) if cpu_limit == "n/a" => 0,
            _ => global_limit_us,
        }
    }

    fn check_governor(&self) -> Option<Observation> {
        let mut governors = BTreeSet::new();
        for cpu in &self.cpus {
            governors.insert(self.read_text(&format!("{CPU_DIRECTORY}/cpu{cpu}/cpufreq/scaling_governor"))?);
        }
        let is_ok = governors.iter().all(|governor| governor == "performance");
        Some(Observation::new(is_ok, Vec::from_iter(governors).join(", ")))
    }

    fn check_idle_states(&self) -> Option<Observation> {
        let mut deep_states = BTreeSet::new();
        for &cpu in &self.cpus {
            let directory = format!("{CPU_DIRECTORY}/cpu{cpu}/cpuidle");
            let limit_us = self.read_latency_limit_us(cpu);
            let states = self.list_numbered_entries(&directory, "state");
            if states.is_empty() {
                return None;
            }
            for state in states {
                let read_attribute = |name| self.read_text(&format!("{directory}/state{state}/{name}"));
                let exit_latency_us: u64 = read_attribute("latency")?.parse().ok()?;
                if exit_latency_us > MAX_EXIT_LATENCY_US
                    && exit_latency_us <= limit_us
                    && read_attribute("disable").as_deref() != Some("1")
                {
                    deep_states.insert(format!("{} (exit latency {exit_latency_us} µs)", read_attribute("name")?));
                }
            }
        }
        Some(if deep_states.is_empty() {
            Observation::Ok("only shallow states are enabled".into())
        } else {
            Observation::Warn(Vec::from_iter(deep_states).join(", "))
        })
    }

    fn check_smt_siblings(&self) -> Option<Observation> {
        let cores: Vec<usize> = self.cpus.iter().map(|&id| self.topology.cpu(id)?.core).collect::<Option<_>>()?;
        let has_contending_sibling = |cpu: &Cpu| {
            self.topology.cpus.iter().any(|other| {
                other.id != cpu.id && other.core == cpu.core && (!other.isolated || self.cpus.contains(&other.id))
            })
        };
        let failing_cpus = self.filter_audited_cpus(|cpu| {
            cpu.core.is_some_and(|core| cores.contains(&core)) && has_contending_sibling(cpu)
        });
        Some(report_failing_cpus(
            &failing_cpus,
            "each CPU has a dedicated core",
            "with a sibling that is in use or not isolated",
        ))
    }

    fn check_cgroup_quota(&self) -> Option<Observation> {
        let own_cgroups = self.read_text("proc/self/cgroup")?;
        if self.pid.is_some_and(|pid| self.read_text(&format!("proc/{pid}/cgroup")) != Some(own_cgroups)) {
            // The topology has the quota of this process, and the audited process is in a different cgroup.
            return None;
        }
        Some(match self.topology.cpu_quota {
            Some(quota) => Observation::Warn(format!("{quota} CPUs")),
            None => Observation::Ok("no quota is set".into()),
        })
    }

    fn check_virtualisation(&self) -> Option<Observation> {
        let hypervisor_vendor = self
            .read_text("sys/class/dmi/id/sys_vendor")
            .filter(|vendor| ["QEMU", "VMware", "Xen", "Parallels"].iter().any(|name| vendor.contains(name)));
        if let Some(hypervisor) = self.read_text("sys/hypervisor/type").or(hypervisor_vendor) {
            return Some(Observation::Warn(format!("a guest of {hypervisor}")));
        }
        // Only x86 has a `flags` line with a `hypervisor` flag, so the result is unknown on other architectures.
        let cpuinfo = self.read_text("proc/cpuinfo")?;
        let flags = cpuinfo.lines().find(|line| line.starts_with("flags"))?;
        Some(if flags.split_whitespace().any(|flag| flag == "hypervisor") {
            Observation::Warn("this is a virtual machine".into())
        } else {
            Observation::Ok("no hypervisor".into())
        })
    }
}
