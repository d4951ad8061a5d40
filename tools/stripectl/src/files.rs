//! File input and output. Every error message includes the path.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// Opens `path`, or standard input if it is `-`. The reader decompresses gzip, and transcodes to UTF-8 according to
/// the byte-order mark.
pub fn open_input(path: &Path) -> anyhow::Result<impl Read + use<>> {
    let source: Box<dyn Read> = if path == Path::new("-") {
        Box::new(std::io::stdin())
    } else {
        Box::new(File::open(path).with_context(|| format!("cannot open {}", path.display()))?)
    };
    let mut reader = BufReader::new(source);
    let header = reader.fill_buf().with_context(|| format!("cannot read {}", path.display()))?;
    let decompressed: Box<dyn Read> =
        if header.starts_with(GZIP_MAGIC) { Box::new(MultiGzDecoder::new(reader)) } else { Box::new(reader) };
    Ok(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(decompressed))
}

/// Reads `path` as [`open_input`] decodes it. Fails if the text is longer than `max_mib` MiB.
pub fn read_text(path: &Path, max_mib: u64) -> anyhow::Result<String> {
    let max_bytes = max_mib << 20;
    let mut bytes = Vec::new();
    open_input(path)?
        .take(max_bytes + 1)
        .read_to_end(&mut bytes)
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= max_bytes, "{} exceeds the limit of {max_mib} MiB", path.display());
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Fails if `text`, which is a line-oriented file or a prefix of one, has CR-only line endings.
pub fn check_line_endings(text: &str) -> anyhow::Result<()> {
    ensure!(
        text.contains('\n') || !text.trim_end().contains('\r'),
        "CR-only line endings are not supported; convert them to LF"
    );
    Ok(())
}

pub fn write_file(path: &Path, contents: impl AsRef<[u8]>) -> anyhow::Result<()> {
    std::fs::write(path, contents).with_context(|| format!("cannot write {}", path.display()))
}
