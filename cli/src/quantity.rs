//! Sizes and counts, as people type them.

use parse_size::{ByteSuffix, Config};

/// Bytes. `4k`, `4 KB` and `4KiB` are all 4096.
pub fn size(text: &str) -> Result<usize, String> {
    let bytes = Config::new().with_binary().parse_size(text.trim());
    let bytes = bytes.map_err(|error| format!("{error}; write a size as 64, 4k or 1MiB"))?;
    usize::try_from(bytes).map_err(|error| error.to_string())
}

/// A number of things. `200k`, `200_000` and `2e5` are all 200,000.
pub fn number(text: &str) -> Result<u64, String> {
    let count = Config::new()
        .with_byte_suffix(ByteSuffix::Deny)
        .parse_size(text.trim());
    count.map_err(|error| format!("{error}; write a count as 1000, 200k or 1e6"))
}

/// A [`number`] that fits a narrower type.
pub fn narrow<T: TryFrom<u64>>(text: &str) -> Result<T, String> {
    T::try_from(number(text)?).map_err(|_| "it is too large".into())
}

/// A number of things that is not zero.
pub fn count(text: &str) -> Result<u64, String> {
    match number(text)? {
        0 => Err("it must be at least 1".into()),
        count => Ok(count),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_written() {
        for text in ["4096", "4k", "4K", " 4 KiB ", "4kb", "4_096", "4096B"] {
            assert_eq!(size(text), Ok(4096), "{text}");
        }
        for text in ["", "-1", "four", "4q", "1e40"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn counts_are_decimal_and_not_zero() {
        for text in ["200000", "200k", "200_000", "2e5", " 0.2M"] {
            assert_eq!(count(text), Ok(200_000), "{text}");
        }
        assert!(count("0").is_err() && count("5kB").is_err());
    }
}
