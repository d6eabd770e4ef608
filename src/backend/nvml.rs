//! NVIDIA's management library. Containers often lack it, so it only ever adds evidence.

use nvml_wrapper::Nvml;

pub fn driver_version() -> Option<String> {
    Nvml::init().ok()?.sys_driver_version().ok()
}
