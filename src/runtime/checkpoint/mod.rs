//! Checkpoints: a cut through a set of executors, at which every stripe runs its hook.
//!
//! ```text
//! Draining --every stripe is idle, and no earlier task is left--> Sealed --every hook has ended--> Released
//!     '------------------------------a task is lost------------------------------------------------^
//! ```
//!
//! **Gates.** While a checkpoint is in flight, every submit takes the slow path. A lane's first outside submit after the
//! start posts a *gate*: its position in the lane. It notifies the stripe before it publishes its record, and the stripe
//! runs no normal task at or after a gate. Inside submits post no gate, so they pass the later outside ones. An outside
//! unordered task is *deferred* instead: it is counted, and queued when the checkpoint is released.
//!
//! The start holds the transition locks, so a broadcast or a multi-key task is behind the gate in all its lanes or in none.
//! It also holds the locks under which gates are posted, so a submit that follows a gated one is gated too.
//!
//! **Sealing.** A stripe with nothing to run declares itself *idle*, and must resume before it runs user code again. The
//! last one to become idle compares the counts of all lanes with their gates. If no earlier task is left, it seals the
//! checkpoint. No stripe can resume then, so each runs its hook on a state from the same cut. No normal task runs until all
//! hooks have ended.
//!
//! **Failure.** A lost task fails the checkpoints in flight, and releases them at once, because a poisoned stripe would
//! never become idle. An inside broadcast or multi-key task may then have passed a gated one on only some of its stripes.
//! So each stripe keeps its gates until it has run its parts of those *passing* tasks. The release holds the transition
//! locks, so a task is passing on all its stripes or on none.
//!
//! The locks are taken in this order: transitions, a member's [`Checkpoints`], and a `Checkpoint`'s progress.

mod loss;
mod member;
mod progress;

pub(crate) use loss::Loss;
pub(crate) use member::{Checkpoints, start_checkpoint};
pub(crate) use progress::{Completion, Instruction, LaneCounts, Participant};
