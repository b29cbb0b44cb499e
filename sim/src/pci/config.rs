//! PCI configuration space: one 64-bit BAR and the MSI-X capability.

/// Conventional configuration space. The kernel needs nothing from the PCI Express extension.
pub const SIZE: usize = 256;
/// The size of BAR0, which holds the initialisation segment and the UAR pages.
pub const BAR_SIZE: u64 = 32 << 20;
/// The number of MSI-X vectors.
pub const VECTORS: u16 = 16;

const VENDOR: usize = 0x00;
const DEVICE: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const CLASS: usize = 0x09;
const CACHE_LINE: usize = 0x0c;
const BAR0: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
const MSIX: usize = 0x40;
const MSIX_CONTROL: usize = MSIX + 2;
const MSIX_TABLE: usize = MSIX + 4;
const MSIX_PENDING: usize = MSIX + 8;

const MELLANOX: u16 = 0x15b3;
const HAS_CAPABILITIES: u16 = 0x10;
const MEMORY_MASTER_AND_NO_INTX: u16 = 0x0406;
const PREFETCHABLE_64_BIT: u8 = 0x0c;
const MSIX_ID: u8 = 0x11;
const MSIX_ENABLE_AND_MASK: u16 = 0xc000;

/// The class code's three bytes, lowest first.
#[derive(Clone, Copy)]
pub struct Class([u8; 3]);

impl Class {
    pub const ETHERNET: Self = Self([0, 0, 2]);
    pub const INFINIBAND: Self = Self([0, 7, 2]);
}

/// The registers, and which of their bits the guest may change.
pub struct ConfigSpace {
    bytes: [u8; SIZE],
    writable: [u8; SIZE],
}

impl ConfigSpace {
    pub fn new(part_id: u16, class: Class) -> Self {
        fn fill(fields: &[(usize, &[u8])]) -> [u8; SIZE] {
            let mut space = [0; SIZE];
            for (at, value) in fields {
                space[*at..][..value.len()].copy_from_slice(value);
            }
            space
        }
        Self {
            bytes: fill(&[
                (VENDOR, &MELLANOX.to_le_bytes()),
                (DEVICE, &part_id.to_le_bytes()),
                (STATUS, &HAS_CAPABILITIES.to_le_bytes()),
                (CLASS, &class.0),
                (BAR0, &[PREFETCHABLE_64_BIT]),
                (SUBSYSTEM_VENDOR, &MELLANOX.to_le_bytes()),
                (CAPABILITIES, &[MSIX as u8]),
                (MSIX, &[MSIX_ID]),
                (MSIX_CONTROL, &(VECTORS - 1).to_le_bytes()),
                // QEMU plays both tables itself, over pages of BAR0 that hold no register.
                (MSIX_TABLE, &0x2000u32.to_le_bytes()),
                (MSIX_PENDING, &0x3000u32.to_le_bytes()),
            ]),
            writable: fill(&[
                (COMMAND, &MEMORY_MASTER_AND_NO_INTX.to_le_bytes()),
                (CACHE_LINE, &[0xff]),
                (BAR0, &(!(BAR_SIZE - 1)).to_le_bytes()),
                (MSIX_CONTROL, &MSIX_ENABLE_AND_MASK.to_le_bytes()),
            ]),
        }
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        for (byte, held) in data.iter_mut().zip(self.bytes.iter().skip(offset)) {
            *byte = *held;
        }
    }

    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let registers = self.bytes.iter_mut().zip(&self.writable).skip(offset);
        for ((held, writable), byte) in registers.zip(data) {
            *held = *held & !writable | byte & writable;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizing_the_bar_reveals_its_size_and_keeps_its_type() {
        let mut space = ConfigSpace::new(0x1017, Class::ETHERNET);
        space.write(BAR0, &[0xff; 8]);
        let mut bar = [0; 8];
        space.read(BAR0, &mut bar);
        assert_eq!(u64::from_le_bytes(bar), 0xffff_ffff_fe00_000c);
    }
}
