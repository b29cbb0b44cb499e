//! Memory windows. The kernel only allocates them: binding is a UMR WQE, which it never sees.

use super::Session;
use super::abi::{AllocWindow, Mlx5AllocWindow, WindowResponse};
use super::object::Body;
use super::write::Call;
use crate::card::{Access, MkeyConfig, Translation};
use crate::embedded::caller::cleared_from;
use crate::embedded::errno::*;

const TYPE_1: u8 = 1;
const TYPE_2: u8 = 2;

pub(super) fn allocate(session: &mut Session<'_>, call: &Call) -> Result {
    let AllocWindow { pd, kind, .. } = session.request(call)?;
    let handle = session.new_handle()?;
    let pd = session.parent_pd(pd)?;
    require(matches!(kind, TYPE_1 | TYPE_2), EINVAL)?;
    let data: Mlx5AllocWindow = session.decode(&call.driver);
    require(
        data.comp_mask == 0
            && data.reserved == [0; 3]
            && cleared_from(&call.driver.input, size_of::<Mlx5AllocWindow>()),
        EOPNOTSUPP,
    )?;
    let key = session.create_key(MkeyConfig {
        pd,
        variant: 0,
        access: Access::empty(),
        start: 0,
        len: Some(0),
        translation: Translation::Indirect,
        free: true,
        umr: true,
        invalidate: kind == TYPE_2,
    })?;
    session.created = Some(Body::Window);
    let response_length = call.driver.out_len.min(8) as u32;
    call.driver.put(&[0, response_length])?;
    call.core.fill(&WindowResponse {
        handle,
        rkey: key.0,
    })
}
