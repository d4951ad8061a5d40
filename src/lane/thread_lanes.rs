//! The thread-local cache of writers: one per stripe of each executor that the thread submits to through a handle.

use std::any::Any;
use std::cell::RefCell;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::factory::LaneFactory;
use super::record::compute_max_slice_bytes;
use super::registry::LaneRegistry;
use super::stamp::StampLayout;
use super::writer::Writer;
use crate::os::HOT_LOCALS;
use crate::task::Task;

/// The current id when no cache entry is current.
const NO_ID: u64 = 0;
/// The current id while the thread's writers are borrowed. Only a global allocator that submits can see it.
const BORROWED_ID: u64 = 1;

/// One factory for each stripe of an executor.
pub(crate) struct LaneFactories<S> {
    /// Never reused, so it also identifies `S`.
    id: u64,
    block_bytes: usize,
    factories: Box<[LaneFactory<S>]>,
}

/// A thread's writers for one `LaneFactories`.
struct CacheEntry {
    factories_id: u64,
    /// Points to the `Writer<S>` elements of `_storage`, which avoids the cost of a downcast.
    writers: *mut (),
    _storage: Box<dyn Any>,
    /// The registry of stripe 0, which shows whether the executor is shut down.
    first_registry: Arc<LaneRegistry>,
}

impl CacheEntry {
    fn is_open(&self) -> bool {
        self.first_registry.check_open().is_ok()
    }
}

impl Drop for CacheEntry {
    fn drop(&mut self) {
        if get_current_id() == self.factories_id {
            set_current_id(NO_ID);
        }
    }
}

thread_local! {
static CACHE: RefCell<Vec<CacheEntry>> = const { RefCell::new(Vec::new()) };
}

/// Returns the id of the most recently used cache entry, whose writers are `HotLocals::current_writers`.
#[inline(always)]
fn get_current_id() -> u64 {
    HOT_LOCALS.with(|locals| locals.current_lanes_id.get())
}

#[inline(always)]
fn set_current_id(id: u64) {
    HOT_LOCALS.with(|locals| locals.current_lanes_id.set(id));
}

/// Prevents reentrant access to the thread's writers. When it is dropped, it sets the current id to `next_id`.
struct BorrowGuard {
    next_id: u64,
}

impl BorrowGuard {
    #[inline(always)]
    fn new(next_id: u64) -> Self {
        set_current_id(BORROWED_ID);
        Self { next_id }
    }
}

impl Drop for BorrowGuard {
    #[inline(always)]
    fn drop(&mut self) {
        set_current_id(self.next_id);
    }
}

/// Calls `update` with the thread's cache, and sets the current id to its result. Returns `false` without calling it if
/// the writers are borrowed or the thread is exiting.
fn try_update_cache(update: impl FnOnce(&mut Vec<CacheEntry>) -> u64) -> bool {
    if get_current_id() == BORROWED_ID {
        return false;
    }
    let result = CACHE.try_with(|cache| {
        let mut guard = BorrowGuard::new(NO_ID);
        let Ok(mut entries) = cache.try_borrow_mut() else { return false };
        guard.next_id = update(&mut entries);
        true
    });
    result == Ok(true)
}

