//! Counter sets, which count the frames of the flow rules that name them.

use super::Session;
use super::ioctl::Attributes;
use super::methods::read_counters;
use super::object::{Body, Kind, Resource};
use super::write::Buffers;
use crate::card::FlowCounterId;
use crate::embedded::caller::{cleared_from, layouts, zero_extended};
use crate::embedded::errno::*;

layouts! {
    Mlx5CreateFlow { counter_sets: u32, reserved: u32 }
    Mlx5FlowCounters { descriptions: u64, count: u32, reserved: u32 }
    Description { quantity: u32, index: u32 }
}

const FRAMES: u32 = 0;
const BYTES: u32 = 1;
const MAX_DESCRIPTIONS: usize = u16::MAX as usize / size_of::<Description>();

/// What a counter set's rules share.
#[derive(Debug, Default)]
pub(super) struct Binding {
    /// Where a read puts which count. The first rule brings them, and they go with the last.
    descriptions: Vec<Description>,
    pub rules: usize,
}

pub(super) fn create(session: &mut Session<'_>, _: &Attributes) -> Result {
    let counter = session.network.alloc_flow_counter(session.device.card)?;
    session.acquired.push(Resource::FlowCounter(counter));
    session.created = Some(Body::Counters(counter));
    Ok(())
}

pub(super) fn read(session: &mut Session<'_>, attributes: &Attributes) -> Result {
    const PREFER_CACHED: u32 = 1;
    let handle = attributes.handle(read_counters::HANDLE).ok_or(EINVAL)?;
    let Body::Counters(counter) = session.find(handle, Kind::Counters)? else {
        return Err(EINVAL);
    };
    let binding = session.device.flow_counters.get(&counter).ok_or(EINVAL)?;
    attributes.flags(read_counters::OPTIONS, PREFER_CACHED)?;
    let count = *session.network.flow_count(counter)?;
    let mut values = vec![0u64; attributes.room(read_counters::VALUES) / size_of::<u64>()];
    for &Description { quantity, index } in &binding.descriptions {
        let counted = if quantity == FRAMES {
            count.frames
        } else {
            count.bytes
        };
        *values.get_mut(index as usize).ok_or(EINVAL)? += counted;
    }
    attributes.put(read_counters::VALUES, values.as_slice())
}

/// The descriptions that a new rule's driver data points to, if it has any.
pub(super) fn described(driver: &Buffers) -> Result<Option<Mlx5FlowCounters>> {
    let header_len = size_of::<Mlx5CreateFlow>();
    require(!(1..header_len).contains(&driver.input.len()), EOPNOTSUPP)?;
    let Mlx5CreateFlow { counter_sets, .. } = zero_extended(&driver.input);
    require(counter_sets <= 1, EINVAL)?;
    let len = header_len + counter_sets as usize * size_of::<Mlx5FlowCounters>();
    require(cleared_from(&driver.input, len), EOPNOTSUPP)?;
    Ok((counter_sets == 1).then(|| zero_extended(&driver.input[header_len..])))
}

impl Session<'_> {
    /// Binds a counter set to the rule being created. Only its first rule describes it.
    pub(super) fn bind_counter(
        &mut self,
        counter: FlowCounterId,
        described: Option<Mlx5FlowCounters>,
        driver: &Buffers,
    ) -> Result {
        let bound = self.device.flow_counters.contains_key(&counter);
        require(bound == described.is_none(), EINVAL)?;
        let mut descriptions = Vec::new();
        if let Some(described) = described {
            let count = described.count as usize;
            require((1..=MAX_DESCRIPTIONS).contains(&count), EINVAL)?;
            let bytes = driver
                .caller
                .read(described.descriptions, count * size_of::<Description>())?;
            descriptions.extend(
                bytes
                    .chunks(size_of::<Description>())
                    .map(zero_extended::<Description>),
            );
            require(
                descriptions.iter().all(|pair| pair.quantity <= BYTES),
                EINVAL,
            )?;
        }
        let binding = self.device.flow_counters.entry(counter).or_default();
        binding.descriptions.extend(descriptions);
        binding.rules += 1;
        self.acquired.push(Resource::CounterBinding(counter));
        Ok(())
    }
}
