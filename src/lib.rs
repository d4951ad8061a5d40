//! Runs keyed tasks in order on core-pinned threads.
//!
//! An [`Executor`] partitions keys into *stripes*. Each stripe has its own state, and runs on a thread that is pinned
//! to a CPU. A key always maps to the same stripe, and its tasks run in submission order. If a submit returns `Ok`, its
//! task runs exactly once, unless you abort the executor or choose a policy that discards tasks. Otherwise the
//! [`SubmitError`] returns the task to the caller.
//!
//! ```
//! use striped_executor::Executor;
//!
//! let executor = Executor::builder().stripes(2).build_with(|_stripe| Vec::new())?;
//! let mut producer = executor.producer();
//! producer.batch(|batch| {
//!     (1..=3).try_for_each(|price| batch.execute("XBT/CHF", move |prices| prices.push(price)))
//! })?;
//! assert_eq!(producer.submit("XBT/CHF", |prices| prices.clone())?.wait()?, [1, 2, 3]);
//!
//! executor.execute_any(|| println!("on any stripe that has capacity"))?;
//! executor.flush()?;
//! println!("{}\n{}", executor.stats(), executor.latency());
//! # anyhow::Ok(())
//! ```
//!
//! | to | see |
//! | --- | --- |
//! | choose CPUs, the idle strategy, timing, policies and hooks | [`Builder`] |
//! | submit from one thread, with the least overhead | [`Producer`] |
//! | submit from any thread; observe, flush and close | [`Handle`] |
//! | send any task without waiting, with a timeout, or from async code | [`Request`] |
//! | store a value for each key, and prefetch it | [`Keyed`], [`LookAhead`] |
//! | deliver only the newest value of each key | [`Latest`] |
//! | set timers, and poll sockets | [`Context`], [`SendContext`] |
//! | test or backtest, under a virtual clock | [`Simulation`] |
//! | get a task's result | [`Reply`] |
//! | get results in the order of their submits | [`OrderedSender`] |
//! | update several keys atomically | [`Producer::execute_multi`] |
//! | know when an input's offset is safe to commit | [`Producer::start_checkpoint`] |
//! | quiesce or drain executors that submit to each other | [`Group`] |
//! | recover from a panic | [`Handle::recover`] |
//! | measure the end-to-end latency of a pipeline | [`Origin`] |
//! | find hot keys and slow kinds of task | [`Profile`], [`label`] |
//! | plan thread placement on a NUMA host | [`placement`] |
//!
//! No cargo feature is enabled by default. The features are `fd`, `interval-log`, `load`, `plan-file`, `prometheus`,
//! `publish`, `recorder`, `serde`, `slowest` and `stack`. An item that requires one says so in its documentation.

/// Runs the examples in the README and in `docs/` as doctests.
#[cfg(doctest)]
#[doc = concat!(include_str!("../README.md"), include_str!("../docs/guide.md"), include_str!("../docs/alarms.md"))]
#[doc = concat!(include_str!("../docs/state.md"), include_str!("../docs/time.md"), include_str!("../docs/recipes.md"))]
#[doc = include_str!("../docs/replay.md")]
mod manual {}

mod admission;
#[cfg(doctest)]
mod boundaries;
mod config;
mod error;
mod executor;
mod export;
mod health;
pub mod keyed;
mod lane;
#[cfg(feature = "load")]
pub mod load;
mod metrics;
#[cfg(striped_loom)]
mod models;
mod monitor;
mod os;
pub mod placement;
mod pool;
mod primitives;
mod report;
mod runtime;
mod simulation;
mod stripe;
mod submit;
mod supervisor;
mod sync;
mod task;
mod timer;
mod wait;
mod warm_up;
mod worker;
mod worker_id;

pub use config::{DEFAULT_LANE_BYTES, Idle, Order, PanicPolicy, Routing, Timing, WhenFull, WhenUnorderedFull};
pub use error::{Error, ErrorKind, SubmitError, TaskStatus};
pub use executor::{Builder, Context, Executor, Group, SendContext};
#[cfg(feature = "interval-log")]
pub use export::IntervalLog;
#[cfg(feature = "recorder")]
pub use export::Traces;
pub use hdrhistogram;
pub use keyed::Keyed;
#[cfg(feature = "slowest")]
pub use metrics::{Explanation, SlowTask};
pub use metrics::{HotKey, Latency, Profile, Report, Stats, StripeStats, TaskKind, Totals};
pub use placement::status::Placement;
pub use report::{Alarm, Cause, Recovery, TaskPanic};
pub use runtime::{Origin, label};
pub use simulation::Simulation;
pub use submit::{
    Ahead, At, Batch, Handle, Key, KeyFor, Latest, OrderedReceiver, OrderedSender, Producer, Replies, Reply, Request,
    RequestBuilder, States,
};
pub use task::{Hop, LookAhead, prefetch};
pub use timer::{SourceId, TimerId};
#[cfg(feature = "prometheus")]
pub use {export::PrometheusCollector, prometheus};
