//! Reads and writes core-to-core latencies as CSV. The file is the lower triangle of a matrix of nanoseconds, without a
//! header. Row and column indices are CPU ids.

use std::path::Path;

use anyhow::{Context, bail, ensure};

use crate::files;

/// Latencies in nanoseconds, indexed as `[higher CPU id][lower CPU id]`.
pub type LatencyMatrix = Vec<Vec<Option<f64>>>;

/// Sufficient for 2,048 CPUs at full precision.
const MAX_FILE_MIB: u64 = 64;
const MAX_CPUS: usize = 8192;

pub fn format_csv(matrix: &LatencyMatrix) -> String {
    let mut csv = String::new();
    for row in matrix {
        let format_cell = |column| match row.get(column) {
            Some(Some(latency_ns)) => format!("{latency_ns:.1}"),
            _ => String::new(),
        };
        csv += &Vec::from_iter((0..matrix.len()).map(format_cell)).join(",");
        csv.push('\n');
    }
    csv
}

pub fn read_matrix(path: &Path) -> anyhow::Result<LatencyMatrix> {
    parse_matrix(&files::read_text(path, MAX_FILE_MIB)?).with_context(|| path.display().to_string())
}

fn parse_matrix(text: &str) -> anyhow::Result<LatencyMatrix> {
    // A spreadsheet that uses decimal commas uses semicolons as delimiters.
    let delimiter = (*b";\t").into_iter().find(|&delimiter| text.contains(char::from(delimiter))).unwrap_or(b',');
    let mut builder = csv::ReaderBuilder::new();
    builder.has_headers(false).flexible(true).trim(csv::Trim::All).comment(Some(b'#')).delimiter(delimiter);
    let mut matrix = LatencyMatrix::new();
    let mut measured_cpus = Vec::new();
    for record in builder.from_reader(text.as_bytes()).into_records() {
        let record = record?;
        if record.len() == 1 && record[0].is_empty() {
            continue;
        }
        let format_location = || format!("line {}", compute_line_number(text, &record));
        let mut cells = record
            .iter()
            .map(|cell| parse_latency(cell, delimiter))
            .collect::<anyhow::Result<Vec<_>>>()
            .with_context(format_location)?;
        let filled_columns = Vec::from_iter((0..cells.len()).filter(|&column| cells[column].is_some()));
        let Some(&last_column) = filled_columns.last() else {
            matrix.push(Vec::new());
            continue;
        };
        // An editor may have removed the row of CPU 0, which contains only delimiters.
        if matrix.is_empty() {
            matrix.push(Vec::new());
        }
        let cpu = matrix.len();
        ensure!(
            last_column < cpu,
            "{}: CPU {cpu} has a value in column {last_column}; expected values only below the diagonal, and no header",
            format_location()
        );
        ensure!(
            cells.len() == last_column + 1 || cpu < cells.len(),
            "{}: there are more rows than columns; check for an extra row",
            format_location()
        );
        ensure!(cpu < MAX_CPUS, "{}: there are more than {MAX_CPUS} CPUs", format_location());
        // Each row must have a value for every preceding measured CPU. This detects an extra row, which would shift the
        // CPU ids.
        if measured_cpus.is_empty() {
            measured_cpus.push(filled_columns[0]);
        }
        ensure!(
            filled_columns == measured_cpus,
            "{}: CPU {cpu} has {} values, expected one for each of the {} preceding CPUs; \
             check for an extra row or a missing value",
            format_location(),
            filled_columns.len(),
            measured_cpus.len()
        );
        measured_cpus.push(cpu);
        cells.truncate(last_column + 1);
        cells.shrink_to_fit();
        matrix.push(cells);
    }
    let last_cpu = measured_cpus.last().context("the matrix has no values")?;
    matrix.truncate(last_cpu + 1);
    Ok(matrix)
}

/// Returns the 1-based line number of `record` in `text`.
fn compute_line_number(text: &str, record: &csv::StringRecord) -> usize {
    let offset = record.position().map_or(0, |position| position.byte() as usize).min(text.len());
    // The position of a record precedes any blank lines that the reader skipped, so those are counted too.
    let (preceding_bytes, remaining_bytes) = text.as_bytes().split_at(offset);
    let skipped_bytes = remaining_bytes.iter().take_while(|byte| b"\r\n".contains(byte));
    preceding_bytes.iter().chain(skipped_bytes).filter(|&&byte| byte == b'\n').count() + 1
}

/// Returns `Ok(None)` if `cell` is empty.
fn parse_latency(cell: &str, delimiter: u8) -> anyhow::Result<Option<f64>> {
    if cell.is_empty() {
        return Ok(None);
    }
    let parsed = if delimiter == b',' { cell.parse::<f64>() } else { cell.replace(',', ".").parse() };
    match parsed {
        Ok(latency_ns) if latency_ns.is_finite() && latency_ns > 0.0 => Ok(Some(latency_ns)),
        _ => bail!("{cell:?} is not a latency; expected a positive number of nanoseconds, and no header"),
    }
}
