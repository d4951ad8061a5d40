//! Kills the examples that keep files with SIGKILL at random points, and checks each recovery.
#![cfg(unix)]

#[path = "../examples/risk_service/limits.rs"]
mod limits;
mod run_example;
#[path = "../examples/replicator/source.rs"]
mod source;

use std::collections::HashMap;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use limits::{Decision, Order, decide};
use run_example::{create_example_command, run_example};
use rusqlite::Connection;

const TIMEOUT: Duration = Duration::from_secs(900);
const KILL_COUNT: u64 = if cfg!(striped_instrumented) { 2 } else { 6 };

/// Runs `example` on endless input, and kills it at a random time after `has_progressed` has returned `true`.
fn kill_example(example: &str, arguments: &[&str], random: &mut fastrand::Rng, has_progressed: impl Fn() -> bool) {
    // Cargo replaces its own process with the example.
    let mut child = create_example_command(example, arguments).stdout(Stdio::null()).spawn().unwrap();
    let started_at = Instant::now();
    while !has_progressed() && started_at.elapsed() < TIMEOUT && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(2));
    }
    std::thread::sleep(Duration::from_micros(random.u64(..20_000)));
    child.kill().unwrap();
    assert_eq!(child.wait().unwrap().code(), None, "{example} has exited by itself");
    assert!(has_progressed(), "{example} has made no progress within {TIMEOUT:?}");
}

fn decide_on_one_thread(order_count: u64) -> Vec<u8> {
    let mut accounts = HashMap::new();
    let mut instruments = HashMap::new();
    let check_order = |order: Order| {
        let account_position = accounts.entry(order.account).or_insert(0);
        let instrument_position = instruments.entry(order.instrument).or_insert(0);
        let decision = decide(order, *account_position, *instrument_position);
        if decision == Decision::Accepted {
            *account_position += i64::from(order.lots);
            *instrument_position += i64::from(order.lots);
        }
        decision as u8
    };
    (0..order_count).map(Order::generate).map(check_order).collect()
}

#[test]
fn each_recovery_of_the_risk_service_gives_the_single_threaded_digest() {
    let temporary_directory = tempfile::tempdir().unwrap();
    let directory = temporary_directory.path().to_str().unwrap();
    let count_orders = || Path::new(directory).join("journal").metadata().map_or(0, |metadata| metadata.len() / 12);
    let mut random = fastrand::Rng::with_seed(1);
    let mut output = String::new();
    for kill_index in 0..KILL_COUNT {
        let [stripes, recovery_stripes] = [1, 2].map(|step| format!("--stripes={}", 1 + (kill_index + step) % 4));
        let min_order_count = count_orders() + random.u64(4000..8000);
        let arguments = [directory, &stripes, "--orders=1000000000000"];
        kill_example("risk_service", &arguments, &mut random, || count_orders() >= min_order_count);

        let order_count = count_orders() + 100;
        let succeeded;
        (succeeded, output) =
            run_example("risk_service", &[directory, &recovery_stripes, &format!("--orders={order_count}")]);
        let expected_decisions = decide_on_one_thread(order_count);
        assert!(b".AI".iter().all(|decision| expected_decisions.contains(decision)));
        let expected_line = format!("{order_count} decisions, digest {:08x}", crc32fast::hash(&expected_decisions));
        assert!(succeeded && output.contains(&expected_line), "expected {expected_line}: {output}");
    }
    assert!(!output.contains("resuming after order 0"), "no snapshot was used: {output}");
}

/// Returns the number of rows of the busiest table, or 0 while the database cannot be read.
fn count_busy_rows(path: &Path) -> i64 {
    let query = format!("SELECT count(*) FROM {}", source::BUSY_TABLE);
    // A reader's lock would make the replicator fail to switch a new database to its write-ahead log.
    if !path.with_extension("db-wal").exists() {
        return 0;
    }
    Connection::open(path).and_then(|connection| connection.query_one(&query, (), |row| row.get(0))).unwrap_or(0)
}

fn read_rows(connection: &Connection, table: &str) -> Vec<(i64, i64)> {
    let mut select = connection.prepare(&format!("SELECT source_offset, amount FROM {table} ORDER BY rowid")).unwrap();
    select.query_map((), |row| Ok((row.get(0)?, row.get(1)?))).unwrap().map(Result::unwrap).collect()
}

#[test]
#[cfg_attr(
    striped_instrumented,
    ignore = "ThreadSanitizer reports the lock-free reads of SQLite, which is not instrumented"
)]
fn the_replicator_neither_loses_nor_doubles_a_row() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("replica.db");
    let database = path.to_str().unwrap();
    let mut random = fastrand::Rng::with_seed(2);
    let mut min_row_count = 0;
    for kill_index in 0..KILL_COUNT {
        min_row_count += random.i64(6000..9000);
        let arguments = [database, &format!("--stripes={}", 2 + kill_index % 3), "--changes=1000000000000"];
        kill_example("replicator", &arguments, &mut random, || count_busy_rows(&path) >= min_row_count);
        min_row_count = count_busy_rows(&path);
    }

    let connection = Connection::open(&path).unwrap();
    let last_offset: i64 = connection.query_one("SELECT max(next_offset) FROM progress", (), |row| row.get(0)).unwrap();
    let change_count = last_offset as u64 + 100;
    let (succeeded, output) = run_example("replicator", &[database, &format!("--changes={change_count}")]);
    assert!(succeeded && !output.contains("resuming at offset 0"), "{output}");
    for table in source::TABLES {
        let changes = (0..change_count).map(source::read_change).filter(|change| change.table == table);
        let expected_rows = Vec::from_iter(changes.map(|change| (change.offset as i64, change.amount)));
        assert!(read_rows(&connection, table) == expected_rows, "table {table} differs from the source");
    }
}
