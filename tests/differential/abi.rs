//! The driver's declarations of the kernel's structs, compiled again so that each lists its fields.
#![allow(dead_code, reason = "the driver uses what this test does not")]

use std::any::TypeId;
use std::collections::BTreeMap;
use std::sync::Mutex;

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromZeros, Immutable, IntoBytes};

/// A number or an array inside a struct.
#[derive(Clone, Debug)]
pub struct Field {
    pub name: String,
    pub bytes: std::ops::Range<usize>,
}

/// The fields of a `T` that goes by `name` and lies at `offset`. Naming them anew for each command
/// would take most of the test's time.
pub fn fields<T: Layout>(name: &'static str, offset: usize) -> &'static [Field] {
    type Key = (TypeId, usize, &'static str);
    static KNOWN: Mutex<BTreeMap<Key, &'static [Field]>> = Mutex::new(BTreeMap::new());
    KNOWN
        .lock()
        .unwrap()
        .entry((TypeId::of::<T>(), offset, name))
        .or_insert_with(|| {
            let mut fields = Vec::new();
            T::list(name, offset, &mut fields);
            fields.leak()
        })
}

pub trait Layout: IntoBytes + Immutable + FromZeros + Sized + 'static {
    fn list(name: &str, offset: usize, fields: &mut Vec<Field>) {
        fields.push(Field {
            name: name.into(),
            bytes: offset..offset + size_of::<Self>(),
        });
    }
}

macro_rules! scalars {
    ($($type:ty)*) => { $(impl Layout for $type {})* };
}
scalars!(u8 u16 u32 u64 i32 i64 U16 U32 U64);
impl<T: Layout, const N: usize> Layout for [T; N] {}

macro_rules! structs {
    ($($name:ident = $c_name:literal { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name {
            $(pub $field: $type),*
        }

        impl Default for $name {
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        impl crate::abi::Layout for $name {
            fn list(name: &str, offset: usize, fields: &mut Vec<crate::abi::Field>) {
                $(<$type as crate::abi::Layout>::list(
                    &format!("{name}.{}", stringify!($field)),
                    offset + std::mem::offset_of!($name, $field),
                    fields,
                );)*
            }
        }
    )*};
}

macro_rules! constants {
    ($($module:ident: $type:ty = $prefix:literal { $($name:ident = $value:expr),* $(,)? })*) => {
        $(pub mod $module {
            $(pub const $name: $type = $value;)*
        })*
    };
}

#[path = "../../src/uverbs_ioctl/abi/cm.rs"]
pub mod cm;
#[path = "../../src/uverbs_ioctl/abi/flow.rs"]
pub mod flow;
#[path = "../../src/uverbs_ioctl/abi/ioctl.rs"]
pub mod ioctl;
#[path = "../../src/uverbs_ioctl/abi/mlx5.rs"]
pub mod mlx5;
#[path = "../../src/uverbs_ioctl/abi/qp.rs"]
pub mod qp;
#[path = "../../src/uverbs_ioctl/abi/verbs.rs"]
pub mod verbs;
