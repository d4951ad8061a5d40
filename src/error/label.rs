//! The executor's name and simulation seed, as they appear in messages.

/// Identifies an executor in an error message.
#[derive(Clone, Copy)]
pub(crate) struct ExecutorLabel {
    pub name: &'static str,
    /// The seed of the simulation that runs the executor.
    pub seed: Option<u64>,
}

impl ExecutorLabel {
    /// Appends the seed to `text`, unless there is no seed or `text` already contains it.
    pub fn append_seed(self, mut text: String) -> String {
        if let Some(seed) = self.seed {
            let suffix = format!(", under `Simulation::seeded({seed})`");
            if !text.contains(&suffix) {
                text.push_str(&suffix);
            }
        }
        text
    }
}
