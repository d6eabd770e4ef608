//! The lines of nccl-tests' `comm_ops_perf`, exact to the space.

use super::View;
use crate::error::ErrorKind;
use crate::record::{Benchmark, Record, Row, TimedCall, Timer};

#[derive(Clone, Copy, Debug, Default)]
pub struct Table {
    /// `-A`
    pub all_timers: bool,
    /// `-v`
    pub verbose: bool,
}

impl Table {
    fn shown(&self, row: &Row) -> Option<TimedCall> {
        row.call()
            .filter(|call| self.all_timers || label(call.timer).starts_with("NCCL"))
    }
}

impl View for Table {
    fn round(&mut self, row: &Row) -> String {
        let Some(call) = self.shown(row).filter(|_| self.verbose) else {
            return String::new();
        };
        let [max, mean, stdev] = milliseconds(row, call);
        format!(
            "{:>36}: Max {max:9.3} ms, Avg {mean:8.3} ms, Stddev {stdev:8.3} ms, [{:4}/{:4}]\n",
            label(call.timer),
            call.callers,
            call.ranks,
        )
    }

    fn finished(&mut self, _record: &Record, benchmark: &Benchmark) -> String {
        let rows = benchmark.rows.iter();
        let mut rows = Vec::from_iter(rows.filter_map(|row| Some((row, self.shown(row)?))));
        rows.sort_by_key(|(_, call)| call.timer);
        let mut text = String::from_iter(rows.into_iter().map(|(row, call)| summary(row, call)));
        let settings = benchmark.comm_ops();
        if let Some(ranks) = settings.and_then(|settings| settings.root_every) {
            text += &format!(
                "Note: Scalable Comm Initialization was performed with a root for every {ranks} ranks.\n"
            );
        }
        text
    }
}

/// The words by which scripts know that a library failed.
pub fn failure(kind: Option<ErrorKind>) -> &'static str {
    match kind {
        Some(ErrorKind::Nccl) => "NCCL failure\n",
        Some(ErrorKind::Cuda) => "Cuda failure\n",
        _ => "",
    }
}

fn summary(row: &Row, call: TimedCall) -> String {
    let [max, mean, stdev] = milliseconds(row, call);
    format!(
        "SUMMARY: Comm size {:4}, {:>36}: Max {max:8.3} ms, Avg {mean:8.3} ms, Stddev {stdev:8.3} ms, Collectives {:3}\n",
        call.ranks,
        label(call.timer),
        row.iterations,
    )
}

fn milliseconds(row: &Row, call: TimedCall) -> [f64; 3] {
    [row.slowest_time_us, row.time_us, Some(call.stdev_us)].map(|us| us.unwrap_or(0.0) / 1e3)
}

fn label(timer: Timer) -> &'static str {
    match timer {
        Timer::MpiInit => "(MPI) Initialization",
        Timer::MpiBarrier => "(MPI) Barrier",
        Timer::MpiAllgatherv => "(MPI) Allgatherv for ncclUniqueId",
        Timer::Allocate => "(CUDA) Allocate mem and streams",
        Timer::Init => "NCCL ncclCommInitRankScalable",
        Timer::Split => "NCCL ncclCommSplit",
        Timer::Grow => "NCCL ncclCommGrow",
        Timer::AllReduce => "NCCL ncclAllReduce",
        Timer::Finalize => "NCCL ncclCommFinalize",
        Timer::Destroy => "NCCL ncclCommDestroy",
        Timer::Abort => "NCCL ncclCommAbort",
        Timer::Shrink => "NCCL ncclCommShrink",
        Timer::CudaInit => "(CUDA) Initialization",
        Timer::StreamSynchronize => "(CUDA) Stream Synchronize",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_have_the_widths_of_nccl_tests() {
        let call = TimedCall {
            timer: Timer::Shrink,
            ranks: 16,
            callers: 8,
            stdev_us: 250.0,
        };
        let row = Row {
            iterations: 2,
            time_us: Some(12_500.0),
            slowest_time_us: Some(1_013_000.0),
            details: crate::record::Details::Call(call),
            ..Row::default()
        };
        assert_eq!(
            summary(&row, call),
            "SUMMARY: Comm size   16,                  NCCL ncclCommShrink: \
             Max 1013.000 ms, Avg   12.500 ms, Stddev    0.250 ms, Collectives   2\n"
        );
        let mut table = Table::default();
        assert_eq!(table.round(&row), "");
        table.verbose = true;
        assert_eq!(
            table.round(&row),
            "                 NCCL ncclCommShrink: \
             Max  1013.000 ms, Avg   12.500 ms, Stddev    0.250 ms, [   8/  16]\n"
        );
    }
}
