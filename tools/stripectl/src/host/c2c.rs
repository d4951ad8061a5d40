//! `stripectl c2c`.

use std::path::PathBuf;

use anyhow::ensure;
use plotters::prelude::*;
use serde::Serialize;
use striped_executor::placement::pin_current_thread;

use super::matrix::{self, LatencyMatrix};
use super::{CpuList, select_measured_cpus};
use crate::charts::{make_centred_font, make_font, render_svg};
use crate::files;
use crate::output::{OutputFormat, OverwriteOptions};
use crate::terminal::{Output, Progress, Verdict, apply_style};

/// Measure the cache-line transfer latency between each pair of CPUs, and show it as a heat map
#[derive(clap::Args)]
#[group(skip)]
pub struct Options {
    /// The CPUs to measure [default: this process's, and the isolated ones]
    #[arg(long, value_name = "LIST")]
    cpus: Option<CpuList>,
    /// The number of round trips in each of the five samples of a pair
    #[arg(long = "trips", value_name = "TRIPS", default_value_t = 1000)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=10_000_000))]
    round_trip_count: u64,
    /// Show a previous result instead of measuring
    #[arg(long = "from", value_name = "FILE", conflicts_with_all = ["cpus", "round_trip_count"])]
    input_path: Option<PathBuf>,
    /// Write the matrix, for `stripectl plan --c2c`
    #[arg(long = "csv", value_name = "FILE")]
    csv_path: Option<PathBuf>,
    /// Write the heat map to this file
    #[arg(long = "svg", value_name = "FILE")]
    svg_path: Option<PathBuf>,
    #[command(flatten)]
    overwrite: OverwriteOptions,
}

/// With more CPUs, the heat map is too wide for a terminal, and the SVG shows only a sample of the CPUs.
const MAX_DISPLAYED_CPUS: usize = 512;
const GREEN: [u8; 3] = [120, 200, 140];
const YELLOW: [u8; 3] = [255, 240, 150];
const RED: [u8; 3] = [240, 120, 100];

/// The JSON output. It is serialized directly, because a large matrix would take gigabytes as a `serde_json::Value`.
#[derive(Serialize)]
pub struct LatencyReport {
    cpus: Vec<usize>,
    min_ns: f64,
    max_ns: f64,
    latency_ns: LatencyMatrix,
}

pub fn run_command(options: &Options) -> anyhow::Result<Output<LatencyReport>> {
    let outputs = [(&options.csv_path, OutputFormat::Matrix), (&options.svg_path, OutputFormat::Svg)];
    options.overwrite.check_outputs(&outputs, &options.input_path)?;
    let matrix = match &options.input_path {
        Some(path) => matrix::read_matrix(path)?,
        None => measure_latencies(options)?,
    };
    let heat_map = HeatMap::new(&matrix);
    if let Some(path) = &options.csv_path {
        files::write_file(path, matrix::format_csv(&matrix))?;
    }
    if let Some(path) = &options.svg_path {
        files::write_file(path, heat_map.draw_svg()?)?;
    }
    let text = heat_map.format_text();
    let HeatMap { cpus, min_ns, max_ns, .. } = heat_map;
    Ok(Output { text, json: LatencyReport { cpus, min_ns, max_ns, latency_ns: matrix }, verdict: Verdict::Pass })
}

fn measure_latencies(options: &Options) -> anyhow::Result<LatencyMatrix> {
    let cpus = select_measured_cpus(options.cpus.as_ref())?;
    ensure!(cpus.len() > 1, "c2c requires at least two CPUs, got {}", cpus.len());
    let mut matrix = vec![Vec::new(); cpus[cpus.len() - 1] + 1];
    let progress = Progress::new("pairs", (cpus.len() * (cpus.len() - 1) / 2) as u64);
    for (index, &source_cpu) in cpus.iter().enumerate().skip(1) {
        pin_current_thread(source_cpu)?;
        matrix[source_cpu] = vec![None; cpus[index - 1] + 1];
        for &target_cpu in &cpus[..index] {
            matrix[source_cpu][target_cpu] =
                Some(striped_peers::measure_cache_line_latency_ns(target_cpu, options.round_trip_count));
            progress.advance(1);
        }
    }
    Ok(matrix)
}

struct HeatMap<'a> {
    matrix: &'a LatencyMatrix,
    /// The CPUs that have measurements.
    cpus: Vec<usize>,
    min_ns: f64,
    max_ns: f64,
}

impl<'a> HeatMap<'a> {
    fn new(matrix: &'a LatencyMatrix) -> Self {
        let is_measured =
            |&cpu: &usize| !matrix[cpu].is_empty() || matrix[matrix.len() - 1].get(cpu).is_some_and(Option::is_some);
        let latencies = matrix.iter().flatten().flatten().copied();
        Self {
            matrix,
            cpus: (0..matrix.len()).filter(is_measured).collect(),
            min_ns: latencies.clone().fold(f64::MAX, f64::min),
            max_ns: latencies.fold(0.0, f64::max),
        }
    }

