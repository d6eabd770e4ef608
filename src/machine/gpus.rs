//! Whether the machine has an NVIDIA GPU, whatever the state of its driver.

use super::Machine;

const NVIDIA: &str = "0x10de";
/// Display controllers. NVIDIA also makes bridges, NVSwitches and audio functions.
const DISPLAY_CLASS: &str = "0x03";

impl Machine {
    pub fn has_gpu(&self) -> bool {
        let is_gpu_node = |name: &String| {
            let number = name.strip_prefix("nvidia");
            number.is_some_and(|number| number.parse::<u32>().is_ok())
        };
        let is_gpu_address = |address: &String| {
            let field = |name| self.read(format!("sys/bus/pci/devices/{address}/{name}"));
            field("vendor").is_some_and(|vendor| vendor == NVIDIA)
                && field("class").is_some_and(|class| class.starts_with(DISPLAY_CLASS))
        };
        self.names_in("dev").iter().any(is_gpu_node)
            || self
                .names_in("sys/bus/pci/devices")
                .iter()
                .any(is_gpu_address)
    }
}

#[cfg(test)]
mod tests {
    use crate::machine::tree;

    fn has_gpu(vendor: &str, class: &str) -> bool {
        let (_folder, machine) = tree(&[
            ("sys/bus/pci/devices/0000:1b:00.0/vendor", vendor),
            ("sys/bus/pci/devices/0000:1b:00.0/class", class),
            ("dev/nvidiactl", ""),
        ]);
        machine.has_gpu()
    }

    #[test]
    fn only_an_nvidia_display_controller_or_a_numbered_node_is_a_gpu() {
        assert!(has_gpu("0x10de\n", "0x030200\n"));
        assert!(!has_gpu("0x10de\n", "0x060400\n"));
        assert!(!has_gpu("0x1a03\n", "0x030000\n"));
        assert!(tree(&[("dev/nvidia3", "")]).1.has_gpu());
    }
}
