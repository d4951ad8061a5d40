//! Lets a running task set its own name.

use super::get_current_worker;
use crate::task::TaskName;

/// Sets the `name` of the running task, timer or source in the [`Profile`](crate::Profile), in alarms and in traces. It
/// replaces the name of the closure. The call takes no lock and does not allocate. It does nothing outside an
/// executor's threads, or for a new label after about a thousand distinct ones.
///
/// ```
/// use striped_executor::{Executor, label};
///
/// let executor = Executor::builder().stripes(1).build()?;
/// executor.execute("account 7", |_| label("transfer"))?;
/// executor.flush()?;
/// assert!(executor.profile().tasks.iter().any(|kind| kind.name == "transfer" && kind.run.len() == 1));
/// # anyhow::Ok(())
/// ```
#[inline]
pub fn label(name: &'static str) {
    if let Some((context, name)) = get_current_worker().zip(TaskName::intern_label(name)) {
        context.get_worker().counters.running_name.store(Some(name));
    }
}