impl<S: 'static> LaneFactories<S> {
    pub fn new(factories: Box<[LaneFactory<S>]>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(BORROWED_ID + 1);
        // Relaxed: the id only has to be unique.
        let id = NEXT_ID.fetch_add(1, Relaxed);
        let spec = factories[0].get_registry().spec;

        Self { id, block_bytes: spec.ring.get_block_bytes(), factories }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.factories.len()
    }

    /// Returns whether the lanes' records have no stamp.
    pub fn are_records_bare(&self) -> bool {
        self.get_registry(0).spec.get_stamp_layout() == StampLayout::Bare
    }

    /// Returns the length of the longest slice that can be submitted with a `T`.
    #[inline(always)]
    pub fn get_max_payload_bytes<T: Task<S>>(&self) -> usize {
        compute_max_slice_bytes::<S, T>(self.block_bytes)
    }

    pub fn get_registry(&self, stripe: usize) -> &LaneRegistry {
        self.factories[stripe].get_registry()
    }

    /// Opens a lane to each stripe.
    pub fn open_lanes(&self) -> impl Iterator<Item = Writer<S>> {
        self.factories.iter().map(LaneFactory::create_eager_writer)
    }

    /// Returns a writer that has no lane, to fill an array.
    pub fn create_unused_writer(&self) -> Writer<S> {
        self.factories[0].create_lazy_writer(None)
    }

    /// Returns writers for the calling thread, each of which opens its lane at its first task.
    #[cold]
    #[inline(never)]
    fn create_thread_writers(&self) -> Vec<Writer<S>> {
        // This address is unique among live threads, and stays valid while the thread exits.
        let owner_id = HOT_LOCALS.with(|locals| ptr::from_ref(locals).addr());
        self.factories.iter().map(|factory| factory.create_lazy_writer(Some(owner_id))).collect()
    }

    /// Calls `use_lanes`, which must not run user code, with the calling thread's writers.
    #[inline(always)]
    pub fn with_thread_lanes<R>(&self, use_lanes: impl FnOnce(&mut [Writer<S>]) -> R) -> R {
        if get_current_id() != self.id && !self.try_make_current() {
            // The thread is exiting. Its lanes are abandoned, and temporary writers take them over for each call.
            return use_lanes(&mut self.create_thread_writers());
        }
        let _guard = BorrowGuard::new(self.id);
        // SAFETY: the current id was `self.id`, so `current_writers` points to the `self.len()` writers of type
        // `Writer<S>` in a live entry that `self` created. The guard prevents any other access to them and any change
        // to the cache, and thread-local destructors cannot run during this call.
        use_lanes(unsafe { &mut *self.get_current_writers() })
    }

    /// Calls [`Writer::push_fast_path`] on the calling thread's lane to `stripe`. Returns `task` as the error if this
    /// executor's entry is not the current one.
    #[inline(always)]
    #[track_caller]
    pub fn push_fast_path<T: Task<S>, const STAMPED: bool>(
        &self,
        stripe: usize,
        task: T,
        bytes: &[u8],
        is_batch: bool,
    ) -> Result<(), T> {
        if get_current_id() != self.id {
            return Err(task);
        }
        // SAFETY: the pointer is valid for the same reason as in `with_thread_lanes`. No guard is needed: the fast path
        // runs no user code, not even the allocator, so it cannot be reentered.
        let writers = unsafe { &mut *self.get_current_writers() };
        let Some(writer) = writers.get_mut(stripe) else { return Err(task) };
        writer.push_fast_path::<T, STAMPED>(task, bytes, is_batch)
    }

    /// Returns the calling thread's writers. The pointer is valid only if this executor's entry is the current one.
    #[inline(always)]
    fn get_current_writers(&self) -> *mut [Writer<S>] {
        let writers = HOT_LOCALS.with(|locals| locals.current_writers.get()).cast::<Writer<S>>();
        debug_assert!(!writers.is_null() && writers.is_aligned());
        ptr::slice_from_raw_parts_mut(writers, self.factories.len())
    }

    /// Makes this executor's entry the current one, creating it if necessary. Returns `false` if the cache is borrowed
    /// or the thread is exiting.
    #[cold]
    #[inline(never)]
    fn try_make_current(&self) -> bool {
        try_update_cache(|entries| {
            let index = match entries.iter().position(|entry| entry.factories_id == self.id) {
                Some(index) => index,
                None => {
                    entries.retain(CacheEntry::is_open);
                    entries.push(self.create_cache_entry());
                    entries.len() - 1
                }
            };
            HOT_LOCALS.with(|locals| locals.current_writers.set(entries[index].writers));
            self.id
        })
    }

    fn create_cache_entry(&self) -> CacheEntry {
        let mut storage = Box::new(self.create_thread_writers());
        let writers = storage.as_mut_ptr().cast();
        let first_registry = Arc::clone(self.factories[0].get_registry());
        CacheEntry { factories_id: self.id, writers, _storage: storage, first_registry }
    }
}

/// The cache of a simulated thread, which shares its OS thread with other simulated threads.
#[derive(Default)]
pub(crate) struct ThreadLanes(Vec<CacheEntry>);

impl ThreadLanes {
    /// Swaps this cache with that of the calling thread.
    #[inline]
    pub fn swap_with_current_thread(&mut self) {
        try_update_cache(|entries| {
            std::mem::swap(entries, &mut self.0);
            NO_ID
        });
    }
}

/// Drops the calling thread's writers for executors that are shut down.
pub(crate) fn drop_closed_lanes() {
    try_update_cache(|entries| {
        entries.retain(CacheEntry::is_open);
        NO_ID
    });
}
