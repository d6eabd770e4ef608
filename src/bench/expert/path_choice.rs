//! Which path a run takes, and why.

use super::shape::Topology;
use crate::error::{Error, ErrorKind, Result};
use crate::record::{Code, ExpertPath, Finding, GinBackend, Host, Wire};
use crate::transport::gda;

pub struct PathChoice {
    pub path: ExpertPath,
    pub reason: String,
    /// Why a faster path could not be used.
    pub obstacle: Option<Error>,
}

/// `prepare` is called at most once, for the path that would be faster than alltoall.
pub fn choose(
    asked: Option<ExpertPath>,
    topology: &Topology,
    prepare: impl FnOnce(ExpertPath) -> Result<()>,
) -> Result<PathChoice> {
    use ExpertPath::{Alltoall, Gin, Window};
    let (path, reason) = match asked {
        Some(Alltoall) => {
            return Ok(PathChoice {
                path: Alltoall,
                reason: "it was asked for".into(),
                obstacle: None,
            });
        }
        Some(Gin) if topology.team_size == topology.ranks => (Window, "a single node needs no GIN"),
        _ if topology.team_size == topology.ranks => {
            (Window, "all ranks reach each other by load and store")
        }
        Some(Window) => {
            let cause = "--path window needs all ranks in one host or NVLink domain";
            return Err(
                ErrorKind::Unsupported.error(cause, "Leave --path out, or run it in one node.")
            );
        }
        _ => (
            Gin,
            "the ranks span nodes, and NCCL offers GPU-initiated puts",
        ),
    };
    match prepare(path) {
        Ok(()) => Ok(PathChoice {
            path,
            reason: reason.into(),
            obstacle: None,
        }),
        Err(error) if asked.is_some() => Err(error),
        Err(error) => Ok(PathChoice {
            path: Alltoall,
            reason: error.cause.clone(),
            obstacle: Some(error),
        }),
    }
}

impl PathChoice {
    pub fn downgrade(&self) -> Option<Finding> {
        let Error { cause, remedy, .. } = self.obstacle.as_ref()?;
        let message = format!("the slower alltoall path is taken: {cause}");
        Some(Finding::new(Code::Downgrade, message, remedy))
    }
}

pub fn proxied(backend: GinBackend, host: &Host) -> Option<Finding> {
    let could_be_faster = host.is_product(&gda::PLATFORMS)
        || matches!(
            host.selected,
            Some(Wire::Infiniband | Wire::Roce | Wire::Gib)
        );
    let message = "puts go through NCCL's CPU proxy, though this hardware lets the GPU post them";
    (backend == GinBackend::Proxy && could_be_faster)
        .then(|| Finding::new(Code::Downgrade, message, gda::remedy(host)))
}
