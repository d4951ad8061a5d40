//! Checks that the source has the structure that ARCHITECTURE.md and the manual describe.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

/// Modules that hold only tests.
const TEST_MODULES: [&str; 3] = ["lib", "boundaries", "models"];

/// Returns the modules of each row of the code map, from the top. Modules in one row must not import each other.
fn read_layers() -> Vec<Vec<&'static str>> {
    let (_, section) = include_str!("../ARCHITECTURE.md").split_once("## Code map").unwrap();
    let rows = section.lines().skip_while(|line| !line.starts_with("| `")).take_while(|line| line.starts_with('|'));
    rows.map(|row| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2).collect()).collect()
}

fn list_source_files(directory: &Path) -> Vec<PathBuf> {
    let mut files = Vec::new();
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            files.extend(list_source_files(&path));
        } else {
            files.push(path);
        }
    }
    files
}

/// Returns the first segment of each path that starts at the crate's root, outside comments and inline test modules.
/// `depth` is the number of `super`s that lead from the file to the root.
fn find_imports(source: &str, depth: usize) -> BTreeSet<String> {
    let lines = source.lines().take_while(|line| !line.starts_with("mod tests {"));
    let code = Vec::from_iter(lines.map(|line| line.split("//").next().unwrap())).join("\n");
    let code = code.replace(&"super::".repeat(depth), "crate::");
    let read_segment =
        |path: &str| path.chars().take_while(|&letter| letter.is_alphanumeric() || letter == '_').collect();
    code.split("crate::").skip(1).map(read_segment).collect()
}

/// Returns the imports that are not from a lower layer. A re-export of the root is in no layer, so it is included.
fn find_upward_imports(layers: &[Vec<&str>], module: &str, imports: BTreeSet<String>) -> Vec<String> {
    let find_layer = |name: &str| layers.iter().position(|layer| layer.contains(&name));
    let own_layer = find_layer(module).unwrap_or_else(|| panic!("`{module}` is missing from the code map"));
    let is_allowed = |import: &str| import == module || import == "models" || find_layer(import) > Some(own_layer);
    imports.into_iter().filter(|import| !is_allowed(import)).collect()
}

#[test]
fn imports_point_down_the_code_map() {
    let layers = read_layers();
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut modules = BTreeSet::new();
    let mut violations = Vec::new();
    for path in list_source_files(&root) {
        let relative_path = path.strip_prefix(&root).unwrap().with_extension("");
        let module = relative_path.iter().next().unwrap().to_str().unwrap();
        if TEST_MODULES.contains(&module) || relative_path.ends_with("tests") {
            continue;
        }
        modules.insert(module.to_owned());
        let depth = relative_path.iter().filter(|&segment| segment != "mod").count();
        let imports = find_imports(&fs::read_to_string(&path).unwrap(), depth);
        for import in find_upward_imports(&layers, module, imports) {
            violations.push(format!("{} imports `crate::{import}`", path.display()));
        }
    }
    assert!(violations.is_empty(), "these imports do not point down:\n{}", violations.join("\n"));
    assert_eq!(modules, layers.concat().into_iter().map(str::to_owned).collect());
}

#[test]
fn an_upward_or_sideways_import_is_found() {
    let source = "use crate::os::clock; // crate::load
        use crate::{Handle};
        fn f() { super::super::executor::g(crate::worker::h) }";
    let upward_imports = find_upward_imports(&read_layers(), "submit", find_imports(source, 2));
    assert_eq!(upward_imports, ["", "executor", "worker"]);
}

#[test]
fn every_source_file_that_the_architecture_names_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let words =
        include_str!("../ARCHITECTURE.md").split(|letter: char| letter.is_whitespace() || "`,".contains(letter));
    let paths = Vec::from_iter(words.filter(|word| word.contains('/') && word.ends_with(".rs")));
    assert!(paths.len() > 30, "{paths:?}");
    for path in paths {
        assert!(root.join("src").join(path).exists() || root.join(path).exists(), "{path} does not exist");
    }
}

#[test]
fn every_builder_option_is_in_the_manual() {
    let mut options = Vec::new();
    for path in list_source_files(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src")) {
        let source = fs::read_to_string(path).unwrap();
        for block in source.split("\nimpl").filter(|block| block.lines().next().unwrap().contains(" Builder<")) {
            let (body, _) = block.split_once("\n}").unwrap();
            let names = body.split("    pub fn ").skip(1).map(|rest| rest.split(['(', '<']).next().unwrap());
            options.extend(names.map(str::to_owned));
        }
    }
    assert!(options.len() > 40, "{options:?}");
    let manual = include_str!("../docs/configuration.md");
    options.retain(|option| !manual.contains(&format!("\n| `{option}`")));
    assert!(options.is_empty(), "docs/configuration.md has no row for {options:?}");
}
