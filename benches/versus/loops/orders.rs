//! A trader's hot path, one order at a time. peer/orders.c is libmlx5's side.
//!
//! An order is a 128-byte frame whose last eight bytes are patched, and whose checksums the card
//! makes. Polling its completion is off the hot path, so neither side counts it.
//!
//! `tick_to_order` ends when the post returns, where each side stops the meter. `tick_and_repost`
//! is the same program, counted on until the tick's buffer is back with the card.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use etherparse::PacketBuilder;
use mlx5_direct::ethernet::{Armed, Feed, FeedOptions};
use mlx5_direct::{CompletionQueue, Inline, QpOptions, QpType, Request, Sender, sim};

use super::Loop;
use super::Set::Other;
use super::program::{ROOM, Setup, first_word};
use crate::card::{Cqe, ending, number, store};
use crate::meter;
use crate::ours::null_card_on;
use crate::peer::Peer;
use crate::probe::Probe;
use crate::stand_in::{StandIn, Transport};
use crate::workload::Link;

// As in orders.c.
const ORDER: usize = 128;
const GROUPS: u32 = 200;
const FIRST_GROUP: u32 = 0xe9fc_0001;
const PORT: u16 = 30_001;
const TICK: usize = 32;

/// The feed's QP, and the orders'.
const SETUP: Setup = Setup {
    own_cqs: true,
    max_inline: ORDER as u32,
    ..Setup::receiving(256).on(Transport::RawPacket).qps(2)
};
const ORDERS_IN_A_ROUND: u64 = 64;

#[derive(Clone, Copy, PartialEq)]
enum Path {
    Order,
    TickToOrder,
    TickAndRepost,
}

pub const ROWS: &[Loop] = &[
    Loop::new("order_fire", Other)
        .ours(|probe| ours(probe, Path::Order, fire))
        .libmlx5(|probe, peer| theirs(probe, peer, Path::Order, "order_fire")),
    Loop::new("tick_to_order", Other)
        .ours(|probe| ours(probe, Path::TickToOrder, answer::<true>))
        .libmlx5(|probe, peer| theirs(probe, peer, Path::TickToOrder, "tick_to_order")),
    Loop::new("tick_and_repost", Other)
        .ours(|probe| ours(probe, Path::TickAndRepost, answer::<false>))
        .libmlx5(|probe, peer| theirs(probe, peer, Path::TickAndRepost, "tick_and_repost")),
];

struct Trader {
    feed: Feed,
    sender: Sender,
    order: Armed,
    sent: CompletionQueue,
    /// What the last order was patched with.
    price: u64,
    /// The card's stamp on the last tick.
    stamp: u64,
}

#[inline(never)]
fn fire(it: &mut Trader) -> u64 {
    it.price += 1;
    it.order.patch(ORDER - 8, &it.price.to_le_bytes());
    it.sender.fire(&it.order).expect(ROOM);
    0
}

#[inline(never)]
fn answer<const STOPS: bool>(it: &mut Trader) -> u64 {
    it.feed.poll(1, |tick| {
        let price = first_word(tick.payload()) + tick.tag();
        it.order.patch(ORDER - 8, &price.to_le_bytes());
        it.sender.fire(&it.order).expect(ROOM);
        if STOPS {
            meter::stop();
        }
        it.stamp = tick.timestamp().ticks();
    });
    it.stamp
}

fn group(index: u32) -> SocketAddr {
    (Ipv4Addr::from_bits(FIRST_GROUP + index), PORT).into()
}

/// A feed of that many groups, whose tags are their indices.
fn subscribed(card: &sim::Card, device: &mlx5_direct::Device) -> Result<Feed> {
    let mut feed = Feed::new(&FeedOptions::default().depth(SETUP.depth))?;
    let line = feed.add_line(device, card.interface_name())?;
    (0..GROUPS).try_for_each(|index| feed.subscribe(line, group(index), index.into()).map(drop))?;
    Ok(feed)
}

/// The flow tag of a feed's rule, as a working software card reports it.
fn flow_tags() -> Result<Vec<u32>> {
    let card = sim::Fabric::new().add_card(sim::Profile::roce());
    let mut feed = subscribed(&card, &mlx5_direct::Device::open_sim(&card)?)?;
    let cq = crate::card::Queue::of(&card.cqs()[0]);
    let tag = |index| {
        card.inject_frame(&tick(index, 0)?);
        card.fabric().run_until_idle();
        ensure!(feed.poll(1, |_| ()) == 1, "a tick was lost");
        Ok(number(&crate::card::load::<3>(cq.entry(index) + 57)) as u32)
    };
    (0..GROUPS).map(tag).collect()
}

