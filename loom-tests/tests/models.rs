//! Runs each model once for each card that it applies to.

use libtest_mimic::{Arguments, Trial};

fn main() {
    let trials = loom_tests::models().flat_map(|model| {
        model.cards.iter().map(move |&card| {
            Trial::test(format!("{}::{card}", model.name), move || {
                model.check(card);
                Ok(())
            })
        })
    });
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}
