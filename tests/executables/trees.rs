//! Simulated machines, as trees of sysfs files and installed files.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

#[derive(Clone, Default)]
pub struct Tree {
    files: BTreeMap<String, Vec<u8>>,
    links: BTreeMap<String, String>,
    nics: usize,
}

#[derive(Clone, Copy)]
pub enum Kind {
    Efa,
    Infiniband,
    Roce,
}

const EFA_PLUGIN: &str = "opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so";

/// The PCI switch of a GPU, or with `None` a root port of its own.
fn below(gpu: Option<usize>, slot: usize) -> String {
    match gpu {
        Some(gpu) => format!(
            "sys/devices/pci0000:00/0000:00:{gpu:02x}.0/0000:1{gpu}:00.0/0000:2{gpu}:{slot:02x}.0"
        ),
        None => format!("sys/devices/pci0000:00/0001:00:{slot:02x}.0"),
    }
}

impl Tree {
    pub fn new(product: &str, gpus: usize) -> Self {
        let tree = Self::default()
            .with("sys/class/dmi/id/product_name", format!("{product}\n"))
            .with("proc/sys/kernel/osrelease", "6.8.0-1021\n")
            .with(
                "proc/driver/nvidia/version",
                "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  580.65.06  Release\n",
            );
        (0..gpus).fold(tree, |mut tree, gpu| {
            let address = format!("0000:{:02x}:00.0", 0x1a + gpu);
            let folder = format!("{}/{address}", below(Some(gpu), 0));
            tree.links
                .insert(format!("sys/bus/pci/devices/{address}"), folder.clone());
            tree.all_in(
                &folder,
                &[
                    ("vendor", "0x10de"),
                    ("device", "0x2330"),
                    ("class", "0x030200"),
                    ("numa_node", "0"),
                ],
            )
            .with(&format!("dev/nvidia{gpu}"), "")
        })
    }

    pub fn with(mut self, path: &str, contents: impl AsRef<[u8]>) -> Self {
        self.files.insert(path.into(), contents.as_ref().into());
        self
    }

    /// Keeps the start of one file, and ends it with `text`. The two numbers wrap round.
    pub fn spliced(mut self, (file, kept, text): (usize, usize, String)) -> Self {
        let file = file % self.files.len();
        let contents = self.files.values_mut().nth(file).unwrap();
        contents.truncate(kept % (contents.len() + 1));
        contents.extend(text.bytes());
        self
    }

    fn all_in(self, folder: &str, files: &[(&str, &str)]) -> Self {
        files.iter().fold(self, |tree, (name, text)| {
            tree.with(&format!("{folder}/{name}"), format!("{text}\n"))
        })
    }

    pub fn without(mut self, start: &str) -> Self {
        self.files.retain(|path, _| !path.starts_with(start));
        self.links.retain(|path, _| !path.starts_with(start));
        self
    }

    pub fn port(self, device: &str, file: &str, text: &str) -> Self {
        self.all_in(
            &format!("sys/class/infiniband/{device}/ports/1"),
            &[(file, text)],
        )
    }

    /// A file of the NIC's PCI device.
    pub fn card(self, device: &str, file: &str, contents: impl AsRef<[u8]>) -> Self {
        let folder = &self.links[&format!("sys/class/infiniband/{device}/device")];
        let path = match file.strip_prefix("../") {
            Some(file) => format!("{}/{file}", folder.rsplit_once('/').unwrap().0),
            None => format!("{folder}/{file}"),
        };
        self.with(&path, contents)
    }

    /// `count` NICs, named `prefix` and a number, shared out among the first `beside` GPUs.
    pub fn nics(self, kind: Kind, prefix: &str, count: usize, gbit_s: u32, beside: usize) -> Self {
        (0..count).fold(self, |mut tree, index| {
            tree.nics += 1;
            let (number, name) = (tree.nics, format!("{prefix}{index}"));
            let folder = format!(
                "{}/0000:{:02x}:00.0",
                below(index.checked_rem(beside), number),
                0x40 + number
            );
            let (layer, driver, vendor, device) = match kind {
                Kind::Efa => ("Unknown", "DRIVER=efa", "0x1d0f", "0xefa1"),
                Kind::Infiniband => ("InfiniBand", "DRIVER=mlx5_core", "0x15b3", "0x1021"),
                Kind::Roce => ("Ethernet", "DRIVER=mlx5_core", "0x15b3", "0x1021"),
            };
            tree.links.insert(
                format!("sys/class/infiniband/{name}/device"),
                folder.clone(),
            );
            let tree = tree
                .all_in(
                    &folder,
                    &[
                        ("uevent", driver),
                        ("vendor", vendor),
                        ("device", device),
                        ("numa_node", "0"),
                    ],
                )
                .with(
                    &format!("sys/class/infiniband/{name}/fw_ver"),
                    "28.39.1002\n",
                )
                .with(
                    &format!("sys/class/infiniband_verbs/uverbs{number}/ibdev"),
                    format!("{name}\n"),
                )
                .with(&format!("dev/infiniband/uverbs{number}"), "")
                .port(&name, "link_layer", layer)
                .port(&name, "state", "4: ACTIVE")
                .port(&name, "rate", &format!("{gbit_s} Gb/sec (4X NDR)"));
            if matches!(kind, Kind::Roce) {
                tree.gid(&name, 3)
            } else {
                tree
            }
        })
    }

