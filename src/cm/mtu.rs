//! Turns away a request whose packets the listener's port cannot carry.
//!
//! On RoCE the kernel puts the connecting side's MTU in the request, checks it nowhere, and has no
//! field in which the answer could lower it. Nor may a program reject with InfiniBand's own code for
//! this, so the reason travels as text, which a peer on librdmacm can print.

use crate::types::{Mtu, RejectReason};

const START: &str = "path MTU ";
const MIDDLE: &str = " is over the listener's port MTU ";

/// The private data of the rejection.
pub(super) fn complaint(asked: Mtu, limit: Mtu) -> String {
    format!("{START}{}{MIDDLE}{}", asked.bytes(), limit.bytes())
}

/// Reads a [`complaint`], which the wire has padded with zeros.
pub(super) fn read_complaint(private_data: &[u8]) -> Option<RejectReason> {
    let text = str::from_utf8(private_data).ok()?.trim_end_matches('\0');
    let (asked, limit) = text.strip_prefix(START)?.split_once(MIDDLE)?;
    let mtu = |bytes: &str| Mtu::from_bytes(bytes.parse().ok()?);
    Some(RejectReason::MtuTooLarge {
        asked: mtu(asked)?,
        limit: mtu(limit)?,
    })
}
