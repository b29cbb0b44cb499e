//! DC requests beside libmlx5's, which `tests/data/keys.json` holds.

use std::net::Ipv6Addr;
use std::ptr;

use anyhow::{Context, Result, bail};
use mlx5_direct::raw::Segment;
use mlx5_direct::sim::Fabric;
use mlx5_direct::verbs::dc::{DcAddress, DcKey, DcPeer, DcPool, DcPoolOptions};
use mlx5_direct::verbs::qp::Post;
use mlx5_direct::{
    ConnectOptions, Gid, Inline, Lid, LocalKey, PortNumber, QpNumber, RemoteKey, RemoteSlice,
    Request, Source, shape,
};
use serde_json::Value;

use crate::bench::{Bench, FILLS, Fields, Watch};

fn post(
    pool: &mut DcPool,
    peer: DcPeer,
    request: impl Post<Addressing = shape::Connected>,
) -> Result<()> {
    Ok(pool.post(peer, request).map_err(|refused| refused.reason)?)
}

fn post_source(
    pool: &mut DcPool,
    peer: DcPeer,
    file: &Value,
    request: &Value,
    source: impl Source,
) -> Result<()> {
    let (remote, immediate) = (remote(file), file.number("imm"));
    match request["op"].as_str().context("an operation")? {
        "send" if request["fence"] == true => post(pool, peer, Request::send(0, source).fence()),
        "send" => post(pool, peer, Request::send(0, source)),
        "send_imm" => post(pool, peer, Request::send(0, source).immediate(immediate)),
        "write" => post(pool, peer, Request::write(0, source, remote)),
        "write_imm" => post(
            pool,
            peer,
            Request::write(0, source, remote).immediate(immediate),
        ),
        other => bail!("no such operation: {other}"),
    }
}

fn remote(file: &Value) -> RemoteSlice {
    RemoteSlice::new(
        file.wide("remote_address"),
        4096,
        RemoteKey::new(file.number("rkey")),
    )
}

fn check(file: &Value, case: &Value, request: &Value, fill: u8) -> Result<()> {
    let Bench { card, pd, cq } = Bench::new(Fabric::null(), case, 128)?;
    let connection = ConnectOptions::default()
        .service_level(file.number("sl") as u8)
        .always_route(case["global"] == true);
    let options = DcPoolOptions::default()
        .initiators(1)
        .depth(128)
        .max_inline(100);
    let mut pool = pd.create_dc_pool(&options.connection(connection), cq)?;
    let gid = u128::from_str_radix(file["gid"].as_str().context("a GID")?, 16)?;
    let address = DcAddress {
        target: QpNumber::new(file.number("target")),
        key: DcKey::new(file.wide("access_key")),
        lid: Lid::new(file.number("lid") as u16),
        gid: Gid::new(Ipv6Addr::from_bits(gid).octets()),
        mtu: pd.device().port(PortNumber::FIRST)?.active_mtu,
    };
    let (peer, index) = (pool.add_peer(&address, 0)?, case.number("index") as usize);
    // An empty send takes one WQEBB.
    (0..index).try_for_each(|_| pool.send_inline(peer, 0, &[]))?;
    let ring = card.qps()[0].send_ring.context("a send ring")?;
    let watch = Watch::filled("WQE", ring.address, ring.entries * ring.stride, fill);

    let len = request.number("length");
    let memory = ptr::without_provenance_mut(file.wide("memory") as usize);
    // SAFETY: it goes only to a null fabric, which never reads a ring.
    let segment = unsafe { Segment::new(memory, len, LocalKey::new(file.number("lkey"))) };
    let (pool, operand, remote) = (&mut pool, file.wide("operand"), remote(file));
    match request["op"].as_str() {
        Some("read") => post(pool, peer, Request::read(0, segment, remote)),
        Some("fetch_add") => post(pool, peer, Request::fetch_add(0, segment, remote, operand)),
        Some("compare_swap") => post(
            pool,
            peer,
            Request::compare_swap(0, segment, remote, file.wide("compare"), operand),
        ),
        _ if request["copied"] == true => post_source(
            pool,
            peer,
            file,
            request,
            Inline(&(0..len as u8).collect::<Vec<_>>()),
        ),
        _ => post_source(pool, peer, file, request, segment),
    }?;
    watch.expect(index * ring.stride, case["wqe"].as_str().context("a WQE")?)
}

#[test]
fn dc_requests_equal_libmlx5s() -> Result<()> {
    let file: Value = serde_json::from_str(include_str!("../data/keys.json"))?;
    let mut equal = 0;
    for case in file["dc"].as_array().context("a section")? {
        // A pool signals every single request, and batches only requests of one shape.
        if let [request] = &case["requests"].as_array().context("requests")?[..]
            && request["signalled"] == true
        {
            for fill in FILLS {
                check(&file, case, request, fill).with_context(|| format!("in {case}"))?;
            }
            equal += 1;
        }
    }
    assert_eq!(equal, 17);
    Ok(())
}
