//! Collects the faults of one host, from the common checks and from each transport's checks.

use crate::record::{Code, Finding, Host, Port, Severity};

pub struct HostCheck<'a> {
    pub host: &'a Host,
    /// The ports that are up, can be opened, have their library and are not ignored.
    pub usable_ports: Vec<&'a Port>,
    pub findings: Vec<Finding>,
}

impl HostCheck<'_> {
    /// Adds a finding with its code's usual severity.
    pub fn report(
        &mut self,
        code: Code,
        message: impl Into<String>,
        evidence: impl Into<String>,
        remedy: &str,
    ) {
        self.report_as(code.severity(), code, message, evidence, remedy);
    }

    pub fn report_as(
        &mut self,
        severity: Severity,
        code: Code,
        message: impl Into<String>,
        evidence: impl Into<String>,
        remedy: &str,
    ) {
        let finding = Finding::new(code, message, remedy)
            .with_severity(severity)
            .at(&self.host.name);
        self.findings.push(Finding {
            evidence: Some(evidence.into()),
            ..finding
        });
    }

    /// Reports that the NCCL plugin called `name` is not in `folder`, where it is usually installed.
    pub fn report_missing_plugin(&mut self, severity: Severity, name: &str, folder: &str) {
        self.report_as(
            severity,
            Code::PluginMissing,
            format!("the fabric needs NCCL's {name} plugin, which was not found"),
            format!("nothing in {folder}, LD_LIBRARY_PATH or the folders of ld.so.conf"),
            "Install it, or mount it into the container.",
        );
    }
}
