//! Reads a recording of Kraken's book feed. The format is in docs/order-books.md.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, bail};
use encoding_rs_io::DecodeReaderBytes;
use serde_json::Value;

use crate::book::{Level, Message, Update};

/// Calls `route_update` with each update in the file at `path`.
pub fn replay_file(path: &Path, mut route_update: impl FnMut(Update) -> anyhow::Result<()>) -> anyhow::Result<()> {
    let lines = BufReader::new(DecodeReaderBytes::new(File::open(path)?)).lines();
    for (line_number, line) in (1..).zip(lines) {
        let describe_line = || format!("line {line_number}");
        let line = line.with_context(describe_line)?;
        if let Some(update) = parse_line(line.trim(), line_number).with_context(describe_line)? {
            route_update(update)?;
        }
    }
    Ok(())
}

/// Returns `Ok(None)` if `line` is not a book update.
fn parse_line(line: &str, line_number: usize) -> anyhow::Result<Option<Update>> {
    // A received message starts with its timestamp. Lines written by the recorder itself do not.
    if !line.starts_with(|character: char| character.is_ascii_digit() || character == '[') {
        return Ok(None);
    }
    let fields = line.split_once(':').and_then(|(time, json)| Some((time.trim().parse().ok()?, json)));
    let (timestamp_seconds, json) = fields.context("expected `<unix seconds>: <JSON>`")?;
    let json: Value = serde_json::from_str(json).context("the message is not valid JSON")?;
    if json.is_object() {
        return Ok(None);
    }
    let Some([_, parts @ .., Value::String(channel), Value::String(pair)]) = json.as_array().map(Vec::as_slice) else {
        bail!("expected `[channel, {{...}}, \"book-DEPTH\", \"PAIR\"]`");
    };
    let Some(depth) = channel.strip_prefix("book-") else { return Ok(None) };
    let depth = depth.parse().with_context(|| format!("channel {channel:?} has no depth"))?;
    let mut message = Message { depth, line_number, ..Message::default() };
    for part in parts {
        for (field, value) in part.as_object().context("book data must be an object")? {
            match field.as_str() {
                "a" | "as" => message.asks.extend(parse_levels(value)?),
                "b" | "bs" => message.bids.extend(parse_levels(value)?),
                "c" => {
                    let checksum = value.as_str().and_then(|text| text.parse().ok());
                    message.checksum = Some(checksum.with_context(|| format!("{value} is not a checksum"))?);
                }
                _ => bail!("unknown field {field:?} in book data"),
            }
            message.is_snapshot |= matches!(field.as_str(), "as" | "bs");
        }
    }
    Ok(Some(Update { timestamp_seconds, pair: pair.clone(), message }))
}

fn parse_levels(levels: &Value) -> anyhow::Result<Vec<Level>> {
    let parse_level = |level: &Value| match level.as_array().map(Vec::as_slice) {
        Some([Value::String(price), Value::String(volume), _time, ..]) => {
            Ok(Level { price: price.parse()?, volume: volume.parse()? })
        }
        _ => bail!("expected a level `[\"price\", \"volume\", \"time\"]`, found {level}"),
    };
    levels.as_array().context("levels must be an array")?.iter().map(parse_level).collect()
}
