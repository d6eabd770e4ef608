//! The transport flags, which all executables share.

use std::path::PathBuf;

use clap::Args;

use super::variables::Variables;
use crate::error::{ErrorKind, Result};
use crate::record::{Code, spelling};
use crate::transport::{Feature, TransportMode, TransportRequest, kinds};
use crate::verdict::allowance;

const HEADING: &str = "Transport";

#[derive(Debug, Args)]
pub struct TransportFlags {
    #[arg(long, value_name = "NAME", value_parser = parse_mode, help = help(), help_heading = HEADING)]
    transport: Option<TransportMode>,
    /// Switch NVLink and shared memory off, so that all traffic goes through the NICs
    #[arg(long = "network-only", help_heading = HEADING)]
    network_only: bool,
    /// The RDMA ports of the GPUs' fabric, like =mlx5_0,mlx5_1 or ^mlx5_8 [default: NCCL_IB_HCA, or a guess from the layout]
    #[arg(long, value_name = "LIST", value_parser = nic_list, help_heading = HEADING)]
    nics: Option<String>,
    /// Report the findings with these codes, but let them fail nothing
    #[arg(long, value_name = "CODES", value_delimiter = ',', value_parser = allowed_code, help_heading = HEADING)]
    allow: Vec<Code>,
}

#[derive(Debug, Args)]
pub struct RequireFlag {
    /// Fail unless these are seen in use: any of gpudirect, nvls and mnnvl
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = feature, help_heading = HEADING)]
    pub require: Vec<Feature>,
}

impl TransportFlags {
    pub fn transport_request(&self, variables: Variables) -> Result<TransportRequest> {
        let mode = match self.transport {
            None => variables
                .parsed("BUSBW_TRANSPORT", &mode_names(), mode)?
                .unwrap_or_default(),
            Some(mode) => mode,
        };
        if mode == TransportMode::Inherit && self.network_only {
            let cause = "--network-only sets variables, and --transport inherit sets none";
            return Err(ErrorKind::Usage.error(cause, "Leave one of them out."));
        }
        Ok(TransportRequest {
            mode,
            network_only: self.network_only,
            nics: self.nics.clone(),
            allowed: self.allow.clone(),
            ..TransportRequest::default()
        })
    }
}

/// The transports' names, like `a, b or c`.
fn transport_names() -> String {
    let mut names = Vec::from_iter(kinds::named().map(spelling));
    let last = names.pop().unwrap_or_default();
    format!("{} or {last}", names.join(", "))
}

fn mode_names() -> String {
    format!("auto, inherit, {}", transport_names())
}

fn help() -> String {
    let names = transport_names();
    format!("auto, inherit (set nothing), {names} [default: BUSBW_TRANSPORT, or auto]")
}

fn parse_mode(name: &str) -> std::result::Result<TransportMode, String> {
    mode(name).ok_or_else(|| format!("expected {}", mode_names()))
}

fn mode(name: &str) -> Option<TransportMode> {
    let mut modes = kinds::named()
        .map(TransportMode::Named)
        .chain([TransportMode::Auto, TransportMode::Inherit]);
    modes.find(|mode| mode.to_string().eq_ignore_ascii_case(name))
}

fn feature(name: &str) -> std::result::Result<Feature, &'static str> {
    let mut features = [Feature::Gpudirect, Feature::Nvls, Feature::Mnnvl].into_iter();
    features
        .find(|feature| spelling(feature).eq_ignore_ascii_case(name.trim()))
        .ok_or("expected gpudirect, nvls or mnnvl")
}

/// NCCL reads any text as a list. The flag refuses what can only be a mistake.
fn nic_list(list: &str) -> std::result::Result<String, &'static str> {
    let rest = list.strip_prefix('^').unwrap_or(list);
    let is_entry = |entry: &str| {
        let (name, port) = entry.split_once(':').unwrap_or((entry, "1"));
        let is_odd = |c: char| c.is_whitespace() || "^=*?/".contains(c);
        !name.is_empty() && !name.contains(is_odd) && port.parse::<u32>().is_ok()
    };
    let mut entries = rest.strip_prefix('=').unwrap_or(rest).split(',');
    entries.all(is_entry).then(|| list.into()).ok_or(
        "expected NAME or NAME:PORT, separated by commas; start with ^ to exclude them, with = for whole names, or with ^=",
    )
}

fn allowed_code(name: &str) -> std::result::Result<Code, String> {
    let code = serde_json::from_value(name.trim().into()).map_err(|_| {
        "no finding has this code: expected one like port_down, from docs/findings.md".to_owned()
    })?;
    match allowance::refusal(code) {
        Some(reason) => Err(format!("it cannot be allowed: {reason}")),
        None => Ok(code),
    }
}

/// The saved machine tree, if one is named. It must exist, because a missing tree would look like a
/// machine without faults.
pub fn sysroot(flag: Option<PathBuf>, variables: Variables) -> Result<Option<PathBuf>> {
    match flag.or_else(|| variables.text("BUSBW_SYSROOT").map(PathBuf::from)) {
        Some(root) if !root.is_dir() => Err(ErrorKind::Usage.error(
            format!("the machine tree {} is not a folder", root.display()),
            "Name a folder that holds sys/, dev/ and proc/, as busbw doctor --capture makes.",
        )),
        root => Ok(root),
    }
}
