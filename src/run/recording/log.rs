//! The libraries' log, as the benchmarks see it.

use super::relay::Relay;
use crate::bench::{EventSink, NcclLog};
use crate::error::Result;
use crate::job::Job;
use crate::record::{Event, GinBackend, Tuning};
use crate::transport::log::ParsedLog;

pub struct CapturedLog<'a> {
    pub job: &'a Job,
    pub sink: &'a dyn EventSink,
    /// `None` until the log is being captured.
    pub relay: Option<&'a Relay>,
    /// With a table, lines wait for the gaps between its rows.
    pub has_table: bool,
}

impl NcclLog for CapturedLog<'_> {
    fn flush(&self) -> Result<()> {
        let Some(relay) = self.relay.filter(|_| self.has_table) else {
            return Ok(());
        };
        let by_rank = self.job.gather(&relay.collect())?;
        let lines = by_rank.unwrap_or_default().concat();
        if !lines.is_empty() {
            self.sink.send(Event::Log(lines));
        }
        Ok(())
    }

    fn parsed(&self) -> ParsedLog {
        let parsed = self.relay.map(|relay| relay.parsed(|_| {}));
        parsed.unwrap_or_default()
    }

    fn add_line(&self, line: &str) {
        if let Some(relay) = self.relay {
            relay.parsed(|log| log.add_line(line));
        }
    }

    fn add_puts(&self, backend: GinBackend) {
        if let Some(relay) = self.relay {
            relay.parsed(|log| log.add_puts(backend));
        }
    }

    fn take_tuning(&self) -> Option<Tuning> {
        self.relay?.take_tuning()
    }
}
