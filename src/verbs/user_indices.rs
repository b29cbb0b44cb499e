//! Who has which entry of a device's user index table.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use crate::mlx5::shim::USER_INDICES;
use crate::mlx5::user_index::{PollerKey, QueueFinder, QueueTable, TableEntry, UserIndex};
use crate::os::lock;
use crate::types::{Error, Result};

#[derive(Default)]
struct Vacancies {
    returned: Vec<UserIndex>,
    first_unused: u32,
}

pub(crate) struct UserIndices {
    table: QueueTable,
    vacancies: Mutex<Vacancies>,
}

impl UserIndices {
    pub(super) fn new() -> Result<Self> {
        Ok(Self {
            table: QueueTable::new().map_err(|error| Error::io("open the device", &error))?,
            vacancies: Mutex::default(),
        })
    }

    pub(super) fn new_poller(&self) -> (PollerKey, QueueFinder) {
        // One count serves every device, so that no CQ can pass for another device's.
        static POLLERS: AtomicU32 = AtomicU32::new(0);
        let key = PollerKey::new(POLLERS.fetch_add(1, Ordering::Relaxed));
        (key, self.table.finder())
    }

    /// The context that a receive's CQE with that index would be given.
    pub(super) fn context_of(&self, index: UserIndex) -> u64 {
        self.table.get(index).receive.context()
    }

    pub(super) fn lend(self: &Arc<Self>, operation: &'static str) -> Result<LentIndex> {
        let mut vacancies = lock(&self.vacancies);
        let index = match vacancies.returned.pop() {
            Some(index) => index,
            None => {
                let queues = vacancies.first_unused + 1;
                Error::check_limit(operation, "the number of queues", queues, USER_INDICES)?;
                UserIndex(std::mem::replace(&mut vacancies.first_unused, queues))
            }
        };
        let indices = Arc::clone(self);
        Ok(LentIndex { indices, index })
    }
}

/// One queue's user index. It is dropped only once no CQE can name it.
pub(super) struct LentIndex {
    indices: Arc<UserIndices>,
    pub(super) index: UserIndex,
}

impl LentIndex {
    pub(super) fn entry(&self) -> &TableEntry {
        self.indices.table.get(self.index)
    }
}

impl Drop for LentIndex {
    fn drop(&mut self) {
        self.entry().send.side.close();
        self.entry().receive.close();
        lock(&self.indices.vacancies).returned.push(self.index);
    }
}
