//! The service's files: the journal of its input, its decisions, and its latest snapshot.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{BufReader, BufWriter, Read, Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, ensure};
use striped_executor::keyed::Snapshot;

use crate::limits::Order;

const ORDER_BYTES: usize = 12;

/// One stripe's positions: by account, and by instrument.
pub type Positions<Map> = (Map, Map);
pub type StripeSnapshot = Positions<Snapshot<u32, i64>>;
pub type SavedPositions = Positions<HashMap<u32, i64>>;

fn open_for_appending(path: &Path) -> anyhow::Result<File> {
    let file = File::options().read(true).append(true).create(true).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

pub struct Journal {
    file: File,
    pub order_count: u64,
}

impl Journal {
    /// Opens the journal, and removes a record that a crash has cut short.
    pub fn open(directory: &Path) -> anyhow::Result<Self> {
        let file = open_for_appending(&directory.join("journal"))?;
        let order_count = file.metadata()?.len() / ORDER_BYTES as u64;
        file.set_len(order_count * ORDER_BYTES as u64)?;
        Ok(Self { file, order_count })
    }

    pub fn read_from(&mut self, offset: u64) -> anyhow::Result<Vec<Order>> {
        ensure!(
            offset <= self.order_count,
            "the snapshot has {offset} orders, but the journal has {}",
            self.order_count
        );
        let mut bytes = Vec::new();
        self.file.seek(SeekFrom::Start(offset * ORDER_BYTES as u64))?;
        self.file.read_to_end(&mut bytes)?;
        let decode = |&[account, instrument, lots]: &[[u8; 4]; 3]| Order {
            account: u32::from_le_bytes(account),
            instrument: u32::from_le_bytes(instrument),
            lots: i32::from_le_bytes(lots),
        };
        Ok(bytes.as_chunks().0.as_chunks().0.iter().map(decode).collect())
    }

    /// Returns once `orders` are durable.
    pub fn append(&mut self, orders: &[Order]) -> anyhow::Result<()> {
        let encode =
            |order: &Order| [order.account.to_le_bytes(), order.instrument.to_le_bytes(), order.lots.to_le_bytes()];
        self.file.write_all(Vec::from_iter(orders.iter().flat_map(encode)).as_flattened())?;
        self.file.sync_data()?;
        self.order_count += orders.len() as u64;
        Ok(())
    }
}

/// Opens the file that has one byte for each decision, and keeps the first `offset`. A replay writes the others again.
pub fn open_decisions(directory: &Path, offset: u64) -> anyhow::Result<BufWriter<File>> {
    let file = open_for_appending(&directory.join("decisions"))?;
    let decision_count = file.metadata()?.len();
    ensure!(offset <= decision_count, "the snapshot has {offset} orders, but there are {decision_count} decisions");
    file.set_len(offset)?;
    Ok(BufWriter::new(file))
}

/// Replaces the snapshot atomically.
pub fn save_snapshot(directory: &Path, offset: u64, stripes: &[StripeSnapshot]) -> anyhow::Result<()> {
    let temporary_path = directory.join("snapshot.tmp");
    let mut writer = BufWriter::new(File::create(&temporary_path)?);
    serde_json::to_writer(&mut writer, &(offset, stripes))?;
    writer.into_inner()?.sync_all()?;
    Ok(fs::rename(temporary_path, directory.join("snapshot.json"))?)
}

/// Returns the number of orders that the latest snapshot includes, and the positions of the stripes that it had.
pub fn load_snapshot(directory: &Path) -> anyhow::Result<(u64, Vec<SavedPositions>)> {
    let path = directory.join("snapshot.json");
    if !path.try_exists()? {
        return Ok((0, Vec::new()));
    }
    serde_json::from_reader(BufReader::new(File::open(&path)?))
        .with_context(|| format!("cannot read {}", path.display()))
}
