//! Running a model under loom, and what lasts for one of its executions.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::{fmt, mem, ptr};

use crate::shim;
pub(crate) use crate::shim::{Thread, spawn, until};

/// Which of the driver's two ways of ordering the card responds to. Each is enough by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CardKind {
    /// A device: it obeys the barriers, and knows nothing of Rust's release and acquire.
    Silicon,
    /// A thread, like the embedded card: it obeys release and acquire, and not the barriers.
    Software,
}

impl fmt::Display for CardKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Silicon => "silicon",
            Self::Software => "software",
        })
    }
}

/// A scenario whose every interleaving has to pass.
#[derive(Clone, Copy)]
pub struct Model {
    /// The name of its function.
    pub name: &'static str,
    /// The cards that it runs against.
    pub cards: &'static [CardKind],
    /// How often loom may switch away from a thread that could go on.
    pub(crate) preemptions: usize,
    /// What some execution has to report through [`reached`], or the race was never run.
    pub(crate) outcomes: &'static [&'static str],
    pub(crate) body: fn(),
}

// Loom runs all of a model's threads on the one that called it.
thread_local! {
    static CARD: Cell<CardKind> = const { Cell::new(CardKind::Software) };
    static EXECUTIONS: Cell<u64> = const { Cell::new(0) };
    static KEPT: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) };
    static REACHED: RefCell<BTreeSet<&'static str>> = const { RefCell::new(BTreeSet::new()) };
}

impl Model {
    /// Panics if any execution fails. `LOOM_MAX_PREEMPTIONS` replaces the model's own bound.
    pub fn check(self, card: CardKind) {
        /// What a failed execution leaves cannot be dropped outside loom.
        struct LeakLeftovers;
        impl Drop for LeakLeftovers {
            fn drop(&mut self) {
                mem::forget(KEPT.take());
                shim::forget_memory();
            }
        }

        let _leak = LeakLeftovers;
        let mut loom = loom::model::Builder::new();
        let bound = *loom.preemption_bound.get_or_insert(self.preemptions);
        loom.max_branches = 2000;
        CARD.set(card);
        REACHED.take();
        EXECUTIONS.set(0);
        loom.check(move || {
            shim::with_waker(self.body);
            EXECUTIONS.set(EXECUTIONS.get() + 1);
            shim::assert_doorbells_have_left();
            while let Some(last) = KEPT.with_borrow_mut(Vec::pop) {
                drop(last);
            }
            shim::forget_memory();
        });
        eprint!("{} executions, ", EXECUTIONS.get());
        let reached = REACHED.take();
        for outcome in self.outcomes.iter().filter(|_| bound >= self.preemptions) {
            assert!(reached.contains(outcome), "no execution gave `{outcome}`");
        }
    }
}

pub(crate) fn card_kind() -> CardKind {
    CARD.get()
}

pub(crate) fn reached(outcome: &'static str) {
    REACHED.with_borrow_mut(|reached| reached.insert(outcome));
}

/// Keeps `value` in one place until the execution ends. The last to be kept is dropped first.
pub(crate) fn keep<T: 'static>(value: T) -> &'static T {
    KEPT.with_borrow_mut(|kept| {
        kept.push(Box::new(value));
        let value: &T = kept[kept.len() - 1].downcast_ref().expect("its own type");
        // SAFETY: a model joins its threads, and nothing of one execution reaches the next.
        unsafe { &*ptr::from_ref(value) }
    })
}
