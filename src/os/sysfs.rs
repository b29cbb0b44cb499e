//! Reads sysfs, where an attribute may be absent or refuse to be read.

use std::path::Path;
use std::{fs, io};

use crate::types::{Error, Result};

/// `None` for what is absent or unreadable. A process that is out of descriptors or memory can read
/// nothing at all, and that must not pass for an absence.
pub(crate) fn optional<T>(read: io::Result<T>) -> Result<Option<T>> {
    match read {
        Err(error)
            if matches!(
                error.raw_os_error(),
                Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)
            ) =>
        {
            Err(Error::io("read sysfs", &error))
        }
        other => Ok(other.ok()),
    }
}

/// An attribute's text, without its newline.
pub(crate) fn read(path: &Path) -> Result<Option<String>> {
    Ok(optional(fs::read_to_string(path))?.map(|text| text.trim().to_owned()))
}

/// The sorted names in a directory. One that is absent is empty.
pub(crate) fn entries(directory: &Path) -> Result<Vec<String>> {
    let entries = optional(fs::read_dir(directory))?.into_iter().flatten();
    let mut names: Vec<_> = entries
        .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
        .collect();
    names.sort();
    Ok(names)
}

/// The last part of a symbolic link's target.
pub(crate) fn link_name(path: &Path) -> Option<String> {
    Some(fs::read_link(path).ok()?.file_name()?.to_str()?.to_owned())
}
