//! Lists of CPUs in the kernel's syntax: `2-5,8`.

use crate::error::Error;
use crate::os::affinity::MAX_CPUS;

/// Formats `cpus` in the kernel's syntax, in the order given.
pub fn format_cpu_list(cpus: &[usize]) -> String {
    let ranges = cpus.chunk_by(|a, b| a.checked_add(1) == Some(*b)).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    ranges.collect::<Vec<_>>().join(",")
}

/// Parses a list in the kernel's syntax, such as `2-5,8` or `0-31:2/4`, in the order given.
///
/// ```
/// # use striped_executor::placement::{format_cpu_list, parse_cpu_list};
/// assert_eq!(parse_cpu_list("2-4,8")?, [2, 3, 4, 8]);
/// assert_eq!(format_cpu_list(&[2, 3, 4, 8]), "2-4,8");
/// # anyhow::Ok(())
/// ```
///
/// # Errors
/// If a part of `text` is neither a CPU id nor a range; the message quotes it. As on Linux, the maximum id is 8,191.
pub fn parse_cpu_list(text: &str) -> Result<Vec<usize>, Error> {
    let mut cpus = Vec::new();
    for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
        let make_error = || {
            Error::new_invalid(format!(
                "{part:?} is not a CPU from 0 to {} or a range of them, as in `2-5,8`",
                MAX_CPUS - 1
            ))
        };
        cpus.extend(parse_range(part).ok_or_else(make_error)?);
        if cpus.len() > MAX_CPUS {
            return Err(Error::new_invalid(format!("the list has more than {MAX_CPUS} CPUs")));
        }
    }
    Ok(cpus)
}

fn parse_range(part: &str) -> Option<impl Iterator<Item = usize>> {
    let parse_pair = |text: &str, separator| {
        let (left, right) = text.split_once(separator).unwrap_or((text, text));
        Some((left.trim().parse::<usize>().ok()?, right.trim().parse::<usize>().ok()?))
    };
    let (range, stride) = part.split_once(':').unwrap_or((part, "1/1"));
    let (first, last) = parse_pair(range, '-')?;
    let (used_size, group_size) = parse_pair(stride, '/')?;
    let is_valid = first <= last && last < MAX_CPUS && stride.contains('/') && (1..=group_size).contains(&used_size);
    is_valid.then(|| (first..=last).filter(move |cpu| (cpu - first) % group_size < used_size))
}

/// Parses a mask in the sysfs format: comma-separated groups of 32 bits in hexadecimal, the most significant first.
pub(super) fn parse_cpu_mask(text: &str) -> Option<Vec<usize>> {
    let mut cpus = Vec::new();
    for (group, digits) in text.rsplit(',').enumerate().take(MAX_CPUS / 32) {
        let bits = u32::from_str_radix(digits, 16).ok()?;
        cpus.extend(
            (0..32).take_while(|bit| bits >> bit != 0).filter(|bit| bits >> bit & 1 == 1).map(|bit| group * 32 + bit),
        );
    }
    Some(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_masks_in_the_kernel_format_are_parsed() {
        assert_eq!(parse_cpu_list(" 8, 2 - 5,\n").unwrap(), [8, 2, 3, 4, 5]);
        assert_eq!(parse_cpu_list("4-13:2/4").unwrap(), [4, 5, 8, 9, 12, 13]);
        assert!(parse_cpu_list("").unwrap().is_empty());
        assert_eq!(format_cpu_list(&[2, 3, 4, 5, 8, 1]), "2-5,8,1");
        assert_eq!(parse_cpu_mask("1,80000005").unwrap(), [0, 2, 31, 32]);
    }

    #[test]
    fn a_parse_error_quotes_the_invalid_part() {
        for invalid_part in ["5-2", "x", "-1", "1-", "0-99999999999", "1-4:3", "1-4:0/0", "1 2", "(null)"] {
            assert!(
                parse_cpu_list(&format!("0,{invalid_part}")).unwrap_err().to_string().contains(invalid_part),
                "{invalid_part}"
            );
        }
        assert!(parse_cpu_list(&"0-8000,".repeat(100_000)).is_err());
    }
}
