//! Inspects, audits and plans a host for striped-executor, and measures and reports its latency.

mod charts;
mod files;
mod host;
mod html_report;
mod lab;
mod logs;
mod output;
mod settings;
mod terminal;
#[cfg(target_os = "linux")]
mod top;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use terminal::{PrintFormat, Verdict, escape_controls, style_error};

/// Inspect, audit, measure and plan a host for striped-executor; then load it and report its latency
///
/// No command changes the host's settings. The exit status is 0 for success, 1 for a failed check (compare, sweep,
/// top), 2 for an error, or 3 for an inconclusive result (compare).
#[derive(Parser)]
#[command(version)]
struct Options {
    /// Print JSON instead of text
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    Topology(host::topology::Options),
    Doctor(host::doctor::Options),
    Jitter(host::jitter::Options),
    C2c(host::c2c::Options),
    Plan(host::plan::Options),
    Bench(lab::bench::Options),
    Report(logs::report::Options),
    Sweep(lab::sweep::Options),
    Compare(logs::compare::Options),
    Tune(lab::tune::Options),
    #[cfg(target_os = "linux")]
    Top(top::Options),
}

fn dispatch_command(options: Options) -> anyhow::Result<Verdict> {
    let format = if options.json { PrintFormat::Json } else { PrintFormat::Text };
    let output = match options.command {
        Command::Topology(options) => host::topology::run_command(&options),
        Command::Doctor(options) => host::doctor::run_command(&options),
        Command::Jitter(options) => host::jitter::run_command(&options),
        Command::C2c(options) => return host::c2c::run_command(&options)?.print(format),
        Command::Plan(options) => host::plan::run_command(&options),
        Command::Bench(options) => lab::bench::run_command(&options),
        Command::Report(options) => logs::report::run_command(&options),
        Command::Sweep(options) => lab::sweep::run_command(&options),
        Command::Compare(options) => logs::compare::run_command(&options),
        Command::Tune(options) => lab::tune::run_command(&options),
        #[cfg(target_os = "linux")]
        Command::Top(options) => top::run_command(&options, format),
    };
    output?.print(format)
}

fn main() -> ExitCode {
    match dispatch_command(Options::parse()) {
        Ok(verdict) => ExitCode::from(verdict as u8),
        Err(error) => {
            anstream::eprintln!("{} {}", style_error("error:"), escape_controls(&format!("{error:#}")));
            ExitCode::from(2)
        }
    }
}
