//! The structures that firmware and the kernel exchange, as named fields.
//!
//! All are big-endian bit strings. A field is given as `NAME: type = first bit / width`, with bit 0
//! the top bit of byte 0, which is how Linux's `mlx5_ifc.h` counts. The width defaults to the type's.

use std::marker::PhantomData;

/// Declares structures and their fields. Sizes are in bits.
macro_rules! layouts {
    ($($(#[$doc:meta])* $name:ident[$bits:literal] {
        $($(#[$field_doc:meta])* $field:ident: $ty:ty = $at:literal $(/ $width:literal)?,)*
    })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq)]
        pub struct $name([u8; $bits / 8]);

        impl $name {$(
            $(#[$field_doc])*
            pub const $field: $crate::pci::layout::Field<$name, $ty> = $crate::pci::layout::Field::new(
                $at,
                [$($width,)? <$ty as $crate::pci::layout::Value>::BITS][0],
            );
        )*}

        impl $crate::pci::layout::Layout for $name {
            const SIZE: usize = $bits / 8;
            fn zeroed() -> Self {
                Self([0; $bits / 8])
            }
            fn bytes(&self) -> &[u8] {
                &self.0
            }
            fn bytes_mut(&mut self) -> &mut [u8] {
                &mut self.0
            }
        }
    )*};
}

pub mod caps;
pub mod ethernet;
pub mod function;
pub mod mad;
pub mod port;
pub mod queues;

/// A structure of fixed size.
pub trait Layout: Sized {
    /// The size in bytes.
    const SIZE: usize;

    fn zeroed() -> Self;
    fn bytes(&self) -> &[u8];
    fn bytes_mut(&mut self) -> &mut [u8];

    /// Copies the structure from the start of `bytes`, if they are long enough.
    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut this = Self::zeroed();
        this.bytes_mut().copy_from_slice(bytes.get(..Self::SIZE)?);
        Some(this)
    }

    fn get<T: Value>(&self, field: Field<Self, T>) -> T {
        T::load(self.bytes(), field.at, field.width)
    }

    fn set<T: Value>(&mut self, field: Field<Self, T>, value: T) {
        value.store(self.bytes_mut(), field.at, field.width);
    }

    #[must_use]
    fn with<T: Value>(mut self, field: Field<Self, T>, value: T) -> Self {
        self.set(field, value);
        self
    }
}

/// Where a value of type `T` lies in the structure `L`.
pub struct Field<L, T> {
    at: usize,
    width: usize,
    types: PhantomData<fn(L) -> T>,
}

impl<L: Layout, T: Value> Field<L, T> {
    /// Fails to compile if the field leaves its structure or outgrows its type.
    pub const fn new(at: usize, width: usize) -> Self {
        assert!(at + width <= L::SIZE * 8 && width <= T::BITS);
        Self {
            at,
            width,
            types: PhantomData,
        }
    }

    /// The byte in which the field starts.
    pub const fn byte(self) -> usize {
        self.at / 8
    }
}

impl<L, T> Clone for Field<L, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<L, T> Copy for Field<L, T> {}

/// What a field can hold.
pub trait Value {
    const BITS: usize;
    fn load(bytes: &[u8], at: usize, width: usize) -> Self;
    fn store(self, bytes: &mut [u8], at: usize, width: usize);
}

/// The bytes that hold a field, and how many bits follow it in the last of them.
fn window(at: usize, width: usize) -> (std::ops::Range<usize>, usize) {
    let end = (at + width).div_ceil(8);
    (at / 8..end, end * 8 - at - width)
}

fn widen(bytes: &[u8]) -> u128 {
    let mut wide = [0; 16];
    wide[16 - bytes.len()..].copy_from_slice(bytes);
    u128::from_be_bytes(wide)
}

impl Value for u64 {
    const BITS: usize = 64;

    fn load(bytes: &[u8], at: usize, width: usize) -> Self {
        let (range, shift) = window(at, width);
        (widen(&bytes[range]) >> shift & ((1 << width) - 1)) as u64
    }

    fn store(self, bytes: &mut [u8], at: usize, width: usize) {
        let (range, shift) = window(at, width);
        let bytes = &mut bytes[range];
        let mask = ((1u128 << width) - 1) << shift;
        let merged = widen(bytes) & !mask | u128::from(self) << shift & mask;
        bytes.copy_from_slice(&merged.to_be_bytes()[16 - bytes.len()..]);
    }
}

macro_rules! narrow_values {
    ($($ty:ty),*) => {$(
        impl Value for $ty {
            const BITS: usize = <$ty>::BITS as usize;
            fn load(bytes: &[u8], at: usize, width: usize) -> Self {
                u64::load(bytes, at, width) as $ty
            }
            fn store(self, bytes: &mut [u8], at: usize, width: usize) {
                u64::from(self).store(bytes, at, width);
            }
        }
    )*};
}
narrow_values!(u8, u16, u32);

impl Value for bool {
    const BITS: usize = 1;
    fn load(bytes: &[u8], at: usize, width: usize) -> Self {
        u64::load(bytes, at, width) != 0
    }
    fn store(self, bytes: &mut [u8], at: usize, width: usize) {
        u64::from(self).store(bytes, at, width);
    }
}

impl<const N: usize> Value for [u8; N] {
    const BITS: usize = N * 8;
    fn load(bytes: &[u8], at: usize, _: usize) -> Self {
        let mut value = [0; N];
        value.copy_from_slice(&bytes[at / 8..][..N]);
        value
    }
    fn store(self, bytes: &mut [u8], at: usize, _: usize) {
        bytes[at / 8..][..N].copy_from_slice(&self);
    }
}

impl<L: Layout> Value for L {
    const BITS: usize = L::SIZE * 8;
    fn load(bytes: &[u8], at: usize, _: usize) -> Self {
        let mut value = L::zeroed();
        value
            .bytes_mut()
            .copy_from_slice(&bytes[at / 8..][..L::SIZE]);
        value
    }
    fn store(self, bytes: &mut [u8], at: usize, _: usize) {
        bytes[at / 8..][..L::SIZE].copy_from_slice(self.bytes());
    }
}

/// The structures that lie end to end in `bytes`.
pub fn list<L: Layout>(bytes: &[u8]) -> impl Iterator<Item = L> {
    bytes.chunks_exact(L::SIZE).filter_map(L::parse)
}

/// `text`, cut or padded with zeros to fill a field.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|i| text.as_bytes().get(i).copied().unwrap_or(0))
}

#[cfg(test)]
mod tests {
    use super::Layout;

    layouts! {
        Sample[0x60] {
            FLAG: bool = 0x1,
            ACROSS_BYTES: u16 = 0x5 / 9,
            WIDE: u64 = 0x14,
        }
    }

    #[test]
    fn fields_count_from_the_top_bit_and_leave_their_neighbours() {
        let sample = Sample::zeroed()
            .with(Sample::WIDE, 0xf123_4567_89ab_cdef)
            .with(Sample::ACROSS_BYTES, 0xffff)
            .with(Sample::FLAG, true);
        let expected = [
            0x47, 0xfc, 0x0f, 0x12, 0x34, 0x56, 0x78, 0x9a, 0xbc, 0xde, 0xf0, 0,
        ];
        assert_eq!(sample.bytes(), expected);
        assert_eq!(sample.get(Sample::ACROSS_BYTES), 0x1ff);
        assert_eq!(sample.get(Sample::WIDE), 0xf123_4567_89ab_cdef);
        assert_eq!(Sample::parse(&expected[1..]), None);
    }
}
