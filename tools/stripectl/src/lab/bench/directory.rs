//! Creates the output directory of a run, and handles the files of a previous run in it.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use clap::ValueEnum;

use super::{LOG_FILE_NAME, Options, TAGS};
use crate::lab::run::Peer;

/// Returns the existing files in `directory` that a single run writes.
fn find_run_files(directory: &Path) -> Vec<PathBuf> {
    let mut names = Vec::from([LOG_FILE_NAME, "summary.json", "report.html", "bench-worst.pftrace"].map(String::from));
    names.extend(TAGS.map(|tag| format!("{tag}.hgrm")));
    names.extend(Peer::value_variants().iter().map(|peer| format!("peers/{}/{LOG_FILE_NAME}", peer.to_name())));
    names.iter().map(|name| directory.join(name)).filter(|path| path.exists()).collect()
}

/// Returns the files of previous runs in `directory` and in its `run-N` subdirectories.
fn find_previous_files(directory: &Path) -> Vec<PathBuf> {
    let mut paths = find_run_files(directory);
    let Ok(entries) = std::fs::read_dir(directory) else { return paths };
    for entry in entries.flatten() {
        let run_number = entry.file_name().to_str().and_then(|name| name.strip_prefix("run-")?.parse::<u32>().ok());
        if run_number.is_some() {
            paths.extend(find_run_files(&entry.path()));
        }
    }
    paths
}

/// Creates the output directory, and returns its path. The files of a previous run are deleted with `--force`, and are
/// otherwise an error.
pub fn prepare_output_directory(options: &Options) -> anyhow::Result<PathBuf> {
    let find_unused_path = || {
        (1..)
            .map(|number| PathBuf::from(format!("bench-{number}")))
            .find(|path| !path.exists())
            .expect("the range is unbounded")
    };
    let directory = options.output_directory.clone().unwrap_or_else(find_unused_path);
    for path in find_previous_files(&directory) {
        ensure!(
            options.force,
            "{} is from a previous run; specify another --out, or overwrite it with --force",
            path.display()
        );
        std::fs::remove_file(&path).with_context(|| format!("cannot remove {}", path.display()))?;
    }
    std::fs::create_dir_all(&directory).with_context(|| format!("cannot create {}", directory.display()))?;
    Ok(directory)
}
