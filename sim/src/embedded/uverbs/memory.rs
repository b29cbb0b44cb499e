//! Protection domains, memory regions and XRC domains.

use std::fs::File;
use std::os::unix::fs::MetadataExt;

use super::Session;
use super::abi::{AccessBits, MrResponse, OpenXrcd, RegisterMr, ResponseOnly};
use super::object::{Body, Resource};
use super::write::Call;
use crate::card::{Access, Mkey, MkeyConfig, Region, Translation};
use crate::embedded::errno::*;
use crate::embedded::pins::page_size;

impl AccessBits {
    fn pairs() -> [(Self, Access); 4] {
        [
            (Self::LOCAL_WRITE, Access::LOCAL_WRITE),
            (Self::REMOTE_WRITE, Access::REMOTE_WRITE),
            (Self::REMOTE_READ, Access::REMOTE_READ),
            (Self::REMOTE_ATOMIC, Access::REMOTE_ATOMIC),
        ]
    }

    pub(super) fn for_card(self) -> Access {
        Self::pairs()
            .into_iter()
            .filter(|(bit, _)| self.contains(*bit))
            .map(|(_, right)| right)
            .collect()
    }

    pub(super) fn from_card(access: Access) -> Self {
        Self::pairs()
            .into_iter()
            .filter(|(_, right)| access.contains(*right))
            .map(|(bit, _)| bit)
            .collect()
    }

    pub(super) fn check_for_region(self) -> Result {
        let peer_writes = self.intersects(Self::REMOTE_WRITE | Self::REMOTE_ATOMIC);
        require(self.contains(Self::LOCAL_WRITE) || !peer_writes, EINVAL)?;
        require(!self.intersects(Self::ON_DEMAND | Self::FLUSH), EOPNOTSUPP)
    }
}

impl Session<'_> {
    /// Creates a key for the object being made, with the kernel's choice of its low byte.
    pub(super) fn create_key(&mut self, config: MkeyConfig) -> Result<Mkey> {
        // A changing low byte keeps a stale key from reaching the next region that gets its index.
        let variant = self.device.last_key_variant.wrapping_add(1);
        self.device.last_key_variant = variant;
        let config = MkeyConfig { variant, ..config };
        let key = self.network.create_mkey(self.device.card, config)?;
        self.acquired.push(Resource::Key(key));
        Ok(key)
    }
}

pub(super) fn alloc_pd(session: &mut Session<'_>, call: &Call) -> Result {
    session.request::<ResponseOnly>(call)?;
    let handle = session.new_handle()?;
    let pd = session.network.alloc_pd(session.device.card)?;
    session.acquired.push(Resource::Pd(pd));
    session.created = Some(Body::Pd(pd));
    call.driver.put_whole(&pd.0)?;
    call.core.fill(&handle)
}

pub(super) fn register(session: &mut Session<'_>, call: &Call) -> Result {
    let RegisterMr {
        start,
        length,
        iova,
        pd,
        access,
        ..
    } = session.request(call)?;
    require(start % page_size() == iova % page_size(), EINVAL)?;
    let handle = session.new_handle()?;
    let access = AccessBits::from_bits(access).ok_or(EINVAL)?;
    access.check_for_region()?;
    let pd = session.parent_pd(pd)?;
    session.pin(
        call.core.caller,
        start,
        length,
        access.intersects(AccessBits::LOCAL_WRITE | AccessBits::WINDOW_BIND),
    )?;

    let config = MkeyConfig {
        pd,
        variant: 0,
        access: access.for_card(),
        start: iova,
        len: Some(length),
        translation: Translation::Direct(Region::Range {
            address: start,
            len: length,
        }),
        free: false,
        umr: false,
        invalidate: session.device.invalidatable_regions,
    };
    let key = session.create_key(config)?;
    session.created = Some(Body::Mr);
    call.core.fill(&MrResponse {
        handle,
        lkey: key.0,
        rkey: key.0,
    })
}

#[derive(Debug)]
pub(super) struct XrcDomain {
    pub handles: usize,
    /// The device and inode by which it is shared. Holding the file open keeps them from being reused.
    inode: Option<((u64, u64), File)>,
}

pub(super) fn open_xrcd(session: &mut Session<'_>, call: &Call) -> Result {
    let OpenXrcd { fd, flags, .. } = session.request(call)?;
    let (mut inode, mut existing) = (None, None);
    if fd != -1 {
        let file = File::from(call.core.caller.descriptor(fd)?);
        let key = file
            .metadata()
            .map(|metadata| (metadata.dev(), metadata.ino()))?;
        let mut domains = session.device.xrc_domains.iter();
        existing = domains
            .find(|(_, domain)| domain.inode.as_ref().is_some_and(|(held, _)| *held == key))
            .map(|(&number, _)| number);
        require(existing.is_some() || flags & libc::O_CREAT != 0, EAGAIN)?;
        require(existing.is_none() || flags & libc::O_EXCL == 0, EINVAL)?;
        inode = Some((key, file));
    }
    let handle = session.new_handle()?;
    let number = match existing {
        Some(number) => number,
        None => session.network.alloc_xrcd(session.device.card)?,
    };
    session
        .device
        .xrc_domains
        .entry(number)
        .or_insert(XrcDomain { handles: 0, inode })
        .handles += 1;
    session.acquired.push(Resource::XrcDomain(number));
    session.created = Some(Body::Xrcd(number));
    call.core.fill(&handle)
}
