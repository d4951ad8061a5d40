//! The implementation of the `start_checkpoint` methods. `runtime::checkpoint` describes the protocol.

use std::sync::Arc;
use std::task::Waker;

use super::Reply;
use crate::error::{Error, ErrorKind};
use crate::runtime::{self, Completion, Core};
use crate::wait::{Blockers, WaitRegistration};

/// `members` must be sorted as those of a `Group` are.
pub(crate) fn start_checkpoint(members: &[Arc<Core>], offset: u64) -> Result<Reply<u64>, Error> {
    let Some(first_core) = members.first() else {
        return Err(Error::new_invalid("the group has no member, so it cannot have a checkpoint"));
    };
    if first_core.wait_strategy.is_forked() {
        return Err(Error::from(ErrorKind::Forked).with_executor(first_core.get_label()));
    }
    if let Some(core) = members.iter().find(|core| core.is_caller_inside()) {
        let message = "`start_checkpoint` was called from a task or hook of a member, whose later submits would belong to \
                       the checkpoint; call it from the thread that submits the input";
        return Err(Error::new_invalid(message).with_executor(core.get_label()));
    }
    let (complete, reply) = Reply::with_completion(first_core);
    let mut completion: Option<Completion> = Some(Box::new(complete));
    let try_start = |registration: &mut WaitRegistration<Core>, waker: Option<&Waker>| {
        let outcome = runtime::start_checkpoint(members, offset, &mut completion);
        if outcome.is_none()
            && let Some(waker) = waker
        {
            match members.iter().find(|core| core.check_phase().is_err()) {
                Some(core) => core.wake_after_quiesce(registration, waker),
                None => waker.wake_by_ref(),
            }
        }
        outcome
    };
    let outcome =
        first_core.wait_strategy.block_until(&mut WaitRegistration::default(), try_start, |_| Blockers::new());
    outcome.map_err(|kind| Error::from(kind).with_executor(first_core.get_label()))??;
    Ok(reply)
}
