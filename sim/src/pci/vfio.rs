//! One card's connection to QEMU, over the vfio-user protocol.

use std::fs::File;
use std::io;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::Arc;

use vfio_bindings::bindings::vfio::{
    VFIO_IRQ_INFO_EVENTFD, VFIO_PCI_BAR0_REGION_INDEX as BAR0,
    VFIO_PCI_CONFIG_REGION_INDEX as CONFIG, VFIO_PCI_MSIX_IRQ_INDEX as MSIX, VFIO_PCI_NUM_IRQS,
    VFIO_PCI_NUM_REGIONS, VFIO_REGION_INFO_FLAG_READ, VFIO_REGION_INFO_FLAG_WRITE,
    vfio_region_info,
};
use vfio_user::{DmaMapFlags, DmaUnmapFlags, IrqInfo, ServerBackend, ServerRegion};

use super::config::{self, VECTORS};
use super::function::Function;
use super::host::Host;
use crate::card::{CardId, Network};

/// Binds a card's socket. No region can be mapped, so that every doorbell traps.
pub fn listen(path: &Path) -> io::Result<vfio_user::Server> {
    let interrupts = (0..VFIO_PCI_NUM_IRQS).map(|index| IrqInfo {
        index,
        flags: VFIO_IRQ_INFO_EVENTFD,
        count: if index == MSIX { VECTORS.into() } else { 0 },
    });
    let regions = (0..VFIO_PCI_NUM_REGIONS).map(|index| {
        let size = match index {
            BAR0 => config::BAR_SIZE,
            CONFIG => config::SIZE as u64,
            _ => 0,
        };
        let region_info = vfio_region_info {
            argsz: size_of::<vfio_region_info>() as u32,
            flags: if size == 0 {
                0
            } else {
                VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE
            },
            index,
            size,
            ..Default::default()
        };
        ServerRegion {
            region_info,
            sparse_areas: Vec::new(),
            mmap_fd: None,
        }
    });
    // Bound here, because the crate would remove the path whenever its thread ends, which may be
    // after another server has taken it.
    let listener = UnixListener::bind(path).map_err(|error| {
        io::Error::new(
            error.kind(),
            format!("cannot listen on {}: {error}", path.display()),
        )
    })?;
    Ok(vfio_user::Server::from_owned_fd(
        listener.into(),
        false,
        interrupts.collect(),
        regions.collect(),
    ))
}

pub struct Connection {
    pub host: Arc<Host>,
    pub card: CardId,
}

impl Connection {
    fn access<T>(&self, act: impl FnOnce(&mut Function, &mut Network) -> T) -> io::Result<T> {
        self.host
            .access(self.card, act)
            .ok_or_else(|| io::Error::other("the server has stopped"))
    }
}

impl ServerBackend for Connection {
    fn region_read(&mut self, region: u32, offset: u64, data: &mut [u8]) -> io::Result<()> {
        match region {
            BAR0 => self.access(|function, network| function.load(network, offset, data)),
            CONFIG => self.access(|function, _| function.config.read(offset as usize, data)),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    fn region_write(&mut self, region: u32, offset: u64, data: &[u8]) -> io::Result<()> {
        match region {
            BAR0 => self.access(|function, network| function.store(network, offset, data)),
            CONFIG => self.access(|function, _| function.config.write(offset as usize, data)),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        }
    }

    fn dma_map(
        &mut self,
        flags: DmaMapFlags,
        offset: u64,
        address: u64,
        size: u64,
        file: Option<File>,
    ) -> io::Result<()> {
        // The card has no use for ROM, which comes read-only or without a descriptor.
        match file.filter(|_| flags.contains(DmaMapFlags::READ_WRITE)) {
            Some(file) => {
                self.access(|function, _| function.memory.map(address, size, &file, offset))?
            }
            None => Ok(()),
        }
    }

    fn dma_unmap(&mut self, flags: DmaUnmapFlags, address: u64, size: u64) -> io::Result<()> {
        let (address, size) = if flags.contains(DmaUnmapFlags::UNMAP_ALL) {
            (0, u64::MAX)
        } else {
            (address, size)
        };
        self.access(|function, network| function.memory.unmap(network, address, size))
    }

    fn reset(&mut self) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }

    fn set_irqs(
        &mut self,
        index: u32,
        _flags: u32,
        start: u32,
        count: u32,
        triggers: Vec<File>,
    ) -> io::Result<()> {
        if index != MSIX {
            return Ok(());
        }
        // A count of zero turns every vector off.
        let (start, count) = if count == 0 {
            (0, VECTORS.into())
        } else {
            (start, count)
        };
        let mut triggers = triggers.into_iter();
        self.access(|function, _| {
            for vector in (start as usize..VECTORS.into()).take(count as usize) {
                function.firmware.events.connect(vector, triggers.next());
            }
        })
    }
}
