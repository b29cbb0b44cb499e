//! What is left out of the comparison, and why.

/// Answers that name an object, a descriptor or the card itself, which each side numbers its own way.
#[rustfmt::skip]
const IDENTITIES: &[&str] = &[
    "fd", "pdn", "cqn", "srqn", "qpn", "lkey", "rkey", "page_id", "tirn", "tisn", "rqn", "sqn", ".id",
    "_guid", ".gid", "dgid", "dmac", "ifindex", "gid_entries", "gid_count",
];

/// A difference is tolerated if its line holds all the words of one entry.
const TOLERATED: &[&[&str]] = &[
    // The guest has one completion vector for each of its processors, and the embedded face four.
    &["get-context", "num_comp_vectors is"],
    &[
        "create-cq",
        "vector=",
        "EINVAL from the kernel, success embedded",
    ],
    // The kernel registers a region on demand although no transport of the card can use one.
    &[
        "access_flags^0x40:",
        "success from the kernel, EOPNOTSUPP embedded",
    ],
    // Only the PCI face offers segmentation, for the kernel's netdev. The driver has none.
    &["query-device", ".tso_caps is"],
    // The connection manager draws each connection's first sequence number at random.
    &["cm-qp-attributes", ".rq_psn is"],
    // By `write` the two responses share a buffer, so numbers that name objects move to other fields.
    &["Write", " response omitted: driver_response"],
    &["Write", " response shortened: driver_response"],
    // For an old libibverbs, the kernel takes this one command short and reads past its end.
    &["Write destroy-cq", " request shortened:"],
    // The kernel lets a raw QP's receive entries be too small to name a buffer.
    &[
        "create-qp-raw",
        "rq_wqe_shift=",
        "success from the kernel, EINVAL embedded",
    ],
    // The kernel then gives the card a receive ring of one entry, which lies inside the send ring.
    &[
        "create-qp",
        "rq_wqe_count=0x0:",
        "success from the kernel, EINVAL embedded",
    ],
];

/// Whether Linux 6.12 would oops: it follows a null pointer for a raw QP's receive ring at address 0.
pub fn is_fatal(subject: &str, variation: &str) -> bool {
    subject == "create-qp-raw" && variation == "driver_request.buf_addr=0x0"
}

pub fn is_identity(field: &str) -> bool {
    IDENTITIES.iter().any(|end| field.ends_with(end))
}

pub fn covers(line: &str) -> bool {
    TOLERATED
        .iter()
        .any(|words| words.iter().all(|word| line.contains(word)))
}
