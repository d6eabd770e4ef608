//! What a measuring executable has been asked to do.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::suite;
use crate::bench::{collective, comm_ops, expert, memcpy, p2p};
use crate::output::{self, Style, View, nvbandwidth, pairs, table};
use crate::record::{Backend, Finding};
use crate::transport::TransportRequest;

#[derive(Clone, Debug)]
pub enum Work {
    Collective(Box<collective::Plan>),
    Copies(memcpy::Plan),
    Pairs(Box<p2p::Plan>),
    Experts(Box<expert::Plan>),
    CommOps(comm_ops::Plan),
    Suite(Box<suite::Plan>),
}

#[derive(Clone, Debug)]
pub struct Request {
    pub work: Work,
    /// `Nccl` for GPU memory, another for host memory. `None` leaves the choice to the machine.
    pub backend: Option<Backend>,
    pub require_gpu: bool,
    pub transport_request: TransportRequest,
    pub sysroot: Option<PathBuf>,
    pub min_busbw_gb_s: Option<f64>,
    pub stall_timeout: Duration,
    pub outputs: Outputs,
    /// Flags that were switched off, and why.
    pub notices: Vec<Finding>,
}

#[derive(Clone, Debug, Default)]
pub struct Outputs {
    /// Standard output is the Record and not the table.
    pub json: bool,
    pub style: Style,
    pub copy_style: nvbandwidth::Style,
    pub expert_style: output::expert::Style,
    pub comm_ops_table: output::comm_ops::Table,
    pub files: Vec<(FileFormat, PathBuf)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    Record,
    Csv,
    NcclJson,
}

impl Request {
    pub(super) fn view(&self) -> Box<dyn View> {
        match &self.work {
            Work::Collective(plan) => Box::new(table::Table::new(
                self.outputs.style.clone(),
                plan.sweep.clone(),
            )),
            Work::Copies(_) => self.outputs.copy_style.view(),
            Work::CommOps(_) => Box::new(self.outputs.comm_ops_table),
            Work::Suite(_) => Box::new(output::suite::Verdict),
            Work::Pairs(_) => Box::new(pairs::Table),
            Work::Experts(_) => Box::new(output::expert::Table::new(self.outputs.expert_style)),
        }
    }

    /// Whether more than one thread may call MPI.
    pub(super) fn has_threads(&self) -> bool {
        matches!(&self.work, Work::Collective(plan) if plan.sweep.threads > 1)
    }

    /// All that ranks must have in common. File names and GPU indices may differ.
    pub(super) fn settings(&self) -> Value {
        let mut settings = match &self.work {
            Work::Collective(plan) => {
                let mut settings = json!(plan.sweep);
                settings["device_kernel"] = json!(plan.sweep.device_kernel);
                settings["collective"] = plan.collective.name.into();
                settings
            }
            Work::Pairs(plan) => json!(plan),
            Work::Experts(plan) => json!(plan),
            Work::CommOps(plan) => json!(plan.settings),
            Work::Suite(plan) => json!(plan),
            Work::Copies(plan) => {
                json!({"copies": plan.settings, "cases": plan.selection, "pair": plan.pair, "as_nvbandwidth": plan.as_nvbandwidth})
            }
        };
        settings[if matches!(self.work, Work::Pairs(_)) {
            "memory"
        } else {
            "backend"
        }] = json!(self.backend);
        settings["stall_timeout"] = self.stall_timeout.as_secs_f64().into();
        settings["transport"] = json!(self.transport_request);
        settings["json_output"] = self.outputs.is_document().into();
        settings["busbw_version"] = env!("CARGO_PKG_VERSION").into();
        settings
    }
}

impl Outputs {
    /// Standard output is one document, which nothing else may be printed into.
    pub(super) fn is_document(&self) -> bool {
        self.json || self.copy_style.is_document()
    }
}
