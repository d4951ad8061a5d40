//! The fast path of a keyed submit, which producers, handles and batches share.

use std::sync::Arc;

use super::Handle;
use super::capacity::FullPolicy;
use super::key::KeyFor;
use super::key::sealed::{Address, Addressable};
use super::lane_source::LaneSource;
use super::router::{FastPath, Router};
use super::update::HintedTask;
use crate::config::{Class, WhenFull, WhenUnorderedFull};
use crate::error::{ErrorKind, SubmitError};
use crate::lane::LaneFactories;
use crate::metrics::{KeySample, begin_sample, is_sample_due};
use crate::os::{SMALL_TASK_BYTES, copy_by_words};
use crate::runtime::Core;
use crate::task::Task;

/// The error has the user's closure.
pub(super) type SendResult<S, T> = Result<(), SubmitError<<T as Task<S>>::Closure>>;

/// Submits the tasks of one class to an executor. `slow_path` and `rejection` have its other methods.
///
/// A handle's fast path reads only the first two fields, which share a cache line. A producer's reads none.
#[repr(C, align(64))]
pub(crate) struct Submitter<S> {
    pub router: Router,
    pub factories: LaneFactories<S>,
    pub core: Arc<Core>,
    pub class: Class,
    /// Whether the class is normal and has `Order::Submission`, as multi-key tasks require.
    pub has_total_order: bool,
    pub when_full: WhenFull,
    pub when_unordered_full: WhenUnorderedFull,
    /// `None` in the urgent class itself.
    pub urgent: Option<Handle<S>>,
}

impl<S: 'static> Submitter<S> {
    #[inline(always)]
    pub(super) fn find_stripe(&self, key: &impl Addressable) -> Result<usize, ErrorKind> {
        self.router.get_or_assign_stripe(self.router.compute_address(key))
    }

    /// Returns the stripe of `address` and `closure`, or rejects `closure` if the routing table is full.
    #[inline(always)]
    pub(super) fn route_closure<F>(&self, address: Address, closure: F) -> Result<(usize, F), SubmitError<F>> {
        match self.router.get_or_assign_stripe(address) {
            Ok(stripe) => Ok((stripe, closure)),
            Err(kind) => Err(self.reject_unrouted(kind.into(), closure)),
        }
    }

    /// Sends `task` to `address`, together with the look-ahead hint of `key`.
    #[inline(always)]
    #[track_caller]
    pub(super) fn send_keyed<T: Task<S>, K: KeyFor<S>>(
        &self,
        lanes: impl LaneSource<S>,
        address: Address,
        key: K,
        task: T,
        policy: FullPolicy,
    ) -> SendResult<S, T> {
        let (hint, key_remainder) = key.split_hint();
        self.send_routed(lanes, address, HintedTask { hint, task }, policy, move |task, sample| {
            K::encode_key_parts(&task.hint, &key_remainder, sample)
        })
    }

    /// The part of a submit that is inlined. It has one call, after which nothing is live, so a caller's own wrapper
    /// saves no registers. `encode_key` writes the key, which may be part of `task`, for the hot-key statistics.
    ///
    /// Before it is written to the lane, `task` must not be moved through an enum that holds it in two variants. The
    /// compiler would split it at the offsets of both, and copy it in unaligned parts at half the speed.
    #[inline(always)]
    #[track_caller]
    pub(super) fn send_routed<T: Task<S>, L: LaneSource<S>>(
        &self,
        mut lanes: L,
        address: Address,
        mut task: T,
        policy: FullPolicy,
        encode_key: impl Fn(&T, &mut KeySample),
    ) -> SendResult<S, T> {
        let fast_path = lanes.get_router().fast_path;
        if size_of::<T>() > SMALL_TASK_BYTES {
            // A call would copy a large task, and so would each failed attempt.
            return if fast_path != FastPath::Stamped {
                self.send_with_layout::<T, L, false>(lanes, address, task, policy)
            } else if is_sample_due() {
                self.send_sampled(lanes, address, task, policy, encode_key)
            } else {
                self.send_with_layout::<T, L, true>(lanes, address, task, policy)
            };
        }
        if fast_path == FastPath::Inlined {
            let stripe = lanes.get_router().compute_stripe(address);
            let Err(returned_task) = lanes.push_fast_path::<T, false>(stripe, task, lanes.get_bytes(), L::IS_BATCH)
            else {
                return Ok(());
            };
            task = returned_task;
        }
        self.send_out_of_line(lanes, address, copy_by_words(task), policy, encode_key)
    }

    /// The fast path of the default settings. Every other case is a tail call.
    #[inline(never)]
    #[track_caller]
    fn send_out_of_line<T: Task<S>, L: LaneSource<S>>(
        &self,
        lanes: L,
        address: Address,
        task: T,
        policy: FullPolicy,
        encode_key: impl Fn(&T, &mut KeySample),
    ) -> SendResult<S, T> {
        if lanes.get_router().fast_path != FastPath::Stamped {
            return self.send_bare(lanes, address, task, policy);
        }
        if is_sample_due() {
            return self.send_sampled(lanes, address, task, policy, encode_key);
        }
        self.send_with_layout::<T, L, true>(lanes, address, task, policy)
    }

    /// It is a function of its own, so that the default path is contiguous, and takes few cache lines.
    #[inline(never)]
    #[track_caller]
    fn send_bare<T: Task<S>, L: LaneSource<S>>(
        &self,
        lanes: L,
        address: Address,
        task: T,
        policy: FullPolicy,
    ) -> SendResult<S, T> {
        // A failed fast path may have counted the task. No other attempt and no user code may then precede the push.
        if lanes.get_router().fast_path == FastPath::Inlined {
            return self.send_slow_path(lanes, address, task, policy);
        }
        self.send_with_layout::<T, L, false>(lanes, address, task, policy)
    }

    #[inline(always)]
    #[track_caller]
    fn send_with_layout<T: Task<S>, L: LaneSource<S>, const STAMPED: bool>(
        &self,
        mut lanes: L,
        address: Address,
        mut task: T,
        policy: FullPolicy,
    ) -> SendResult<S, T> {
        if let Some(stripe) = lanes.get_router().find_known_stripe(address) {
            let Err(returned_task) = lanes.push_fast_path::<T, STAMPED>(stripe, task, lanes.get_bytes(), L::IS_BATCH)
            else {
                return Ok(());
            };
            task = returned_task;
        }
        self.send_slow_path(lanes, address, task, policy)
    }

    /// The sample is recorded after the push, so that it does not delay the task.
    #[cold]
    #[inline(never)]
    #[track_caller]
    fn send_sampled<T: Task<S>, L: LaneSource<S>>(
        &self,
        lanes: L,
        address: Address,
        task: T,
        policy: FullPolicy,
        encode_key: impl Fn(&T, &mut KeySample),
    ) -> SendResult<S, T> {
        let mut sample = begin_sample();
        encode_key(&task, &mut sample);
        let result = self.send_out_of_line(lanes, address, task, policy, encode_key);
        let stripe = self.router.find_known_stripe(address).filter(|_| result.is_ok());
        self.core.hot_keys.add_sample(&sample, stripe, &self.core.clock);
        result
    }
}
