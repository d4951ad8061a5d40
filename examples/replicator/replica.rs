//! The target database. Its table `progress` has an offset for each table, and one for the replication as a whole.

use std::path::Path;
use std::time::Duration;

use rusqlite::{Connection, OptionalExtension, Result, TransactionBehavior};

use crate::source::{Change, TABLES};

const RESUME_OFFSET_NAME: &str = "(all tables)";

/// A connection, and the changes that it has not committed yet.
pub struct Replica {
    connection: Connection,
    pub pending_changes: Vec<Change>,
}

impl Replica {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        // SQLite has one writer at a time.
        connection.busy_timeout(Duration::from_secs(60))?;
        Ok(Self { connection, pending_changes: Vec::new() })
    }

    pub fn create_tables(&self) -> Result<()> {
        self.connection.pragma_update(None, "journal_mode", "WAL")?;
        self.connection
            .execute("CREATE TABLE IF NOT EXISTS progress (name TEXT PRIMARY KEY, next_offset INTEGER)", ())?;
        for table in TABLES {
            self.connection
                .execute(&format!("CREATE TABLE IF NOT EXISTS {table} (source_offset INTEGER, amount INTEGER)"), ())?;
        }
        Ok(())
    }

    /// Writes the pending changes in one transaction. After an error they are still pending.
    pub fn commit(&mut self) -> Result<()> {
        if self.pending_changes.is_empty() {
            return Ok(());
        }
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
        for table in TABLES {
            // A table can be ahead of the latest checkpoint, so the changes that it has are skipped after a crash.
            let saved_offset = load_offset(&transaction, table)?;
            let mut next_offset = saved_offset;
            let mut insert = transaction.prepare_cached(&format!("INSERT INTO {table} VALUES (?, ?)"))?;
            for change in
                self.pending_changes.iter().filter(|change| change.table == table && change.offset >= saved_offset)
            {
                insert.execute((change.offset.cast_signed(), change.amount))?;
                next_offset = change.offset + 1;
            }
            if next_offset > saved_offset {
                save_offset(&transaction, table, next_offset)?;
            }
        }
        transaction.commit()?;
        self.pending_changes.clear();
        Ok(())
    }

    /// Returns an offset before which every change has been committed.
    pub fn load_resume_offset(&self) -> Result<u64> {
        load_offset(&self.connection, RESUME_OFFSET_NAME)
    }

    pub fn save_resume_offset(&self, offset: u64) -> Result<()> {
        save_offset(&self.connection, RESUME_OFFSET_NAME, offset)
    }
}

fn load_offset(connection: &Connection, name: &str) -> Result<u64> {
    let mut select = connection.prepare_cached("SELECT next_offset FROM progress WHERE name = ?")?;
    Ok(select.query_one([name], |row| row.get(0)).optional()?.map_or(0, i64::cast_unsigned))
}

fn save_offset(connection: &Connection, name: &str, offset: u64) -> Result<()> {
    connection.prepare_cached("REPLACE INTO progress VALUES (?, ?)")?.execute((name, offset.cast_signed()))?;
    Ok(())
}
