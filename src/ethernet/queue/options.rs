//! How to make a frame queue, and the shape that it gets.

use super::CREATE;
use crate::ethernet::LINK_HEADERS;
use crate::mlx5::cq::StrideGeometry;
use crate::mlx5::wqe::ReceiveGeometry;
use crate::types::{Error, PortNumber, Result, setters};
use crate::verbs::Device;
use crate::verbs::memory::Placement;

/// The largest MTU of any ConnectX, for a card whose interface is in another namespace.
const LARGEST_MTU: usize = 9978;
/// Firmware has a least size for a striding buffer, which the kernel does not report. This passes.
const SMALLEST_BUFFER: u32 = 16 << 10;
/// A buffer is idle from its last frame until a poll has passed that, which is then a small loss.
const FEWEST_BUFFERS: u32 = 4;
/// What the stride field of a CQE can count.
const MOST_STRIDES: u32 = 1 << 13;

/// How to make a [`FrameQueue`](super::FrameQueue).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct FrameQueueOptions {
    /// The card's port: the first.
    pub port: PortNumber,
    /// How many frames can wait for a poll: 2,048. On a striding queue it counts strides.
    pub depth: u32,
    /// The longest frame. By default it follows the largest MTU of the card's interfaces. A striding
    /// queue takes any frame that the port does.
    pub max_frame: Option<usize>,
    /// Packs frames into large buffers, each in as many strides of this many bytes as it needs. It
    /// is a power of two, from 64 to 8,192. By default each frame has a buffer of `max_frame`.
    #[doc(alias = "MLX5DV_WQ_INIT_ATTR_MASK_STRIDING_RQ", alias = "mprq")]
    pub stride: Option<u32>,
    /// Lets the card write 8 bytes of CQE for a frame of a burst, and not 64. Such a frame has no
    /// timestamp, so this is off by default. A card that cannot compress ignores it.
    #[doc(alias = "MLX5DV_CQ_INIT_ATTR_MASK_COMPRESSED_CQE")]
    pub compression: bool,
    /// How many buffers [kept frames](super::Frame::keep) may hold at once: 4.
    pub spare_buffers: u32,
    /// Whether the card moves a VLAN tag from the frame to its [`FrameInfo`](crate::FrameInfo). Off by default.
    pub strip_vlan: bool,
    /// The page size and the NUMA node of the buffers: ordinary pages on any node by default.
    pub placement: Placement,
}

impl Default for FrameQueueOptions {
    fn default() -> Self {
        Self {
            port: PortNumber::FIRST,
            depth: 2048,
            max_frame: None,
            stride: None,
            compression: false,
            spare_buffers: 4,
            strip_vlan: false,
            placement: Placement::new(),
        }
    }
}

impl FrameQueueOptions {
    setters!(
        port: PortNumber,
        depth: u32,
        max_frame: Option<usize>,
        stride: Option<u32>,
        compression: bool,
        spare_buffers: u32,
        strip_vlan: bool,
        placement: Placement
    );

    fn longest_frame(&self, device: &Device) -> Result<u32> {
        let longest = self.max_frame.unwrap_or_else(|| {
            let mtu = |name: &String| Some(device.context().find_interface(name).ok()?.mtu);
            let largest = device.info().interfaces.iter().filter_map(mtu).max();
            largest.unwrap_or(LARGEST_MTU) + LINK_HEADERS
        });
        if longest == 0 {
            return Err(Error::invalid(CREATE, "max_frame", "is zero"));
        }
        Error::check_limit(CREATE, "max_frame", longest, u16::MAX)?;
        Ok(longest as u32)
    }

    pub(super) fn geometry(&self, device: &Device) -> Result<StrideGeometry> {
        if self.depth == 0 {
            return Err(Error::invalid(CREATE, "depth", "is zero"));
        }
        let longest = self.longest_frame(device)?;
        let (strides, stride_bytes) = match self.stride {
            None => (1, longest),
            Some(stride) => (strides_for(device, stride, longest)?, stride),
        };
        let most_buffers =
            ReceiveGeometry::MAX_ENTRIES.min(device.context().limits().max_receive_entries);
        let most_cqes = 1
            << device
                .capabilities()
                .max_cq_entries
                .saturating_add(1)
                .ilog2();
        Error::check_limit(
            CREATE,
            "depth",
            self.depth,
            (most_buffers * strides).min(most_cqes),
        )?;
        let buffers = self
            .depth
            .div_ceil(strides)
            .next_power_of_two()
            .max(FEWEST_BUFFERS);
        Ok(StrideGeometry {
            buffers,
            strides,
            stride_bytes,
        })
    }
}

/// The fewest strides that make a buffer the card takes, so that a kept frame holds the least.
fn strides_for(device: &Device, stride: u32, longest: u32) -> Result<u32> {
    let ethernet = device.capabilities().ethernet;
    if !ethernet.striding {
        return Err(Error::unsupported(
            "a striding receive queue",
            "the card does not offer it",
        ));
    }
    let [shortest, widest, fewest, most] = ethernet.stride_limits.map(|log| 1 << log.min(15));
    if !stride.is_power_of_two() || !(shortest..=widest).contains(&stride) {
        let reason = format!("is {stride}, and must be a power of two from {shortest} to {widest}");
        return Err(Error::invalid(CREATE, "stride", reason));
    }
    // A frame that does not fit the rest of a buffer wastes it, which this keeps below a quarter.
    let bytes = (4 * longest).next_power_of_two().max(SMALLEST_BUFFER);
    Ok((bytes / stride).max(fewest).min(most).min(MOST_STRIDES))
}
