//! How many bytes each rank sends to each other in alltoallv.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::size::OperationSize;
use crate::error::{Error, ErrorKind, Result};
use crate::record::{RankTraffic, Traffic};

#[derive(Clone, Debug)]
pub enum Flows {
    Generated { spread: f64 },
    Matrix(Matrix),
}

/// A traffic matrix, in bytes. Rows are senders and columns are receivers.
#[derive(Clone, Debug)]
pub struct Matrix {
    rows: Vec<Vec<usize>>,
    scale: f64,
}

impl Flows {
    /// `total` is the size that the generated pattern shares out.
    pub(super) fn bytes(&self, from: usize, to: usize, ranks: usize, total: usize) -> usize {
        match *self {
            Self::Matrix(ref matrix) => matrix.rows[from][to],
            Self::Generated { .. } if ranks == 1 => total & !15,
            Self::Generated { spread } => {
                let distance = ((to + ranks - from) % ranks) as f64;
                let even = total as f64 / ranks as f64;
                let weighted = distance * total as f64 / (ranks * (ranks - 1) / 2) as f64;
                ((1.0 - spread) * even + spread * weighted) as usize & !15
            }
        }
    }

    pub(super) fn of_rank(&self, rank: usize, ranks: usize, total: usize) -> RankTraffic {
        let sum =
            |bytes: &dyn Fn(usize) -> usize| (0..ranks).map(bytes).fold(0, usize::saturating_add);
        RankTraffic {
            send_bytes: sum(&|peer| self.bytes(rank, peer, ranks, total)),
            receive_bytes: sum(&|peer| self.bytes(peer, rank, ranks, total)),
        }
    }

    /// The size column shows the busiest rank's total. `even` is the size of a plain all-to-all.
    pub(super) fn operation_size(&self, even: OperationSize, ranks: usize) -> OperationSize {
        let (distinct_ranks, count) = match self {
            Self::Generated { .. } => (1, even.count),
            Self::Matrix(_) => (ranks, 0),
        };
        let totals = (0..distinct_ranks).map(|rank| self.of_rank(rank, ranks, even.bytes));
        let bytes = totals
            .map(|total| total.send_bytes.max(total.receive_bytes))
            .max();
        OperationSize {
            bytes: bytes.unwrap_or(0),
            count,
        }
    }

    pub(super) fn check(&self, ranks: usize, max_bytes: usize) -> Result<()> {
        let Self::Matrix(Matrix { rows, .. }) = self else {
            return Ok(());
        };
        if rows.len() < ranks {
            let cause = format!("has {} rows, but there are {ranks} ranks", rows.len());
            return Err(Matrix::error(
                cause,
                "Give it a row and a column for each rank.",
            ));
        }
        let needed = self
            .operation_size(OperationSize { bytes: 0, count: 0 }, ranks)
            .bytes;
        if needed > max_bytes {
            let cause = format!(
                "has its busiest rank move {needed} bytes, but the buffers hold {max_bytes}"
            );
            return Err(Matrix::error(
                cause,
                "Raise -b and -e, or lower the matrix's scale.",
            ));
        }
        Ok(())
    }

    pub fn summary(&self) -> Traffic {
        match *self {
            Self::Generated { spread } => Traffic::Generated { spread },
            Self::Matrix(Matrix { ref rows, scale }) => {
                let mut hasher = DefaultHasher::new();
                rows.hash(&mut hasher);
                Traffic::Matrix {
                    scale,
                    dimension: rows.len(),
                    checksum: format!("{:016x}", hasher.finish()),
                }
            }
        }
    }
}

