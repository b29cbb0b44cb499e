//! Garbage for the parsers: it gives an error, never a panic or an access out of bounds.
//!
//! The private parsers, of rdma_cm events and endpoints, have such tests beside their code.

mod cqes;
mod headers;

use proptest::test_runner::{Config, RngSeed};

/// A fixed seed, unless `PROPTEST_RNG_SEED` gives another. `PROPTEST_CASES` sets the count.
fn seeded() -> Config {
    let mut config = Config::default();
    if config.rng_seed == RngSeed::Random {
        config.rng_seed = RngSeed::Fixed(1);
    }
    config.failure_persistence = None;
    config
}