    fn get_latency_ns(&self, row_cpu: usize, column_cpu: usize) -> Option<f64> {
        *self.matrix[row_cpu.max(column_cpu)].get(row_cpu.min(column_cpu))?
    }

    /// Maps `latency_ns` to an RGB gradient from green through yellow to red, which is light enough for black text.
    fn compute_colour(&self, latency_ns: f64) -> [u8; 3] {
        let normalized = (latency_ns - self.min_ns) / (self.max_ns - self.min_ns).max(1.0);
        if normalized < 0.5 {
            interpolate_colour(GREEN, YELLOW, normalized * 2.0)
        } else {
            interpolate_colour(YELLOW, RED, normalized * 2.0 - 1.0)
        }
    }

    fn format_title(&self) -> String {
        format!("Cache-line transfer latency between CPUs: {:.0} to {:.0} ns", self.min_ns, self.max_ns)
    }

    fn format_text(&self) -> String {
        let mut text = format!("{}\n", self.format_title());
        if self.cpus.len() > MAX_DISPLAYED_CPUS {
            return text + &format!("{} CPUs are too many to show as text; use --svg or --json", self.cpus.len());
        }
        let width = format!("{:.0}", self.max_ns).len().max(self.matrix.len().to_string().len()) + 1;
        let format_cell = |row_cpu, column_cpu| match self.get_latency_ns(row_cpu, column_cpu) {
            Some(latency_ns) => {
                let [red, green, blue] = self.compute_colour(latency_ns);
                let style = anstyle::RgbColor(0, 0, 0).on(anstyle::RgbColor(red, green, blue));
                apply_style(style, format!("{latency_ns:width$.0}"))
            }
            None => " ".repeat(width),
        };
        for (index, &row_cpu) in self.cpus.iter().enumerate().skip(1) {
            let cells =
                String::from_iter(self.cpus[..index].iter().map(|&column_cpu| format_cell(row_cpu, column_cpu)));
            text += &format!("{row_cpu:width$} {cells}\n");
        }
        let footer = String::from_iter(self.cpus[..self.cpus.len() - 1].iter().map(|cpu| format!("{cpu:width$}")));
        text + &format!("{:width$} {footer}", "")
    }

    fn draw_svg(&self) -> anyhow::Result<String> {
        const LEFT_MARGIN: i32 = 50;
        const TOP_MARGIN: i32 = 70;
        let cpus = Vec::from_iter(self.cpus.iter().copied().step_by(self.cpus.len().div_ceil(MAX_DISPLAYED_CPUS)));
        let cpu_count = cpus.len() as i32;
        let cell_size = (1100 / cpu_count).clamp(1, 44);
        let label_step = (28 + cell_size - 1) / cell_size;
        let width = (LEFT_MARGIN + cpu_count * cell_size + 20).max(620);
        let height = TOP_MARGIN + cpu_count * cell_size + 20;
        render_svg((width as u32, height as u32), |canvas| {
            canvas.draw_text(&self.format_title(), &make_font(22), (16, 14))?;
            for (row, &row_cpu) in (0..).zip(&cpus) {
                if row % label_step == 0 {
                    let label = row_cpu.to_string();
                    let offset = row * cell_size + cell_size / 2;
                    canvas.draw_text(&label, &make_centred_font(15), (LEFT_MARGIN - 18, TOP_MARGIN + offset))?;
                    canvas.draw_text(&label, &make_centred_font(15), (LEFT_MARGIN + offset, TOP_MARGIN - 12))?;
                }
                // The matrix is symmetric, so a large map shows only its lower triangle.
                let column_count = if cpu_count > 256 { row } else { cpu_count };
                for (column, &column_cpu) in (0..column_count).zip(&cpus) {
                    let Some(latency_ns) = self.get_latency_ns(row_cpu, column_cpu) else { continue };
                    let [red, green, blue] = self.compute_colour(latency_ns);
                    let left = LEFT_MARGIN + column * cell_size;
                    let top = TOP_MARGIN + row * cell_size;
                    let corners = [(left, top), (left + cell_size, top + cell_size)];
                    canvas.draw(&Rectangle::new(corners, RGBColor(red, green, blue).filled()))?;
                    if cell_size >= 26 {
                        let centre = (left + cell_size / 2, top + cell_size / 2);
                        canvas.draw_text(&format!("{latency_ns:.0}"), &make_centred_font(14), centre)?;
                    }
                }
            }
            Ok(())
        })
    }
}

fn interpolate_colour(start: [u8; 3], end: [u8; 3], fraction: f64) -> [u8; 3] {
    std::array::from_fn(|channel| {
        (f64::from(start[channel]) * (1.0 - fraction) + f64::from(end[channel]) * fraction) as u8
    })
}
