//! nccl-tests' environment variables, and ours.

use std::fs::File;
use std::io::{self, Read};

use super::values::integer;
use crate::bench::collective::{Flows, Matrix};
use crate::error::{ErrorKind, Result};
use crate::record::{Split, SplitOp};

/// Enough for some 5,000 ranks.
const MAX_MATRIX_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy)]
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    /// An empty variable counts as unset.
    pub fn text(self, name: &str) -> Option<String> {
        (self.0)(name).filter(|value| !value.trim().is_empty())
    }

    pub fn parsed<T>(
        self,
        name: &str,
        form: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        let read = |value: String| {
            parse(value.trim()).ok_or_else(|| {
                ErrorKind::Usage.error(
                    format!("{name} is '{value}'"),
                    format!("Set it to {form}, or unset it."),
                )
            })
        };
        self.text(name).map(read).transpose()
    }

    pub fn switch(self, name: &str) -> Result<bool> {
        Ok(self
            .parsed(name, "0 or 1", integer)?
            .is_some_and(|number| number != 0))
    }

    fn number(self, name: &str) -> Result<Option<f64>> {
        self.parsed(name, "a number", |text| {
            text.parse().ok().filter(|number: &f64| number.is_finite())
        })
    }

    /// As in nccl-tests, -1 is the same as unset.
    pub fn min_busbw(self) -> Result<Option<f64>> {
        Ok(self
            .number("NCCL_TESTS_MIN_BW")?
            .filter(|&floor| floor != -1.0))
    }

    pub fn first_gpu(self) -> Result<Option<usize>> {
        let index = |text: &str| text.parse::<i32>().ok().filter(|&index| index >= -1);
        let index = self.parsed("NCCL_TESTS_DEVICE", "a GPU's index", index)?;
        Ok(index.and_then(|index| index.try_into().ok()))
    }

    pub fn split(self) -> Result<Option<Split>> {
        let mask = |text: &str| {
            let operand = integer(&format!(
                "0x{}",
                text.to_ascii_lowercase().trim_start_matches("0x")
            ))?;
            Some(Split {
                op: SplitOp::And,
                operand,
            })
        };
        match self.parsed("NCCL_TESTS_SPLIT_MASK", "a hexadecimal number", mask)? {
            None => self.parsed(
                "NCCL_TESTS_SPLIT",
                "AND, OR, MOD or DIV and a number, like 'MOD 8'",
                split,
            ),
            mask => Ok(mask),
        }
    }

    pub fn flows(self) -> Result<Flows> {
        let Some(path) = self.text("NCCL_TESTS_ALLTOALLV_MATRIX_FILE") else {
            let spread = self.number("NCCL_TESTS_ALLTOALLV_SPREAD")?.unwrap_or(1.0);
            return Ok(Flows::Generated {
                spread: spread.clamp(0.0, 1.0),
            });
        };
        let scale = self
            .number("NCCL_TESTS_ALLTOALLV_MATRIX_SCALE")?
            .unwrap_or(1.0);
        let text =
            File::open(&path).and_then(|file| io::read_to_string(file.take(MAX_MATRIX_BYTES + 1)));
        let text = text.map_err(|cause| {
            let cause = format!("{path} cannot be read: {cause}");
            Matrix::error(cause, "Give every rank a path to it as plain UTF-8 text.")
        })?;
        if text.len() as u64 > MAX_MATRIX_BYTES {
            return Err(Matrix::error(
                format!("{path} is over 256 MiB"),
                "Cut it to the job's ranks.",
            ));
        }
        Matrix::parse(&text, scale.max(0.0)).map(Flows::Matrix)
    }
}

fn split(text: &str) -> Option<Split> {
    const OPS: [([&str; 2], SplitOp); 4] = [
        (["and", "&"], SplitOp::And),
        (["or", "|"], SplitOp::Or),
        (["mod", "%"], SplitOp::Mod),
        (["div", "/"], SplitOp::Div),
    ];
    let text = text.to_ascii_lowercase();
    OPS.into_iter().find_map(|(spellings, op)| {
        let operand = integer(
            spellings
                .iter()
                .find_map(|spelling| text.strip_prefix(spelling))?,
        )?;
        let divides = matches!(op, SplitOp::Mod | SplitOp::Div);
        let operand = operand & i32::MAX as usize;
        (operand > 0 || !divides).then_some(Split { op, operand })
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn group_of_13(split: &str, mask: &str) -> Option<usize> {
        let lookup =
            |name: &str| Some(if name.ends_with("MASK") { mask } else { split }.to_owned());
        let split = Variables(&lookup).split().ok()?;
        Some(split.map_or(0, |split| split.group_of(13)))
    }

    #[test]
    fn every_spelling_of_a_split_is_read() {
        for (text, group) in [
            ("AND 0x7", 5),
            ("&0b110", 4),
            ("or 2", 15),
            ("| 020", 29),
            ("Mod8", 5),
            ("%  4\r", 1),
            ("DIV 4", 3),
            ("/13", 1),
            ("", 0),
        ] {
            assert_eq!(group_of_13(text, ""), Some(group), "{text}");
        }
        assert_eq!(group_of_13("MOD 2", "1c"), Some(12));
        assert_eq!(group_of_13("", "0X7"), Some(5));
    }

    #[test]
    fn a_split_that_makes_no_sense_is_refused() {
        for text in ["MOD 0", "/0", "XOR 1", "8", "MOD"] {
            assert_eq!(group_of_13(text, ""), None, "{text}");
        }
    }
}
