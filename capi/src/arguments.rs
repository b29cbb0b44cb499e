//! Turning C's arguments into Rust's, and structs that can grow.

use std::ffi::{CStr, c_char};
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::time::Duration;

use crate::status::{Outcome, Problem, guard, invalid, mlx5d_status};

/// Unwraps arguments that must not be null.
macro_rules! given {
    ($($name:ident),+) => {$(
        let Some($name) = $name else {
            return Err(crate::status::Problem::Null(stringify!($name)).record());
        };
    )+};
}

/// As `given`, for the places of new handles. After a failure they hold null, which can be closed.
macro_rules! cleared {
    ($($name:ident),+) => {$(
        given!($name);
        *$name = std::ptr::null_mut();
    )+};
}

/// As `cleared`, for a handle that the caller need not ask for. It comes before anything that can fail.
pub(crate) fn cleared_if_given<T>(place: Option<&mut *mut T>) -> Option<&mut *mut T> {
    let place = place?;
    *place = ptr::null_mut();
    Some(place)
}

/// As a time-out, waits without end. So does any negative number.
pub const MLX5D_FOREVER: i64 = -1;

pub(crate) fn timeout(nanos: i64) -> Duration {
    match nanos {
        ..=MLX5D_FOREVER => Duration::MAX,
        _ => Duration::from_nanos(nanos.unsigned_abs()),
    }
}

pub(crate) fn handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

pub(crate) fn close<T>(handle: T) -> mlx5d_status {
    guard(|| {
        drop(handle);
        Ok(())
    })
}

/// Overrides a default, unless the option is zero.
pub(crate) fn set<T: Default + PartialEq>(field: &mut T, option: T) {
    if option != T::default() {
        *field = option;
    }
}

/// Narrows a number that C gives as 32 bits.
pub(crate) fn narrow<T: TryFrom<u32>>(value: u32, name: &str) -> Outcome<T> {
    T::try_from(value).map_err(|_| crate::status::unknown(name, value))
}

/// A string that is cut to fit, and always ends in a NUL.
pub(crate) fn fixed<const N: usize>(text: &str) -> [c_char; N] {
    let bytes = &text.as_bytes()[..text.len().min(N - 1)];
    std::array::from_fn(|at| bytes.get(at).map_or(0, |&byte| byte as c_char))
}

/// # Safety
/// Rule 1, for a string that ends in a NUL.
pub(crate) unsafe fn text<'a>(string: *const c_char, name: &'static str) -> Outcome<&'a str> {
    if string.is_null() {
        return Err(Problem::Null(name).record());
    }
    // SAFETY: it is not null, so it ends in a NUL (rule 1).
    let string = unsafe { CStr::from_ptr(string) }.to_str();
    string
        .map(str::trim)
        .map_err(|_| invalid(format_args!("`{name}` is not UTF-8")))
}

pub(crate) fn socket_address(text: &str) -> Outcome<SocketAddr> {
    text.parse().map_err(|_| {
        invalid(format_args!(
            "{text:?} is not an address and port, such as 239.1.1.1:5000"
        ))
    })
}

/// An empty array may be null.
#[inline(always)]
fn start_of<T>(
    start: *const T,
    count: usize,
    stride: usize,
    name: &'static str,
) -> Outcome<NonNull<T>> {
    #[cold]
    fn too_long(name: &str) -> mlx5d_status {
        invalid(format_args!(
            "the length of `{name}` is more than memory can hold"
        ))
    }
    match NonNull::new(start.cast_mut()) {
        _ if count
            .checked_mul(stride)
            .is_none_or(|bytes| bytes > isize::MAX as usize) =>
        {
            Err(too_long(name))
        }
        Some(start) => Ok(start),
        None if count == 0 => Ok(NonNull::dangling()),
        None => Err(Problem::Null(name).record()),
    }
}

/// # Safety
/// Rule 1, for `count` elements.
#[inline(always)]
pub(crate) unsafe fn slice<'a, T>(
    start: *const T,
    count: usize,
    name: &'static str,
) -> Outcome<&'a [T]> {
    let start = start_of(start, count, size_of::<T>(), name)?;
    // SAFETY: the array is as long as its count says (rule 1).
    Ok(unsafe { NonNull::slice_from_raw_parts(start, count).as_ref() })
}

