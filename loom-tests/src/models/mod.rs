//! The models. Each is a function that loom runs once for each interleaving.

use crate::explore::{CardKind, Model};

const BOTH: &[CardKind] = &[CardKind::Software, CardKind::Silicon];
const SILICON: &[CardKind] = &[CardKind::Silicon];
/// Barriers do nothing here, so they cannot stand in for an ordering between two threads.
const SOFTWARE: &[CardKind] = &[CardKind::Software];

/// Lists a module's models: the function, its cards, its preemptions and the outcomes to reach.
macro_rules! list {
    ($($body:ident: $cards:ident, $preemptions:literal $(, $outcome:literal)*;)*) => {
        pub(super) const MODELS: &[super::Model] = &[$(super::Model {
            name: stringify!($body),
            cards: super::$cards,
            preemptions: $preemptions,
            outcomes: &[$($outcome),*],
            body: $body,
        }),*];
    };
}

mod completion;
mod frames;
mod pool;
mod send;
mod shared_send;
mod srq;
mod tags;
mod teardown;

/// Every model.
pub fn models() -> impl Iterator<Item = Model> {
    [
        pool::MODELS,
        send::MODELS,
        completion::MODELS,
        frames::MODELS,
        srq::MODELS,
        teardown::MODELS,
        tags::MODELS,
        shared_send::MODELS,
    ]
    .into_iter()
    .flatten()
    .copied()
}
