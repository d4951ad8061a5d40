//! Counts the instructions for each task with callgrind, and compares them with `budgets.txt`. See docs/testing.md.
//!
//! The program runs itself under callgrind, once for each case and side. It is a binary and not a bench target, so
//! that it is built with the library's default features and without the peers.

cfg_select! {
    all(target_os = "linux", target_arch = "x86_64") => {
        mod budgets;
        mod callgrind;
        mod cases;
        mod command;
        mod determinism;

        fn main() -> anyhow::Result<()> {
            command::run_command()
        }
    }
    _ => {
        fn main() -> anyhow::Result<()> {
            anyhow::bail!("the instruction budgets apply only to x86-64 Linux")
        }
    }
}
