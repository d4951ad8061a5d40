//! Tracks the CPUs to which stripes are pinned, so that automatic placement can avoid them: by a list within this
//! process, and by file locks across processes.
//!
//! Each stripe and planned producer holds a shared lock on its CPU's directory in sysfs. That needs no configuration,
//! privilege or extra file, and the kernel releases it if the process dies. It is only advisory: any process can take
//! it, and each container has its own sysfs. Reservations in a user-specified directory are exclusive locks, which the
//! builder enforces.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::error::{Error, ErrorKind};

/// A CPU appears once for each stripe on it.
static CLAIMED_CPUS: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// The lock on `CLAIMED_CPUS`. A builder holds it from choosing CPUs until claiming them, to exclude other builders.
pub(super) struct Claims(MutexGuard<'static, Vec<usize>>);

impl Claims {
    pub fn lock() -> Self {
        Self(CLAIMED_CPUS.lock().unwrap_or_else(PoisonError::into_inner))
    }

    pub fn list_claimed_cpus(&self) -> Vec<usize> {
        self.0.clone()
    }

    /// Returns the elements of `cpus` that have no stripe, or all of `cpus` if each has one.
    pub fn filter_spare_cpus(&self, cpus: &[usize]) -> Vec<usize> {
        let spare_cpus: Vec<usize> = cpus.iter().copied().filter(|cpu| !self.0.contains(cpu)).collect();
        if spare_cpus.is_empty() { cpus.to_vec() } else { spare_cpus }
    }

    /// Records a stripe on `cpu`. Dropping the returned `Claim` while `self` is alive would deadlock.
    pub fn claim_cpu(&mut self, cpu: usize, locks: Vec<CpuLocks>) -> Claim {
        self.0.push(cpu);
        Claim { cpu, _locks: locks }
    }
}

/// A stripe's claim on a CPU, which is released on drop.
pub(crate) struct Claim {
    cpu: usize,
    _locks: Vec<CpuLocks>,
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut claims = Claims::lock();
        if let Some(index) = claims.0.iter().position(|&cpu| cpu == self.cpu) {
            claims.0.swap_remove(index);
        }
    }
}

/// The file locks that indicate to other processes that a CPU has a hot thread.
pub(super) struct CpuLocks {
    _advisory_lock: Option<File>,
    reservation: Option<File>,
    /// Whether another executor already held the advisory lock when this one was acquired.
    pub is_shared: bool,
}

impl CpuLocks {
    /// Acquires the locks for `cpu`. Returns `None` if another executor has reserved `cpu` in `directory`.
    pub fn try_acquire(cpu: usize, directory: Option<&Path>) -> Result<Option<Self>, Error> {
        let mut reservation = None;
        if let Some(directory) = directory {
            let Some(file) = try_reserve_cpu(directory, cpu)? else { return Ok(None) };
            reservation = Some(file);
        }
        let mut is_shared = false;
        let mut advisory_lock = None;
        if let Ok(file) = File::open(get_advisory_lock_path(cpu)) {
            // The exclusive lock only tests for other holders, and is then downgraded to a shared lock.
            is_shared = matches!(file.try_lock(), Err(TryLockError::WouldBlock));
            if file.try_lock_shared().is_ok() {
                advisory_lock = Some(file);
            }
        }
        Ok(Some(Self { _advisory_lock: advisory_lock, reservation, is_shared }))
    }

    pub fn is_reserved(&self) -> bool {
        self.reservation.is_some()
    }
}

pub(super) fn get_advisory_lock_path(cpu: usize) -> PathBuf {
    format!("/sys/devices/system/cpu/cpu{cpu}").into()
}

pub(super) fn get_reservation_path(directory: &Path, cpu: usize) -> PathBuf {
    directory.join(format!("cpu-{cpu}.lock"))
}

/// Exclusively locks the file of `cpu` in `directory`. Returns `None` if it is already locked.
fn try_reserve_cpu(directory: &Path, cpu: usize) -> Result<Option<File>, Error> {
    let path = get_reservation_path(directory, cpu);
    let make_error =
        |cause| Error::from_io(ErrorKind::Io, format!("cannot reserve CPU {cpu} with {}", path.display()), cause);
    let create_file = |_| {
        std::fs::create_dir_all(directory)?;
        File::options().append(true).create(true).open(&path)
    };
    // An existing file is opened read-only, because another user may own it.
    let file = File::open(&path).or_else(create_file).map_err(make_error)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(cause)) => Err(make_error(cause)),
    }
}
