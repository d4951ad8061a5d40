//! Alarms, panics and errors, and their delivery to the user's handlers or to the log.

mod alarm;
mod dispatcher;
mod reporter;

pub(crate) use alarm::format_role;
pub use alarm::{Alarm, Cause, Recovery};
pub(crate) use dispatcher::{is_observer_of, with_dispatcher};
pub use reporter::TaskPanic;
pub(crate) use reporter::{HandlerOwner, Reporter, warn_once};
