//! Parsers for interval logs, and the commands that analyse them.

mod bench_summary;
pub mod compare;
mod decode;
pub mod hgrm;
mod intervals_csv;
pub mod percentiles;
pub mod read;
pub mod report;
pub mod series;
pub mod statistics;
pub mod unit;
