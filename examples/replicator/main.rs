//! A replicator into SQLite: each table's changes are applied in order, in batched commits, and a restart after a crash
//! neither loses nor doubles a row.
//!
//! A checkpoint's offset is saved once every stripe has committed the changes before it. The next run reads the source
//! from there.

mod replica;
mod source;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use replica::Replica;
use striped_executor::{Executor, Idle, Routing};

const CHANGES_PER_CHECKPOINT: u64 = 5000;

#[derive(Parser)]
struct Options {
    /// The SQLite database [default: a temporary one]
    database: Option<PathBuf>,
    /// At least 2, because the busiest table has its own. It may differ from that of the previous run
    #[arg(long, default_value_t = 3)]
    stripes: usize,
    /// Stop at this offset of the source
    #[arg(long, default_value_t = 20_000)]
    changes: u64,
}

fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let temporary_directory = tempfile::tempdir()?;
    let path = options.database.unwrap_or_else(|| temporary_directory.path().join("replica.db"));
    let control = Replica::open(&path)?;
    control.create_tables()?;
    let resume_offset = control.load_resume_offset()?;
    println!("resuming at offset {resume_offset}");

    let executor = Executor::builder::<Replica>()
        .name("replica")
        .stripes(options.stripes)
        .idle(Idle::Park)
        .routing(Routing::Table { max_keys: 1000 })
        .dedicate(source::BUSY_TABLE, 0)
        .batch_limit(1000, Duration::from_millis(50))
        // After an error the changes are still pending, so the next checkpoint commits them or fails.
        .on_batch_end(|replica| _ = replica.commit())
        .on_checkpoint(|replica, _| replica.commit())
        .try_build_with(move |_| Replica::open(&path))?;

    let mut producer = executor.producer();
    let started_at = Instant::now();
    let mut checkpoint = producer.start_checkpoint(resume_offset)?;
    for offset in resume_offset..options.changes {
        let change = source::read_change(offset);
        producer.execute(change.table, move |replica| replica.pending_changes.push(change))?;
        let next_offset = offset + 1;
        if next_offset.is_multiple_of(CHANGES_PER_CHECKPOINT) || next_offset == options.changes {
            let previous_checkpoint = std::mem::replace(&mut checkpoint, producer.start_checkpoint(next_offset)?);
            control.save_resume_offset(previous_checkpoint.wait()?)?;
        }
    }
    let end_offset = checkpoint.wait()?;
    control.save_resume_offset(end_offset)?;
    let change_count = end_offset - resume_offset;
    println!(
        "{change_count} changes replicated, {:.0} a second",
        change_count as f64 / started_at.elapsed().as_secs_f64()
    );
    Ok(())
}
