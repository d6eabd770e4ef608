//! The collectives, as a table.

use super::puts::{self, Puts};
use super::schedule::{self, RankParams, Schedule};
use super::size::OperationSize;
use crate::backend::step::Primitive;

/// What nccl-tests' `redop` column shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpColumn {
    /// The sweep runs once for each op of `-o`.
    Chosen,
    None,
    Blank,
}

#[derive(Debug)]
pub struct Collective {
    pub name: &'static str,
    pub op_column: OpColumn,
    pub rooted: bool,
    /// The size is shared out among the ranks, and the count is one rank's share.
    pub divided: bool,
    /// If this is false, NCCL leaves the result undefined when the buffers overlap.
    pub works_in_place: bool,
    pub(super) needs_power_of_two: bool,
    pub can_use_nvls: bool,
    pub(super) max_peers: Option<i32>,
    /// For n ranks, algbw is `alg_factor(n) * size / time`, and busbw is `bus_factor(n) * algbw`.
    pub(super) alg_factor: fn(f64) -> f64,
    pub bus_factor: fn(f64) -> f64,
    schedule: fn(&RankParams) -> Schedule,
    puts: Option<Puts>,
}

fn remote_fraction(n: f64) -> f64 {
    (n - 1.0) / n
}

const WHOLE: Collective = Collective {
    name: "",
    op_column: OpColumn::None,
    rooted: false,
    divided: false,
    works_in_place: true,
    needs_power_of_two: false,
    can_use_nvls: false,
    max_peers: None,
    alg_factor: |_| 1.0,
    bus_factor: |_| 1.0,
    schedule: |_| Schedule::default(),
    puts: None,
};

const DIVIDED: Collective = Collective {
    divided: true,
    bus_factor: remote_fraction,
    ..WHOLE
};

pub(super) static COLLECTIVES: [Collective; 11] = [
    Collective {
        name: "all_reduce",
        can_use_nvls: true,
        op_column: OpColumn::Chosen,
        bus_factor: |n| 2.0 * remote_fraction(n),
        schedule: |params| schedule::reduction(params, Primitive::AllReduce),
        ..WHOLE
    },
    Collective {
        name: "reduce",
        op_column: OpColumn::Chosen,
        rooted: true,
        schedule: |params| schedule::reduction(params, Primitive::Reduce),
        ..WHOLE
    },
    Collective {
        name: "broadcast",
        rooted: true,
        schedule: schedule::broadcast,
        puts: Some(puts::broadcast),
        ..WHOLE
    },
    Collective {
        name: "sendrecv",
        op_column: OpColumn::Chosen,
        works_in_place: false,
        max_peers: Some(2),
        schedule: schedule::ring,
        puts: Some(puts::ring),
        ..WHOLE
    },
    Collective {
        name: "all_gather",
        can_use_nvls: true,
        schedule: |params| schedule::gather(params, Primitive::AllGather),
        puts: Some(puts::all_gather),
        ..DIVIDED
    },
    Collective {
        name: "gather",
        rooted: true,
        schedule: |params| schedule::gather(params, Primitive::Gather),
        puts: Some(puts::gather),
        ..DIVIDED
    },
    Collective {
        name: "reduce_scatter",
        can_use_nvls: true,
        op_column: OpColumn::Chosen,
        schedule: schedule::reduce_scatter,
        ..DIVIDED
    },
    Collective {
        name: "scatter",
        rooted: true,
        schedule: schedule::scatter,
        puts: Some(puts::scatter),
        ..DIVIDED
    },
    Collective {
        name: "alltoall",
        works_in_place: false,
        schedule: schedule::all_to_all,
        puts: Some(puts::all_to_all),
        ..DIVIDED
    },
    Collective {
        name: "alltoallv",
        works_in_place: false,
        schedule: schedule::all_to_all,
        ..DIVIDED
    },
    Collective {
        name: "hypercube",
        op_column: OpColumn::Blank,
        needs_power_of_two: true,
        alg_factor: remote_fraction,
        bus_factor: |_| 1.0,
        schedule: schedule::hypercube,
        ..DIVIDED
    },
];

impl Collective {
    pub fn named(name: &str) -> Option<&'static Self> {
        COLLECTIVES
            .iter()
            .find(|collective| collective.name == name)
    }

    pub fn has_uneven_flows(&self) -> bool {
        self.name == "alltoallv"
    }

    pub fn has_puts(&self) -> bool {
        self.puts.is_some()
    }

    /// With `-H`, one-sided puts replace the steps. The inputs and outputs stay the same.
    pub(super) fn schedule_of(&self, params: &RankParams, rma_contexts: Option<usize>) -> Schedule {
        let mut schedule = (self.schedule)(params);
        if let Some((puts, contexts)) = self.puts.zip(rma_contexts) {
            schedule.steps = vec![puts(params, contexts)];
        }
        schedule
    }

    /// A size rounds down to whole elements, and a rank's share to a multiple of 16 bytes.
    pub(super) fn operation_size(&self, size: usize, width: usize, ranks: usize) -> OperationSize {
        let (share_bytes, shares) = match self.divided {
            true => (size / ranks / 16 * 16, ranks),
            false => (size / width * width, 1),
        };
        OperationSize {
            bytes: share_bytes * shares,
            count: share_bytes / width,
        }
    }
}
