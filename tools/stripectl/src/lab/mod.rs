//! The commands that run an executor under load.

pub mod bench;
mod run;
mod setup;
pub mod sweep;
mod trace;
pub mod tune;
mod validity;
mod workload;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Set by Ctrl-C. Accesses are `Relaxed`, because the flag does not publish other data.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Installs a Ctrl-C handler. The first signal ends the run with partial results, and the second exits the process.
fn install_interrupt_handler() -> anyhow::Result<()> {
    ctrlc::set_handler(|| {
        if INTERRUPTED.swap(true, Relaxed) {
            std::process::exit(130);
        }
    })?;
    Ok(())
}

fn is_interrupted() -> bool {
    INTERRUPTED.load(Relaxed)
}
