//! Type-erased closures for use outside lanes. A small closure is stored without allocating.
//!
//! There are two call modes. An [`ErasedTask`] is consumed by its one call, and can be sent to another thread. A
//! [`Callback`] can be called repeatedly, and stays on its stripe's thread.

use std::any::TypeId;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, needs_drop};

use super::{Payload, Task, TaskName, Word};

/// With its vtable pointer and its timestamp, a task of this size fills one cache line of an unordered queue.
const TASK_BYTES: usize = 40;
/// 56 bytes of captures, and the discriminant of the `Option` around a closure that runs once.
const CALLBACK_BYTES: usize = 64;

/// The call mode of an [`ErasedTask`]. It is `Send`, as every [`Task`] is.
pub(crate) struct Once;

/// The call mode of a [`Callback`]. It is neither `Send` nor `Sync`.
pub(crate) struct Repeatable(PhantomData<*mut ()>);

pub(crate) type ErasedTask<S = ()> = ErasedClosure<S, Once, { TASK_BYTES / size_of::<Word>() }>;
pub(crate) type Callback<S> = ErasedClosure<S, Repeatable, { CALLBACK_BYTES / size_of::<Word>() }>;

/// The operations on one stored type.
struct VTable {
    /// Calls the value in the given words with a `&mut S`. In the mode [`Once`], it moves the value out.
    call: unsafe fn(*mut Word, *mut ()),
    /// `None` if dropping the value has no effect.
    drop_value: Option<unsafe fn(*const Word)>,
    name: TaskName,
    get_type_id: fn() -> TypeId,
}

/// A closure that takes a `&mut S`. `vtable` always describes the value in `words`.
pub(crate) struct ErasedClosure<S, Mode, const WORD_COUNT: usize> {
    vtable: &'static VTable,
    words: [Word; WORD_COUNT],
    state: PhantomData<fn(&mut S)>,
    mode: PhantomData<Mode>,
}

impl VTable {
    const fn new<T: 'static, const INLINE_BYTES: usize>(name: TaskName, call: unsafe fn(*mut Word, *mut ())) -> Self {
        let is_trivial = Payload::<T, INLINE_BYTES>::IS_INLINE && !needs_drop::<T>();
        let drop_value: unsafe fn(*const Word) = Payload::<T, INLINE_BYTES>::drop_value;
        let drop_value = if is_trivial { None } else { Some(drop_value) };
        Self { call, drop_value, name, get_type_id: TypeId::of::<T> }
    }
}

impl<S, Mode, const WORD_COUNT: usize> ErasedClosure<S, Mode, WORD_COUNT> {
    /// # Safety
    /// `vtable` is for a `Payload<T, INLINE_BYTES>`, and its `call` takes a `&mut S` in the mode `Mode`.
    #[inline(always)]
    unsafe fn from_parts<T: 'static, const INLINE_BYTES: usize>(vtable: &'static VTable, value: T) -> Self {
        const { assert!(Payload::<T, INLINE_BYTES>::WORD_COUNT <= WORD_COUNT) };
        debug_assert!((vtable.get_type_id)() == TypeId::of::<T>());
        let mut words = [Word::UNINIT; WORD_COUNT];
        // SAFETY: the payload fits, as asserted above.
        unsafe { Payload::<T, INLINE_BYTES>::write(words.as_mut_ptr(), value) };
        Self { vtable, words, state: PhantomData, mode: PhantomData }
    }

    pub fn get_name(&self) -> &'static TaskName {
        &self.vtable.name
    }

    #[inline(always)]
    pub fn needs_drop(&self) -> bool {
        self.vtable.drop_value.is_some()
    }
}

impl<S> ErasedTask<S> {
    #[inline(always)]
    pub fn new<T: Task<S>>(task: T) -> Self {
        const { assert!(!T::TAKES_BYTES) };
        let vtable = const {
            &VTable::new::<T, TASK_BYTES>(T::NAME, |words, state| {
                // SAFETY: `run` passes the words that hold the `T`, only once, and a `&mut S`.
                unsafe { Payload::<T, TASK_BYTES>::take(words).run(&mut *state.cast::<S>()) }
            })
        };
        // SAFETY: the vtable was created above for this payload type, state type and call mode.
        unsafe { Self::from_parts::<T, TASK_BYTES>(vtable, task) }
    }

    #[inline(always)]
    pub fn run(self, state: &mut S) {
        let mut task = ManuallyDrop::new(self);
        // SAFETY: the vtable describes the words, and `ManuallyDrop` prevents a second use of the value.
        unsafe { (task.vtable.call)(task.words.as_mut_ptr(), std::ptr::from_mut(state).cast()) }
    }

    /// Returns the original task.
    ///
    /// # Panics
    /// If the task's type is not `T`.
    #[inline(always)]
    pub fn downcast<T: Task<S>>(self) -> T {
        assert!((self.vtable.get_type_id)() == TypeId::of::<T>(), "the type of the erased task is not `T`");
        let task = ManuallyDrop::new(self);
        // SAFETY: the type matches, and `ManuallyDrop` prevents a second use of the value.
        unsafe { Payload::<T, TASK_BYTES>::take(task.words.as_ptr()) }
    }
}

impl<S> Callback<S> {
    /// Reports show the callback under the name of the type `Named`.
    #[inline(always)]
    pub fn new<Named: 'static, F: FnMut(&mut S) + 'static>(closure: F) -> Self {
        let vtable = const {
            &VTable::new::<F, CALLBACK_BYTES>(TaskName::of::<Named>(), |words, state| {
                // SAFETY: `call` passes the words that hold the `F`, which it borrows exclusively, and a `&mut S`.
                unsafe { Payload::<F, CALLBACK_BYTES>::with_mut(words, |closure| closure(&mut *state.cast::<S>())) }
            })
        };
        // SAFETY: the vtable was created above for this payload type, state type and call mode.
        unsafe { Self::from_parts::<F, CALLBACK_BYTES>(vtable, closure) }
    }

    /// Returns the size of the allocation that a callback makes for an `F`.
    pub const fn get_boxed_bytes<F>() -> usize {
        if Payload::<F, CALLBACK_BYTES>::IS_INLINE { 0 } else { size_of::<F>() }
    }

    #[inline(always)]
    pub fn call(&mut self, state: &mut S) {
        // SAFETY: the vtable describes the words, and in the mode `Repeatable` its `call` leaves the value in them.
        unsafe { (self.vtable.call)(self.words.as_mut_ptr(), std::ptr::from_mut(state).cast()) }
    }
}

impl<S, Mode, const WORD_COUNT: usize> Drop for ErasedClosure<S, Mode, WORD_COUNT> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(drop_value) = self.vtable.drop_value {
            // SAFETY: the vtable describes the words, whose value has not been taken and is not used again.
            unsafe { drop_value(self.words.as_ptr()) }
        }
    }
}
