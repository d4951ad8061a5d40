//! Formats and prints the output of commands. Colour codes are stripped unless the output is a terminal.

use std::cell::Cell;
use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use indicatif::{ProgressBar, ProgressStyle};

const PIPED_PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

/// The result of a command, both as text and as JSON.
pub struct Output<J = serde_json::Value> {
    pub text: String,
    pub json: J,
    pub verdict: Verdict,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PrintFormat {
    Text,
    Json,
}

/// The result of a command's check. The discriminant is the exit status.
#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Pass = 0,
    Fail = 1,
    Inconclusive = 3,
}

impl Output {
    pub fn new(text: String, json: impl serde::Serialize) -> anyhow::Result<Self> {
        Ok(Self { text, json: serde_json::to_value(json)?, verdict: Verdict::Pass })
    }
}

impl<J: serde::Serialize> Output<J> {
    pub fn print(self, format: PrintFormat) -> anyhow::Result<Verdict> {
        match self.write_to_stdout(format) {
            // `BrokenPipe` only means that the reader, such as `head`, has exited.
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            _ => Ok(self.verdict),
        }
    }

    fn write_to_stdout(&self, format: PrintFormat) -> io::Result<()> {
        let mut stdout = BufWriter::new(anstream::stdout());
        match format {
            PrintFormat::Json => serde_json::to_writer_pretty(&mut stdout, &self.json)?,
            PrintFormat::Text => write!(stdout, "{}", self.text.trim_end())?,
        }
        writeln!(stdout)?;
        stdout.flush()
    }
}

pub fn apply_style(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn style_success(text: impl Display) -> String {
    apply_style(AnsiColor::Green.on_default(), text)
}

pub fn style_warning(text: impl Display) -> String {
    apply_style(AnsiColor::Yellow.on_default(), text)
}

pub fn style_error(text: impl Display) -> String {
    apply_style(AnsiColor::Red.on_default().bold(), text)
}

/// Escapes the control characters in untrusted `text`, so that a terminal does not interpret them.
pub fn escape_controls(text: &str) -> String {
    text.chars()
        .map(|character| if character.is_control() { character.escape_default().to_string() } else { character.into() })
        .collect()
}

pub fn format_warnings(warnings: &[String]) -> String {
    warnings.iter().map(|warning| format!("\n{} {}", style_warning("warning:"), escape_controls(warning))).collect()
}

/// Formats `ns` with three significant digits, in the largest unit that does not exceed it.
pub fn format_nanoseconds(ns: f64) -> String {
    let (value, unit) = [(1e9, "s"), (1e6, "ms"), (1e3, "µs")]
        .into_iter()
        .find(|(unit_ns, _)| ns >= *unit_ns)
        .map_or((ns, "ns"), |(unit_ns, unit)| (ns / unit_ns, unit));
    let decimals = if unit == "ns" || value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$} {unit}")
}

pub fn format_duration(duration: Duration) -> String {
    format_nanoseconds(duration.as_nanos() as f64)
}

/// Formats a count or a rate with an SI suffix, such as `250k` or `1.5M`.
pub fn format_quantity(value: f64) -> String {
    let (scale, suffix) =
        [(1e9, "G"), (1e6, "M"), (1e3, "k")].into_iter().find(|(scale, _)| value >= *scale).unwrap_or((1.0, ""));
    format!("{}{suffix}", (value / scale * 100.0).round() / 100.0)
}

/// Formats `rows` with the first column left-aligned and the other columns right-aligned.
pub fn format_table(rows: &[Vec<String>]) -> String {
    let measure_cell = |cell: &String| anstream::adapter::strip_str(cell).to_string().chars().count();
    let measure_column = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(measure_cell).max();
    let column_count = rows.iter().map(Vec::len).max().unwrap_or(0);
    let column_widths = Vec::from_iter((0..column_count).map(|column| measure_column(column).unwrap_or(0)));
    let format_row = |row: &Vec<String>| {
        let cells = row.iter().zip(&column_widths).enumerate().map(|(column, (cell, width))| {
            let padding = " ".repeat(width - measure_cell(cell));
            if column == 0 { format!("{cell}{padding}") } else { format!("  {padding}{cell}") }
        });
        format!("{}\n", cells.collect::<String>().trim_end())
    };
    rows.iter().map(format_row).collect()
}

pub fn make_row<T: ToString>(cells: impl IntoIterator<Item = T>) -> Vec<String> {
    cells.into_iter().map(|cell| cell.to_string()).collect()
}

/// Reports progress on standard error: as a bar on a terminal, and otherwise as a periodic line.
///
/// It draws only in [`advance`](Self::advance), so there is no background thread to disturb a measurement.
pub struct Progress {
    bar: ProgressBar,
    /// The elapsed time at which the last line was printed.
    last_line_time: Cell<Duration>,
}

impl Progress {
    pub fn new(message: &'static str, step_count: u64) -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%").expect("the template is valid");
        let bar = ProgressBar::new(step_count).with_style(style).with_message(message);
        Self { bar: bar.with_finish(indicatif::ProgressFinish::AndClear), last_line_time: Cell::default() }
    }

    pub fn advance(&self, step_count: u64) {
        let bar = &self.bar;
        bar.inc(step_count);
        if bar.is_hidden() && bar.elapsed() >= self.last_line_time.get() + PIPED_PROGRESS_INTERVAL {
            self.last_line_time.set(bar.elapsed());
            let percent_text = match bar.length() {
                Some(total) if total > 0 && total >= bar.position() => format!("{}%, ", 100 * bar.position() / total),
                _ => String::new(),
            };
            // A write error, such as a closed pipe, must not stop the measurement.
            let _ = writeln!(io::stderr(), "{}: {percent_text}{} s", bar.message(), bar.elapsed().as_secs());
        }
    }
}

/// Parses a duration such as `2s`, `1.5ms` or `500us`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("{error}; expected a duration such as 2s, 100ms or 500us"))
}

/// Parses a positive number such as `250000`, `250k`, `1.5M` or `5e6`.
pub fn parse_quantity(text: &str) -> Result<f64, String> {
    let text = text.replace('_', "");
    let (digits, scale) = [("k", 1e3), ("K", 1e3), ("M", 1e6), ("G", 1e9)]
        .into_iter()
        .find_map(|(suffix, scale)| Some((text.strip_suffix(suffix)?, scale)))
        .unwrap_or((&text, 1.0));
    match digits.trim().parse::<f64>().map(|value| value * scale) {
        Ok(value) if value.is_finite() && value > 0.0 => Ok(value),
        _ => Err("expected a positive number, with an optional suffix of k, M or G".into()),
    }
}
