//! Payloads that show a wrong byte or a wrong message.

use anyhow::{Result, bail, ensure};

/// Bytes that differ with the tag and with their place.
pub fn payload(tag: u64) -> impl Iterator<Item = u8> {
    const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;
    (1..).map(move |place: u64| {
        ((tag << 32).wrapping_add(place).wrapping_mul(GOLDEN_RATIO) >> 56) as u8
    })
}

pub fn bytes(tag: u64, len: usize) -> Vec<u8> {
    payload(tag).take(len).collect()
}

pub fn verify(tag: u64, received: &[u8], size: usize) -> Result<()> {
    ensure!(
        received.len() == size,
        "message {tag} has {} bytes, not {size}",
        received.len()
    );
    match received
        .iter()
        .zip(payload(tag))
        .position(|(&got, wanted)| got != wanted)
    {
        Some(place) => bail!("message {tag} is corrupt at byte {place}"),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_byte_or_another_message_fails_verification() {
        let mut bytes: Vec<u8> = payload(7).take(100).collect();
        verify(7, &bytes, 100).unwrap();
        assert!(verify(9, &bytes, 100).is_err() && verify(7, &bytes[..99], 100).is_err());
        bytes[42] ^= 1;
        assert_eq!(
            verify(7, &bytes, 100).unwrap_err().to_string(),
            "message 7 is corrupt at byte 42"
        );
    }
}
