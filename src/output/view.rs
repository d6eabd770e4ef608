//! The text that is printed to standard output while a benchmark runs.

use crate::record::{Benchmark, Record, Row};

/// Each method returns the text to print at that moment.
pub trait View: Send {
    /// The ranks and versions are known.
    fn placed(&mut self, _record: &Record) -> String {
        String::new()
    }

    fn started(&mut self, _record: &Record, _benchmark: &Benchmark) -> String {
        String::new()
    }

    fn connected(&mut self, _benchmark: &Benchmark) -> String {
        String::new()
    }

    fn row(&mut self, _benchmark: &Benchmark, _row: &Row) -> String {
        String::new()
    }

    fn round(&mut self, _row: &Row) -> String {
        String::new()
    }

    fn finished(&mut self, _record: &Record, _benchmark: &Benchmark) -> String {
        String::new()
    }

    /// The Record has its status, which may be `aborted`.
    fn ended(&mut self, _record: &Record) -> String {
        String::new()
    }
}
