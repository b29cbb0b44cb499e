//! The end of the send ring, the wrap of its counters, and its doorbells.

use std::thread;

use mlx5_direct::{
    Access, BufferList, Device, DeviceOptions, Inline, QpOptions, QpType, Request, SrqOptions,
};

use super::{datagram_end, on_stepped_card, ready_ids, settle};
use crate::harness::{
    ALL_ACCESS, End, Outcome, connect, device_options, expect, filled, named_device, on_any_card,
    pattern,
};

/// A sender whose ring is known to have `blocks`, and which counts the blocks that it has used.
struct Tracked {
    end: End,
    blocks: usize,
    used: usize,
}

impl Tracked {
    /// Has the next WQE start at `block`, and counts its `units`.
    fn next_at(&mut self, block: usize, units: usize) -> Outcome {
        let gap = (block + self.blocks - self.used % self.blocks) % self.blocks;
        for _ in 0..gap {
            self.end.qp.sender().post(Request::nop(0))?;
            expect(&mut self.end.cq, 0).status()?;
        }
        self.used += gap + units.div_ceil(4);
        Ok(())
    }
}

/// One request deep, so the longest WQE is as long as the ring.
fn shortest_ring(qp_type: QpType) -> QpOptions {
    QpOptions::new(qp_type)
        .send_depth(1)
        .max_inline(188)
        .access(ALL_ACCESS)
}

#[test]
fn inline_data_ends_before_at_and_after_the_end_of_the_ring() -> Outcome {
    on_any_card(|rig| {
        let (end, mut b) = rig.pair_with(&shortest_ring(QpType::Rc))?;
        let mut a = Tracked {
            end,
            blocks: 4,
            used: 0,
        };
        for block in 1..4 {
            let to_end = (4 - block) * 64 - 20;
            for len in [to_end - 1, to_end, to_end + 1] {
                a.next_at(block, (20 + len).div_ceil(16))?;
                let message = pattern(len as u64, len);
                b.post_receive(1);
                a.end.qp.sender().send_inline(2, &message)?;
                assert_eq!(expect(&mut b.cq, 1).data(), message);
                expect(&mut a.end.cq, 2).status()?;
            }
        }
        Ok(())
    })
}

/// What lies behind the ring: the record's unused receive count, and padding.
#[allow(unsafe_code)]
fn behind_the_ring(host: &crate::harness::Host, end: &End) -> Vec<u8> {
    let qps = host.card().qps();
    let memory = qps.iter().find(|it| it.number == end.qp.number().get());
    let ring = memory.and_then(|it| it.send_ring).expect("a send ring");
    assert_eq!(
        (ring.entries, memory.and_then(|it| it.record)),
        (4, Some(ring.address + ring.size()))
    );
    // SAFETY: the record and its padding are mapped while the QP lives, and only this thread writes them.
    let bytes = unsafe {
        std::ptr::with_exposed_provenance::<[u8; 128]>(ring.address + ring.size()).read()
    };
    [&bytes[..4], &bytes[8..]].concat()
}