/// # Safety
/// Rule 1, for `count` elements. They may be uninitialised, so the result is only written.
#[inline(always)]
pub(crate) unsafe fn slice_mut<'a, T>(
    start: *mut T,
    count: usize,
    name: &'static str,
) -> Outcome<&'a mut [T]> {
    let start = start_of(start, count, size_of::<T>(), name)?;
    // SAFETY: the array is as long as its count says (rule 1).
    Ok(unsafe { NonNull::slice_from_raw_parts(start, count).as_mut() })
}

/// Reads options whose first field is their size, from a program built with any version of the
/// header. Fields that it lacks are zero, and those that we lack must be. Null is all zeros.
///
/// # Safety
/// Rule 1. Any bytes are a valid `T`, which begins with a `usize`.
pub(crate) unsafe fn sized<T>(options: *const T) -> Outcome<T> {
    /// No struct will grow past this, so a greater size was never set.
    const LARGEST: usize = 4096;
    // SAFETY: any bytes are a `T`, and the caller's is as long as its first field says (rule 1).
    unsafe {
        let mut ours: T = std::mem::zeroed();
        if options.is_null() {
            return Ok(ours);
        }
        let size = options.cast::<usize>().read();
        if !(size_of::<usize>()..=LARGEST).contains(&size) {
            return Err(invalid(format_args!(
                "the options' `size` is {size}; set it to their sizeof"
            )));
        }
        let known = size.min(size_of::<T>());
        check_unset(slice(
            options.cast::<u8>().add(known),
            size - known,
            "options",
        )?)?;
        ptr::copy_nonoverlapping(options.cast::<u8>(), (&raw mut ours).cast(), known);
        Ok(ours)
    }
}

#[cold]
fn check_unset(newer_fields: &[u8]) -> Outcome {
    match newer_fields.iter().all(|&byte| byte == 0) {
        true => Ok(()),
        false => Err(invalid(
            "a field is set that this version of the library does not know; upgrade it",
        )),
    }
}

/// Writes one struct for a program built with any version of the header.
///
/// # Safety
/// Rule 1, for `size` bytes.
pub(crate) unsafe fn fill_in<T>(place: *mut T, size: usize, value: T) -> Outcome {
    // SAFETY: one element of `size` bytes is there (rule 1).
    unsafe { Array::new(place, 1, size, "the result") }?.write(0, value);
    Ok(())
}

/// The caller's array of structs, whose elements may be longer than ours.
///
/// None is shorter, since each struct is still of its first version. One that grows has to be
/// copied in part here, down to that first size.
pub(crate) struct Array<'a, T> {
    start: NonNull<T>,
    count: usize,
    stride: usize,
    _memory: PhantomData<&'a mut [T]>,
}

impl<T> Array<'_, T> {
    /// # Safety
    /// Rule 1, for `count` elements of `stride` bytes, which are initialised if they are to be read
    /// and writable if they are to be written.
    #[inline(always)]
    pub(crate) unsafe fn new(
        start: *const T,
        count: usize,
        stride: usize,
        name: &'static str,
    ) -> Outcome<Self> {
        #[cold]
        fn wrong_size(name: &str, stride: usize) -> mlx5d_status {
            invalid(format_args!(
                "`size` is {stride} for {name}; give the struct's sizeof"
            ))
        }
        if stride < size_of::<T>() || !stride.is_multiple_of(align_of::<T>()) {
            return Err(wrong_size(name, stride));
        }
        Ok(Self {
            start: start_of(start, count, stride, name)?,
            count,
            stride,
            _memory: PhantomData,
        })
    }

    #[inline(always)]
    fn place(&self, index: usize) -> NonNull<T> {
        assert!(index < self.count);
        // SAFETY: the element is within the array.
        unsafe { self.start.byte_add(index * self.stride) }
    }

    #[inline(always)]
    pub(crate) fn read(&self, index: usize) -> Outcome<&T> {
        let (place, newer) = (self.place(index), self.stride - size_of::<T>());
        // SAFETY: the element is initialised, and has `stride` bytes.
        unsafe {
            if newer != 0 {
                check_unset(slice(place.add(1).cast().as_ptr(), newer, "an element")?)?;
            }
            Ok(place.as_ref())
        }
    }

    /// Fields that we do not know become zero.
    #[inline(always)]
    pub(crate) fn write(&mut self, index: usize, value: T) {
        let (place, newer) = (self.place(index), self.stride - size_of::<T>());
        // SAFETY: the element is writable, and has `stride` bytes.
        unsafe {
            place.write(value);
            if newer != 0 {
                place.add(1).cast::<u8>().write_bytes(0, newer);
            }
        }
    }
}
