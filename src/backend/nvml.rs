//! NVIDIA's management library. Containers often lack it, so it only ever adds evidence.

use std::collections::BTreeMap;

use nvml_wrapper::Nvml;
use nvml_wrapper_sys::bindings::{
    NVML_GPU_FABRIC_STATE_COMPLETED, NVML_GPU_FABRIC_STATE_NOT_SUPPORTED, nvmlGpuFabricInfo_t,
};

use crate::record::NvlinkFabric;

pub fn driver_version() -> Option<String> {
    Nvml::init().ok()?.sys_driver_version().ok()
}

/// Of the GPUs that have one, by PCI address as sysfs spells it.
pub fn nvlink_fabrics() -> Option<BTreeMap<String, NvlinkFabric>> {
    let nvml = Nvml::init().ok()?;
    let fabric_info = nvml.lib().nvmlDeviceGetGpuFabricInfo.as_ref().ok()?;
    let of_gpu = |index| {
        let gpu = nvml.device_by_index(index).ok()?;
        let mut info = nvmlGpuFabricInfo_t {
            clusterUuid: [0; 16],
            status: 0,
            cliqueId: 0,
            state: 0,
        };
        // SAFETY: the device is live, and the pointer is to the struct that the call writes.
        let status = unsafe { fabric_info(gpu.handle(), &mut info) };
        let (state, cluster) = (u32::from(info.state), u128::from_be_bytes(info.clusterUuid));
        let fabric = NvlinkFabric {
            ready: state == NVML_GPU_FABRIC_STATE_COMPLETED && info.status == 0,
            clique: (cluster != 0).then(|| format!("{cluster:032x}/{:#x}", info.cliqueId)),
        };
        let pci = gpu.pci_info().ok()?;
        let address = format!("{:04x}:{:02x}:{:02x}.0", pci.domain, pci.bus, pci.device);
        (status == 0 && state != NVML_GPU_FABRIC_STATE_NOT_SUPPORTED).then_some((address, fabric))
    };
    Some((0..nvml.device_count().ok()?).filter_map(of_gpu).collect())
}
