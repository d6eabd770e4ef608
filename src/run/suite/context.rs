//! What stays the same throughout a suite.

use super::collector::Collector;
use super::plan::Plan;
use crate::bench::collective_backend;
use crate::error::Result;
use crate::job::Job;
use crate::machine::Machine;
use crate::record::{Backend, Host};
use crate::run::recording::Session;
use crate::run::request::Options;
use crate::run::startup::setup::{Setup, UserSettings};
use crate::transport::logging::LogSettings;

#[derive(Clone, Copy)]
pub struct SuiteContext<'a> {
    pub plan: &'a Plan,
    pub options: &'a Options,
    pub user: &'a UserSettings,
    pub job: &'a Job,
    pub machine: &'a Machine,
    pub host: &'a Host,
    /// A host where this is an error is left out in the first stage.
    pub setup: &'a Result<Setup>,
    pub log_settings: &'a LogSettings,
    pub session: &'a Session<'a>,
    pub collector: &'a Collector<'a>,
    pub has_gpus: bool,
}

impl<'a> SuiteContext<'a> {
    pub fn setup(self) -> Result<&'a Setup> {
        self.setup.as_ref().map_err(Clone::clone)
    }

    pub fn backend(self) -> Backend {
        collective_backend(self.has_gpus)
    }
}
