//! Copies a small value through general-purpose registers, to avoid a store-forwarding stall.

use std::mem::MaybeUninit;

use super::pass_through_register;

/// With its header, a task of this size fills one cache line.
pub(crate) const SMALL_TASK_BYTES: usize = 56;

/// Returns `value`, read one word at a time if it has at most [`SMALL_TASK_BYTES`].
///
/// A caller has often just stored a closure's captures one by one. The wider load that the compiler would otherwise use
/// must wait until those stores, and all earlier ones, have left the store buffer.
#[inline(always)]
pub(crate) fn copy_by_words<T>(value: T) -> T {
    const WORD_BYTES: usize = 8;
    if align_of::<T>() != WORD_BYTES || size_of::<T>() > SMALL_TASK_BYTES {
        return value;
    }
    let mut value = MaybeUninit::new(value);
    // SAFETY: with this alignment the value consists of whole words, and each is written back unchanged.
    unsafe {
        for index in 0..size_of::<T>() / WORD_BYTES {
            let word = value.as_mut_ptr().cast::<MaybeUninit<u64>>().add(index);
            word.write(pass_through_register(word.read()));
        }
        value.assume_init()
    }
}
