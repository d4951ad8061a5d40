//! Reading and setting the CPU affinity of threads.

pub(crate) use imp::*;

/// The maximum number of CPUs that a Linux kernel can be configured for.
pub(crate) const MAX_CPUS: usize = 8192;

#[cfg(target_os = "linux")]
mod imp {
    use std::io;
    use std::os::unix::thread::JoinHandleExt;
    use std::sync::OnceLock;
    use std::thread::JoinHandle;

    use super::MAX_CPUS;

    pub(crate) const CAN_PIN: bool = true;
    const WORD_BITS: usize = libc::c_ulong::BITS as usize;
    type Mask = [libc::c_ulong; MAX_CPUS / WORD_BITS];

    static INITIAL_MASK: OnceLock<Mask> = OnceLock::new();

    // A thread inherits its parent's affinity mask, so the initial mask is lost once a program pins itself. This
    // constructor reads it before `main`, with one system call and no allocation.
    #[used]
    #[unsafe(link_section = ".init_array")]
    static SAVE_INITIAL_MASK: extern "C" fn() = {
        extern "C" fn save_initial_mask() {
            if let Ok(mask) = read_mask(0) {
                let _ = INITIAL_MASK.set(mask);
            }
        }
        save_initial_mask
    };

    fn read_mask(thread_id: libc::pid_t) -> io::Result<Mask> {
        let mut mask: Mask = [0; _];
        // SAFETY: the kernel writes at most `size_of::<Mask>()` bytes into `mask`.
        let status = unsafe { libc::sched_getaffinity(thread_id, size_of::<Mask>(), mask.as_mut_ptr().cast()) };
        if status == 0 { Ok(mask) } else { Err(io::Error::last_os_error()) }
    }

    fn list_cpus(mask: &Mask) -> Vec<usize> {
        let used_word_count = mask.iter().rposition(|&word| word != 0).map_or(0, |last| last + 1);
        (0..used_word_count * WORD_BITS).filter(|cpu| mask[cpu / WORD_BITS] >> (cpu % WORD_BITS) & 1 == 1).collect()
    }

    /// Returns the CPUs in the current affinity mask of `thread_id`. A `thread_id` of 0 means the calling thread.
    pub(crate) fn get_thread_cpus(thread_id: u32) -> io::Result<Vec<usize>> {
        read_mask(thread_id as libc::pid_t).map(|mask| list_cpus(&mask))
    }

    /// Restricts the calling thread to the subset of `cpus` that the kernel permits, and returns that subset.
    pub(crate) fn set_current_thread_cpus(cpus: impl IntoIterator<Item = usize>) -> io::Result<Vec<usize>> {
        set_mask(&build_mask(cpus))
    }

    /// Restricts `thread` to `cpus`, even if it is starved on its current CPU. `thread` must not have exited: the C
    /// library would then change the caller's affinity instead.
    pub(crate) fn set_thread_cpus<T>(thread: &JoinHandle<T>, cpus: &[usize]) {
        let mask = build_mask(cpus.iter().copied());
        // SAFETY: the handle keeps the thread's id valid, and the kernel reads only within `mask`.
        unsafe { libc::pthread_setaffinity_np(thread.as_pthread_t() as _, size_of::<Mask>(), mask.as_ptr().cast()) };
    }

    fn build_mask(cpus: impl IntoIterator<Item = usize>) -> Mask {
        let mut mask: Mask = [0; _];
        for cpu in cpus.into_iter().filter(|&cpu| cpu < MAX_CPUS) {
            mask[cpu / WORD_BITS] |= 1 << (cpu % WORD_BITS);
        }
        mask
    }

    fn set_mask(mask: &Mask) -> io::Result<Vec<usize>> {
        // SAFETY: the kernel reads at most `size_of::<Mask>()` bytes from `mask`.
        if unsafe { libc::sched_setaffinity(0, size_of::<Mask>(), mask.as_ptr().cast()) } != 0 {
            return Err(io::Error::last_os_error());
        }
        get_thread_cpus(0)
    }

    /// Pins the calling thread to `cpu`, and verifies the affinity by reading it back from the kernel.
    pub(crate) fn pin_to_cpu(cpu: usize) -> io::Result<()> {
        // `core_affinity` supports only CPUs below `CPU_SETSIZE`, and doesn't report the cause of a failure.
        let is_pinned =
            cpu < libc::CPU_SETSIZE as usize && core_affinity::set_for_current(core_affinity::CoreId { id: cpu });
        let actual_cpus = if is_pinned { get_thread_cpus(0)? } else { set_current_thread_cpus([cpu])? };
        if actual_cpus != [cpu] {
            return Err(io::Error::other(format!("the kernel reports CPUs {actual_cpus:?}")));
        }
        Ok(())
    }

    /// Returns the process's initial CPUs, and all the CPUs that it is permitted to use, including isolated ones.
    pub(crate) fn get_process_cpus() -> io::Result<super::ProcessCpus> {
        // The only reliable way to find the permitted CPUs is to request all of them, on a temporary thread.
        let probe_cpus = || {
            let inherited = get_thread_cpus(0)?;
            // A sandbox may forbid the call. Only the inherited mask is then usable.
            let full_mask_result = set_mask(&[!0; _]);
            let can_pin = full_mask_result.is_ok();
            let permitted = full_mask_result.unwrap_or_else(|_| inherited.clone());
            let mut default = INITIAL_MASK.get().map_or(inherited, list_cpus);
            default.retain(|cpu| permitted.binary_search(cpu).is_ok());
            if default.is_empty() {
                default.clone_from(&permitted);
            }
            Ok(super::ProcessCpus { default, permitted, can_pin })
        };
        std::thread::Builder::new().spawn(probe_cpus)?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use std::io;

    /// Other systems treat affinity as a hint, or can't report it.
    pub(crate) const CAN_PIN: bool = false;

    pub(crate) fn get_thread_cpus(_thread_id: u32) -> io::Result<Vec<usize>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn set_current_thread_cpus(_cpus: impl IntoIterator<Item = usize>) -> io::Result<Vec<usize>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn set_thread_cpus<T>(_thread: &std::thread::JoinHandle<T>, _cpus: &[usize]) {}

    pub(crate) fn pin_to_cpu(_cpu: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub(crate) fn get_process_cpus() -> io::Result<super::ProcessCpus> {
        let default: Vec<usize> = match core_affinity::get_core_ids() {
            Some(cores) => cores.iter().map(|core| core.id).collect(),
            None => (0..std::thread::available_parallelism()?.get()).collect(),
        };
        Ok(super::ProcessCpus { permitted: default.clone(), default, can_pin: false })
    }
}

/// The CPUs that are available to the process, as sorted lists of ids.
pub(crate) struct ProcessCpus {
    /// The CPUs that the process uses unless it is configured otherwise.
    pub default: Vec<usize>,
    /// The CPUs to which its threads can be pinned.
    pub permitted: Vec<usize>,
    /// Whether the system supports pinning, and no sandbox forbids it.
    pub can_pin: bool,
}
