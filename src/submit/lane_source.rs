//! Where a submit gets its lanes: from a `Producer`, or from the calling thread's lanes for a `Handle`.

use super::key::sealed::{Address, Addressable};
use super::router::Router;
use super::submitter::Submitter;
use crate::lane::{LaneFactories, Writer};
use crate::os::prevent_conditional_move;
use crate::task::Task;

/// One lane to each stripe. No user code may run while the lanes are borrowed.
pub trait LaneSource<S> {
    /// Whether tasks are held until a batch ends.
    const IS_BATCH: bool = false;

    /// Returns the bytes to copy into the record, for a task that takes some.
    #[inline(always)]
    fn get_bytes<'a>(&self) -> &'a [u8]
    where
        Self: 'a,
    {
        &[]
    }

    fn get_router(&self) -> &Router;

    #[inline(always)]
    fn compute_address(&self, key: &impl Addressable) -> Address {
        self.get_router().compute_address(key)
    }

    fn with_lanes<R>(&mut self, use_lanes: impl FnOnce(&mut [Writer<S>]) -> R) -> R;

    /// Calls [`Writer::push_fast_path`] on the lane to `stripe`.
    #[track_caller]
    fn push_fast_path<T: Task<S>, const STAMPED: bool>(
        &mut self,
        stripe: usize,
        task: T,
        bytes: &[u8],
        is_batch: bool,
    ) -> Result<(), T>;
}

/// With up to this many stripes, a `Producer` contains its writers. They are then in a page that the caller has just
/// used, whereas following a pointer after an idle period costs a miss in both the cache and the TLB.
const MAX_INLINE_WRITERS: usize = 8;

/// The lanes of a `Producer`, and everything else that its fast path reads.
#[repr(C)]
pub(super) struct OwnedLanes<S> {
    router: Router,
    /// Empty unless the executor has more than `MAX_INLINE_WRITERS` stripes.
    boxed_writers: Box<[Writer<S>]>,
    /// Those that belong to no stripe never open a lane.
    inline_writers: [Writer<S>; MAX_INLINE_WRITERS],
}

impl<S: 'static> OwnedLanes<S> {
    pub fn open(factories: &LaneFactories<S>, router: Router) -> Self {
        let mut writers = factories.open_lanes();
        let boxed_writers =
            if factories.len() > MAX_INLINE_WRITERS { writers.by_ref().collect() } else { Box::default() };
        let inline_writers =
            std::array::from_fn(|_| writers.next().unwrap_or_else(|| factories.create_unused_writer()));
        Self { router, boxed_writers, inline_writers }
    }
}

impl<S> LaneSource<S> for &mut OwnedLanes<S> {
    #[inline(always)]
    fn get_router(&self) -> &Router {
        &self.router
    }

    #[inline(always)]
    fn with_lanes<R>(&mut self, use_lanes: impl FnOnce(&mut [Writer<S>]) -> R) -> R {
        let is_inline = self.boxed_writers.is_empty();
        use_lanes(if is_inline {
            &mut self.inline_writers[..self.router.stripe_count]
        } else {
            &mut self.boxed_writers
        })
    }

    #[inline(always)]
    fn push_fast_path<T: Task<S>, const STAMPED: bool>(
        &mut self,
        stripe: usize,
        task: T,
        bytes: &[u8],
        is_batch: bool,
    ) -> Result<(), T> {
        let writer = if self.boxed_writers.is_empty() {
            // The remainder changes no index, and costs less than a bounds check.
            &mut self.inline_writers[stripe % MAX_INLINE_WRITERS]
        } else {
            // A conditional move would compute both addresses for every submit.
            prevent_conditional_move();
            let Some(writer) = self.boxed_writers.get_mut(stripe) else { return Err(task) };
            writer
        };
        writer.push_fast_path::<T, STAMPED>(task, bytes, is_batch)
    }
}