#[test]
fn every_kind_of_wqe_runs_from_every_block_and_stays_inside_the_ring() -> Outcome {
    on_any_card(|rig| {
        let (end, mut b) = rig.pair_with(&shortest_ring(QpType::Rc))?;
        let mut a = Tracked {
            end,
            blocks: 4,
            used: 0,
        };
        let end = datagram_end(&rig.a, shortest_ring(QpType::Ud))?;
        let mut ud = Tracked {
            end,
            blocks: 4,
            used: 0,
        };
        let mut ud_peer = datagram_end(&rig.b, QpOptions::new(QpType::Ud))?;
        let recipient = ud.end.qp.recipient(&ud_peer.qp.endpoint()?)?;
        let region = rig.b.pd.create_region(180, ALL_ACCESS)?;
        for block in 0..4 {
            let message = pattern(block as u64, 180);
            let list = |end: &mut End, bytes: &[u8]| {
                let mut list = BufferList::with_capacity(12);
                bytes
                    .chunks(15)
                    .try_for_each(|piece| list.push(filled(&mut end.pool, piece)))
                    .map(|()| list)
            };
            a.next_at(block, 2 + 12)?;
            a.end
                .qp
                .sender()
                .write_inline(1, &message, region.remote())?;
            expect(&mut a.end.cq, 1).status()?;

            a.next_at(block, 2 + 12)?;
            let target = list(&mut a.end, &[0; 180])?;
            a.end.qp.sender().read(2, target, region.remote())?;
            let Some(mlx5_direct::Held::List(fetched)) = expect(&mut a.end.cq, 2).into_memory()
            else {
                panic!("a list")
            };

            a.next_at(block, 1 + 12)?;
            b.post_receive(0);
            a.end.qp.sender().send(3, fetched)?;
            assert_eq!(expect(&mut b.cq, 0).data(), message);
            expect(&mut a.end.cq, 3).status()?;

            a.next_at(block, 4)?;
            let result = filled(&mut a.end.pool, &[0; 8]);
            a.end
                .qp
                .sender()
                .post(Request::fetch_add(4, result, region.remote(), 0))?;
            assert_eq!(
                expect(&mut a.end.cq, 4).into_buffer().as_deref(),
                Some(&message[..8])
            );

            for inline in [true, false] {
                ud.next_at(block, 4 + 12)?;
                ud_peer.post_receive(0);
                let source = list(&mut ud.end, &message)?;
                if inline {
                    ud.end
                        .qp
                        .sender()
                        .post(Request::send(5, Inline(&message)).to(&recipient))?;
                } else {
                    ud.end
                        .qp
                        .sender()
                        .post(Request::send(5, source).to(&recipient))?;
                }
                assert_eq!(
                    expect(&mut ud_peer.cq, 0).datagram().map(|it| it.payload()),
                    Some(&*message)
                );
                expect(&mut ud.end.cq, 5).status()?;
            }
        }
        if named_device().is_none() {
            assert_eq!(
                [&a.end, &ud.end].map(|end| behind_the_ring(&rig.a, end)),
                [[0; 124]; 2]
            );
        }
        Ok(())
    })
}

#[test]
fn long_wqes_cross_the_16_bit_wrap_and_leave_all_the_room() -> Outcome {
    const DEPTH: u64 = 64;
    // With the control and remote segments, each of these takes 15 blocks.
    const LEN: usize = 15 * 64 - 36;
    on_any_card(|rig| {
        let options = QpOptions::default()
            .send_depth(DEPTH as u32)
            .max_inline(LEN as u32);
        let (mut a, _b) = rig.pair_with(&options.access(ALL_ACCESS))?;
        let region = rig
            .b
            .pd
            .create_region(LEN * DEPTH as usize, Access::REMOTE_WRITE)?;
        let mut landed = vec![0; region.len()];
        for round in 0..=0x1_0000 / (15 * DEPTH) + 1 {
            let bytes = [round as u8; LEN];
            let mut batch = a.qp.sender().batch();
            for id in 0..DEPTH {
                batch.write_inline(id, &bytes, region.remote().slice(id as usize * LEN..)?)?;
            }
            batch.ring();
            (0..DEPTH).try_for_each(|id| expect(&mut a.cq, id).status())?;
            assert_eq!(a.qp.sender().room(), DEPTH as u32);
            region.read_at(0, &mut landed)?;
            assert!(landed == bytes.repeat(DEPTH as usize), "round {round}");
        }
        Ok(())
    })
}

