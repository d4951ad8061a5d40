//! Decodes the histogram of a log line, in any of HdrHistogram's encodings.
//!
//! For every line, the hdrhistogram crate's reader allocates and scans the whole range that the header declares. This
//! decoder lists only the non-empty buckets, so its cost is proportional to the input size, which is bounded.

use anyhow::{Context, bail, ensure};
use base64::Engine;
use flate2::{Decompress, FlushDecompress, Status};

/// Clears the four bits of a cookie that hold the size of a count in bytes. V2 does not use them.
const COOKIE_MASK: u32 = !0xf0;
const V2: u32 = 0x1c84_9303;
const V2_COMPRESSED: u32 = 0x1c84_9304;
const V1: u32 = 0x1c84_9301;
const V0: u32 = 0x1c84_9308;
const V1_COMPRESSED: u32 = 0x1c84_9302;
const V0_COMPRESSED: u32 = 0x1c84_9309;
const DOUBLE_COMPRESSED: u32 = 0x0c72_124f;
const HEADER_BYTES: usize = 40;
const V0_HEADER_BYTES: usize = 32;
/// A histogram with three significant digits over the full 64-bit range needs at most 0.5 MB.
const MAX_INFLATED_BYTES: usize = 8 << 20;

/// A non-empty histogram bucket.
#[derive(Clone, Copy)]
pub struct Bucket {
    pub lower_bound: u64,
    pub count: u64,
}

/// The resolution of a histogram.
#[derive(Clone, Copy)]
pub struct Precision {
    pub significant_digits: u8,
    pub lowest_discernible: u64,
}

pub struct Decoder {
    inflater: Decompress,
    compressed: Vec<u8>,
    inflated: Vec<u8>,
    buckets: Vec<Bucket>,
}

fn read_bytes<const N: usize>(bytes: &[u8], offset: usize) -> anyhow::Result<[u8; N]> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().context("the histogram is truncated")
}

impl Decoder {
    pub fn new() -> Self {
        Self {
            inflater: Decompress::new(true),
            compressed: Vec::new(),
            inflated: vec![0; MAX_INFLATED_BYTES],
            buckets: Vec::new(),
        }
    }

    /// Returns the precision of the histogram in `base64`, and its non-empty buckets in ascending order.
    pub fn decode_histogram(&mut self, base64: &str) -> anyhow::Result<(Precision, &[Bucket])> {
        self.compressed.clear();
        base64::prelude::BASE64_STANDARD
            .decode_vec(base64, &mut self.compressed)
            .context("the histogram is not valid base64")?;
        let cookie = u32::from_be_bytes(read_bytes(&self.compressed, 0)?);
        let encoded = match cookie & COOKIE_MASK {
            V0 | V1 | V2 => &self.compressed[..],
            V0_COMPRESSED | V1_COMPRESSED | V2_COMPRESSED => {
                self.inflater.reset(true);
                let stream = self.compressed.get(8..).context("the histogram is truncated")?;
                let status = self
                    .inflater
                    .decompress(stream, &mut self.inflated, FlushDecompress::Finish)
                    .context("the histogram's compressed data is corrupt")?;
                let length = self.inflater.total_out() as usize;
                ensure!(
                    length < MAX_INFLATED_BYTES,
                    "the decompressed histogram exceeds the limit of {} MiB",
                    MAX_INFLATED_BYTES >> 20
                );
                ensure!(status == Status::StreamEnd, "the histogram is truncated");
                &self.inflated[..length]
            }
            _ if cookie == DOUBLE_COMPRESSED => {
                bail!("the histogram is a DoubleHistogram, and only integer histograms are supported")
            }
            _ => bail!("the histogram has the unknown cookie {cookie:#x}"),
        };
        self.buckets.clear();
        let precision = decode_buckets(encoded, &mut self.buckets)?;
        Ok((precision, &self.buckets))
    }
}

/// Parses the uncompressed histogram `encoded`, and appends its non-empty buckets to `buckets`.
fn decode_buckets(encoded: &[u8], buckets: &mut Vec<Bucket>) -> anyhow::Result<Precision> {
    let read_u32 = |offset| read_bytes(encoded, offset).map(u32::from_be_bytes);
    let cookie = read_u32(0)?;
    let version = cookie & COOKIE_MASK;
    let count_bytes = (cookie & !COOKIE_MASK) as usize >> 4;
    let (digits_offset, payload) = if version == V0 {
        (4, encoded.get(V0_HEADER_BYTES..))
    } else {
        let payload_length = read_u32(4)? as usize;
        (12, encoded.get(HEADER_BYTES..).and_then(|remainder| remainder.get(..payload_length)))
    };
    let significant_digits = read_u32(digits_offset)?;
    let lowest_discernible = u64::from_be_bytes(read_bytes(encoded, digits_offset + 4)?);
    let is_supported = version == V2 || [V0, V1].contains(&version) && [2, 4, 8].contains(&count_bytes);
    ensure!(
        is_supported && significant_digits <= 5 && lowest_discernible > 0,
        "the histogram's header is corrupt: cookie {cookie:#x}, {significant_digits} significant digits, \
         lowest discernible value {lowest_discernible}"
    );
    let payload = payload.context("the histogram is truncated")?;
    let precision = Precision { significant_digits: significant_digits as u8, lowest_discernible };
    if version == V2 {
        decode_counts(payload, precision, read_varint, buckets)?;
    } else {
        decode_counts(payload, precision, |bytes| read_fixed_width_count(bytes, count_bytes), buckets)?;
    }
    Ok(precision)
}

fn decode_counts(
    mut payload: &[u8],
    Precision { significant_digits, lowest_discernible }: Precision,
    read_count: impl Fn(&mut &[u8]) -> Option<u64>,
    buckets: &mut Vec<Bucket>,
) -> anyhow::Result<()> {
    let unit_bits = lowest_discernible.ilog2();
    // The first value range has `sub_bucket_count` buckets. Each further power of two adds half as many.
    let sub_bucket_count = (2 * 10_u64.pow(significant_digits.into())).next_power_of_two();
    let half_count_bits = sub_bucket_count.ilog2() - 1;
    let mut index = 0_u64;
    while !payload.is_empty() {
        // A zigzag-encoded integer: a count if it is non-negative, and otherwise the length of a run of empty buckets.
        let zigzag = read_count(&mut payload).context("the histogram is truncated, or has a negative count")?;
        if zigzag & 1 == 0 && zigzag > 0 {
            let exponent = (index >> half_count_bits).saturating_sub(1);
            let sub_bucket_index = index - (exponent << half_count_bits);
            let shift = exponent.saturating_add(unit_bits.into());
            ensure!(shift < sub_bucket_index.leading_zeros().into(), "the histogram has a value that exceeds 63 bits");
            buckets.push(Bucket { lower_bound: sub_bucket_index << shift, count: zigzag >> 1 });
        }
        index = index.saturating_add(if zigzag & 1 == 1 { (zigzag >> 1) + 1 } else { 1 });
    }
    Ok(())
}

/// Reads a V0 or V1 count of `size` bytes, and returns it zigzag-encoded as in V2. Returns `None` if it is negative.
fn read_fixed_width_count(bytes: &mut &[u8], size: usize) -> Option<u64> {
    let count = bytes.split_off(..size).filter(|count| count[0] < 0x80)?;
    Some(count.iter().fold(0, |value, &byte| value << 8 | u64::from(byte)) << 1)
}

/// Reads a LEB128 integer, except that a ninth byte has eight value bits.
#[inline]
fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..56).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    Some(value | u64::from(*bytes.split_off_first()?) << 56)
}
