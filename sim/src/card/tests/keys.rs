//! Memory keys, and the UMR WQEs that change them.

use super::rig::*;

#[test]
fn a_key_guards_its_domain_bounds_and_rights() {
    let start = 0x7000_0000;
    let cases = [
        (WRITE, 0, 0, false, 0),
        (WRITE, 57, 0, false, 0x13),
        (WRITE, -1, 0, false, 0x13),
        (WRITE, 0, 1, false, 0x13),
        (WRITE, 0, 0, true, 0x13),
        (READ, 0, 0, false, 0x13),
    ];
    for (opcode, offset, stale, foreign, status) in cases {
        let mut rig = Rig::new();
        let (mut near, far) = rig.pair(Transport::Rc);
        let pd = if foreign {
            rig.net.alloc_pd(rig.b.card).unwrap()
        } else {
            rig.b.pd
        };
        let translation = Translation::Direct(range(rig.alloc(64), 64));
        let config = MkeyConfig {
            access: Access::REMOTE_WRITE,
            start,
            len: Some(64),
            translation,
            ..key_config(pd)
        };
        let key = Mkey(rig.net.create_mkey(rig.b.card, config).unwrap().0 + stale);
        rig.post(
            &mut near,
            opcode,
            &[
                remote(key, start.wrapping_add_signed(offset)),
                pointer(rig.a.key, 0, 8),
            ],
        );
        assert_eq!(rig.statuses(&mut near), [status]);
        assert_eq!(
            rig.events()
                .contains(&EventKind::Qp(far.number, QpEvent::AccessViolation)),
            status != 0
        );
    }
}

#[test]
fn local_keys_are_checked_too() {
    let mut rig = Rig::new();
    let read_only = MkeyConfig {
        access: Access::empty(),
        ..key_config(rig.b.pd)
    };
    let read_only = rig.net.create_mkey(rig.b.card, read_only).unwrap();
    let (mut near, mut far) = rig.pair(Transport::Rc);
    rig.post_scatter(&mut far, &pointer(read_only, 0, 8));
    rig.post(&mut near, SEND, &[inline(b"x")]);
    assert_eq!(
        (rig.statuses(&mut near), rig.statuses(&mut far)),
        (vec![0x14], vec![4])
    );

    for (key, address, rules) in [
        (rig.b.key, 0, vec![]),
        (rig.a.key, UNPINNED, vec![Rule::UnpinnedMemory]),
    ] {
        let (mut near, _far) = rig.pair(Transport::Rc);
        rig.post(&mut near, SEND, &[pointer(key, address, 8)]);
        assert_eq!(
            (rig.statuses(&mut near), rig.broken_rules()),
            (vec![4], rules)
        );
    }
}

/// The control segment and key context of a UMR WQE, as Linux lays them out.
fn umr(flags: u8, table_len: usize, mask: u64, context: &[(usize, &[u8])]) -> Vec<u8> {
    let mut bytes = vec![0; 112];
    bytes[0] = flags;
    bytes[5] = (table_len / 16) as u8;
    bytes[8..16].copy_from_slice(&mask.to_be_bytes());
    for (at, field) in context {
        bytes[48 + at..][..field.len()].copy_from_slice(field);
    }
    bytes
}

fn change_key(rig: &mut Rig, qp: &mut Qp, key: Mkey, segments: &[u8]) -> u8 {
    rig.post_with(qp, 0x25, SIGNALLED, key.0, segments);
    rig.one(&mut qp.cq).status()
}

#[test]
fn the_kernel_registers_and_revokes_memory() {
    let mut rig = Rig::new();
    let translation = Translation::Direct(Region::Pages {
        pages: Vec::new(),
        page_shift: 12,
        offset: 0,
    });
    let config = MkeyConfig {
        free: true,
        umr: true,
        access: Access::empty(),
        translation,
        ..key_config(PdNumber(0))
    };
    let key = rig.net.create_mkey(rig.b.card, config).unwrap();
    let (_, mut kernel) = rig.pair(Transport::Umr);
    let table = rig.store(&padded(
        [0x30_0003u64, 0x10_0003].map(u64::to_be_bytes).concat(),
        64,
    ));
    let start = 0x7f00_0000_1ffe_u64;
    let context: [(usize, &[u8]); 6] = [
        (2, &[0x2c]),
        (7, &[0x42]),
        (12, &rig.b.pd.0.to_be_bytes()),
        (16, &start.to_be_bytes()),
        (31, &[4]),
        (59, &[13]),
    ];
    let register = [
        umr(0x20, 64, 0x201e_20c3, &context),
        pointer(rig.b.key, table, 64),
    ]
    .concat();
    assert_eq!(change_key(&mut rig, &mut kernel, key, &register), 0);

    let (mut near, _far) = rig.pair(Transport::Rc);
    rig.post(&mut near, WRITE, &[remote(key, start), inline(b"page")]);
    assert_eq!(rig.statuses(&mut near), [0]);
    assert_eq!(
        [rig.read(0x30_1ffe, 2), rig.read(0x10_0000, 2)],
        [b"pa", b"ge"]
    );

    assert_eq!(
        change_key(
            &mut rig,
            &mut kernel,
            key,
            &umr(0x80, 0, 0x2000_0080, &[(0, &[0x40])])
        ),
        0
    );
    rig.post(&mut near, WRITE, &[remote(key, start), inline(b"page")]);
    assert_eq!(rig.statuses(&mut near), [0x13]);
    assert_eq!(
        [(); 2].map(|()| change_key(&mut rig, &mut kernel, key, &register)),
        [0, 6]
    );
}

#[test]
fn a_window_lasts_until_a_send_invalidates_it() {
    let mut rig = Rig::new();
    let config = MkeyConfig {
        free: true,
        umr: true,
        invalidate: true,
        translation: Translation::Indirect,
        ..key_config(rig.b.pd)
    };
    let window = rig.net.create_mkey(rig.b.card, config).unwrap();
    let (mut near, mut far) = rig.pair(Transport::Rc);
    let target = rig.alloc(8);
    let context: [(usize, &[u8]); 3] = [
        (2, &[0x20]),
        (4, &(far.number.0 << 8 | 0x43).to_be_bytes()),
        (31, &[8]),
    ];
    let bind = [
        umr(0xb0, 64, 0x203c_6041, &context),
        padded(pointer(rig.b.key, target, 8), 64),
    ]
    .concat();
    assert_eq!(change_key(&mut rig, &mut far, window, &bind), 0);

    let bound = Mkey(window.0 + 1);
    rig.post_receive(&mut far, 1);
    rig.post(&mut near, WRITE, &[remote(bound, 4), inline(b"once")]);
    rig.post_with(&mut near, 0x01, SIGNALLED, bound.0, &[]);
    rig.post(&mut near, WRITE, &[remote(bound, 4), inline(b"more")]);
    assert_eq!(
        (rig.statuses(&mut near), rig.read(target + 4, 4)),
        (vec![0, 0, 0x13], b"once".into())
    );
    let received = rig.one(&mut far.cq);
    assert_eq!(
        (received.kind(), received.field(36, 4)),
        (4, bound.0.into())
    );
}
