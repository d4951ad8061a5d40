//! The types that the stripes of a multi-key task exchange.

use std::sync::Arc;

use crossbeam_utils::CachePadded;

use super::{ErasedTask, Task};
use crate::error::Error;
use crate::health::Health;
use crate::primitives::{Mutex, lock};
use crate::sync::rendezvous::Participant;

/// The padding keeps other threads' data out of the state's cache lines.
pub(crate) type PaddedState<S> = CachePadded<S>;

/// A stripe's state is boxed, so that lending it to another stripe moves one pointer.
pub(crate) type BoxedState<S> = Box<PaddedState<S>>;

/// One stripe's part of a multi-key task. Its id is the stripe's index.
pub(crate) type StripeParticipant<S> = Participant<PaddedState<S>, JointFailure, Health>;

/// The panic of a multi-key task, which each of its stripes handles as its own.
///
/// A stripe runs its clone as the pending reply. The task's real reply fails when the last clone is dropped, so its
/// caller finds that every stripe has applied the panic policy.
#[derive(Clone)]
pub(crate) struct JointFailure(Arc<SharedFailure>);

struct SharedFailure {
    message: String,
    /// The task's reply, if it has one, and the first stripe's error.
    reply_and_error: Mutex<(Option<ErasedTask<Error>>, Option<Error>)>,
}

impl JointFailure {
    pub fn new(message: String, reply: Option<ErasedTask<Error>>) -> Self {
        Self(Arc::new(SharedFailure { message, reply_and_error: Mutex::new((reply, None)) }))
    }

    pub fn get_message(&self) -> &str {
        &self.0.message
    }
}

impl Task<Error> for JointFailure {
    type Closure = Self;

    fn run(self, error: &mut Error) {
        let (_, first_error) = &mut *lock(&self.0.reply_and_error);
        first_error.get_or_insert_with(|| error.clone());
    }

    fn into_closure(self) -> Self {
        self
    }
}

impl Drop for SharedFailure {
    fn drop(&mut self) {
        let reply_and_error = std::mem::take(&mut *lock(&self.reply_and_error));
        if let (Some(reply), Some(mut error)) = reply_and_error {
            reply.run(&mut error);
        }
    }
}