impl Matrix {
    /// Parse a square matrix of numbers separated by blanks. Empty lines and `#` comments are
    /// ignored.
    pub fn parse(text: &str, scale: f64) -> Result<Self> {
        const FORM: &str =
            "Write a square of byte counts separated by blanks, a row for each sender.";
        let mut rows: Vec<Vec<usize>> = Vec::new();
        for (line, number) in text.trim_start_matches('\u{feff}').lines().zip(1..) {
            let cell = |word: &str| match word.parse::<f64>() {
                Ok(bytes) if bytes >= 0.0 && bytes * scale < usize::MAX as f64 => {
                    Ok((bytes * scale) as usize & !15)
                }
                _ => Err(Self::error(
                    format!("has '{word:.40}' in line {number}"),
                    FORM,
                )),
            };
            let words = line
                .split('#')
                .next()
                .unwrap_or_default()
                .split_whitespace();
            let row: Vec<usize> = words.map(cell).collect::<Result<_>>()?;
            match rows.first().map(Vec::len) {
                _ if row.is_empty() => {}
                Some(columns) if columns != row.len() => {
                    let cause =
                        format!("has {} columns in line {number}, not {columns}", row.len());
                    return Err(Self::error(cause, FORM));
                }
                _ => rows.push(row),
            }
        }
        match rows.first().map(Vec::len) {
            None => Err(Self::error("is empty", FORM)),
            Some(columns) if columns != rows.len() => Err(Self::error(
                format!("has {} rows but {columns} columns", rows.len()),
                FORM,
            )),
            Some(_) => Ok(Self { rows, scale }),
        }
    }

    /// Any problem with the matrix is an internal error, because nccl-tests exits with that code.
    pub fn error(cause: impl std::fmt::Display, remedy: &str) -> Error {
        ErrorKind::Internal.error(format!("the alltoallv traffic matrix {cause}"), remedy)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_spread_moves_traffic_from_near_ranks_to_far_ones() {
        let row = |spread| [0, 1, 2, 3].map(|to| Flows::Generated { spread }.bytes(1, to, 4, 960));
        assert_eq!(row(0.0), [240; 4]);
        assert_eq!(row(1.0), [480, 0, 160, 320]);
        assert_eq!(row(0.5), [352, 112, 192, 272]);
    }

    #[test]
    fn a_matrix_reads_the_same_however_it_was_saved() {
        for text in [
            "100 200\n50 1e3",
            "\u{feff}100\t200\r\n\r\n 50  1000.0 \r\n",
            "# bytes\n100 200 # rank 0\n+50 1E3\n",
        ] {
            assert_eq!(
                Matrix::parse(text, 2.0).unwrap().rows,
                [[192, 400], [96, 2000]]
            );
        }
    }

    #[test]
    fn a_bad_matrix_is_refused_with_its_cause() {
        for (text, cause) in [
            ("\n", "is empty"),
            ("1 2\n3", "1 columns in line 2"),
            ("1 2", "1 rows but 2 columns"),
            ("1,2\n3,4", "'1,2' in line 1"),
            ("1 2\n\n3 -4", "'-4' in line 3"),
            ("nan", "'nan'"),
            ("1e30", "'1e30'"),
        ] {
            let error = Matrix::parse(text, 1.0).unwrap_err();
            assert!(error.cause.contains(cause), "{error}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]
        #[test]
        fn no_rank_moves_more_than_the_size(spread in 0.0..=1.0, ranks in 1..40usize, share in 0..1usize << 30) {
            let (flows, total) = (Flows::Generated { spread }, 16 * share * ranks);
            let bytes = flows.operation_size(OperationSize { bytes: total, count: 0 }, ranks).bytes;
            prop_assert!(bytes <= total && total - bytes <= 16 * ranks);
            let even = RankTraffic { send_bytes: bytes, receive_bytes: bytes };
            prop_assert!((0..ranks).all(|rank| flows.of_rank(rank, ranks, total) == even));
        }

        #[test]
        fn any_text_is_a_square_or_an_error(text in "[0-9e.# \t\r\n-]{0,24}") {
            if let Ok(Matrix { rows, .. }) = Matrix::parse(&text, 1.5) {
                prop_assert!(rows.iter().all(|row| row.len() == rows.len()));
            }
        }
    }
}