    /// The port's table, with its routable RoCE v2 address at `index`.
    pub fn gid(mut self, device: &str, index: usize) -> Self {
        const IPV4: &str = "0000:0000:0000:0000:0000:ffff:0a00:0001";
        const LOCAL: &str = "fe80:0000:0000:0000:0000:0000:0000:0001";
        self = self.without(&format!("sys/class/infiniband/{device}/ports/1/gid"));
        for unused in 0..16 {
            self = self.port(device, &format!("gids/{unused}"), &["0000"; 8].join(":"));
        }
        for (before, address, version) in [
            (3, LOCAL, "IB/RoCE v1"),
            (2, LOCAL, "RoCE v2"),
            (1, IPV4, "IB/RoCE v1"),
            (0, IPV4, "RoCE v2"),
        ] {
            for (folder, text) in [
                ("gids", address),
                ("gid_attrs/types", version),
                ("gid_attrs/ndevs", device),
            ] {
                self = self.port(device, &format!("{folder}/{}", index - before), text);
            }
        }
        self.with(&format!("sys/class/net/{device}/mtu"), "9000\n")
    }

    /// An SR-IOV function of `parent`, as a pod sees it: with a device node only if it is `own`.
    pub fn function(mut self, parent: &str, name: &str, index: usize, own: bool) -> Self {
        let class = |device| format!("sys/class/infiniband/{device}/");
        let physical = self.links[&format!("{}device", class(parent))].clone();
        let folder = format!("{}{index}", physical.strip_suffix('0').unwrap());
        for (from, to) in [
            (class(parent), class(name)),
            (format!("{physical}/"), format!("{folder}/")),
        ] {
            let copies = Vec::from_iter(self.files.iter().filter_map(|(path, contents)| {
                Some((
                    format!("{to}{}", path.strip_prefix(&from)?),
                    contents.clone(),
                ))
            }));
            self.files.extend(copies);
        }
        self.links.insert(format!("{folder}/physfn"), physical);
        self.links.insert(format!("{}device", class(name)), folder);
        self.nics += 1;
        let node = format!("uverbs{}", self.nics);
        let tree = self
            .card(name, "device", "0x101e")
            .with(&format!("sys/class/infiniband_verbs/{node}/ibdev"), name);
        match own {
            true => tree.with(&format!("dev/infiniband/{node}"), ""),
            false => tree,
        }
    }

    /// Makes a RoCE port's interface a bond of two members, with the files of the kernel's
    /// `Documentation/networking/bonding.rst`. The members' names end in `a` and `b`.
    pub fn bond(self, device: &str, mode: &str, mbit_s: &str) -> Self {
        let members = ["a", "b"].map(|end| format!("{device}{end}"));
        let tree = self.all_in(
            &format!("sys/class/net/{device}/bonding"),
            &[("slaves", &members.join(" ")), ("mode", mode)],
        );
        members.iter().fold(tree, |tree, member| {
            tree.all_in(
                &format!("sys/class/net/{member}"),
                &[
                    ("speed", mbit_s),
                    ("bonding_slave/mii_status", "up"),
                    ("bonding_slave/state", "active"),
                ],
            )
        })
    }

    pub fn link(mut self, path: &str, target: &str) -> Self {
        self.links.insert(path.into(), target.into());
        self
    }

    /// The folder of the NIC's PCI device.
    pub fn card_folder(&self, device: &str) -> String {
        self.links[&format!("sys/class/infiniband/{device}/device")].clone()
    }

    pub fn efa(product: &str, gpus: usize, nics: usize, gbit_s: u32) -> Self {
        Self::new(product, gpus)
            .nics(Kind::Efa, "rdmap", nics, gbit_s, gpus)
            .efa_software()
    }

