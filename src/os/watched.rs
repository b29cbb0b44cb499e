//! A descriptor that waits sleep on, and what they remember about it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A non-blocking descriptor that is read only after a sleep has found it readable.
///
/// Its [`AsFd`] is for users. The library's own code goes through [`get`](Self::get).
#[derive(Debug)]
pub(crate) struct Watched<F> {
    // First, so that it leaves its runtime while the descriptor is still open.
    state: State,
    file: F,
}

#[derive(Debug, Default)]
struct State {
    /// Set by a sleep, and cleared by whoever empties the descriptor.
    may_be_readable: AtomicBool,
    #[cfg(feature = "tokio")]
    runtime: runtime::Slot,
}

/// A borrowed [`Watched`] of any kind of file.
#[derive(Clone, Copy)]
pub(crate) struct Watch<'a> {
    pub(crate) fd: BorrowedFd<'a>,
    state: &'a State,
}

impl<F: AsFd> Watched<F> {
    pub(crate) fn new(file: F) -> Self {
        Self {
            state: State::default(),
            file,
        }
    }

    pub(crate) fn get(&self) -> &F {
        &self.file
    }

    pub(crate) fn watch(&self) -> Watch<'_> {
        Watch {
            fd: self.file.as_fd(),
            state: &self.state,
        }
    }

    /// Whether a sleep has found it readable since it was last emptied.
    pub(crate) fn may_be_readable(&self) -> bool {
        self.state.may_be_readable.load(Relaxed)
    }

    /// Call it only when nothing is left to read: tokio reports each arrival once.
    pub(crate) fn mark_empty(&self) {
        self.state.may_be_readable.store(false, Relaxed);
    }
}

impl Watch<'_> {
    pub(crate) fn mark_readable(self) {
        self.state.may_be_readable.store(true, Relaxed);
    }
}

impl<F: AsFd> AsFd for Watched<F> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        #[cfg(feature = "tokio")]
        self.state.runtime.yield_to_user();
        self.file.as_fd()
    }
}

#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
mod runtime {
    use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
    use std::sync::Mutex;
    use std::task::{Context, Poll, ready};
    use std::{io, mem};

    use tokio::io::Interest;
    use tokio::io::unix::AsyncFd;
    use tokio::runtime::Id;

    use super::Watch;
    use crate::os::{fork, lock};

    /// The descriptor's place in the runtime that last awaited it. It is kept between sleeps.
    #[derive(Debug, Default)]
    pub(super) struct Slot(Mutex<Inner>);

    #[derive(Debug, Default)]
    struct Inner {
        registration: Option<Registration>,
        /// A runtime takes each descriptor once, and the user may want to register this one.
        user_has_it: bool,
    }

    #[derive(Debug)]
    struct Registration {
        // Before `_copy`, which it may name.
        fd: Option<AsyncFd<RawFd>>,
        _copy: Option<OwnedFd>,
        runtime: Id,
        origin: fork::Origin,
    }

    impl Registration {
        fn new(fd: BorrowedFd<'_>, user_has_it: bool, runtime: Id) -> io::Result<Self> {
            // At the descriptor limit the original still serves, unless the user has registered it.
            let copy = user_has_it.then(|| fd.try_clone_to_owned().ok()).flatten();
            let raw = copy.as_ref().map_or(fd.as_raw_fd(), AsRawFd::as_raw_fd);
            // SAFETY: `raw` is the copy or the `Watched`'s file, and each is closed after this field.
            let fd = unsafe { AsyncFd::register_with_interest(raw, Interest::READABLE) }?;
            Ok(Self {
                fd: Some(fd),
                _copy: copy,
                runtime,
                origin: fork::Origin::here(),
            })
        }
    }

    impl Drop for Registration {
        fn drop(&mut self) {
            // A forked child shares the runtime's epoll set, and would take the parent's entry out.
            if !self.origin.is_here() {
                mem::forget(self.fd.take());
            }
        }
    }

    impl Slot {
        pub(super) fn yield_to_user(&self) {
            let inner = &mut *lock(&self.0);
            if !mem::replace(&mut inner.user_has_it, true) {
                inner.registration = None;
            }
        }
    }

    impl Watch<'_> {
        /// Ready once for each time that something arrives. It marks the descriptor readable.
        pub(crate) fn poll_readable(
            self,
            runtime: Id,
            task: &mut Context<'_>,
        ) -> Poll<io::Result<()>> {
            let inner = &mut *lock(&self.state.runtime.0);
            inner.registration.take_if(|it| it.runtime != runtime);
            let registration = match &inner.registration {
                Some(registration) => registration,
                None => (inner.registration).insert(Registration::new(
                    self.fd,
                    inner.user_has_it,
                    runtime,
                )?),
            };
            if let Some(fd) = &registration.fd {
                ready!(fd.poll_read_ready(task))?.clear_ready();
            }
            self.mark_readable();
            Poll::Ready(Ok(()))
        }
    }
}
