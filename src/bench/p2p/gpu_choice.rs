//! Gives the ends of a pair the GPUs that `--gpu` names.

use super::layout::PortLayout;
use super::plan::GpuId;
use crate::error::{ErrorKind, Result};
use crate::job::Job;
use crate::record::Rank;

/// Every process calls this. `visible` has this rank once for each GPU that it sees.
pub fn apply(asked: &[GpuId], visible: &[Rank], layout: &mut PortLayout, job: &Job) -> Result<()> {
    if asked.is_empty() {
        return Ok(());
    }
    let addresses = Vec::from_iter(
        visible
            .iter()
            .filter_map(|rank| Some(&*rank.gpu.as_ref()?.pci)),
    );
    let mut ends = layout.ports.iter().zip(asked.iter().cycle());
    let own = ends.find(|(port, _)| port.rank == job.rank());
    let index = job.agree(own.map(|(_, gpu)| find(gpu, &addresses)).transpose())?;
    let all = job.all_gather(&index)?;
    layout
        .ports
        .iter_mut()
        .for_each(|port| port.gpu = all[port.rank]);
    Ok(())
}

fn find(gpu: &GpuId, addresses: &[&str]) -> Result<usize> {
    let (found, name) = match gpu {
        GpuId::Index(index) => (
            (*index < addresses.len()).then_some(*index),
            index.to_string(),
        ),
        GpuId::Pci(pci) => (
            addresses.iter().position(|address| address == pci),
            pci.clone(),
        ),
    };
    found.ok_or_else(|| {
        let seen = addresses
            .iter()
            .enumerate()
            .map(|(index, pci)| format!("{index} ({pci})"));
        ErrorKind::Unsupported.error(
            format!(
                "--gpu asks for {name}, but this rank's GPUs are {}",
                Vec::from_iter(seen).join(", ")
            ),
            "Name one of those, or start one rank on each host and let it see all GPUs.",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_found_by_index_or_by_bus_id() {
        let found = |gpu| find(&gpu, &["0008:06:00", "0009:06:00"]).ok();
        assert_eq!([1, 2].map(GpuId::Index).map(found), [Some(1), None]);
        let by_id = ["0009:06:00", "0000:06:00"].map(|pci| found(GpuId::Pci(pci.into())));
        assert_eq!(by_id, [Some(1), None]);
    }
}