    pub fn efa_software(self) -> Self {
        self.with(EFA_PLUGIN, "")
            .with("opt/amazon/efa/lib/libfabric.so.1", "")
    }

    pub fn ready_for_gda(self) -> Self {
        self.with("dev/gdrdrv", "")
            .with("sys/module/gdrdrv/version", "2.5\n")
            .with("sys/module/efa/version", "3.3.0g\n")
            .with("usr/lib/libnccl.so.2.31.2", "")
            .with("opt/amazon/efa/lib/libfabric.so.1.32.0", "")
            .with(
                "proc/driver/nvidia/params",
                "RegistryDwords: \"PeerMappingOverride=1;\"\n",
            )
    }

    pub fn p5() -> Self {
        Self::efa("p5.48xlarge", 8, 32, 100)
    }

    /// EFA's plugin and another vendor's are both called `libnccl-net.so`.
    pub fn unnamed_efa_plugin() -> Self {
        Self::p5()
            .without(EFA_PLUGIN)
            .with("opt/aws-ofi-nccl/install/lib/libnccl-net.so", "")
            .with("opt/hpcx/nccl_rdma_sharp_plugin/lib/libnccl-net.so", "")
    }

    pub fn p6_b200() -> Self {
        Self::efa("p6-b200.48xlarge", 8, 8, 400)
            .nics(Kind::Infiniband, "ibp", 2, 100, 0)
            .ready_for_gda()
    }

    pub fn gb200() -> Self {
        Self::efa("p6e-gb200.36xlarge", 4, 4, 400)
            .with("dev/nvidia-caps-imex-channels/channel0", "")
    }

    pub fn gb300() -> Self {
        let roce = Self::new("p6e-gb300r.36xlarge", 4).nics(Kind::Roce, "rocep", 8, 400, 4);
        roce.nics(Kind::Efa, "rdmap", 1, 400, 0)
            .efa_software()
            .with("dev/nvidia-caps-imex-channels/channel0", "")
    }

    /// With two more ports, as fast as the others, for storage.
    pub fn dgx() -> Self {
        Self::new("DGXH100", 8)
            .nics(Kind::Infiniband, "mlx5_", 8, 400, 8)
            .nics(Kind::Infiniband, "mlx5_1", 2, 400, 0)
    }

    /// The fabric has no subnet manager, but the front-end network can do RDMA.
    pub fn dead_fabric() -> Self {
        let tree = Self::new("DGXH100", 8)
            .nics(Kind::Infiniband, "mlx5_", 8, 400, 8)
            .nics(Kind::Roce, "front", 1, 25, 0);
        (0..8).fold(tree, |tree, n| {
            tree.port(&format!("mlx5_{n}"), "state", "2: INIT")
        })
    }

    pub fn roce() -> Self {
        Self::new("PowerEdge XE9680", 8).nics(Kind::Roce, "ibp", 8, 400, 8)
    }

    pub fn gib(gpus: usize) -> Self {
        Self::new("Google Compute Engine", gpus)
            .nics(Kind::Roce, "mlx5_", gpus, 400, gpus)
            .with("usr/local/gib/lib64/libnccl-net.so", "")
            .with("usr/local/nvidia/lib64/libnccl-net.so", "")
            .with(
                "usr/local/gib/scripts/set_nccl_env.sh",
                "echo hello\nexport NCCL_NET=gIB NCCL_IB_TC=52\nexport NCCL_ODD='a b;$(c)'\n",
            )
    }

    pub fn tcpxo() -> Self {
        let profile = "export NCCL_TUNER_CONFIG_PATH=${NCCL_LIB_DIR}/a3plus.textproto\nexport NCCL_DEBUG=WARN\n";
        let tree = Self::new("Google Compute Engine", 8)
            .with("usr/local/nvidia/lib64/libnccl-net.so", "")
            .with("usr/local/nvidia/lib64/nccl-env-profile.sh", profile);
        (1..=8).fold(tree, |tree, n| {
            tree.with(&format!("sys/class/net/eth{n}/mtu"), "8244\n")
                .with(
                    &format!("dev/aperture_devices/0000:0{n}:00.0/resource0"),
                    "",
                )
        })
    }

    pub fn write(&self, root: &Path) {
        let place = |path: &str| {
            let path = root.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        self.files
            .iter()
            .for_each(|(path, contents)| fs::write(place(path), contents).unwrap());
        for (path, target) in &self.links {
            symlink(
                "../".repeat(path.matches('/').count()) + target,
                place(path),
            )
            .unwrap();
        }
    }
}