fn tick(index: u32, word: u64) -> Result<Vec<u8>> {
    let (mut frame, payload) = (Vec::new(), word.to_le_bytes().repeat(TICK / 8));
    let ip = PacketBuilder::ethernet2([2; 6], [1; 6]).ipv4(
        [192, 0, 2, 9],
        (FIRST_GROUP + index).to_be_bytes(),
        1,
    );
    ip.udp(1, PORT).write(&mut frame, &payload)?;
    Ok(frame)
}

fn ours(probe: &mut Probe, path: Path, hot: fn(&mut Trader) -> u64) -> Result<()> {
    let (card, domain) = null_card_on(Link::Ethernet)?;
    let (feed, sent) = (
        subscribed(&card, domain.device())?,
        domain.device().create_cq(SETUP.depth)?,
    );
    let options = QpOptions::new(QpType::RawPacket)
        .send_depth(SETUP.depth)
        .receive_depth(0);
    let (sender, _) = domain
        .create_qp(&options.max_inline(SETUP.max_inline), &sent, &sent)?
        .split();
    sender.activate()?;
    let mut stand_in = StandIn::of(&card, Transport::RawPacket);
    stand_in.wire(sender.number(), &sent, &sent)?;
    let order = sender.arm(Request::frame(0, Inline(&[0; ORDER])).offload_checksums())?;
    let mut trader = Trader {
        feed,
        sender,
        order,
        sent,
        price: 0,
        stamp: 0,
    };
    let flow_tags = (path != Path::Order).then(flow_tags).transpose()?;
    play(probe, path, stand_in, flow_tags, &mut trader, hot, |it| {
        assert!(it.sent.poll().is_some_and(|done| done.is_ok()))
    })
}

fn theirs(probe: &mut Probe, peer: &mut Peer, path: Path, turn: &str) -> Result<()> {
    let retire = peer.function("retire_order")?;
    let stop_meter = peer.symbol("stop_meter")?.cast::<extern "C" fn()>();
    // SAFETY: that is the variable's type, and rows run one at a time.
    unsafe { stop_meter.write(meter::stop) };
    let mut program = peer.program(&SETUP, turn)?;
    let mut card = program.stand_in(SETUP.transport)?;
    for (index, qp) in card.qps.iter_mut().enumerate() {
        (qp.send_cq, qp.receive_cq) = (2 * index, 2 * index + 1);
    }
    let flow_tags = (path != Path::Order).then(|| (0..GROUPS).collect());
    // SAFETY: the program's queues are open.
    play(
        probe,
        path,
        card,
        flow_tags,
        &mut program,
        |it| it.turn(),
        |_| unsafe { retire() },
    )
}

/// With `flow_tags`, each order answers a tick. `hot` gives that tick's stamp, or else zero.
fn play<T>(
    probe: &mut Probe,
    path: Path,
    mut card: StandIn,
    flow_tags: Option<Vec<u32>>,
    program: &mut T,
    hot: impl Fn(&mut T) -> u64,
    retire: impl Fn(&mut T),
) -> Result<()> {
    /// A CQE's bytes 28 and 29: every checksum is good, and the frame is UDP over IPv4.
    const VERIFIED_UDP: [u8; 2] = [0x07, 0x28];
    if path == Path::TickToOrder {
        probe.expect_stops();
    }
    let mut count = 0;
    while probe.next_round(ORDERS_IN_A_ROUND) {
        for _ in 0..ORDERS_IN_A_ROUND {
            count += 1;
            let (mut price, mut stamp) = (count, 0);
            if let Some(flow_tags) = &flow_tags {
                let index = card.random_below(GROUPS as usize);
                let (frame, (counter, segment)) =
                    (tick(index as u32, count)?, card.take_receive(0)?);
                store(number(&segment[8..]) as usize, &frame);
                (price, stamp) = (count + index as u64, count);
                let cqe = Cqe::new(
                    ending::RECEIVE,
                    &card.qps[0].queue,
                    counter,
                    frame.len() as u32,
                );
                let cqe = cqe.with(28, &VERIFIED_UDP).with(48, &stamp.to_be_bytes());
                card.write_cqe(
                    card.qps[0].receive_cq,
                    cqe.with(56, &flow_tags[index].to_be_bytes()),
                )?;
            }
            ensure!(probe.measure(|| hot(program)) == stamp, "wrong stamp");
            let mut orders = Vec::new();
            card.execute(None, |wqe| {
                orders.push(wqe.payload());
                Ok(())
            })?;
            ensure!(
                orders == [[&[0; ORDER - 8][..], &price.to_le_bytes()].concat()],
                "wrong order"
            );
            retire(program);
            card.check_polled()?;
        }
    }
    Ok(())
}
