//! Reads the `summary.json` that `bench` writes in the same directory as its log and distributions.

use std::path::Path;

use anyhow::Context;
use serde_json::Value;

use crate::files;

const MAX_SUMMARY_MIB: u64 = 64;

/// Returns the summary in the directory of `file`, or `None` if `bench` wrote none there.
pub fn read_sibling_summary(file: &Path) -> anyhow::Result<Option<Value>> {
    let path = file.with_file_name("summary.json");
    if !path.is_file() {
        return Ok(None);
    }
    let summary: Value = serde_json::from_str(&files::read_text(&path, MAX_SUMMARY_MIB)?)
        .with_context(|| format!("{} is not valid JSON", path.display()))?;
    let is_from_bench = !summary["format"].is_null() && summary["tags"].is_object();
    Ok(is_from_bench.then_some(summary))
}

/// Whether the summary in the directory of `file` has a tag with this `sample_count` and `max`. If so, `file` is a
/// distribution from `bench`, and its values are nanoseconds.
pub fn has_matching_distribution(file: &Path, sample_count: u64, max: f64) -> bool {
    let Ok(Some(summary)) = read_sibling_summary(file) else { return false };
    let mut tags = summary["tags"].as_object().into_iter().flat_map(|tags| tags.values());
    tags.any(|tag| tag["count"] == sample_count && tag["max"].as_f64() == Some(max))
}

/// Whether `summary` does not confirm that every task was sent and completed. The results may then omit the highest
/// latencies.
pub fn is_incomplete(summary: &Value) -> bool {
    let counts = summary["sent"].as_f64().zip(summary["tags"]["response"]["count"].as_f64());
    summary["partial"] != false || counts.is_none_or(|(sent_count, completed_count)| completed_count < sent_count)
}

pub fn list_warnings(summary: &Value) -> impl Iterator<Item = &str> {
    summary["warnings"].as_array().into_iter().flatten().filter_map(Value::as_str)
}
