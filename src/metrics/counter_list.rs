//! The single definition of a stripe's numeric statistics.
//!
//! [`StripeStats`], [`Totals`] and the Prometheus metrics are generated from it. A published snapshot and
//! `summary.json` serialize those structs.

use std::sync::atomic::Ordering::Relaxed;

use super::Counters;
use crate::error::Error;
use crate::placement::status::Placement;

/// How a statistic changes, which decides how it is summed and exported.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CounterKind {
    /// It only increases. Totals are sums, and its metric's name ends in `_total`.
    Monotonic,
    /// It can increase and decrease. Totals are sums.
    Gauge,
    /// It is a high-water mark. Totals are maxima.
    Maximum,
}

impl CounterKind {
    fn combine_values(self, total: u64, value: u64) -> u64 {
        if self == Self::Maximum { total.max(value) } else { total + value }
    }
}

#[cfg(feature = "prometheus")]
pub(crate) struct CounterDescription {
    pub name: &'static str,
    /// The first line of the field's documentation.
    pub summary: &'static str,
    pub kind: CounterKind,
    pub get_value: fn(&StripeStats) -> u64,
}

/// The inputs from which a [`StripeStats`] is computed.
pub(crate) struct StatsSource<'a> {
    pub counters: &'a Counters,
    pub queued: u64,
    pub revivals: u64,
    pub deepest_backlog: u64,
    pub active: bool,
    pub stopped: Option<Error>,
    pub poisoned: Option<Error>,
    pub cpu: Option<usize>,
    pub placement: Placement,
}

/// Each entry is `name: kind = value`, where `value` is an expression in `$source`.
macro_rules! define_counters {
    (
        $source:ident;
        $(#[doc = $summary:literal] $(#[doc = $details:literal])* $name:ident: $kind:ident = $value:expr;)*
    ) => {
        /// The statistics of one stripe.
        #[derive(Clone, Debug)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize))]
        #[non_exhaustive]
        pub struct StripeStats {
            $(#[doc = $summary] $(#[doc = $details])* pub $name: u64,)*
            /// Whether a task is running.
            pub active: bool,
            /// The error that stopped the stripe, if any. A stopped stripe rejects keyed tasks.
            pub stopped: Option<Error>,
            /// The panic that poisoned the stripe, if any. A successful `recover` clears it.
            pub poisoned: Option<Error>,
            /// The CPU that the stripe is pinned to, as read back from the kernel.
            pub cpu: Option<usize>,
            /// The stripe's CPU placement, and the reason for it.
            pub placement: Placement,
        }

        /// The counts of [`StripeStats`], summed over an executor. `deepest_backlog` is the maximum instead.
        #[derive(Clone, Debug, Default)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize))]
        #[non_exhaustive]
        pub struct Totals {
            $(#[doc = $summary] pub $name: u64,)*
            /// The number of tasks that are running.
            pub active: usize,
        }

        impl StripeStats {
            pub(crate) fn collect_from($source: StatsSource<'_>) -> Self {
                Self {
                    $($name: $value,)*
                    active: $source.active,
                    stopped: $source.stopped,
                    poisoned: $source.poisoned,
                    cpu: $source.cpu,
                    placement: $source.placement,
                }
            }
        }

        impl Totals {
            pub(crate) fn add(mut self, stripe: &StripeStats) -> Self {
                $(self.$name = CounterKind::$kind.combine_values(self.$name, stripe.$name);)*
                self.active += usize::from(stripe.active);
                self
            }
        }

        #[cfg(feature = "prometheus")]
        pub(crate) const COUNTER_DESCRIPTIONS: &[CounterDescription] = &[$(CounterDescription {
            name: stringify!($name),
            summary: $summary.trim_ascii(),
            kind: CounterKind::$kind,
            get_value: |stripe| stripe.$name,
        },)*];
    };
}

// Relaxed throughout: these are only statistics.
define_counters! {
    source;
    /// Tasks that ran to completion.
    completed: Monotonic = source.counters.completed.get();
    /// Warm-up tasks that ran to completion.
    /// They come from [`keep_warm`](crate::Producer::keep_warm), and are not included in `completed`.
    warm_ups: Monotonic = source.counters.warm_ups.get();
    /// Tasks that panicked.
    panicked: Monotonic = source.counters.panicked.get();
    /// Accepted tasks that were dropped without running.
    cancelled: Monotonic = source.counters.count_cancelled() + source.counters.discarded.load(Relaxed);
    /// Queued tasks, excluding any that is running.
    queued: Gauge = source.queued;
    /// Submits that were rejected, and returned their task.
    rejected: Monotonic = source.counters.rejected.load(Relaxed) + source.counters.retries.load(Relaxed);
    /// Rejected submits whose callers expect to retry.
    /// These are calls such as `try_execute`, which return an error instead of waiting at a full queue.
    retries: Monotonic = source.counters.retries.load(Relaxed);
    /// Cancelled tasks that were dropped by a full-queue policy.
    discarded: Monotonic = source.counters.discarded.load(Relaxed);
    /// Published values that a newer value replaced, or was merged with.
    /// They are counted when the [`Latest`](crate::Latest) delivers that newer value.
    conflated: Monotonic = source.counters.conflated.get();
    /// Completed or panicked tasks that were timers.
    timers_fired: Monotonic = source.counters.timers_fired.get();
    /// Timers that are scheduled and have not fired yet.
    /// They are not included in `queued`.
    timers_pending: Gauge = source.counters.timers_pending.get();
    /// Cancelled tasks that were pending timers when their stripe's state was dropped.
    /// A timer removed by `cancel` is not counted.
    timers_dropped: Monotonic = source.counters.timers_dropped.get();
    /// Completed or panicked tasks that were polls of a source that found work.
    polls: Monotonic = source.counters.polls.get();
    /// Unordered tasks that were stolen from another worker's queue.
    stolen: Monotonic = source.counters.stolen.get();
    /// Panics outside a task: in a hook, or in the destructor of a state or of a cancelled task.
    other_panics: Monotonic = source.counters.other_panics.get();
    /// Number of times that a stripe's state was rebuilt after a panic.
    restarts: Monotonic = source.counters.restarts.get();
    /// Number of times that a thread died and was replaced.
    revivals: Monotonic = source.revivals;
    /// Number of times that a worker parked.
    parks: Monotonic = source.counters.parks.get();
    /// Tasks that arrived while their worker was parked, and waited for it to wake.
    /// See [`parked_share`](Self::parked_share).
    found_parked: Monotonic = source.counters.found_parked.get();
    /// Number of times that a parked worker found a task at its timeout, before any producer had woken it.
    backstop_wakes: Monotonic = source.counters.backstop_wakes.get();
    /// The largest number of queued tasks that has been observed on one stripe.
    /// The stripe, the monitor and `stats()` all sample it. The stripe samples a lane only after running up to 32
    /// consecutive tasks from it, so a brief backlog may be underreported by up to 32.
    deepest_backlog: Maximum = source.deepest_backlog;
}
