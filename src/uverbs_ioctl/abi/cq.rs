//! The commands that resize and moderate a CQ.

structs! {
    Resize = "ib_uverbs_resize_cq" { response: u64, cq_handle: u32, cqe: u32 }
    ResizeResponse = "ib_uverbs_resize_cq_resp" { cqe: u32, reserved: u32 }
    NewRing = "mlx5_ib_resize_cq" { buf_addr: u64, cqe_size: u16, reserved0: u16, reserved1: u32 }
    Moderation = "ib_uverbs_cq_moderation" { cq_count: u16, cq_period: u16 }
    Modify = "ib_uverbs_ex_modify_cq" {
        cq_handle: u32, attr_mask: u32, attr: Moderation, reserved: u32,
    }
}

constants! {
    command: u32 = "IB_USER_VERBS_CMD_" { RESIZE_CQ = 19 }
    extended: u32 = "IB_USER_VERBS_EX_CMD_" { MODIFY_CQ = 57 }
}

/// `IB_CQ_MODERATE` of the kernel's `ib_verbs.h`, which no uapi header has.
pub(crate) const MODERATE: u32 = 1;
