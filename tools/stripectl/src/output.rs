//! Validates output paths before a command starts its work.
//!
//! `report --html *.hdr` omits the output path, so the shell expands the first log into that argument. Inputs can have
//! any name, and an arrival trace can be any text. A file is therefore overwritten only if its contents identify it as
//! a previous output of the same option.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use striped_executor::placement::Plan;

use crate::host::{jitter, matrix};

#[derive(Clone, Copy)]
pub enum OutputFormat {
    Html,
    Svg,
    IntervalsCsv,
    Hgrm,
    Jitter,
    Matrix,
    Plan,
}

impl OutputFormat {
    /// Whether a new output in this format may replace the file at `path` without `--force`.
    fn may_replace(self, path: &Path) -> bool {
        match self {
            Self::Html => has_prefix(path, "<!DOCTYPE html>"),
            Self::Svg => has_prefix(path, "<svg"),
            Self::IntervalsCsv => has_prefix(path, "file,tag,start_s,"),
            // `report --hgrm *.hgrm` would replace the first of its intended inputs.
            Self::Hgrm => false,
            Self::Jitter => jitter::read_stolen_fractions(path).is_ok(),
            Self::Matrix => matrix::read_matrix(path).is_ok(),
            Self::Plan => Plan::load(path).is_ok(),
        }
    }
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    let mut header = vec![0; prefix.len()];
    File::open(path).and_then(|mut file| file.read_exact(&mut header)).is_ok() && header == prefix.as_bytes()
}

#[derive(clap::Args)]
pub struct OverwriteOptions {
    /// Overwrite an output file regardless of its contents, unless it is an input of this command
    #[arg(long)]
    force: bool,
}

impl OverwriteOptions {
    /// Fails if one of `outputs` can't be written, or would replace one of `inputs`, another output, or unrelated data.
    /// Does not modify existing files.
    pub fn check_outputs<'a>(
        &self,
        outputs: &[(&Option<PathBuf>, OutputFormat)],
        inputs: impl IntoIterator<Item = &'a PathBuf>,
    ) -> anyhow::Result<()> {
        let inputs = Vec::from_iter(inputs.into_iter().filter_map(|input| input.canonicalize().ok()));
        let mut checked_outputs = Vec::new();
        for &(output, format) in outputs {
            let Some(path) = output else { continue };
            let metadata = path.metadata().ok();
            // A pipe or a device has no contents to lose, and opening it has side effects.
            if metadata.as_ref().is_some_and(|metadata| !metadata.is_file() && !metadata.is_dir()) {
                continue;
            }
            let name = path.display();
            let canonical_path = probe_writable(path).with_context(|| format!("cannot write {name}"))?;
            ensure!(
                !inputs.contains(&canonical_path),
                "{name} is an input, and would be overwritten; specify another output path"
            );
            ensure!(!checked_outputs.contains(&canonical_path), "{name} is specified for two outputs");
            let is_empty = metadata.is_none_or(|metadata| metadata.len() == 0);
            ensure!(
                is_empty || self.force || format.may_replace(&canonical_path),
                "{name} exists, and would be overwritten; specify another output path, or pass --force"
            );
            checked_outputs.push(canonical_path);
        }
        Ok(())
    }
}

/// Opens `path` for writing, and returns its canonical form. Removes the file if this call created it.
fn probe_writable(path: &Path) -> std::io::Result<PathBuf> {
    let existed = path.exists();
    File::options().append(true).create(true).open(path)?;
    let canonical_path = path.canonicalize()?;
    if !existed {
        std::fs::remove_file(&canonical_path)?;
    }
    Ok(canonical_path)
}
