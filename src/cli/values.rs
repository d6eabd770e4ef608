//! Parsers for values in nccl-tests' syntax. nccl-tests reads a typo as 0, but these return an
//! error.

use serde::Serialize;

use crate::record::spelling;

type Parsed<T> = Result<T, String>;

/// One value, or `None` for all of them. The alias keeps clap from taking the flag as optional.
pub type Choice<T> = Option<T>;

const LARGEST_INT: usize = i32::MAX as usize;

/// As in C: `0x10` is 16 and `010` is 8.
pub fn integer(text: &str) -> Option<usize> {
    let text = text.trim().trim_start_matches('+').to_ascii_lowercase();
    let (digits, radix) = match text.as_bytes() {
        [b'0', b'x', ..] => (&text[2..], 16),
        [b'0', b'b', ..] => (&text[2..], 2),
        [b'0', _, ..] => (&text[1..], 8),
        _ => (&text[..], 10),
    };
    usize::from_str_radix(digits, radix).ok()
}

pub fn between(least: usize, most: usize) -> impl Fn(&str) -> Parsed<usize> + Clone {
    move |text| {
        let number = integer(text).filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("expected a whole number from {least} to {most}"))
    }
}

pub fn at_least(least: usize) -> impl Fn(&str) -> Parsed<usize> + Clone {
    between(least, LARGEST_INT)
}

pub fn switch(text: &str) -> Parsed<bool> {
    integer(text)
        .map(|number| number != 0)
        .ok_or_else(|| "expected 0 or 1".into())
}

pub fn numbered<T: Copy>(values: &'static [T]) -> impl Fn(&str) -> Parsed<T> + Clone {
    move |text| between(0, values.len() - 1)(text).map(|index| values[index])
}

pub fn named<T: Copy + Serialize>(
    values: &'static [T],
) -> impl Fn(&str) -> Parsed<Choice<T>> + Clone {
    move |text| match values
        .iter()
        .find(|value| spelling(value).eq_ignore_ascii_case(text))
    {
        None if !text.eq_ignore_ascii_case("all") => Err(format!(
            "expected {} or all",
            Vec::from_iter(values.iter().map(spelling)).join(", ")
        )),
        value => Ok(value.copied()),
    }
}

pub fn one_of<T: Copy + Serialize>(values: &'static [T]) -> impl Fn(&str) -> Parsed<T> + Clone {
    move |text| {
        let found = values
            .iter()
            .find(|value| spelling(value).eq_ignore_ascii_case(text));
        found.copied().ok_or_else(|| {
            format!(
                "expected one of {}",
                Vec::from_iter(values.iter().map(spelling)).join(", ")
            )
        })
    }
}

pub fn root(text: &str) -> Parsed<Choice<usize>> {
    if text == "-1" || text.eq_ignore_ascii_case("all") {
        return Ok(None);
    }
    at_least(0)(text)
        .map(Some)
        .map_err(|_| "expected a rank, or all".into())
}

/// A decimal or hexadecimal number, then optionally a word that starts with K, M or G.
pub fn size(text: &str) -> Option<usize> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(['k', 'm', 'g']).unwrap_or(text.len()));
    let number = match number.trim_end() {
        hexadecimal if hexadecimal.starts_with("0x") => integer(hexadecimal)? as f64,
        decimal => decimal.parse().ok()?,
    };
    let power = unit
        .chars()
        .next()
        .and_then(|letter| " kmg".find(letter))
        .unwrap_or(0);
    let bytes = number * f64::from(1 << (10 * power));
    let is_word = unit.chars().all(|letter| letter.is_ascii_alphabetic());
    (is_word && (0.0..i64::MAX as f64).contains(&bytes)).then_some(bytes as usize)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_are_read_as_nccl_tests_reads_them() {
        for (text, bytes) in [
            ("0", 0),
            ("010", 10),
            ("1e6", 1_000_000),
            ("0x100", 256),
            ("0X2k", 2048),
            ("8 K", 8192),
            ("8MB", 8 << 20),
            ("8MiB", 8 << 20),
            ("1.5g", 3 << 29),
        ] {
            assert_eq!(size(text), Some(bytes), "{text}");
        }
        for text in [
            "", "K", "8B", "1T", "-1", "nan", "inf", "1e30", "1M5", "1,5M", "é",
        ] {
            assert_eq!(size(text), None, "{text}");
        }
    }

    #[test]
    fn integers_have_the_bases_of_c_and_no_junk() {
        assert_eq!(
            ["10", "010", "0x10", "0b10", "0"].map(integer),
            [10, 8, 16, 2, 0].map(Some)
        );
        assert_eq!(["", "1.5", "ten", "08", "-1", "0x"].map(integer), [None; 6]);
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn a_written_size_reads_back(number in 0..1usize << 22, power in 0..4usize) {
            let text = format!("{number}{}", ["", "K", "m", "GiB"][power]);
            prop_assert_eq!(size(&text), Some(number << (10 * power)));
        }

        #[test]
        fn only_text_with_a_digit_is_a_size(text in "[0-9xXekKMgib. +é-]{0,8}") {
            prop_assert!(size(&text).is_none() || text.contains(|c: char| c.is_ascii_digit()));
        }
    }
}
