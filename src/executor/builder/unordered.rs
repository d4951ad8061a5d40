//! The builder's settings for unordered tasks.

use std::ops::RangeInclusive;
use std::time::Duration;

use super::{Builder, MAX_LIST_LENGTH};
use crate::config::WhenUnorderedFull;

impl<S: 'static> Builder<S> {
    /// Sets the policy of `execute_any` for full queues. The default is the value of [`when_full`](Self::when_full).
    pub fn when_unordered_full(self, policy: impl Into<WhenUnorderedFull>) -> Self {
        Self { when_unordered_full: Some(policy.into()), ..self }
    }

    /// Sets the number of unordered tasks that each stripe's queue holds, at most 16,777,216. The default is 4,096.
    pub fn unordered_capacity(self, unordered_capacity: usize) -> Self {
        Self { unordered_capacity, ..self }
    }

    /// Sets whether an idle stripe steals unordered tasks from other stripes. The default is `true`. Helpers always
    /// steal.
    pub fn stealing(self, stealing: bool) -> Self {
        Self { stealing, ..self }
    }

    /// Reserves `stripes` for keyed tasks, so that they run no unordered tasks.
    pub fn reserve_for_keyed(mut self, stripes: impl IntoIterator<Item = usize>) -> Self {
        self.reserved_stripes.extend(stripes.into_iter().take(MAX_LIST_LENGTH));
        self
    }

    /// Sets the number of helpers, which are unpinned threads for unordered tasks. The default is none.
    ///
    /// The start of `count` is the number that always run. Under a backlog, more are started, up to the end of `count`,
    /// which must be at most 4,096.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use striped_executor::Executor;
    /// // The stripe runs only keyed tasks, and one to four helpers run the unordered tasks.
    /// let builder = Executor::builder().stripes(1).reserve_for_keyed([0]).stealing(false);
    /// let executor = builder.helpers(1..=4).helper_keep_alive(Duration::from_secs(5)).build()?;
    /// executor.execute_any(|| println!("on a helper"))?;
    /// executor.flush()?;
    /// let stats = executor.stats();
    /// assert_eq!((stats.stripes[0].completed, stats.total.completed), (0, 1));
    /// # anyhow::Ok(())
    /// ```
    pub fn helpers(mut self, count: RangeInclusive<usize>) -> Self {
        self.threads.min_helpers = *count.start();
        self.max_helpers = *count.end();
        self
    }

    /// Sets how long a helper beyond the minimum count stays idle before it exits. The default is 60 s.
    pub fn helper_keep_alive(mut self, keep_alive: Duration) -> Self {
        self.threads.helper_keep_alive = keep_alive;
        self
    }
}
