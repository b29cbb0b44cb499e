//! Just enough of a driver to issue commands and ring doorbells.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use memmap2::{MmapOptions, MmapRaw};
use mlx5_sim::embedded::{File, open_uverbs};
use mlx5_sim::{Card, Fabric, Profile};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use zerocopy::{FromBytes, IntoBytes};

/// A result whose error is an errno.
pub type Answer<T = Vec<u8>> = Result<T, i32>;

pub const RC: u8 = 2;
pub const UD: u8 = 4;
pub const RAW: u8 = 8;
pub const XRC_TARGET: u8 = 10;
pub const EXTENDED: u32 = 1 << 31;

pub fn errno<T>(result: std::io::Result<T>) -> Answer<T> {
    result.map_err(|error| error.raw_os_error().unwrap())
}

pub fn at<T: FromBytes>(bytes: &[u8], offset: usize) -> T {
    T::read_from_prefix(&bytes[offset..]).unwrap().0
}

pub fn address_of(buffer: &mut [u8]) -> u64 {
    buffer.as_mut_ptr().expose_provenance() as u64
}

pub fn anonymous(len: usize) -> MmapRaw {
    MmapOptions::new().len(len).map_anon().unwrap().into()
}

pub fn write(file: &File, bytes: &[u8]) -> Answer<()> {
    // SAFETY: these tests point commands only at buffers that outlive the file.
    errno(unsafe { file.write(bytes) }).map(|len| assert_eq!(len, bytes.len()))
}

pub fn raw_ioctl(file: &File, message: &mut [u8]) -> Answer<()> {
    // SAFETY: as for `write`.
    errno(unsafe { file.ioctl(0xc018_1b01, message.as_mut_ptr()) })
}

/// An attribute: its number, length, flags and data word.
pub type Attr = (u16, u16, u16, u64);

/// Returns the attributes as the kernel left them.
pub fn ioctl(file: &File, object: u16, method: u16, attrs: &[Attr]) -> (Answer<()>, Vec<Attr>) {
    let count = attrs.len() as u16;
    let mut message = bytes![24 + 16 * count, object, method, count, 0u64, 1u32, 0u32];
    for (id, len, flags, data) in attrs {
        message.extend(bytes![*id, *len, *flags, 0u16, *data]);
    }
    let result = raw_ioctl(file, &mut message);
    (
        result,
        message[24..]
            .chunks(16)
            .map(|attr| (at(attr, 0), at(attr, 2), at(attr, 4), at(attr, 8)))
            .collect(),
    )
}

