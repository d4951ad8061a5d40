//! A streaming CSV writer with one row per interval.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::percentiles::make_header;
use super::series::Point;

pub struct IntervalsCsv {
    path: PathBuf,
    writer: csv::Writer<File>,
}

impl IntervalsCsv {
    pub fn create(path: &Path, percentiles: &[f64]) -> anyhow::Result<Self> {
        let writer = csv::Writer::from_path(path).with_context(|| format!("cannot write {}", path.display()))?;
        let mut csv = Self { path: path.into(), writer };
        csv.write_row(make_header(&["file", "tag", "start_s"], percentiles))?;
        Ok(csv)
    }

    pub fn write_interval(&mut self, file_name: &str, tag: &str, point: &Point) -> anyhow::Result<()> {
        let mut row = vec![escape_formula(file_name), escape_formula(tag), format!("{:.3}", point.start_seconds)];
        let value_cells = point.percentiles.format_cells(|value| value.to_string());
        // An interval without samples has empty cells instead of the placeholder `-`.
        row.extend(value_cells.into_iter().map(|cell| cell.replace('-', "")));
        self.write_row(row)
    }

    pub fn flush(&mut self) -> anyhow::Result<()> {
        self.writer.flush().with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn write_row(&mut self, cells: Vec<String>) -> anyhow::Result<()> {
        self.writer.write_record(cells).with_context(|| format!("cannot write {}", self.path.display()))
    }
}

/// Prefixes `cell` with an apostrophe if a spreadsheet would evaluate it as a formula.
fn escape_formula(cell: &str) -> String {
    if cell.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{cell}") } else { cell.into() }
}