/// The calling thread's lanes.
impl<S: 'static> LaneSource<S> for &Submitter<S> {
    #[inline(always)]
    fn get_router(&self) -> &Router {
        &self.router
    }

    #[inline(always)]
    fn with_lanes<R>(&mut self, use_lanes: impl FnOnce(&mut [Writer<S>]) -> R) -> R {
        self.factories.with_thread_lanes(use_lanes)
    }

    #[inline(always)]
    fn push_fast_path<T: Task<S>, const STAMPED: bool>(
        &mut self,
        stripe: usize,
        task: T,
        bytes: &[u8],
        is_batch: bool,
    ) -> Result<(), T> {
        self.factories.push_fast_path::<T, STAMPED>(stripe, task, bytes, is_batch)
    }
}

/// Either source, for the public types that both a `Producer` and a `Handle` create.
pub(super) enum BorrowedLanes<'a, S, const IS_BATCH: bool> {
    Producer(&'a mut OwnedLanes<S>),
    Thread(&'a Submitter<S>),
}

impl<S, const IS_BATCH: bool> BorrowedLanes<'_, S, IS_BATCH> {
    /// The result is passed by value, so that its owner can stay in registers.
    #[inline(always)]
    pub fn reborrow(&mut self) -> BorrowedLanes<'_, S, IS_BATCH> {
        match self {
            Self::Producer(lanes) => BorrowedLanes::Producer(lanes),
            Self::Thread(submitter) => BorrowedLanes::Thread(submitter),
        }
    }
}

impl<S: 'static, const IS_BATCH: bool> LaneSource<S> for BorrowedLanes<'_, S, IS_BATCH> {
    const IS_BATCH: bool = IS_BATCH;

    #[inline(always)]
    fn get_router(&self) -> &Router {
        match self {
            Self::Producer(lanes) => &lanes.router,
            Self::Thread(submitter) => &submitter.router,
        }
    }

    #[inline(always)]
    fn with_lanes<R>(&mut self, use_lanes: impl FnOnce(&mut [Writer<S>]) -> R) -> R {
        match self {
            Self::Producer(lanes) => lanes.with_lanes(use_lanes),
            Self::Thread(submitter) => submitter.with_lanes(use_lanes),
        }
    }

    #[inline(always)]
    fn push_fast_path<T: Task<S>, const STAMPED: bool>(
        &mut self,
        stripe: usize,
        task: T,
        bytes: &[u8],
        is_batch: bool,
    ) -> Result<(), T> {
        match self {
            Self::Producer(lanes) => lanes.push_fast_path::<T, STAMPED>(stripe, task, bytes, is_batch),
            Self::Thread(submitter) => submitter.push_fast_path::<T, STAMPED>(stripe, task, bytes, is_batch),
        }
    }
}

/// A source with the bytes of one task. They are passed here because a task must be `'static`.
pub(super) struct LanesWithBytes<'a, L> {
    pub lanes: L,
    pub bytes: &'a [u8],
}

impl<S, L: LaneSource<S>> LaneSource<S> for LanesWithBytes<'_, L> {
    const IS_BATCH: bool = L::IS_BATCH;

    #[inline(always)]
    fn get_router(&self) -> &Router {
        self.lanes.get_router()
    }

    #[inline(always)]
    fn get_bytes<'a>(&self) -> &'a [u8]
    where
        Self: 'a,
    {
        self.bytes
    }

    #[inline(always)]
    fn with_lanes<R>(&mut self, use_lanes: impl FnOnce(&mut [Writer<S>]) -> R) -> R {
        self.lanes.with_lanes(use_lanes)
    }

    #[inline(always)]
    fn push_fast_path<T: Task<S>, const STAMPED: bool>(
        &mut self,
        stripe: usize,
        task: T,
        bytes: &[u8],
        is_batch: bool,
    ) -> Result<(), T> {
        self.lanes.push_fast_path::<T, STAMPED>(stripe, task, bytes, is_batch)
    }
}
