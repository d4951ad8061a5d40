//! Converts a panic in user code to its message.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `user_code`. If it panics, returns the panic's message.
#[inline(always)]
pub(crate) fn catch_panic<T>(user_code: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(user_code)).map_err(extract_panic_message)
}

#[cold]
fn extract_panic_message(payload: Box<dyn Any + Send>) -> String {
    let text = payload.downcast_ref::<&str>().copied().or_else(|| payload.downcast_ref::<String>().map(String::as_str));
    let message = text.unwrap_or("(the panic payload is not a string)").to_owned();
    // The payload's destructor is user code, so it may panic with another payload, without limit. The second payload is
    // therefore leaked, unless it is a string.
    if let Err(second_payload) = catch_unwind(AssertUnwindSafe(|| drop(payload)))
        && !(second_payload.is::<&str>() || second_payload.is::<String>())
    {
        std::mem::forget(second_payload);
    }
    message
}
