//! Return codes, their text, and the guard that keeps panics out of C.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};

use mlx5_direct::tagged::{TagError, TagRefusal};
use mlx5_direct::{Error, Refusal};

use self::mlx5d_status::*;

/// What a call returns. After any but `MLX5D_OK`, `mlx5d_last_error` says what to do. Later
/// versions may add codes.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum mlx5d_status {
    MLX5D_OK = 0,
    /// A null handle, an unknown constant, a length past its buffer, or another bad argument.
    MLX5D_INVALID = 1,
    /// The queue has no room. Poll, and post again.
    MLX5D_FULL = 2,
    /// The pool has too few free buffers.
    MLX5D_EMPTY = 3,
    /// The queue did not take the request, for another reason than room.
    MLX5D_REFUSED = 4,
    /// A request, a queue pair or a completion queue has failed.
    MLX5D_FAILED = 5,
    MLX5D_TIMED_OUT = 6,
    MLX5D_DISCONNECTED = 7,
    /// Nobody listens there, or the listener refused.
    MLX5D_REJECTED = 8,
    MLX5D_UNREACHABLE = 9,
    MLX5D_NO_DEVICE = 10,
    MLX5D_DEVICE_REMOVED = 11,
    MLX5D_UNSUPPORTED = 12,
    /// Memory, locked memory or a limit of the card has run out.
    MLX5D_NO_RESOURCES = 13,
    /// The queue pair is not in the state that the call needs.
    MLX5D_WRONG_STATE = 14,
    /// Any other failure, such as the kernel's. See `mlx5d_last_errno`.
    MLX5D_SYSTEM = 15,
    /// The library panicked. Close the handles that the call was given.
    MLX5D_PANIC = 16,
    /// A tagged receive was cancelled.
    MLX5D_CANCELLED = 17,
}

/// A call's outcome. Making its error records the problem for `mlx5d_last_error`.
pub(crate) type Outcome<T = ()> = Result<T, mlx5d_status>;

/// Kept unformatted, so that a full queue costs no allocation.
pub(crate) enum Problem {
    Library(Error),
    Tag(TagError),
    TagRefused(TagRefusal),
    Null(&'static str),
    EmptyPool,
    Invalid(String),
    Panic(String),
}

thread_local! {
    static LAST: RefCell<Option<Problem>> = const { RefCell::new(None) };
    static TEXT: RefCell<CString> = RefCell::default();
}

impl Problem {
    fn status(&self) -> mlx5d_status {
        match self {
            Self::Library(error) => status_of(error),
            Self::Tag(TagError::Cancelled) => MLX5D_CANCELLED,
            Self::Tag(_) => MLX5D_FAILED,
            Self::TagRefused(TagRefusal::Full { .. }) => MLX5D_FULL,
            Self::TagRefused(_) => MLX5D_REFUSED,
            Self::Null(_) | Self::Invalid(_) => MLX5D_INVALID,
            Self::EmptyPool => MLX5D_EMPTY,
            Self::Panic(_) => MLX5D_PANIC,
        }
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn record(self) -> mlx5d_status {
        let status = self.status();
        // C++ may call from a destructor that runs after this thread's own. It still gets the code.
        let _ = LAST.try_with(|last| last.replace(Some(self)));
        status
    }
}

fn status_of(error: &Error) -> mlx5d_status {
    match error {
        Error::InvalidArgument { .. } | Error::Refused(Refusal::OutOfBounds(_)) => MLX5D_INVALID,
        Error::Refused(Refusal::Full) => MLX5D_FULL,
        Error::Refused(_) => MLX5D_REFUSED,
        Error::Failed(_)
        | Error::QpFailed { .. }
        | Error::CqFailed(_)
        | Error::Undelivered { .. } => MLX5D_FAILED,
        Error::TimedOut { .. } => MLX5D_TIMED_OUT,
        Error::Disconnected { .. } => MLX5D_DISCONNECTED,
        Error::NoListener { .. } | Error::Rejected { .. } => MLX5D_REJECTED,
        Error::Unreachable { .. } => MLX5D_UNREACHABLE,
        Error::NoDevice(_) | Error::NoRdmaDevice { .. } => MLX5D_NO_DEVICE,
        Error::DeviceRemoved { .. } => MLX5D_DEVICE_REMOVED,
        Error::Unsupported { .. } => MLX5D_UNSUPPORTED,
        Error::OverLimit { .. } | Error::Memlock { .. } | Error::NoMemory { .. } => {
            MLX5D_NO_RESOURCES
        }
        Error::WrongState { .. } => MLX5D_WRONG_STATE,
        _ => MLX5D_SYSTEM,
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library(error) => error.fmt(f),
            Self::Tag(error) => error.fmt(f),
            Self::TagRefused(refusal) => refusal.fmt(f),
            Self::Null(name) => write!(f, "`{name}` is NULL"),
            Self::EmptyPool => {
                f.write_str("the pool has too few free buffers; give some back, or make it larger")
            }
            Self::Invalid(text) => f.write_str(text),
            Self::Panic(text) => write!(f, "the library panicked: {text}"),
        }
    }
}

impl<E: Into<Error>> From<E> for mlx5d_status {
    #[cold]
    #[inline(never)]
    fn from(error: E) -> Self {
        Problem::Library(error.into()).record()
    }
}

#[cold]
pub(crate) fn invalid(reason: impl fmt::Display) -> mlx5d_status {
    Problem::Invalid(reason.to_string()).record()
}

#[cold]
pub(crate) fn unknown(what: &str, value: u32) -> mlx5d_status {
    invalid(format_args!("{value} is not a valid value for `{what}`"))
}

/// Runs the body of a call. It costs nothing until something panics.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Outcome) -> mlx5d_status {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => MLX5D_OK,
        Ok(Err(status)) => status,
        Err(panic) => panicked(panic),
    }
}

#[cold]
fn panicked(panic: Box<dyn std::any::Any + Send>) -> mlx5d_status {
    let text = (panic.downcast_ref::<String>().map(String::as_str))
        .or(panic.downcast_ref::<&str>().copied());
    Problem::Panic(text.unwrap_or_default().into()).record()
}

/// The text of this thread's last failure, which is that of the Rust error. It is empty if there
/// has been none, and never NULL.
///
/// Memory: the library's, until this thread calls this again or ends.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_last_error() -> *const c_char {
    let text = LAST.try_with(|last| last.borrow().as_ref().map(Problem::to_string));
    let text = text.ok().flatten().unwrap_or_default().replace('\0', "\\0");
    let kept = TEXT.try_with(|kept| {
        kept.replace(CString::new(text).unwrap_or_default());
        kept.borrow().as_ptr()
    });
    kept.unwrap_or(c"".as_ptr())
}

/// The kernel's error number in this thread's last failure, or 0 if it had none.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_last_errno() -> i32 {
    let errno = LAST.try_with(|last| match &*last.borrow() {
        Some(Problem::Library(error)) => error.errno(),
        _ => None,
    });
    errno.ok().flatten().unwrap_or(0)
}
