//! The command line: check the budgets, rewrite them, or run one case.

use anyhow::{Context, bail, ensure};

use crate::budgets::{self, InstructionCounts};
use crate::callgrind;
use crate::cases::{Case, Subject};

const BUDGETS_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/instructions/budgets.txt");

pub fn run_command() -> anyhow::Result<()> {
    ensure!(!cfg!(debug_assertions), "the budgets apply to the release profile; pass `--release` to cargo");
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match Vec::from_iter(arguments.iter().map(String::as_str))[..] {
        [] => check_budgets(),
        ["--update"] => update_budgets(),
        ["--case", name] => run_case(name),
        _ => bail!("usage: instructions [--update | --case NAME]"),
    }
}

fn check_budgets() -> anyhow::Result<()> {
    let text = std::fs::read_to_string(BUDGETS_PATH).with_context(|| format!("cannot read {BUDGETS_PATH}"))?;
    let budgets = budgets::parse_counts(&text).with_context(|| format!("cannot parse {BUDGETS_PATH}"))?;
    let counts = measure_counts()?;
    print!("{}", budgets::format_comparison(&budgets, &counts));
    let violations = budgets::find_violations(&budgets, &counts);
    ensure!(violations.is_empty(), "the counts differ from the budgets:\n{}", violations.join("\n"));
    Ok(())
}

fn update_budgets() -> anyhow::Result<()> {
    let text = budgets::format_counts(&measure_counts()?);
    print!("{text}");
    std::fs::write(BUDGETS_PATH, text).with_context(|| format!("cannot write {BUDGETS_PATH}"))
}

fn list_measurements() -> impl Iterator<Item = (String, Case, Subject)> {
    Subject::ALL.into_iter().flat_map(|subject| {
        let cases = Case::list_all().filter(move |&case| subject.applies_to(case));
        cases.map(move |case| (format!("{subject}/{case}"), case, subject))
    })
}

fn measure_counts() -> anyhow::Result<InstructionCounts> {
    let program = std::env::current_exe()?;
    let mut counts = InstructionCounts::new();
    for (name, _, subject) in list_measurements() {
        let (event, task_count) = subject.get_event();
        let event_count = callgrind::count_events(event, &program, &["--case", &name])
            .with_context(|| format!("cannot measure {name}"))?;
        counts.insert(name, event_count as f64 / task_count as f64);
    }
    Ok(counts)
}

fn run_case(name: &str) -> anyhow::Result<()> {
    let measurement = list_measurements().find(|(known_name, ..)| known_name == name);
    let (_, case, subject) = measurement.with_context(|| format!("unknown case `{name}`; see {BUDGETS_PATH}"))?;
    // The offset of the main thread's stack within its page depends on the environment.
    std::thread::spawn(move || case.run(subject)).join().expect("the case panicked")
}
