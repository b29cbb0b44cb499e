//! Who has which entry of a device's route table.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

use crate::mlx5::route::{PollerKey, Route, RouteFinder, RouteIndex, RouteTable};
use crate::mlx5::shim::ROUTES;
use crate::os::lock;
use crate::types::{Error, Result};

#[derive(Default)]
struct Vacancies {
    returned: Vec<RouteIndex>,
    first_unused: u32,
}

pub(super) struct Routes {
    table: RouteTable,
    vacancies: Mutex<Vacancies>,
    pollers: AtomicU32,
}

impl Routes {
    pub(super) fn new() -> Result<Self> {
        let table = RouteTable::new().map_err(|error| Error::io("open the device", &error))?;
        Ok(Self {
            table,
            vacancies: Mutex::default(),
            pollers: AtomicU32::new(0),
        })
    }

    pub(super) fn new_poller(&self) -> (PollerKey, RouteFinder) {
        (
            PollerKey::new(self.pollers.fetch_add(1, Ordering::Relaxed)),
            self.table.finder(),
        )
    }

    pub(super) fn lend(self: &Arc<Self>, operation: &'static str) -> Result<RouteLease> {
        let mut vacancies = lock(&self.vacancies);
        let index = match vacancies.returned.pop() {
            Some(index) => index,
            None => {
                Error::check_limit(
                    operation,
                    "the number of queues",
                    vacancies.first_unused + 1,
                    ROUTES,
                )?;
                vacancies.first_unused += 1;
                RouteIndex(vacancies.first_unused - 1)
            }
        };
        Ok(RouteLease {
            routes: Arc::clone(self),
            index,
        })
    }
}

/// One queue's route. It is dropped only once no CQE can name it.
pub(super) struct RouteLease {
    routes: Arc<Routes>,
    index: RouteIndex,
}

impl RouteLease {
    pub(super) fn get(&self) -> &Route {
        self.routes.table.get(self.index)
    }

    pub(super) fn index(&self) -> RouteIndex {
        self.index
    }
}

impl Drop for RouteLease {
    fn drop(&mut self) {
        self.get().send.close();
        self.get().receive.close();
        lock(&self.routes.vacancies).returned.push(self.index);
    }
}
