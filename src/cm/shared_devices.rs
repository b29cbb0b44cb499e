//! The devices of connections that were given none.
//!
//! They share one context for each card, as librdmacm's do. A context takes pages of the card's BAR,
//! of which a virtual function has a few hundred.

use std::sync::Mutex;

use crate::os::lock;
use crate::types::{Guid, Result};
use crate::uverbs_ioctl::devices_with_guid;
use crate::verbs::{Device, WeakDevice};

/// A device closes with its last connection.
static OPEN: Mutex<Vec<WeakDevice>> = Mutex::new(Vec::new());

/// The device with that GUID that `fits`. Virtual functions that were given none all have zero.
pub(super) fn find(guid: Guid, fits: impl Fn(&Device) -> Result<bool>) -> Result<Option<Device>> {
    // Held while opening, so that threads that connect at once share too.
    let shared = &mut *lock(&OPEN);
    // A device that was removed comes back as a new one, and a forked child needs its own.
    let mut open: Vec<_> = shared.iter().filter_map(WeakDevice::upgrade).collect();
    open.retain(|device| device.check_health().is_ok());
    *shared = open.iter().map(Device::downgrade).collect();
    if let Some(device) = open.iter().find(|device| fits(device) == Ok(true)) {
        return Ok(Some(device.clone()));
    }
    let names = devices_with_guid(guid)?.into_iter().map(|info| info.name);
    let found = first_that_fits(names.map(|name| Device::open(&name)), fits)?;
    shared.extend(found.as_ref().map(Device::downgrade));
    Ok(found)
}

/// A candidate's failure counts only if no other fits.
fn first_that_fits<T>(
    candidates: impl Iterator<Item = Result<T>>,
    fits: impl Fn(&T) -> Result<bool>,
) -> Result<Option<T>> {
    let mut first_failure = None;
    for candidate in candidates {
        match candidate.and_then(|it| Ok(fits(&it)?.then_some(it))) {
            Ok(None) => {}
            Ok(found) => return Ok(found),
            Err(error) => first_failure = first_failure.or(Some(error)),
        }
    }
    first_failure.map_or(Ok(None), Err)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::types::{Error, Missing};

    #[test]
    fn a_device_that_will_not_open_hides_none_and_is_named_if_none_fits() {
        let shut = Error::NoDevice(Missing::Node("uverbs0".into()));
        let candidates = || [Err(shut.clone()), Ok(1), Ok(2)].into_iter();
        assert_eq!(
            first_that_fits(candidates(), |&it| Ok(it == 2)),
            Ok(Some(2))
        );
        assert_eq!(first_that_fits(candidates(), |_| Ok(false)), Err(shut));
    }
}
