//! The placement of a running stripe, as statistics report it.

use std::fmt;

/// How a stripe is placed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub enum Placement {
    /// Pinned, and idling as the builder said.
    Pinned,
    /// Pinned, but parking at once: the process has too little CPU time for this stripe to spin.
    PinnedWithoutSpinning,
    /// Unpinned and parking at once: there were more stripes than free CPUs.
    Surplus,
    /// It was pinned, and something outside the executor has changed its CPUs.
    Drifted,
    /// Unpinned: this system can't pin threads, or a sandbox forbids it.
    Unsupported,
    /// It has no thread: a [`Simulation`](crate::Simulation) runs it.
    Simulated,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pinned => "pinned",
            Self::PinnedWithoutSpinning => "pinned, parks at once: too little CPU time to spin",
            Self::Surplus => "unpinned, parks at once: more stripes than free CPUs",
            Self::Drifted => "drifted: something has changed its CPUs",
            Self::Simulated => "simulated",
            Self::Unsupported => "unpinned: this system can't pin threads",
        })
    }
}
