//! The hardware cycle counter: the time-stamp counter on x86-64, and the virtual counter on aarch64.

pub(super) use imp::{read_ticks, wait_for_earlier_instructions};

/// Whether timestamps from the counter may be used to order submits. On Arm, the resolution can be too low for that.
pub(super) const CAN_ORDER_EVENTS: bool = cfg!(target_arch = "x86_64");

fn read_clocksource() -> Option<String> {
    super::sysfs::Directory::new("/sys/devices/system/clocksource/clocksource0").read_text("current_clocksource")
}

/// Returns whether the kernel uses the counter as its clock source. The kernel verifies that the counter has a constant
/// rate and is synchronized across CPUs, which the processor's feature flags don't guarantee.
pub(super) fn is_trusted() -> bool {
    cfg!(not(striped_loom))
        && !super::is_facility_disabled("tsc")
        && read_clocksource().is_some_and(|name| name == imp::CLOCKSOURCE)
}

/// Returns whether the kernel reports a clock source other than the counter.
pub(super) fn is_other_clocksource_active() -> bool {
    read_clocksource().is_some_and(|name| name != imp::CLOCKSOURCE)
}

#[cfg(target_arch = "x86_64")]
mod imp {
    use std::arch::x86_64::{_mm_lfence, _rdtsc};

    pub const CLOCKSOURCE: &str = "tsc";

    #[inline(always)]
    pub fn read_ticks() -> u64 {
        // SAFETY: every x86-64 processor has the instruction, and it accesses no memory.
        unsafe { _rdtsc() }
    }

    #[inline(always)]
    pub fn wait_for_earlier_instructions() {
        // SAFETY: SSE2 is part of x86-64.
        unsafe { _mm_lfence() }
    }
}

#[cfg(all(target_arch = "aarch64", target_os = "linux"))]
mod imp {
    use std::arch::asm;

    pub const CLOCKSOURCE: &str = "arch_sys_counter";

    #[inline(always)]
    pub fn read_ticks() -> u64 {
        let ticks;
        // SAFETY: Linux permits or emulates reads of this register from user space. It accesses no memory.
        unsafe { asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nomem, nostack, preserves_flags)) };
        ticks
    }

    #[inline(always)]
    pub fn wait_for_earlier_instructions() {
        // SAFETY: an instruction barrier modifies no registers or memory.
        unsafe { asm!("isb", options(nostack, preserves_flags)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", all(target_arch = "aarch64", target_os = "linux"))))]
mod imp {
    /// Matches no clock source, so `is_trusted` returns `false`.
    pub const CLOCKSOURCE: &str = "(none)";

    pub fn read_ticks() -> u64 {
        unreachable!("the counter is read only if `is_trusted` returns true")
    }

    pub fn wait_for_earlier_instructions() {}
}
