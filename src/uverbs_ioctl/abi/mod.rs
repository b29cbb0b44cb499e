//! The structs and constants of Linux's RDMA uapi headers. All are host-endian unless typed otherwise.
//!
//! Each is declared through a macro that also records its C name, and a test compares every
//! record with the system's headers.

/// Declares `repr(C)` structs whose fields are named as in the C struct after the `=`.
macro_rules! structs {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[derive(Clone, Copy, Debug)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
            #[repr(C)]
            pub(crate) struct $name {
                $(pub(crate) $field: $type),*
            }

            impl Default for $name {
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }
        )*

        #[cfg(test)]
        pub(super) const STRUCTS: &[super::Struct] = &[$(super::Struct {
            c_name: $c_name,
            size: size_of::<$name>(),
            fields: &[$(
                (stringify!($field), std::mem::offset_of!($name, $field), size_of::<$type>())
            ),*],
        }),*];
    };
}

/// Declares modules of constants whose C names are the prefix after the `=` and their own name.
macro_rules! constants {
    ($($module:ident: $type:ty = $prefix:literal { $($name:ident = $value:expr),* $(,)? })*) => {
        $(pub(crate) mod $module {
            $(pub(crate) const $name: $type = $value;)*
        })*

        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, u64)] =
            &[$($((concat!($prefix, stringify!($name)), $module::$name as u64),)*)*];
    };
}

pub(super) mod cm;
pub(super) mod cq;
pub(super) mod dma_buf;
pub(super) mod flow;
#[cfg(test)]
mod headers;
pub(super) mod ioctl;
pub(super) mod mlx5;
pub(super) mod qp;
pub(super) mod rss;
pub(super) mod verbs;

#[cfg(test)]
struct Struct {
    c_name: &'static str,
    size: usize,
    /// Each field's name, offset and size.
    fields: &'static [(&'static str, usize, usize)],
}

// The public flags go to the kernel as they are.
const _: () = {
    use crate::types::{Access, QpFlags};
    use {qp::create, verbs::access};
    assert!(QpFlags::BLOCK_MULTICAST_LOOPBACK.bits() == create::BLOCK_MULTICAST_LOOPBACK);
    assert!(QpFlags::SCATTER_FCS.bits() == create::SCATTER_FCS);
    assert!(QpFlags::STRIP_VLAN.bits() == create::CVLAN_STRIPPING);
    assert!(QpFlags::PCI_END_PADDING.bits() == create::PCI_WRITE_END_PADDING);
    assert!(QpFlags::SIGNAL_ALL.bits() == create::SQ_SIG_ALL);
    assert!(Access::LOCAL_WRITE.bits() == access::LOCAL_WRITE);
    assert!(Access::REMOTE_WRITE.bits() == access::REMOTE_WRITE);
    assert!(Access::REMOTE_READ.bits() == access::REMOTE_READ);
    assert!(Access::REMOTE_ATOMIC.bits() == access::REMOTE_ATOMIC);
    assert!(Access::RELAXED_ORDERING.bits() == access::RELAXED_ORDERING);
};
