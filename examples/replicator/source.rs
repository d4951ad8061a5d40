//! Stands in for the source database's change log, which can be read again from any offset.

/// It has half of all changes.
pub const BUSY_TABLE: &str = "audit_log";
pub const TABLES: [&str; 5] = [BUSY_TABLE, "customers", "orders", "invoices", "stock"];

/// The insertion of one row.
pub struct Change {
    pub offset: u64,
    pub table: &'static str,
    pub amount: i64,
}

pub fn read_change(offset: u64) -> Change {
    let mut random = fastrand::Rng::with_seed(offset);
    let table = if random.bool() { BUSY_TABLE } else { TABLES[random.usize(1..TABLES.len())] };
    Change { offset, table, amount: random.i64(..1_000_000) }
}
