//! Reads and writes a plan as a TOML file. The format is in docs/plan-file.md.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;

use encoding_rs_io::DecodeReaderBytes;
use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::plan::{Plan, PlannedCpu};
use crate::config::Idle;
use crate::error::{Error, ErrorKind};

const FORMAT_VERSION: u32 = 1;
/// Several times the size of a plan for the largest supported host.
const MAX_FILE_BYTES: u64 = 4 << 20;

/// Parsed first, because a later format version may have different fields.
#[derive(Deserialize)]
struct VersionHeader {
    format: Spanned<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct PlanFile {
    format: u32,
    stripes: Spanned<Vec<usize>>,
    #[serde(default)]
    producers: Vec<usize>,
    monitor: Option<usize>,
    lane_bytes: Option<usize>,
    /// The spin time before parking, in microseconds. `inf` never parks, and 0 parks immediately.
    spin_us: Option<Spanned<f64>>,
    #[serde(default)]
    reasons: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    layout: Vec<PlannedCpu>,
}

impl Plan {
    /// Reads a plan file. It is validated against a host by [`check`](Self::check), which the builder calls.
    ///
    /// Needs the `plan-file` feature.
    ///
    /// ```
    /// # use striped_executor::Executor;
    /// # use striped_executor::placement::{Plan, Request, Topology};
    /// # let directory = tempfile::tempdir()?;
    /// let path = directory.path().join("plan.toml");
    /// let plan = Topology::of_this_host()?.plan(&Request { stripes: 1, ..Request::default() })?;
    /// std::fs::write(&path, plan.to_toml())?;
    /// assert_eq!(Plan::load(&path)?, plan);
    /// let executor = Executor::builder().plan_file(&path).build()?;
    /// # anyhow::Ok(())
    /// ```
    ///
    /// # Errors
    /// If the file can't be read or parsed. The message contains the path, the line number and the cause.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let make_io_error =
            |cause| Error::from_io(ErrorKind::Io, format!("cannot read plan file {}", path.display()), cause);
        let file = File::open(path).map_err(make_io_error)?;
        let mut text = String::new();
        DecodeReaderBytes::new(file).take(MAX_FILE_BYTES + 1).read_to_string(&mut text).map_err(make_io_error)?;
        if text.len() as u64 > MAX_FILE_BYTES {
            let message = format!("{} is not a plan file: it has more than {MAX_FILE_BYTES} bytes", path.display());
            return Err(Error::new_invalid(message));
        }
        parse_plan(&text).map_err(|(offset, cause)| {
            let line = text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1;
            Error::new_invalid(format!("{}, line {line}: {cause}", path.display()))
        })
    }

    /// Serializes the plan in the plan file format.
    ///
    /// Needs the `plan-file` feature.
    pub fn to_toml(&self) -> String {
        let spin_us = self.idle.and_then(|idle| match idle {
            // This is the builder's default, which applies if the file omits `spin_us`.
            Idle::Adaptive => None,
            Idle::SpinThenPark(spin) => Some(spin.as_nanos() as f64 / 1e3),
            Idle::Spin => Some(f64::INFINITY),
            Idle::Park => Some(0.0),
        });
        let Self { stripes, producers, monitor, lane_bytes, reasons, layout, .. } = self.clone();
        let stripes = Spanned::new(0..0, stripes);
        let spin_us = spin_us.map(|spin| Spanned::new(0..0, spin));
        let contents =
            PlanFile { format: FORMAT_VERSION, stripes, producers, monitor, lane_bytes, spin_us, reasons, layout };
        toml::to_string(&contents).expect("every field is representable in TOML")
    }
}

/// Parses a plan file. An error consists of a byte offset in `text` and a message.
fn parse_plan(text: &str) -> Result<Plan, (usize, String)> {
    let locate_error = |error: toml::de::Error| (error.span().map_or(0, |span| span.start), error.message().to_owned());
    let VersionHeader { format } = toml::from_str(text).map_err(locate_error)?;
    if *format.get_ref() != FORMAT_VERSION {
        return Err((
            format.span().start,
            format!("format {format} is not supported; this release reads format {FORMAT_VERSION}"),
        ));
    }
    let PlanFile { stripes, producers, monitor, lane_bytes, spin_us, reasons, layout, .. } =
        toml::from_str(text).map_err(locate_error)?;
    if stripes.get_ref().is_empty() {
        return Err((stripes.span().start, "`stripes` is empty; it must list at least one CPU".into()));
    }
    let idle = spin_us.map(|spin| match *spin.get_ref() {
        0.0 => Ok(Idle::Park),
        f64::INFINITY => Ok(Idle::Spin),
        microseconds => Duration::try_from_secs_f64(microseconds / 1e6)
            .map(Idle::SpinThenPark)
            .map_err(|_| (spin.span().start, "`spin_us` must be 0 or more, or `inf`".into())),
    });
    Ok(Plan { stripes: stripes.into_inner(), producers, monitor, lane_bytes, idle: idle.transpose()?, reasons, layout })
}