pub fn set_nonblocking(fd: impl AsFd) {
    fcntl(fd, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
}

/// An event descriptor.
pub struct Events(OwnedFd);

impl Events {
    pub fn adopt(fd: i32) -> Self {
        // SAFETY: a command has just handed this descriptor over.
        let fd = unsafe { OwnedFd::from_raw_fd(fd) };
        set_nonblocking(&fd);
        Self(fd)
    }

    pub fn number(&self) -> i32 {
        self.0.as_raw_fd()
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let mut event = [0; 64];
        nix::unistd::read(&self.0, &mut event)
            .ok()
            .map(|len| event[..len].to_vec())
    }

    /// The element and type of each waiting asynchronous event.
    pub fn drain(&self) -> Vec<(u64, u32)> {
        std::iter::from_fn(|| self.read())
            .map(|event| (at(&event, 0), at(&event, 8)))
            .collect()
    }
}

pub fn peek<T: FromBytes>(address: u64) -> T {
    // SAFETY: tests pass addresses inside a live arena or mapping.
    unsafe { std::ptr::with_exposed_provenance::<T>(address as usize).read_volatile() }
}

pub fn poke(address: u64, bytes: &[u8]) {
    // SAFETY: as for `peek`.
    unsafe {
        std::ptr::with_exposed_provenance_mut::<u8>(address as usize)
            .copy_from(bytes.as_ptr(), bytes.len())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Queue {
    pub handle: u32,
    pub number: u32,
    pub ring: u64,
    pub record: u64,
}

/// A context with one UAR and one protection domain. Every queue has 16 entries.
pub struct Context {
    pub file: File,
    pub card: Card,
    pub events: Events,
    pub pd: u32,
    pub uar: u32,
    doorbells: MmapRaw,
    arena: MmapRaw,
    used: Cell<u64>,
}

impl Context {
    pub fn stepped(profile: Profile) -> Self {
        Self::open(&Fabric::stepped(1).add_card(profile))
    }

    pub fn open(card: &Card) -> Self {
        let file = open_uverbs(card).unwrap();
        let mut response = [0; 80];
        let request = bytes![
            0u32,
            12u16,
            20u16,
            address_of(&mut response),
            16u32,
            4u32,
            0u64,
            1u64,
            3u64
        ];
        write(&file, &request).unwrap();
        let (mut offset, mut len, mut uar) = (0u64, 0u32, 0u32);
        let attrs = [
            (0x1000, 0, 1, 0),
            (0x1001, 8, 1, 1),
            (0x1002, 8, 1, address_of(offset.as_mut_bytes())),
            (0x1003, 4, 1, address_of(len.as_mut_bytes())),
            (0x1004, 4, 1, address_of(uar.as_mut_bytes())),
        ];
        ioctl(&file, 0x1008, 0x1000, &attrs).0.unwrap();
        let doorbells = map(&file, offset, true).unwrap();
        let events = Events::adopt(at(&response, 0));
        let mut context = Self {
            file,
            card: card.clone(),
            events,
            pd: 0,
            uar,
            doorbells,
            arena: anonymous(8 << 20),
            used: Cell::new(0),
        };
        context.pd = at(&context.call(3, &[], 8).unwrap(), 0);
        context
    }

    /// A page of its own.
    pub fn page(&self) -> u64 {
        self.arena.as_mut_ptr().expose_provenance() as u64
            + self.used.replace(self.used.get() + 4096)
    }

    /// A plain write command. With a response, its address goes in front of `request`.
    pub fn call(&self, command: u32, request: &[u8], response_len: usize) -> Answer {
        let mut response = vec![0xee; response_len];
        let body = if response_len > 0 {
            bytes![address_of(&mut response), *request]
        } else {
            request.to_vec()
        };
        write(
            &self.file,
            &bytes![
                command,
                (body.len() as u16 + 8) / 4,
                response_len as u16 / 4,
                body[..]
            ],
        )
        .map(|()| response)
    }

    pub fn call_extended(
        &self,
        command: u32,
        core: &[u8],
        driver: &[u8],
        response_len: usize,
    ) -> Answer {
        let mut response = vec![0xee; response_len];
        let address = if response_len > 0 {
            address_of(&mut response)
        } else {
            0
        };
        let header = bytes![
            command | EXTENDED,
            core.len() as u16 / 8,
            response_len as u16 / 8,
            address,
            driver.len() as u16 / 8,
            [0u16; 3]
        ];
        write(&self.file, &bytes![header[..], *core, *driver]).map(|()| response)
    }

    /// Destroys an object whose command has no response.
    pub fn free(&self, command: u32, handle: u32) -> Answer<()> {
        self.call(command, &bytes![handle], 0).map(drop)
    }

    /// Destroys a queue, and returns the first count of events.
    pub fn destroy(&self, command: u32, queue: Queue) -> Answer<u32> {
        self.call(command, &bytes![queue.handle, 0u32], 8)
            .map(|response| at(&response, 0))
    }

    /// Returns the handle and the key.
    pub fn register(&self, address: u64, len: u64, access: u32) -> Answer<(u32, u32)> {
        self.call(9, &bytes![address, len, address, self.pd, access], 12)
            .map(|response| (at(&response, 0), at(&response, 4)))
    }

    pub fn channel(&self) -> Events {
        Events::adopt(at(&self.call(17, &[], 4).unwrap(), 0))
    }

    /// Its user handle is its ring's address.
    pub fn cq(&self, channel: i32) -> Answer<Queue> {
        let (ring, record) = (self.page(), self.page());
        poke(ring, &[0xf0; 1024]);
        let request = bytes![
            ring,
            15u32,
            0u32,
            channel,
            0u32,
            ring,
            record,
            64u32,
            0u16,
            2u16,
            self.uar as u16,
            [0u16; 3]
        ];
        self.call(18, &request, 16).map(|response| Queue {
            handle: at(&response, 0),
            number: at(&response, 8),
            ring,
            record,
        })
    }

    /// The driver's data for a QP whose receive ring starts its page. Its send ring follows at `SEND_RING`.
    pub fn qp_data(&self) -> Vec<u8> {
        let ring = self.page();
        bytes![
            ring,
            self.page(),
            16u32,
            16u32,
            4u32,
            1u32 << 10,
            7u32,
            self.uar,
            ring + SEND_RING,
            0u64
        ]
    }

    pub fn qp(&self, kind: u8, cq: Queue) -> Queue {
        self.qp_with(kind, self.pd, cq, 0, &self.qp_data()).unwrap()
    }

    /// Creates a QP by the extended command. Its user handle is its ring's address.
    pub fn qp_with(
        &self,
        kind: u8,
        domain: u32,
        cq: Queue,
        flags: u32,
        data: &[u8],
    ) -> Answer<Queue> {
        let (ring, record): (u64, u64) = (at(data, 0), at(data, 8));
        let core = bytes![
            ring,
            domain,
            cq.handle,
            cq.handle,
            0u32,
            [16u32, 16, 1, 1, 0],
            [0, kind, 0, 0],
            0u32,
            flags,
            0u64
        ];
        self.call_extended(24, &core, data, 40)
            .map(|response| Queue {
                handle: at(&response, 0),
                number: at(&response, 4),
                ring,
                record,
            })
    }

    /// Modifies a QP with values that suit any transition, after `change` has edited the command.
    pub fn modify(
        &self,
        qp: Queue,
        state: u8,
        mask: u32,
        change: impl FnOnce(&mut [u8]),
    ) -> Answer<()> {
        let path = bytes![[0u8; 20], self.card.lid(), [0u8; 9], 1u8];
        let mut command = bytes![
            path[..],
            [0u8; 32],
            qp.handle,
            mask,
            0x11u32,
            5u32,
            5u32,
            qp.number,
            7u32,
            0u32,
            [state, 0, 3, 0, 0, 3, 3, 1, 1, 14, 7, 7, 0, 0, 0, 0]
        ];
        change(&mut command);
        self.call(26, &command, 0).map(drop)
    }

    /// Connects an RC QP on InfiniBand to itself.
    pub fn connect(&self, qp: Queue) {
        for (state, mask) in [(1, TO_INIT), (2, TO_RTR), (3, TO_RTS)] {
            self.modify(qp, state, mask, |_| {}).unwrap();
        }
    }

    pub fn query(&self, qp: Queue) -> Answer {
        self.call(25, &bytes![qp.handle, 0u32], 128)
    }

    pub fn post_receive(&self, qp: Queue, index: u32, address: u64, key: u32) {
        poke(
            qp.ring + u64::from(index) * 16,
            &bytes![2048u32.to_be(), key.to_be(), address.to_be()],
        );
        poke(qp.record, &(index + 1).to_be_bytes());
    }

    /// Posts and rings a signalled WQE of one block.
    pub fn post_send(&self, qp: Queue, index: u32, opcode: u32, segments: &[u8]) {
        self.post_with(qp, index, opcode, 0, 0, segments);
    }

    /// Posts and rings a signalled WQE that does not wrap, with more `flags`.
    pub fn post_with(
        &self,
        qp: Queue,
        index: u32,
        opcode: u32,
        flags: u32,
        immediate: u32,
        segments: &[u8],
    ) {
        let control = bytes![
            (index << 8 | opcode).to_be(),
            (qp.number << 8 | (1 + segments.len() as u32 / 16)).to_be(),
            (8 | flags).to_be(),
            immediate.to_be()
        ];
        poke(
            qp.ring + SEND_RING + u64::from(index) * 64,
            &bytes![control[..], *segments],
        );
        let blocks = (16 + segments.len() as u32).div_ceil(64);
        poke(qp.record + 4, &(index + blocks).to_be_bytes());
        self.ring(0x800, at(&control, 0));
    }

    pub fn arm(&self, cq: Queue, sequence: u32, consumed: u32) {
        let word = (sequence << 28 | consumed).to_be_bytes();
        poke(cq.record, &bytes![consumed.to_be(), word]);
        self.ring(0x20, at(&bytes![word, cq.number.to_be()], 0));
    }

    fn ring(&self, offset: usize, doorbell: u64) {
        use std::sync::atomic::{AtomicU64, Ordering::Release};
        // SAFETY: the register is an aligned word of the mapping, which the card also uses atomically.
        unsafe { AtomicU64::from_ptr(self.doorbells.as_mut_ptr().add(offset).cast()) }
            .store(doorbell, Release);
    }

    pub fn settle(&self) {
        self.card.fabric().run_until_idle();
    }
}

pub const SEND_RING: u64 = 256;
pub const NOP: u32 = 0;
pub const SEND: u32 = 0xa;
pub const TO_INIT: u32 = 0x39;
pub const TO_RTR: u32 = 0x12_9181;
pub const TO_RTS: u32 = 0x1_2e01;

pub fn map(file: &File, offset: u64, writable: bool) -> Answer<MmapRaw> {
    let (fd, offset) = errno(file.mmap(offset, 4096, writable))?;
    Ok(MmapOptions::new()
        .offset(offset)
        .len(4096)
        .map_raw(&fd)
        .unwrap())
}

/// The opcodes of the completions in a CQ's first lap.
pub fn completions(cq: Queue) -> Vec<u8> {
    (0..16)
        .map(|index| peek::<u8>(cq.ring + index * 64 + 63) >> 4)
        .take_while(|&opcode| opcode != 15)
        .collect()
}
