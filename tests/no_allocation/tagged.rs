//! The tag endpoint's data path neither allocates nor sends the kernel a command.

use mlx5_direct::Device;
use mlx5_direct::sim::{Fabric, Profile};
use mlx5_direct::tagged::{EXACT, TagError, TagOptions};

use crate::CALLS;

/// Does the card's work, which is on this thread but is not the endpoint's.
fn run_card(fabric: &Fabric) {
    let calls = CALLS.get();
    fabric.run_until_idle();
    CALLS.set(calls);
}

#[test]
fn sending_receiving_cancelling_and_probing_allocate_nothing() -> anyhow::Result<()> {
    const BURST: u64 = 40;
    for list_size in [7, 0] {
        let fabric = Fabric::stepped(1);
        let pd =
            Device::open_sim(&fabric.add_card(Profile::roce().tag_matching(true)))?.create_pd()?;
        let options = TagOptions::default().eager_limit(256).list_size(list_size);
        let options = options.credits(8).send_depth(4);
        let mut sender = pd.create_tag_endpoint(&options)?;
        let mut receiver = pd.create_tag_endpoint(&options)?;
        let (peer, back) = (sender.create_peer()?, receiver.create_peer()?);
        sender.connect(peer, &receiver.address(back)?)?;
        receiver.connect(back, &sender.address(peer)?)?;
        let mut pool = pd.create_pool(128, 4096)?;
        let mut take = |len| {
            pool.take()
                .and_then(|it| it.part(..len).ok())
                .expect("a buffer")
        };
        let (mut good, mut truncated, mut cancelled) = (0, 0, 0);

        let before = (CALLS.get(), fabric.command_count());
        assert!(before.0 > 0, "the allocator counts");
        for round in 0..60 {
            let tags = || (0..BURST).map(|step| (step, (round * BURST + step) << 8));
            for (step, tag) in tags() {
                sender.send(step, peer, tag, take([8, 200, 3000][step as usize % 3]))?;
            }
            if round % 3 != 0 {
                run_card(&fabric);
            }
            if round % 3 == 2 {
                assert!(receiver.probe(0, 0).is_some());
            }
            let unwanted = receiver.recv(BURST, 1, EXACT, take(4096))?;
            for (step, tag) in tags() {
                let capacity = if step % 10 == 9 { 100 } else { 4096 };
                receiver.recv(step, tag, !(step % 4 * 2), take(capacity))?;
            }
            assert!(receiver.cancel(unwanted));
            for _ in 0..4 * BURST {
                run_card(&fabric);
                while let Some(event) = receiver.poll().or_else(|| sender.poll()) {
                    match event.into_result() {
                        Ok(_) => good += 1,
                        Err(TagError::Truncated { .. }) => truncated += 1,
                        Err(TagError::Cancelled) => cancelled += 1,
                        Err(other) => return Err(other.into()),
                    }
                }
            }
        }
        assert_eq!((CALLS.get(), fabric.command_count()), before);

        assert_eq!((good, truncated, cancelled), (60 * 78, 60 * 2, 60));
        let counts = receiver.statistics();
        assert!(counts.software_matches > 0 && (counts.card_matches > 0) == (list_size > 0));
    }
    Ok(())
}
