//! For the same request, the driver writes the bytes that packaged libmlx5 does.
//!
//! `tests/data/golden.json` holds libmlx5's. A case either equals them, or is changed in exactly
//! the way that one of the listed [`Difference`]s describes.

#![allow(unsafe_code)]

mod bench;
mod dc;
mod difference;
mod frames;
mod rings;
mod sizes;
mod windows;

use std::collections::BTreeSet;

use serde_json::Value;

use self::difference::Difference::{self, *};

/// Checks every case of a section, and that together they show just the `listed` differences.
fn check(
    section: &str,
    listed: &[Difference],
    case: fn(&Value) -> anyhow::Result<Vec<Difference>>,
) {
    let golden = golden();
    let cases = golden[section].as_array().expect("a section");
    let (mut seen, mut equal) = (BTreeSet::new(), 0);
    for golden in cases {
        let differences = case(golden).unwrap_or_else(|error| panic!("{error:#}\nin {golden}"));
        equal += usize::from(differences.is_empty());
        seen.extend(differences);
    }
    println!("{section}: {equal} of {} cases equal", cases.len());
    assert!(!cases.is_empty());
    assert_eq!(seen, listed.iter().copied().collect());
}

fn golden() -> Value {
    serde_json::from_str(include_str!("../data/golden.json")).expect("valid JSON")
}

#[test]
fn no_section_goes_unnoticed() {
    let golden = golden();
    let sections = golden.as_object().expect("an object").iter();
    let sections = sections.filter(|(_, cases)| cases.is_array());
    let names: BTreeSet<_> = sections.map(|(name, _)| name.as_str()).collect();
    // `commands` records how libmlx5 set the cases up. The real kernel is the judge of ours.
    let tested = "commands send recv srq tag cq_arm qp_sizes srq_sizes";
    assert_eq!(names, tested.split(' ').collect());
}

#[test]
fn send() {
    check("send", &[SourceGidMustExist], rings::send);
}

#[test]
fn recv() {
    check("recv", &[], rings::receive);
}

#[test]
fn srq() {
    check("srq", &[EmptySrqSegmentLeftOut], rings::shared_receive);
}

#[test]
fn tag() {
    let listed = [TagMaskedFirst, RemovalAndSyncSignalled, SyncCarriesCount];
    check("tag", &listed, rings::tag);
}

#[test]
fn cq_arm() {
    check("cq_arm", &[], rings::arm);
}

#[test]
fn qp_sizes() {
    let listed = [
        TighterSendRing,
        SparePlace,
        ExactDepth,
        SegmentsWithinDeviceLimit,
        WqeWithinSizeField,
    ];
    check("qp_sizes", &listed, sizes::queue_pair);
}

#[test]
fn srq_sizes() {
    check(
        "srq_sizes",
        &[ExactDepth, NoSrqWaitList],
        sizes::shared_queue,
    );
}
