//! Allocation of the library's memory: NUMA placement, huge pages and page locking.

use std::alloc::{self, Layout};
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::LazyLock;

use super::sysfs::Directory;

const HUGE_PAGE_SETTINGS: &str = "/sys/kernel/mm/transparent_hugepage";
const CACHE_LINE_BYTES: usize = 64;

static HUGE_PAGE_BYTES: LazyLock<usize> = LazyLock::new(|| read_huge_page_bytes(&Directory::new(HUGE_PAGE_SETTINGS)));

/// Returns the size of a transparent huge page. Kernels without `hpage_pmd_size` use 2 MiB.
fn read_huge_page_bytes(settings: &Directory) -> usize {
    settings.read_number("hpage_pmd_size").unwrap_or(2 << 20)
}

/// The requested NUMA node and page size of a memory region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Backing {
    /// The preferred NUMA node. It is `None` on a single-node host.
    pub node: Option<usize>,
    pub huge_pages: bool,
}

impl Backing {
    /// Returns the number of bytes that a region of `len` bytes occupies, after any rounding up to whole pages.
    pub fn compute_footprint(self, len: usize) -> usize {
        if self == Self::default() { len } else { len.next_multiple_of(self.get_alignment()) }
    }

    fn get_alignment(self) -> usize {
        if self.huge_pages { *HUGE_PAGE_BYTES } else { imp::get_page_bytes() }
    }

    /// Returns the backing for a short-lived region of `len` bytes, without the options that would leave its pages
    /// mostly unused.
    pub fn to_short_lived(self, len: usize) -> Self {
        Self {
            node: self.node.filter(|_| len >= 4 * imp::get_page_bytes()),
            huge_pages: self.huge_pages && len >= *HUGE_PAGE_BYTES,
        }
    }
}

/// Untyped, uninitialized memory, aligned to a cache line.
///
/// If a node or huge pages are requested, it is a separate mapping whose policy is set before any page is faulted in.
/// If the kernel rejects that policy, as a container's seccomp filter may, the default first-touch policy applies.
pub(crate) struct Region {
    as_mut_ptr: NonNull<u8>,
    len: usize,
    /// The length of the mapping, or `None` if the memory comes from the global allocator.
    mapped_len: Option<usize>,
}

// SAFETY: `Region` only exposes a raw pointer. The code that dereferences it must synchronize its accesses.
unsafe impl Send for Region {}
// SAFETY: `&Region` only exposes a raw pointer, as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    pub fn new(len: usize, backing: Backing) -> io::Result<Self> {
        assert!(len > 0, "`len` must not be zero");
        if cfg!(target_os = "linux") && backing != Backing::default() {
            let mapped_len = backing.compute_footprint(len);
            let start = imp::map_pages(mapped_len, backing.get_alignment(), backing)?;
            return Ok(Self { as_mut_ptr: start, len, mapped_len: Some(mapped_len) });
        }
        let layout = Layout::from_size_align(len, CACHE_LINE_BYTES).map_err(io::Error::other)?;
        // SAFETY: `len` is not zero.
        let start = NonNull::new(unsafe { alloc::alloc(layout) }).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { as_mut_ptr: start, len, mapped_len: None })
    }

    #[inline(always)]
    pub fn as_mut_ptr(&self) -> *mut u8 {
        self.as_mut_ptr.as_ptr()
    }

    /// Faults in every page of the region, by writing a zero byte to each.
    pub fn prefault_pages(&mut self) {
        for offset in (0..self.len).step_by(4096).chain([self.len - 1]) {
            // SAFETY: `offset` is below `len`, and the region is borrowed exclusively. The write is volatile so that
            // the compiler keeps it.
            unsafe { self.as_mut_ptr.add(offset).write_volatile(0) };
        }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the pointer, size and alignment are those that `new` used with the matching allocation function.
        unsafe {
            match self.mapped_len {
                Some(mapped_len) => imp::unmap_pages(self.as_mut_ptr(), mapped_len),
                None => {
                    alloc::dealloc(self.as_mut_ptr(), Layout::from_size_align_unchecked(self.len, CACHE_LINE_BYTES))
                }
            }
        }
    }
}

/// Binds the whole pages within a heap allocation to a NUMA node. It must be dropped before the allocation is freed, or
/// later allocations at those addresses would inherit the policy.
pub(crate) struct NodeBinding(Range<usize>);

impl NodeBinding {
    /// Binds `memory` to `node`. Resident pages are discarded instead of migrated: a migration waits for every other
    /// CPU, and a real-time stripe may never yield its CPU.
    pub fn new<T>(memory: &mut [MaybeUninit<T>], node: usize) -> Self {
        let start = memory.as_ptr().addr();
        let page_size = imp::get_page_bytes();
        let pages = start.next_multiple_of(page_size)..(start + size_of_val(memory)) / page_size * page_size;
        imp::set_preferred_node(&pages, Some(node));
        // SAFETY: `pages` is within `memory`, which is borrowed exclusively and may be uninitialized.
        unsafe { imp::discard_pages(&pages) };
        Self(pages)
    }
}

