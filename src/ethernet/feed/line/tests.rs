//! What needs a VLAN interface, or a rule that only other libraries make.

use etherparse::{PacketBuilder, VlanId};
use mlx5_sim::{Card, Fabric, Profile};

use super::*;

fn line_on(card: &Card, vlan: Vlan) -> Line {
    let (id, options) = (LineId { feed: 0, index: 0 }, FeedOptions::default());
    let device = Device::open_sim(card).unwrap();
    let mut line = Line::new(id, &device, card.interface_name(), &options).unwrap();
    line.vlan = vlan;
    line
}

fn subscribe(line: &mut Line) {
    let channel = Channel::new([233, 252, 0, 1].into(), None).unwrap();
    line.subscribe(channel, 9, 0).unwrap();
}

/// Its payload is its VLAN.
fn inject(card: &Card, vlan: u8) {
    let (link, mut frame) = (PacketBuilder::ethernet2([2; 6], [1; 6]), Vec::new());
    let (from, to) = ([192, 0, 2, 9], [233, 252, 0, 1]);
    let ip = match vlan {
        0 => link.ipv4(from, to, 1),
        id => (link.single_vlan(VlanId::try_new(id.into()).unwrap())).ipv4(from, to, 1),
    };
    ip.udp(1, 9).write(&mut frame, &[vlan]).unwrap();
    card.inject_frame(&frame);
    card.fabric().run_until_idle();
}

#[test]
fn lines_of_one_port_and_group_each_get_their_own_vlan() {
    let card = Fabric::stepped(1).add_card(Profile::roce());
    let mut lines = [Vlan::only(0), Vlan::only(7), Vlan::ANY].map(|vlan| line_on(&card, vlan));
    lines.iter_mut().for_each(subscribe);
    [0, 7, 8].into_iter().for_each(|vlan| inject(&card, vlan));
    for (line, expected) in lines.iter_mut().zip([&[0][..], &[7], &[0, 7, 8]]) {
        let mut vlans = Vec::new();
        line.poll(32, &mut |packet| vlans.push(packet.payload()[0]));
        assert_eq!(vlans, expected);
        let it = line.statistics();
        assert_eq!(it.discards.other_vlan, 3 - expected.len() as u64);
        assert_eq!(it.drops, Some(0));
    }
}

#[test]
fn frames_that_an_earlier_copying_rule_hides_are_drops() {
    let card = Fabric::stepped(1).add_card(Profile::roce());
    let [monitor, mut line] = [Vlan::ANY; 2].map(|vlan| line_on(&card, vlan));
    let everything = FlowRule {
        priority: 0,
        ..FlowRule::default()
    };
    let _rule = (monitor.steer(&everything, Fate::Copied, None, None)).unwrap();
    subscribe(&mut line);
    (0..3).for_each(|_| inject(&card, 0));
    let it = line.statistics();
    assert_eq!((it.backlog, it.drops), (0, Some(3)));
}

#[test]
fn another_vlans_frames_do_not_make_up_for_hidden_ones() {
    let card = Fabric::stepped(1).add_card(Profile::roce());
    let [monitor, mut line] = [Vlan::ANY, Vlan::only(7)].map(|vlan| line_on(&card, vlan));
    let own_vlan = FlowRule {
        priority: 0,
        vlan: Some(7.into()),
        ..FlowRule::default()
    };
    let _rule = (monitor.steer(&own_vlan, Fate::Copied, None, None)).unwrap();
    subscribe(&mut line);
    [7, 8, 7, 8, 8]
        .into_iter()
        .for_each(|vlan| inject(&card, vlan));
    line.poll(32, &mut |_| panic!("the monitor has the line's own frames"));
    let it = line.statistics();
    assert_eq!((it.discards.other_vlan, it.drops), (3, Some(2)));
}
