//! The flags about the wire, which all executables share.

use std::path::PathBuf;

use clap::Args;

use super::variables::Variables;
use crate::error::{ErrorKind, Result};
use crate::record::{Wire, spelling};
use crate::transport::{Feature, TransportMode, TransportRequest};

const HEADING: &str = "Transport";
const NAMES: &str = "auto, inherit, efa, efa-gda, infiniband, roce, gib, tcpxo or socket";

#[derive(Debug, Args)]
pub struct TransportFlags {
    /// auto, inherit (set nothing), efa, efa-gda, infiniband, roce, gib, tcpxo or socket
    /// [default: BUSBW_TRANSPORT, or auto]
    #[arg(long, value_name = "NAME", value_parser = |name: &str| mode(name).ok_or(format!("expected {NAMES}")), help_heading = HEADING)]
    transport: Option<TransportMode>,
    /// Switch NVLink and shared memory off, so that all traffic goes through the NICs
    #[arg(long = "network-only", help_heading = HEADING)]
    network_only: bool,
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
                .parsed("BUSBW_TRANSPORT", NAMES, mode)?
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
            ..TransportRequest::default()
        })
    }
}

fn mode(name: &str) -> Option<TransportMode> {
    let mut modes = Wire::NAMED
        .map(TransportMode::Named)
        .into_iter()
        .chain([TransportMode::Auto, TransportMode::Inherit]);
    modes.find(|mode| mode.to_string().eq_ignore_ascii_case(name))
}

fn feature(name: &str) -> std::result::Result<Feature, &'static str> {
    let mut features = [Feature::Gpudirect, Feature::Nvls, Feature::Mnnvl].into_iter();
    features
        .find(|feature| spelling(feature).eq_ignore_ascii_case(name.trim()))
        .ok_or("expected gpudirect, nvls or mnnvl")
}

/// A tree that is not there would pass for a machine with nothing wrong.
pub fn sysroot(flag: Option<PathBuf>, variables: Variables) -> Result<Option<PathBuf>> {
    match flag.or_else(|| variables.text("BUSBW_SYSROOT").map(PathBuf::from)) {
        Some(root) if !root.is_dir() => Err(ErrorKind::Usage.error(
            format!("the machine tree {} is not a folder", root.display()),
            "Name a folder that holds sys/, dev/ and proc/, as busbw doctor --capture makes.",
        )),
        root => Ok(root),
    }
}
