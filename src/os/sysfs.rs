//! Reads the text files of sysfs and procfs, under a root directory that may be a snapshot of another host.

use std::path::{Path, PathBuf};

#[derive(Clone)]
pub(crate) struct Directory(PathBuf);

impl Directory {
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(path.into())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Returns the subdirectory at `subpath`. A leading slash, which the paths in `/proc` files have, is ignored.
    pub fn join(&self, subpath: &str) -> Self {
        Self(self.0.join(subpath.trim_start_matches('/')))
    }

    /// Returns the contents of `file`, trimmed of whitespace and of the trailing NUL that some snapshots have.
    pub fn read_text(&self, file: &str) -> Option<String> {
        let bytes = std::fs::read(self.0.join(file)).ok()?;
        let is_padding = |character: char| character.is_whitespace() || character == '\0';
        Some(String::from_utf8_lossy(&bytes).trim_matches(is_padding).to_owned())
    }

    /// Parses `file` as an unsigned integer. Also returns `None` for -1, which the kernel uses for an unknown value.
    pub fn read_number(&self, file: &str) -> Option<usize> {
        self.read_text(file)?.parse().ok()
    }

    /// Returns the sorted names of the directory's entries.
    pub fn list_names(&self) -> Vec<String> {
        let Ok(entries) = std::fs::read_dir(&self.0) else { return Vec::new() };
        let mut names: Vec<_> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort_unstable();
        names
    }

    /// Returns the sorted numeric suffixes of the entries that start with `prefix`, such as 12 for `cpu12`.
    pub fn list_ids(&self, prefix: &str) -> Vec<usize> {
        let mut ids: Vec<usize> =
            self.list_names().iter().filter_map(|name| name.strip_prefix(prefix)?.parse().ok()).collect();
        ids.sort_unstable();
        ids
    }
}
