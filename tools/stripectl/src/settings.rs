//! Formats the settings and the host description of a run's `summary.json` for display.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::terminal::{format_nanoseconds, format_quantity};

/// The heading of each section, and its JSON pointer into a summary.
pub const SECTIONS: [(&str, &str); 3] =
    [("Load", "/settings/load"), ("Executor", "/settings/executor"), ("Host", "/host")];

/// Returns the formatted name and value of each setting in the section of `summary` at `pointer`.
pub fn format_section(summary: &Value, pointer: &str) -> Vec<(String, String)> {
    let settings = summary.pointer(pointer).and_then(Value::as_object).into_iter().flatten();
    settings.map(|(key, value)| format_setting(key, value)).collect()
}

fn format_setting(key: &str, value: &Value) -> (String, String) {
    let (name, unit) = key.rsplit_once('_').filter(|(_, unit)| ["s", "ns"].contains(unit)).unwrap_or((key, ""));
    let formatted_value = match (value, value.as_f64()) {
        (_, Some(seconds)) if unit == "s" => format_nanoseconds(seconds * 1e9),
        (_, Some(ns)) if unit == "ns" => format_nanoseconds(ns),
        (_, Some(rate)) if name == "rate" => format!("{} tasks per second", format_quantity(rate)),
        (Value::Array(items), _) if !items.is_empty() => Vec::from_iter(items.iter().map(Value::to_string)).join(", "),
        (Value::Null | Value::Array(_), _) => "none".into(),
        (Value::String(text), _) => describe_variant(text).unwrap_or_else(|| text.clone()),
        _ => value.to_string(),
    };
    (name.replace('_', " ").replace("cpus", "CPUs"), formatted_value)
}

/// Describes an enum variant, which a summary stores in `Debug` format. Returns `None` for any other text.
fn describe_variant(debug_text: &str) -> Option<String> {
    let tokens = debug_text.split(['(', ')', '{', '}', ':', ',', ' ']).filter(|token| !token.is_empty());
    Some(match Vec::from_iter(tokens)[..] {
        ["Constant"] => "evenly spaced".into(),
        ["Poisson"] => "at random (Poisson)".into(),
        ["Bursts", size] => format!("in bursts of {size}"),
        ["Single"] => "one".into(),
        ["Uniform", count] => format!("{count}, equally likely"),
        ["Zipf", _, count, _, exponent] => format!("{count}, by Zipf's law with exponent {exponent}"),
        ["Every"] => "every task".into(),
        ["Sampled", period] => format!("one task in {period}"),
        ["Off"] => "off".into(),
        ["Submission"] => "kept across producers".into(),
        ["PerProducer"] => "kept for each producer".into(),
        _ => return None,
    })
}

/// Returns `[name, baseline value, candidate value]` for each setting that is in both summaries and differs.
pub fn list_differences(baseline: &Value, candidate: &Value) -> Vec<[String; 3]> {
    let mut differences = Vec::new();
    for (_, pointer) in SECTIONS {
        let mut candidate_settings = BTreeMap::from_iter(format_section(candidate, pointer));
        for (name, baseline_value) in format_section(baseline, pointer) {
            if let Some(candidate_value) = candidate_settings.remove(&name)
                && candidate_value != baseline_value
            {
                differences.push([name, baseline_value, candidate_value]);
            }
        }
    }
    differences
}
