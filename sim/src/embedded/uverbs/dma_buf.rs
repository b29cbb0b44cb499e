//! Regions in a dma-buf, for which a memfd stands in.
//!
//! The card reaches the bytes through a mapping of its own. The program knows them only by their iova.

use std::fs::File;

use memmap2::MmapOptions;
use nix::sys::statfs::{FsType, HUGETLBFS_MAGIC, TMPFS_MAGIC, fstatfs};

use super::Session;
use super::abi::AccessBits;
use super::ioctl::Attributes;
use super::methods::register_dma_buf as attribute;
use super::object::{Body, Resource};
use crate::card::{MkeyConfig, Region, Translation};
use crate::embedded::errno::*;
use crate::embedded::pins::page_size;

const DMA_BUF_MAGIC: FsType = FsType(0x444d_4142);
const RELAXED_ORDERING: u32 = 1 << 20;

#[derive(Debug)]
struct Request {
    offset: u64,
    length: u64,
    iova: u64,
    descriptor: i32,
    access: AccessBits,
}

pub(super) fn register(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    let rights = AccessBits::LOCAL_WRITE
        | AccessBits::REMOTE_WRITE
        | AccessBits::REMOTE_READ
        | AccessBits::REMOTE_ATOMIC;
    let access = attributes.flags(attribute::ACCESS, rights.bits() | RELAXED_ORDERING)?;
    let request = Request {
        offset: attributes.value(attribute::OFFSET)?,
        length: attributes.value(attribute::LENGTH)?,
        iova: attributes.value(attribute::IOVA)?,
        descriptor: attributes.value(attribute::DESCRIPTOR)?,
        access: AccessBits::from_bits_retain(access),
    };
    session.notes.add(&request);
    require(
        request.offset % page_size() == request.iova % page_size(),
        EINVAL,
    )?;
    request.access.check_for_region()?;
    let pd = session.parent_pd(attributes.handle(attribute::PD).ok_or(EINVAL)?)?;
    let address = map(session, attributes, &request)?;
    let key = session.create_key(MkeyConfig {
        pd,
        variant: 0,
        access: request.access.for_card(),
        start: request.iova,
        len: Some(request.length),
        translation: Translation::Direct(Region::Range {
            address,
            len: request.length,
        }),
        free: false,
        umr: false,
        invalidate: false,
    })?;
    session.created = Some(Body::Mr);
    attributes.put(attribute::LKEY, &key.0)?;
    attributes.put(attribute::RKEY, &key.0)
}

/// Lets the card reach the requested bytes, and returns the address at which it does.
fn map(session: &mut Session<'_>, attributes: &Attributes, request: &Request) -> Result<u64> {
    let end = request.offset.checked_add(request.length).ok_or(EINVAL)?;
    let file = File::from(attributes.caller.descriptor(request.descriptor)?);
    let file_system = fstatfs(&file)?.filesystem_type();
    require(
        [DMA_BUF_MAGIC, TMPFS_MAGIC, HUGETLBFS_MAGIC].contains(&file_system)
            && request.length > 0
            && end <= file.metadata()?.len(),
        EINVAL,
    )?;
    let writable = request.access.contains(AccessBits::LOCAL_WRITE);
    let mut options = MmapOptions::new();
    options.offset(request.offset).len(request.length as usize);
    let mapping = if writable {
        options.map_raw(&file)?
    } else {
        options.map_raw_read_only(&file)?
    };
    let address = mapping.as_mut_ptr().expose_provenance() as u64;
    let pin = session.device.pins.attach(mapping, writable);
    session.acquired.push(Resource::Pin(pin));
    Ok(address)
}
