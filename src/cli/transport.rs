//! The flags about the wire, which all executables share.

use std::path::PathBuf;

use clap::Args;

use super::variables::Variables;
use crate::error::{ErrorKind, Result};
use crate::record::{Wire, spelling};
use crate::transport::{Ask, Feature, Wish};

const HEADING: &str = "Transport";
const NAMES: &str = "auto, inherit, efa, efa-gda, infiniband, roce, gib, tcpxo or socket";

#[derive(Debug, Args)]
pub struct TransportFlags {
    /// auto, inherit (set nothing), efa, efa-gda, infiniband, roce, gib, tcpxo or socket
    /// [default: BUSBW_TRANSPORT, or auto]
    #[arg(long, value_name = "NAME", value_parser = |name: &str| ask(name).ok_or(format!("expected {NAMES}")), help_heading = HEADING)]
    transport: Option<Ask>,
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
    pub fn wish(&self, variables: Variables) -> Result<Wish> {
        let ask = match self.transport {
            None => variables
                .parsed("BUSBW_TRANSPORT", NAMES, ask)?
                .unwrap_or_default(),
            Some(ask) => ask,
        };
        if ask == Ask::Inherit && self.network_only {
            let cause = "--network-only sets variables, and --transport inherit sets none";
            return Err(ErrorKind::Usage.error(cause, "Leave one of them out."));
        }
        Ok(Wish {
            ask,
            network_only: self.network_only,
            ..Wish::default()
        })
    }
}

fn ask(name: &str) -> Option<Ask> {
    let mut asks = Wire::NAMED
        .map(Ask::Named)
        .into_iter()
        .chain([Ask::Auto, Ask::Inherit]);
    asks.find(|ask| ask.to_string().eq_ignore_ascii_case(name))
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
