//! What was put in last, within a bound on its count and on its weight.

use std::borrow::Borrow;
use std::collections::VecDeque;

use parking_lot::Mutex;

const MOST_ITEMS: usize = 1024;

pub struct Recent<Key, Item> {
    most_weight: u64,
    /// Oldest first.
    items: Mutex<VecDeque<(Key, u64, Item)>>,
}

impl<Key, Item> Recent<Key, Item> {
    pub fn new(most_weight: u64) -> Self {
        Self { most_weight, items: Mutex::default() }
    }

    pub fn put(&self, key: Key, weight: u64, item: Item) {
        if weight > self.most_weight {
            return;
        }
        let mut items = self.items.lock();
        items.push_back((key, weight, item));
        while items.len() > MOST_ITEMS
            || items.iter().map(|(_, weight, _)| weight).sum::<u64>() > self.most_weight
        {
            items.pop_front();
        }
    }

    pub fn take<Like: PartialEq + ?Sized>(&self, wanted: &Like) -> Option<Item>
    where
        Key: Borrow<Like>,
    {
        let mut items = self.items.lock();
        let at = items.iter().rposition(|(key, ..)| key.borrow() == wanted)?;
        items.remove(at).map(|(.., item)| item)
    }
}
