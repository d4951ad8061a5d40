//! A lower bound on the cost of passing a job between threads: a minimal ring buffer that stores each job and its
//! sequence number in one cache line.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use crossbeam_utils::CachePadded;

use crate::{Job, QUEUE_CAPACITY, QueueWithWorker, Sender};

#[derive(Default)]
#[repr(C, align(64))]
struct Slot<J> {
    /// The sequence number of the job in the slot, starting at 1.
    sequence_number: AtomicU64,
    job: UnsafeCell<J>,
}

// SAFETY: `sequence_number` transfers the slot to the worker, and `completed_count` returns it to the sender.
unsafe impl<J: Job> Sync for Slot<J> {}

/// Starts a worker on `cpu` that busy-polls a ring buffer with one cache line per slot.
pub fn start_lower_bound_ring<J: Job>(cpu: usize) -> impl Sender<J> {
    let slots: Arc<[Slot<J>]> = (0..QUEUE_CAPACITY).map(|_| Slot::default()).collect();
    let completed_count = Arc::new(CachePadded::new(AtomicU64::new(0)));
    let worker_slots = Arc::clone(&slots);
    let worker_completed_count = Arc::clone(&completed_count);
    let mut peer = QueueWithWorker::spawn(slots, cpu, move || {
        for sequence_number in 1.. {
            let slot = &worker_slots[sequence_number as usize % QUEUE_CAPACITY];
            // Acquire: pairs with the sender's Release of `sequence_number`.
            while slot.sequence_number.load(Acquire) != sequence_number {
                if Arc::strong_count(&worker_slots) == 1 {
                    return;
                }
            }
            // SAFETY: the sender has filled the slot, and does not access it again until `completed_count`
            // reaches this `sequence_number`.
            unsafe { &*slot.job.get() }.run();
            if sequence_number.is_multiple_of(256) {
                // Release: pairs with the sender's Acquire of `completed_count`.
                worker_completed_count.store(sequence_number, Release);
            }
        }
    });
    let mut sequence_number = 0;
    let mut cached_completed_count = 0;
    move |job: J| {
        sequence_number += 1;
        while sequence_number - cached_completed_count > QUEUE_CAPACITY as u64 {
            // Acquire: pairs with the worker's Release of `completed_count`.
            cached_completed_count = completed_count.load(Acquire);
        }
        let slot = &peer.queue_mut()[sequence_number as usize % QUEUE_CAPACITY];
        // SAFETY: the worker has finished the slot's previous job, and does not read the slot until the store of
        // `sequence_number` below.
        unsafe { *slot.job.get() = job };
        // Release: pairs with the worker's Acquire of `sequence_number`.
        slot.sequence_number.store(sequence_number, Release);
        prefetch_for_write(std::ptr::from_ref(slot).wrapping_add(16));
    }
}

#[inline(always)]
pub(crate) fn prefetch_for_write<T>(address: *const T) {
    // SAFETY: `prefetchw` is only a hint, and cannot fault.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
    let _ = address;
}
