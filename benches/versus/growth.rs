//! What the control path costs as objects accumulate, and the memory that a QP takes.

use anyhow::Result;
use mlx5_direct::{Access, QpOptions};

use crate::measure::{Cost, Measured};
use crate::meter::{Meter, NS_PER_TICK};
use crate::ours::null_card;
use crate::workload::Column;

/// How many objects exist when the next ones are measured.
const POPULATIONS: [usize; 3] = [40, 400, 4000];
const COUNTED: usize = 3;
const TIMED: usize = 32;

/// The cost of one more object at each population. It includes the software card's half of the call.
fn creation<T>(name: &str, mut create: impl FnMut() -> Result<T>) -> Result<Vec<Measured>> {
    let mut alive = Vec::with_capacity(POPULATIONS[2] + COUNTED + TIMED);
    let mut table = Vec::new();
    for population in POPULATIONS {
        while alive.len() < population {
            alive.push(Ok(create()?));
        }
        let mut median = |meter: Meter, samples| {
            let mut readings: Vec<_> = (0..samples)
                .map(|_| meter.read(&mut || alive.push(create())))
                .collect();
            readings.sort_unstable();
            readings[samples / 2] as f64 - meter.overhead()
        };
        let cost = Cost {
            instructions: median(Meter::Instructions, COUNTED),
            ns: median(Meter::Ticks, TIMED) * *NS_PER_TICK,
        };
        table.push(Measured {
            name: format!("{name}_after_{population}"),
            costs: [(Column::Safe, cost)].into(),
            ..Measured::default()
        });
    }
    alive.into_iter().try_for_each(|made| made.map(drop))?;
    Ok(table)
}

pub fn rows() -> Result<Vec<Measured>> {
    let (_card, domain) = null_card()?;
    let options = QpOptions::default().send_depth(4).receive_depth(4);
    let cq = domain.device().create_cq(1 << 15)?;
    let mut table = creation("create_qp", || Ok(domain.create_qp(&options, &cq, &cq)?))?;
    table.extend(creation("register", || {
        let region = domain.register(vec![0_u8; 64], Access::empty());
        Ok(region.map_err(|refused| refused.error)?)
    })?);
    Ok(table)
}

/// In bytes: pinned memory, the heap and the handle.
pub struct Footprint {
    pub default_qp: usize,
    pub smallest_qp: usize,
    pub send_slot: usize,
    pub receive_slot: usize,
}

fn heap_in_use() -> usize {
    // SAFETY: it only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    heap.uordblks + heap.hblkhd
}

fn qp_bytes(options: &QpOptions) -> Result<usize> {
    const QPS: usize = 256;
    let (card, domain) = null_card()?;
    let each = options.send_cq_capacity() + options.receive_cq_capacity();
    let cq = domain.device().create_cq(each * QPS as u32)?;
    let pinned_before = card.pinned_bytes();
    let create = |_| domain.create_qp(options, &cq, &cq);
    let qps = (0..QPS).map(create).collect::<Result<Vec<_>, _>>()?;
    let pinned = (card.pinned_bytes() - pinned_before) as usize;
    // The software card shares our heap. Once it is removed, what the drop frees is the driver's.
    card.remove();
    let heap = heap_in_use();
    drop(qps);
    Ok((pinned + heap - heap_in_use()) / QPS)
}

pub fn footprint() -> Result<Footprint> {
    const MORE: u32 = 256;
    let deep = |sends, receives| {
        qp_bytes(
            &QpOptions::default()
                .send_depth(sends)
                .receive_depth(receives),
        )
    };
    let base = deep(MORE, MORE)?;
    let per_slot = |bytes: usize| (bytes - base + MORE as usize / 2) / MORE as usize;
    Ok(Footprint {
        default_qp: qp_bytes(&QpOptions::default())?,
        smallest_qp: deep(1, 1)?,
        send_slot: per_slot(deep(2 * MORE, MORE)?),
        receive_slot: per_slot(deep(MORE, 2 * MORE)?),
    })
}
