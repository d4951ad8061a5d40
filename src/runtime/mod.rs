//! The state that submitters, workers, the monitor and the supervisor share, and the protocols on it. Nothing in this
//! module owns a thread.

mod backpressure;
mod blocking;
mod checkpoint;
mod context;
mod core;
mod flush;
mod flush_failures;
mod label;
mod lifecycle;
mod origin;
mod pool_waits;
mod quiescence;
#[cfg(feature = "recorder")]
mod recorded_wait;
mod runner;
mod simulated_wait;
mod stripe_status;
mod worker_status;

pub(crate) use backpressure::{Backpressure, OverfullQueue, QueueId};
pub(crate) use blocking::WaitStrategy;
pub(crate) use checkpoint::{Checkpoints, Completion, Instruction, LaneCounts, Loss, Participant, start_checkpoint};
pub(crate) use context::{
    RoleGuard, SimulatedRole, WorkerContext, get_current_stripe, get_current_worker, get_current_worker_id,
    run_on_caller,
};
pub(crate) use flush::{Flush, OnPoison};
pub use label::label;
pub(crate) use lifecycle::{Lifecycle, Phase};
pub use origin::Origin;
pub(crate) use pool_waits::PoolWaiters;
pub(crate) use quiescence::Quiescence;
pub(crate) use runner::{InterruptedWork, TaskRunner};
pub(crate) use stripe_status::StripeStatus;
pub(crate) use worker_status::{WorkerLoad, WorkerStatus};

use self::core::CallerThreads;
pub(crate) use self::core::Core;
