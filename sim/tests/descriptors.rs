//! A fabric leaves no descriptor and no thread behind. This is a process of its own, so that it can count them.

use std::time::{Duration, Instant};

use mlx5_sim::embedded::{open_rdma_cm, open_uverbs};
use mlx5_sim::{Fabric, Profile};

fn descriptors_and_threads() -> [usize; 2] {
    ["/proc/self/fd", "/proc/self/task"].map(|path| std::fs::read_dir(path).unwrap().count())
}

#[test]
fn a_fabric_ends_with_its_last_handle() {
    let before = descriptors_and_threads();
    let card = Fabric::new().add_card(Profile::roce());
    let files = (
        open_uverbs(&card).unwrap(),
        open_rdma_cm(card.fabric()).unwrap(),
    );
    drop(card);
    assert_eq!(descriptors_and_threads(), [before[0] + 3, before[1] + 1]);
    drop(files);
    let deadline = Instant::now() + Duration::from_secs(60);
    while descriptors_and_threads() != before {
        assert!(
            Instant::now() < deadline,
            "{:?} are left of {before:?}",
            descriptors_and_threads()
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}
