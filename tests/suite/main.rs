//! The integration suite. The same tests run on the embedded card, in the VM and on a real card.
//!
//! | Variable | Meaning |
//! |---|---|
//! | `MLX5_TEST_DEVICE` | The card to test. Unset, each test runs on both link types of the embedded card. |
//! | `MLX5_TEST_PEER_DEVICE` | A second card on the same link. Unset, both ends share the first. |
//! | `MLX5_TEST_TRANSPORT` | `ioctl` (the default) or `write`. |
//! | `MLX5_TEST_MESSAGES` | How many messages the threaded stress test sends. |

mod cm;
mod commands;
mod ethernet;
mod formats;
mod harness;
mod hosts;
mod libibverbs_peer;
mod rc;
mod rehearsal;
mod rings;
mod shared_sender;
mod tag_list;
mod tagged;
mod threads;
mod verbs;
