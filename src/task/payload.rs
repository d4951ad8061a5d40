//! Stores a value of any type in untyped words: inline if it is small enough, and otherwise in a box.
//!
//! Lane records and erased closures both store their tasks this way.

use std::marker::PhantomData;
use std::mem::{DropGuard, MaybeUninit};

use crate::os::copy_by_words;

/// The unit of storage. It can hold padding, and preserves a pointer's provenance.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(crate) struct Word(MaybeUninit<u64>);

impl Word {
    pub const UNINIT: Self = Self(MaybeUninit::uninit());

    /// For debug assertions: returns whether `address` is non-null and aligned for a word.
    #[inline(always)]
    pub fn is_valid_address(address: *const Self) -> bool {
        !address.is_null() && address.is_aligned()
    }
}

/// Returns the number of words that `byte_count` bytes occupy.
#[inline(always)]
pub(crate) const fn count_words(byte_count: usize) -> usize {
    byte_count.div_ceil(size_of::<Word>())
}

/// The storage format of a `T`: the value itself if it has at most `INLINE_BYTES`, and otherwise a `Box<T>`.
pub(crate) struct Payload<T, const INLINE_BYTES: usize>(PhantomData<fn(T)>);

impl<T, const INLINE_BYTES: usize> Payload<T, INLINE_BYTES> {
    pub const IS_INLINE: bool = size_of::<T>() <= INLINE_BYTES;
    pub const WORD_COUNT: usize = count_words(if Self::IS_INLINE { size_of::<T>() } else { size_of::<Box<T>>() });

    /// # Safety
    /// `words` is valid for writes of `WORD_COUNT` words, which no other thread is accessing.
    #[inline(always)]
    pub unsafe fn write(words: *mut Word, value: T) {
        debug_assert!(Word::is_valid_address(words));
        // SAFETY: the caller provides `WORD_COUNT` words, which is enough for the value or the box. The value is
        // written unaligned, so `T` may have any alignment.
        unsafe {
            if Self::IS_INLINE {
                words.cast::<T>().write_unaligned(copy_by_words(value));
            } else {
                words.cast::<Box<T>>().write(Box::new(value));
            }
        }
    }

    /// Moves the value out.
    ///
    /// # Safety
    /// [`Self::write`] initialised `words`, and the value has not been taken since.
    #[inline(always)]
    pub unsafe fn take(words: *const Word) -> T {
        debug_assert!(Word::is_valid_address(words));
        // SAFETY: the caller guarantees that `words` still holds the value or the box that `write` stored.
        unsafe { if Self::IS_INLINE { words.cast::<T>().read_unaligned() } else { *words.cast::<Box<T>>().read() } }
    }

    /// # Safety
    /// As for [`Self::take`].
    pub unsafe fn drop_value(words: *const Word) {
        // SAFETY: the caller guarantees that `words` holds a value that has not been taken.
        drop(unsafe { Self::take(words) });
    }

    /// Calls `visit` with the value, and leaves it stored. A misaligned value is copied to the stack for the call.
    ///
    /// # Safety
    /// As for [`Self::take`], and nothing else accesses `words` during the call.
    #[inline(always)]
    pub unsafe fn with_mut<R>(words: *mut Word, visit: impl FnOnce(&mut T) -> R) -> R {
        debug_assert!(Word::is_valid_address(words));
        // SAFETY: the caller guarantees exclusive access to an initialised value. A reference is created only to an
        // aligned value or copy. The guard writes the copy back with any changes, even if `visit` panics.
        unsafe {
            let value = if Self::IS_INLINE { words.cast::<T>() } else { &raw mut **words.cast::<Box<T>>() };
            if align_of::<T>() <= align_of::<Word>() || value.is_aligned() {
                return visit(&mut *value);
            }
            let mut copy = DropGuard::new(value.read_unaligned(), |copy| value.write_unaligned(copy));
            visit(&mut copy)
        }
    }
}