impl Drop for NodeBinding {
    fn drop(&mut self) {
        imp::set_preferred_node(&self.0, None);
    }
}

/// Fails if the kernel would ignore a request for transparent huge pages.
pub(crate) fn check_huge_pages() -> io::Result<()> {
    check_huge_pages_in(&Directory::new(HUGE_PAGE_SETTINGS))
}

fn check_huge_pages_in(settings: &Directory) -> io::Result<()> {
    // Each page size has its own `enabled` file, which by default inherits the global setting.
    let size_file = format!("hugepages-{}kB/enabled", read_huge_page_bytes(settings) >> 10);
    let is_inherited = settings.read_text(&size_file).is_none_or(|modes| modes.contains("[inherit]"));
    let enabled_file = if is_inherited { "enabled" } else { &size_file };
    match settings.read_text(enabled_file) {
        Some(modes) if !modes.contains("[never]") => Ok(()),
        Some(_) => {
            let path = settings.path().join(enabled_file);
            Err(io::Error::other(format!(
                "transparent huge pages are disabled; run `echo madvise > {}`",
                path.display()
            )))
        }
        None => Err(io::Error::other("this kernel has no transparent huge pages (CONFIG_TRANSPARENT_HUGEPAGE)")),
    }
}

pub(crate) use imp::{check_address_space, lock_all_memory};

#[cfg(target_os = "linux")]
mod imp {
    use super::{Backing, NonNull, Range, io};

    pub fn get_page_bytes() -> usize {
        // SAFETY: the call takes no pointers.
        unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
    }

