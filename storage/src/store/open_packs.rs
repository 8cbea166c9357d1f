//! The packs that were read last. Sessions that are read one after another, as by an export, are
//! mostly neighbours in a pack.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::backend::PackId;
use crate::codec::Pack;

const MOST_BYTES: usize = 16 << 20;
const KEPT_FOR: Duration = Duration::from_secs(2);

/// Least recently used first. A pack never changes and its id is never reused, so none goes stale.
#[derive(Default)]
pub(super) struct OpenPacks(Mutex<Vec<(PackId, Arc<Pack>, Instant)>>);

impl OpenPacks {
    pub fn get(&self, wanted: PackId) -> Option<Arc<Pack>> {
        let mut packs = self.0.lock();
        let position = packs.iter().position(|(id, ..)| *id == wanted)?;
        let (_, pack, _) = packs.remove(position);
        packs.push((wanted, pack.clone(), Instant::now()));
        Some(pack)
    }

    pub fn add(&self, id: PackId, pack: Arc<Pack>) {
        let mut packs = self.0.lock();
        packs.retain(|(other, ..)| *other != id);
        packs.push((id, pack, Instant::now()));
        while packs.iter().map(|(_, pack, _)| pack.plain_len()).sum::<usize>() > MOST_BYTES {
            packs.remove(0);
        }
    }

    pub fn forget_unused(&self) {
        self.0.lock().retain(|(.., used)| used.elapsed() < KEPT_FOR);
    }
}
