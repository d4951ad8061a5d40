//! The queues of unordered tasks. A lane has a single consumer, whereas any worker can take tasks from these queues.

mod deferral;
mod ledger;
mod local;
mod queues;
mod shared;

pub(crate) use ledger::{Epoch, PendingEpochs};
pub(crate) use local::LocalQueue;
pub(crate) use queues::{MAX_UNORDERED_CAPACITY, QueuedTask, TASK_BYTES};
pub(crate) use shared::{Pool, PoolSpec};
