//! The format of `budgets.txt`, and the comparison of counts with budgets.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};

const TOLERANCE_PERCENT: f64 = 3.0;
const HEADER: &str = "\
# Instructions for each task, and the cache lines and pages of data that one submit accesses,
# on x86-64 in the release profile. See docs/testing.md.
# A commit that raises a count says why.
";

/// Instructions per task, keyed by measurement name.
pub type InstructionCounts = BTreeMap<String, f64>;

pub fn parse_counts(text: &str) -> anyhow::Result<InstructionCounts> {
    let mut counts = InstructionCounts::new();
    for line in text.lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (name, count) = line.split_once(' ').with_context(|| format!("expected a name and a count in `{line}`"))?;
        let count: f64 = count.trim().parse().with_context(|| format!("invalid count in `{line}`"))?;
        ensure!(count.is_finite() && count > 0.0, "the count in `{line}` is not a positive number");
        ensure!(counts.insert(name.into(), count).is_none(), "{name} has two budgets");
    }
    Ok(counts)
}

pub fn format_counts(counts: &InstructionCounts) -> String {
    let lines = counts.iter().map(|(name, count)| format!("{name:<28} {count:>7.2}\n"));
    HEADER.to_owned() + &lines.collect::<String>()
}

pub fn format_comparison(budgets: &InstructionCounts, counts: &InstructionCounts) -> String {
    let mut table = format!("{:<28} {:>7} {:>7} {:>8}\n", "for each task", "budget", "count", "change");
    for (name, &count) in counts {
        if let Some(&budget) = budgets.get(name) {
            let change = compute_change_percent(budget, count);
            table += &format!("{name:<28} {budget:>7.2} {count:>7.2} {change:>+7.1}%\n");
        }
    }
    table
}

fn compute_change_percent(budget: f64, count: f64) -> f64 {
    100.0 * (count - budget) / budget
}

/// Returns a message for each count outside the tolerance, and for each name that only one of the two maps has.
pub fn find_violations(budgets: &InstructionCounts, counts: &InstructionCounts) -> Vec<String> {
    let mut violations = Vec::new();
    for (name, &count) in counts {
        let Some(&budget) = budgets.get(name) else {
            violations.push(format!("{name} has no budget; add it with `--update`"));
            continue;
        };
        let change = compute_change_percent(budget, count);
        if change > TOLERANCE_PERCENT {
            violations.push(format!(
                "{name} rose from {budget:.2} to {count:.2}; fix the regression, or run `--update` and give the \
                 reason in the commit message"
            ));
        } else if change < -TOLERANCE_PERCENT {
            violations.push(format!("{name} fell from {budget:.2} to {count:.2}; lower the budget with `--update`"));
        }
    }
    for name in budgets.keys().filter(|name| !counts.contains_key(*name)) {
        violations.push(format!("{name} is not measured; remove its budget with `--update`"));
    }
    violations
}

#[cfg(test)]
mod tests {
    use super::*;

    fn format_violations(budgets: &str, counts: &str) -> String {
        find_violations(&parse_counts(budgets).unwrap(), &parse_counts(counts).unwrap()).join("\n")
    }

    #[test]
    fn a_change_of_over_three_percent_in_either_direction_is_a_violation() {
        assert_eq!(format_violations("a 100\nb 100", "a 102.9\nb 97.1"), "");
        assert!(format_violations("a 100", "a 103.1").starts_with("a rose"));
        assert!(format_violations("a 100", "a 96.9").contains("lower the budget"));
    }

    #[test]
    fn a_missing_or_unused_budget_is_a_violation() {
        assert!(format_violations("", "a 1").starts_with("a has no budget"));
        assert!(format_violations("a 1", "").starts_with("a is not measured"));
    }

    #[test]
    fn a_malformed_budget_is_an_error() {
        for text in ["a", "a ten", "a NaN", "a inf", "a 0", "a 1\na 2"] {
            assert!(parse_counts(text).is_err(), "{text}");
        }
    }
}
