//! A model's threads, and waiting for an atomic to change in a way that orders nothing.
//!
//! Loom would explore two spinning threads without end, and its locks and wake-ups would hide a
//! missing barrier. So a waiter parks, and is woken by a thread that has seen nothing itself.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use loom::thread::{self, JoinHandle, ThreadId};

/// A value that a thread has loaded, and the place where that atomic's newest value is.
struct Sighting {
    thread: ThreadId,
    seen: u64,
    newest: Rc<Cell<u64>>,
}

struct Waiter {
    thread: thread::Thread,
    can_go_on: Box<dyn Fn() -> bool>,
}

thread_local! {
    static SIGHTINGS: RefCell<Vec<Sighting>> = const { RefCell::new(Vec::new()) };
    static WAITERS: RefCell<Vec<Waiter>> = const { RefCell::new(Vec::new()) };
    /// The threads that have not ended.
    static LIVE: Cell<usize> = const { Cell::new(0) };
}

pub(super) fn forget() {
    SIGHTINGS.with_borrow_mut(Vec::clear);
    WAITERS.with_borrow_mut(Vec::clear);
    LIVE.set(0);
}

pub(super) fn note_load(seen: u64, newest: &Rc<Cell<u64>>) {
    let sighting = Sighting {
        thread: thread::current().id(),
        seen,
        newest: Rc::clone(newest),
    };
    SIGHTINGS.with_borrow_mut(|all| all.push(sighting));
}

fn has_news(thread: ThreadId) -> bool {
    let is_news = |it: &Sighting| it.thread == thread && it.seen != it.newest.get();
    SIGHTINGS.with_borrow(|all| all.iter().any(is_news))
}

fn park_until(can_go_on: impl Fn() -> bool + 'static) {
    let waiter = Waiter {
        thread: thread::current(),
        can_go_on: Box::new(can_go_on),
    };
    WAITERS.with_borrow_mut(|all| all.push(waiter));
    thread::park();
}

/// Tries until `attempt` gives something, each time that an atomic which it loaded has changed.
pub(crate) fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let me = thread::current().id();
    loop {
        SIGHTINGS.with_borrow_mut(|all| all.retain(|it| it.thread != me));
        if let Some(value) = attempt() {
            return value;
        }
        if has_news(me) {
            // To fail on a stale value is to try later, which other executions do. This one only
            // runs to its end, and the yield has loom stop offering that value.
            loom::skip_branch();
            thread::yield_now();
        } else {
            park_until(move || has_news(me));
        }
    }
}

#[must_use = "a model joins its threads"]
pub(crate) struct Thread<T> {
    handle: JoinHandle<T>,
    has_ended: Rc<Cell<bool>>,
}

pub(crate) fn spawn<T: 'static>(body: impl FnOnce() -> T + 'static) -> Thread<T> {
    let has_ended = Rc::new(Cell::new(false));
    let flag = Rc::clone(&has_ended);
    LIVE.set(LIVE.get() + 1);
    let handle = thread::spawn(move || {
        let result = body();
        flag.set(true);
        LIVE.set(LIVE.get() - 1);
        result
    });
    Thread { handle, has_ended }
}

impl<T> Thread<T> {
    pub(crate) fn join(self) -> T {
        if !self.has_ended.get() {
            park_until(move || self.has_ended.get());
        }
        self.handle.join().expect("loom stops at the first panic")
    }
}

/// Runs `body` on a new thread, while this one wakes the waiters whenever all threads wait.
pub(crate) fn with_waker(body: fn()) {
    let first = spawn(body);
    loop {
        thread::yield_now();
        if LIVE.get() == 0 {
            return first.join();
        }
        let all_wait = WAITERS.with_borrow(Vec::len) == LIVE.get();
        if !all_wait {
            // Nothing is gained by exploring where else this thread could run.
            loom::skip_branch();
        }
        let woken: Vec<_> =
            WAITERS.with_borrow_mut(|all| all.extract_if(.., |it| (it.can_go_on)()).collect());
        assert!(
            !all_wait || !woken.is_empty(),
            "every thread waits for ever"
        );
        woken.iter().for_each(|waiter| waiter.thread.unpark());
    }
}
