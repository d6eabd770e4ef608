//! The sizes of a run, how its ranks are grouped, and the bytes of a token.

use std::collections::HashSet;
use std::hash::Hash;

use serde::Serialize;

use crate::error::{ErrorKind, Result};
use crate::measure::tokens::{LINE, MAX_TOPK};
use crate::record::DataType;

/// How many channels of an FP8 payload share one scale.
pub const BLOCK: usize = 128;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct MoeShape {
    pub tokens: usize,
    pub hidden: usize,
    pub topk: usize,
    pub experts: usize,
    pub alignment: usize,
    pub biases: usize,
}

/// One rank's view of the job.
#[derive(Clone, Debug)]
pub struct Topology {
    pub rank: usize,
    pub ranks: usize,
    /// DeepEP's scale-up ranks. A token crosses the network once for each group.
    pub group_size: usize,
    /// This many consecutive ranks reach each other by load and store.
    pub team_size: usize,
    /// For each rank, whether this one reaches it through the network.
    pub is_remote: Vec<bool>,
}

/// A dispatched token: payload, scales, experts, weights, source.
#[derive(Clone, Copy, Debug)]
pub struct TokenRow {
    pub datatype: DataType,
    pub scales_at: usize,
    pub ids_at: usize,
    pub weights_at: usize,
    pub source_at: usize,
    pub bytes: usize,
}

/// What a combine returns for a token: BF16 values, then the weights.
#[derive(Clone, Copy, Debug)]
pub struct SumRow {
    pub weights_at: usize,
    pub bytes: usize,
}

impl MoeShape {
    pub fn tokens_of(&self, rank: usize) -> usize {
        self.tokens.saturating_sub(rank).max(1)
    }

    /// The job-wide numbers of a rank's tokens.
    pub fn sources_of(&self, rank: usize) -> std::ops::Range<usize> {
        rank * self.tokens..rank * self.tokens + self.tokens_of(rank)
    }

    pub fn token_row(&self, datatype: DataType) -> TokenRow {
        let scales_at = self.hidden * datatype.width();
        let scales = if datatype.is_fp8() {
            self.hidden.div_ceil(BLOCK)
        } else {
            0
        };
        let ids_at = scales_at + 4 * scales;
        let source_at = ids_at + 8 * self.topk;
        TokenRow {
            datatype,
            scales_at,
            ids_at,
            weights_at: ids_at + 4 * self.topk,
            source_at,
            bytes: (source_at + 4).next_multiple_of(LINE),
        }
    }

    pub fn sum_row(&self) -> SumRow {
        let weights_at = (2 * self.hidden).next_multiple_of(LINE);
        SumRow {
            weights_at,
            bytes: (weights_at + 4 * self.topk).next_multiple_of(LINE),
        }
    }

    /// The longest row of any kind.
    pub fn max_row_bytes(&self) -> usize {
        let rows =
            [DataType::F8e4m3, DataType::Bfloat16].map(|datatype| self.token_row(datatype).bytes);
        rows.into_iter().fold(self.sum_row().bytes, usize::max)
    }

    /// The bytes of a token as DeepEP counts them: with 64-bit ids, and without the source or
    /// padding.
    pub fn counted_dispatch_bytes(&self, datatype: DataType) -> usize {
        self.token_row(datatype).ids_at + 12 * self.topk
    }

    pub fn counted_combine_bytes(&self) -> usize {
        2 * self.hidden + 4 * self.topk
    }

    /// The limits are DeepEP's, except the last. That one exists because the kernels count a job's
    /// choices in 32 bits.
    pub fn check(&self, datatypes: &[DataType], ranks: usize) -> Result<()> {
        let Self {
            tokens,
            hidden,
            topk,
            experts,
            ..
        } = *self;
        let unit = datatypes
            .iter()
            .map(|datatype| 32 / datatype.width())
            .fold(16, usize::max);
        let (cause, remedy): (String, String) = if topk > MAX_TOPK.min(experts) {
            (
                format!("--num-topk {topk} is above {MAX_TOPK}, or above the {experts} experts"),
                "A token's experts are distinct: lower it.".into(),
            )
        } else if !hidden.is_multiple_of(unit) {
            (
                format!("--hidden {hidden} does not make rows of a multiple of 32 bytes"),
                format!("Use a multiple of {unit}."),
            )
        } else if ranks > 1024 {
            (
                format!("{ranks} ranks are above the limit of 1024"),
                "Start fewer.".into(),
            )
        } else if !experts.is_multiple_of(ranks) {
            (
                format!("--num-experts {experts} cannot be shared evenly among {ranks} ranks"),
                format!(
                    "Use a multiple of {ranks}, such as {}.",
                    (experts - experts % ranks).max(ranks)
                ),
            )
        } else if experts > 2048 || experts / ranks > 256 {
            (
                format!(
                    "--num-experts {experts} is above 2048, or above 256 for each of {ranks} rank(s)"
                ),
                "Lower it.".into(),
            )
        } else if tokens * ranks > 1 << 26 {
            (
                format!("{ranks} ranks of {tokens} tokens are above 2^26 in all"),
                "Lower --num-tokens.".into(),
            )
        } else {
            return Ok(());
        };
        Err(ErrorKind::Usage.error(cause, remedy))
    }
}

impl Topology {
    /// `hosts` identifies each rank's host. `team_size` comes from the library, if it reports one.
    /// Otherwise each host is a team.
    pub fn new<Host: Eq + Hash>(
        rank: usize,
        hosts: &[Host],
        team_size: Option<usize>,
        is_hybrid: bool,
    ) -> Self {
        let blocks = Vec::from_iter(hosts.chunk_by(|a, b| a == b));
        let distinct = HashSet::<_>::from_iter(hosts).len();
        let is_even =
            blocks.len() == distinct && blocks.iter().all(|block| block.len() == blocks[0].len());
        let team = team_size.or(is_even.then(|| blocks[0].len()));
        let team_size = team.unwrap_or(1);
        let is_remote =
            |peer: usize| hosts[peer] != hosts[rank] && peer / team_size != rank / team_size;
        Self {
            rank,
            ranks: hosts.len(),
            group_size: team.filter(|_| is_hybrid).unwrap_or(hosts.len()),
            team_size,
            is_remote: (0..hosts.len()).map(is_remote).collect(),
        }
    }

    pub fn groups(&self) -> usize {
        self.ranks / self.group_size
    }
}