    /// Maps `len` bytes at a multiple of `alignment`. `len` must be a multiple of `alignment`, and `alignment` a
    /// multiple of the page size.
    pub fn map_pages(len: usize, alignment: usize, backing: Backing) -> io::Result<NonNull<u8>> {
        let padding_len = alignment - get_page_bytes();
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // `PROT_NONE` at first: under `mlockall`, the kernel would populate the mapping before its policy is set.
        // SAFETY: this creates a new mapping, at an address that the kernel chooses.
        let base = unsafe { libc::mmap(std::ptr::null_mut(), len + padding_len, libc::PROT_NONE, flags, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let base = base.cast::<u8>();
        let leading_len = base.addr().next_multiple_of(alignment) - base.addr();
        let start = base.wrapping_add(leading_len);
        // SAFETY: the unmapped ranges are the padding at both ends of the new mapping, which is not shared yet.
        // `MADV_HUGEPAGE` changes no contents.
        unsafe {
            unmap_pages(base, leading_len);
            unmap_pages(start.add(len), padding_len - leading_len);
            if backing.huge_pages {
                libc::madvise(start.cast(), len, libc::MADV_HUGEPAGE);
            }
        }
        if backing.node.is_some() {
            set_preferred_node(&(start.addr()..start.addr() + len), backing.node);
        }
        // SAFETY: the range is the new mapping, which is not shared yet.
        unsafe {
            if libc::mprotect(start.cast(), len, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                let cause = io::Error::last_os_error();
                unmap_pages(start, len);
                return Err(cause);
            }
        }
        NonNull::new(start).ok_or(io::ErrorKind::OutOfMemory.into())
    }

    /// # Safety
    /// The `len` bytes at `as_mut_ptr` must have been mapped by `mmap`, and must not be accessed again.
    pub unsafe fn unmap_pages(start: *mut u8, len: usize) {
        debug_assert!(start.addr().is_multiple_of(get_page_bytes()), "`start` ({start:p}) is not page-aligned");
        if len > 0 {
            // SAFETY: the caller guarantees that the range is mapped and no longer used.
            unsafe { libc::munmap(start.cast(), len) };
        }
    }

    /// # Safety
    /// No code may depend on the contents of `pages`, a range of addresses whose bounds must be page-aligned.
    pub unsafe fn discard_pages(pages: &Range<usize>) {
        debug_assert!(
            pages.start.is_multiple_of(get_page_bytes()) && pages.end.is_multiple_of(get_page_bytes()),
            "`pages` ({pages:#x?}) is not page-aligned"
        );
        // `MADV_DONTNEED` fails on locked memory, and `MADV_DONTNEED_LOCKED` requires Linux 5.18.
        for advice in [libc::MADV_DONTNEED, libc::MADV_DONTNEED_LOCKED] {
            // SAFETY: the caller guarantees that the contents of `pages` are not needed.
            if unsafe { libc::syscall(libc::SYS_madvise, pages.start, pages.len(), advice) } == 0 {
                return;
            }
        }
    }

    /// Sets the preferred NUMA node for later page faults in `pages`. `None` restores the default policy.
    pub fn set_preferred_node(pages: &Range<usize>, node: Option<usize>) {
        const BITS: usize = libc::c_ulong::BITS as usize;
        let mut mask = [0 as libc::c_ulong; 1024 / BITS];
        let mode = match node.and_then(|node| Some((mask.get_mut(node / BITS)?, node % BITS))) {
            Some((word, bit)) => {
                *word = 1 << bit;
                libc::MPOL_PREFERRED
            }
            None => libc::MPOL_DEFAULT,
        };
        // SAFETY: setting a policy changes no contents. The kernel reads `maxnode - 1` bits, the size of `mask`.
        unsafe {
            libc::syscall(libc::SYS_mbind, pages.start, pages.len(), mode, mask.as_ptr(), mask.len() * BITS + 1, 0)
        };
    }

    /// Address space that counts towards the process's limits until it is dropped. It uses no memory.
    struct Reservation {
        start: *mut u8,
        len: usize,
    }

    impl Reservation {
        fn new(len: usize) -> io::Result<Self> {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
            // SAFETY: this creates a new mapping, at an address that the kernel chooses.
            let start = unsafe { libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0) };
            if start == libc::MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            Ok(Self { start: start.cast(), len })
        }
    }

    impl Drop for Reservation {
        fn drop(&mut self) {
            // SAFETY: the pages are those that `new` mapped, and their address was never shared.
            unsafe { unmap_pages(self.start, self.len) };
        }
    }

    /// Fails if fewer than `len` bytes are free under `RLIMIT_AS`. An allocation over that limit aborts the process.
    pub fn check_address_space(len: usize) -> io::Result<()> {
        match crate::os::format_soft_limit(libc::RLIMIT_AS as _).as_str() {
            "unlimited" => Ok(()),
            limit => match Reservation::new(len) {
                Ok(_) => Ok(()),
                Err(cause) => Err(io::Error::other(format!("{cause}; RLIMIT_AS is {limit} bytes"))),
            },
        }
    }

    /// Locks all current and future memory of the process into RAM. An allocation over `RLIMIT_MEMLOCK` would then
    /// abort, so this fails unless `headroom` bytes remain under the limit. A failure leaves existing locks unchanged.
    pub fn lock_all_memory(headroom: usize) -> io::Result<()> {
        // `mlockall` compares the whole address space with the limit before it changes anything, so the reservation
        // makes it check `headroom` too. A later check would need `munlockall`, which removes the program's own locks.
        let lock_result = match Reservation::new(headroom) {
            Ok(_reservation) => {
                // SAFETY: the call takes no pointers.
                let status = unsafe { libc::mlockall(libc::MCL_CURRENT | libc::MCL_FUTURE) };
                if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
            }
            // The program has set `MCL_FUTURE` itself, so a new mapping counts towards `RLIMIT_MEMLOCK`.
            Err(cause) if cause.raw_os_error() == Some(libc::EAGAIN) => Err(cause),
            Err(cause) => {
                let limit = crate::os::format_soft_limit(libc::RLIMIT_AS as _);
                let message = format!("{cause}; RLIMIT_AS is {limit} bytes, and must leave {headroom} free");
                return Err(io::Error::other(message));
            }
        };
        let Err(cause) = lock_result else { return Ok(()) };
        let limit = crate::os::format_soft_limit(libc::RLIMIT_MEMLOCK as _);
        Err(io::Error::other(format!(
            "{cause}; RLIMIT_MEMLOCK is {limit} bytes, and must leave {headroom} free: \
             raise it (`ulimit -l unlimited`), or grant CAP_IPC_LOCK"
        )))
    }
}

#[cfg(not(target_os = "linux"))]
mod imp {
    use super::{Backing, NonNull, Range, io};

    pub fn get_page_bytes() -> usize {
        4096
    }

    pub fn map_pages(_len: usize, _alignment: usize, _backing: Backing) -> io::Result<NonNull<u8>> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub unsafe fn unmap_pages(_start: *mut u8, _len: usize) {}

    pub fn set_preferred_node(_pages: &Range<usize>, _node: Option<usize>) {}

    pub unsafe fn discard_pages(_pages: &Range<usize>) {}

    pub fn check_address_space(_len: usize) -> io::Result<()> {
        Ok(())
    }

    pub fn lock_all_memory(_headroom: usize) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

#[cfg(all(test, not(striped_loom)))]
mod tests {
    use super::*;

    #[test]
    fn the_huge_page_size_and_enabled_state_are_read_from_sysfs() {
        let directory = tempfile::tempdir().unwrap();
        let write_file = |file: &str, text: &str| std::fs::write(directory.path().join(file), text).unwrap();
        let settings = Directory::new(directory.path());
        std::fs::create_dir(directory.path().join("hugepages-524288kB")).unwrap();
        write_file("hpage_pmd_size", "536870912\n");
        write_file("enabled", "always madvise [never]\n");
        assert_eq!(read_huge_page_bytes(&settings), 512 << 20);
        for (modes, is_enabled) in [("[inherit] madvise never", false), ("inherit [madvise] never", true)] {
            write_file("hugepages-524288kB/enabled", modes);
            assert_eq!(check_huge_pages_in(&settings).is_ok(), is_enabled, "{modes}");
        }
    }
}