#[test]
fn receive_queues_private_and_shared_cross_the_16_bit_wrap() -> Outcome {
    const ROUND: u64 = 1000;
    on_any_card(|rig| {
        let options = QpOptions::default()
            .send_depth(ROUND as u32)
            .receive_depth(ROUND as u32);
        let mut srq = rig.b.pd.create_srq(&SrqOptions::new(ROUND as u32))?;
        let (mut a, mut b) = (rig.a.end(&options)?, rig.b.end(&options.clone().srq(&srq))?);
        connect(&a.qp, &b.qp)?;
        let mut pools = [
            rig.a.pd.create_pool(ROUND as usize, 8)?,
            rig.b.pd.create_pool(ROUND as usize, 8)?,
        ];
        for first in (0..0x1_0000 + ROUND).step_by(ROUND as usize) {
            let ids = first..first + ROUND;
            for id in ids.clone() {
                a.qp.receiver()
                    .recv(id, pools[0].take().expect("a free buffer"))?;
                srq.recv(id, pools[1].take().expect("a free buffer"))?;
            }
            let exchange = |from: &mut End, to: &mut End| -> Outcome {
                let mut batch = from.qp.sender().batch();
                ids.clone()
                    .try_for_each(|id| batch.send_inline(id, &id.to_le_bytes()))?;
                batch.ring();
                ids.clone()
                    .for_each(|id| assert_eq!(expect(&mut to.cq, id).data(), id.to_le_bytes()));
                Ok(ids
                    .clone()
                    .try_for_each(|id| expect(&mut from.cq, id).status())?)
            };
            exchange(&mut a, &mut b)?;
            exchange(&mut b, &mut a)?;
        }
        Ok(())
    })
}

#[test]
fn a_new_qp_inherits_no_count_from_the_one_before() -> Outcome {
    on_stepped_card(|rig| {
        let mut b = rig.b.end(&QpOptions::default())?;
        for round in 0..4 {
            let mut a = rig.a.end(&QpOptions::default())?;
            connect(&a.qp, &b.qp)?;
            (0..3).for_each(|id| b.post_receive(id));
            b.qp.sender().send_inline(9, b"the new QP has no receive")?;
            settle(rig);
            assert_eq!(
                (ready_ids(&mut a.cq), ready_ids(&mut b.cq)),
                (vec![], vec![]),
                "round {round}"
            );
            a.post_receive(5);
            (0..3).try_for_each(|id| a.qp.sender().send_inline(id, b"old"))?;
            settle(rig);
            assert_eq!(
                (ready_ids(&mut a.cq).len(), ready_ids(&mut b.cq).len()),
                (4, 4)
            );
            b.qp.reset()?;
            b.qp.initialise()?;
        }
        Ok(())
    })
}

#[test]
fn threads_with_more_qps_than_blueflame_registers_never_share_one() -> Outcome {
    on_any_card(|rig| {
        let options: DeviceOptions = device_options().blueflame_registers(3);
        let device = match named_device() {
            Some(name) => Device::open_with(&name, &options)?,
            None => Device::open_sim_with(rig.a.card(), &options)?,
        };
        let pd = device.create_pd()?;
        let link = || -> anyhow::Result<_> {
            let cq = device.create_cq(256)?;
            let (qp, peer) = (
                pd.create_qp(&QpOptions::default(), &cq, &cq)?,
                rig.b.end(&QpOptions::default())?,
            );
            connect(&qp, &peer.qp)?;
            Ok((qp, cq, peer))
        };
        let mut links = (0..6).map(|_| link()).collect::<Result<Vec<_>, _>>()?;
        let owners = links
            .iter()
            .filter(|(qp, ..)| qp.options().blueflame)
            .count();
        let offered = device.capabilities().blueflame_bytes != 0;
        assert_eq!(owners, if offered { 3 } else { 0 });
        thread::scope(|scope| {
            for (seed, (qp, cq, peer)) in (0..).zip(&mut links) {
                scope.spawn(move || {
                    // Two blocks each, so that interleaved bursts would show.
                    let message = |id| pattern(seed << 8 | id, 90);
                    for id in 0..30 {
                        peer.post_receive(id);
                        qp.sender().send_inline(id, &message(id)).expect("room");
                    }
                    for id in 0..30 {
                        assert_eq!(expect(&mut peer.cq, id).data(), message(id));
                        assert!(expect(cq, id).is_ok());
                    }
                });
            }
        });
        links.swap_remove(0);
        assert_eq!(
            link()?.0.options().blueflame,
            offered,
            "a register comes back with its QP"
        );
        Ok(())
    })
}
