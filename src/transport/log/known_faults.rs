//! Messages in NCCL's log that name a known fault. Findings are reported in the order of this
//! table.

use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};

use crate::record::Code;

pub struct KnownFault {
    /// A message that contains any of these names the fault.
    patterns: &'static [&'static str],
    pub code: Code,
    pub meaning: &'static str,
    pub remedy: &'static str,
    /// It shows that the host has a fabric which NCCL could not use.
    pub is_fabric_unusable: bool,
    /// NCCL stops after this message.
    pub is_fatal: bool,
}

const fn fatal(
    patterns: &'static [&'static str],
    code: Code,
    meaning: &'static str,
    remedy: &'static str,
) -> KnownFault {
    KnownFault {
        patterns,
        code,
        meaning,
        remedy,
        is_fabric_unusable: false,
        is_fatal: true,
    }
}

const fn not_fatal(fault: KnownFault, is_fabric_unusable: bool) -> KnownFault {
    KnownFault {
        is_fatal: false,
        is_fabric_unusable,
        ..fault
    }
}

pub static KNOWN_FAULTS: &[KnownFault] = &[
    not_fatal(
        fatal(
            &[
                "aws-ofi-nccl initialization failed",
                "fi_getinfo() call failed",
            ],
            Code::PluginFailed,
            "the plugin for EFA and Slingshot was loaded but found no device to use",
            "Give the job its EFA devices, or on Slingshot a VNI, as srun does. With another fabric, set NCCL_NET_PLUGIN=none.",
        ),
        true,
    ),
    not_fatal(
        fatal(
            &["couldn't open config directory"],
            Code::PluginFailed,
            "the gIB plugin cannot find its files",
            "Mount it at /usr/local/gib.",
        ),
        true,
    ),
    not_fatal(
        fatal(
            &["Loaded net plugin FastSocket"],
            Code::FastSocket,
            "the Fast Socket plugin, which is TCP, was loaded",
            "Remove it from hosts that have RDMA, or set NCCL_NET_PLUGIN=none.",
        ),
        false,
    ),
    not_fatal(
        fatal(
            &["disabling GDR"],
            Code::NoGpudirect,
            "the EFA plugin switched GPUDirect off",
            "Install a libfabric that was built with CUDA support.",
        ),
        false,
    ),
    not_fatal(
        fatal(
            &["dma-buf attach failed"],
            Code::PciTopologyCheck,
            "the GPU driver refused to share memory with the NIC",
            "With GB200 or GB300, set NVreg_GrdmaPciTopoCheckOverride=1 and stay with driver R580.",
        ),
        false,
    ),
    not_fatal(
        fatal(
            &[
                "Failed to initialize GDRCopy",
                "Failed to initialize any GIN plugin",
                "invalid GIN type",
                "GIN: DevComm setup failed on all",
                "not supported on all ranks, removing from active backends",
            ],
            Code::Gdrdrv,
            "GPU-initiated networking did not start; ordinary collectives do not need it",
            "For EFA-GDA, busbw doctor lists what is missing.",
        ),
        false,
    ),
    not_fatal(
        fatal(
            &["Detected mixed local Net device counts"],
            Code::PortDown,
            "hosts have different numbers of working NICs",
            "Run busbw doctor over the job to find the host with fewer.",
        ),
        false,
    ),
    not_fatal(
        fatal(
            &["security group"],
            Code::EfaSecurityGroup,
            "EFA's packets do not reach their peer",
            "Allow all traffic, in and out, within the security group.",
        ),
        false,
    ),
    not_fatal(
        fatal(
            &["fabric health reports DEGRADED_BANDWIDTH"],
            Code::NvlinkDegraded,
            "a GPU's NVLink runs below its full bandwidth",
            "nvidia-smi -q shows the fabric's health, and nvidia-smi nvlink -s the links that are down.",
        ),
        false,
    ),
    not_fatal(
        fatal(
            &["External network plugin "],
            Code::PluginFailed,
            "the network plugin has no interface that this NCCL takes",
            "Install a release of the plugin that is made for this NCCL.",
        ),
        true,
    ),
    not_fatal(
        fatal(
            &["Mismatched NCCL git versions"],
            Code::OddOneOut,
            "ranks have different builds of NCCL",
            "Give every host the same libnccl.so.2.",
        ),
        false,
    ),
    fatal(
        &["P2P is disabled between NVLINK connected GPUs"],
        Code::NvlinkDown,
        "two GPUs that NVLink joins cannot reach each other",
        "Check nvidia-smi topo -p2p r and Fabric Manager, and reset the GPUs.",
    ),
    fatal(
        &["GDR disabled on GDR-supported instance type"],
        Code::NoGpudirect,
        "the EFA plugin needs GPUDirect here, and does not have it",
        "Install a libfabric that was built with CUDA support, and NVIDIA's open module.",
    ),
    fatal(
        &[
            "ibv_reg_mr failed",
            "ibv_reg_mr_iova2 failed",
            "ibv_reg_dmabuf_mr failed with error Cannot allocate",
            "ibv_create_qp failed",
            "ibv_create_cq failed",
        ],
        Code::Memlock,
        "memory could not be locked for the NIC",
        "Set ulimit -l unlimited for the ranks, or give the container IPC_LOCK.",
    ),
    fatal(
        &[
            "ibv_modify_qp failed",
            "status=12",
            "status=IBV_WC_RETRY_EXC_ERR",
            "with error 12",
        ],
        Code::WrongGid,
        "a NIC cannot reach its peer",
        "Unset NCCL_IB_GID_INDEX, and check the GID tables and routes with busbw doctor.",
    ),
    fatal(
        &[
            "failed to extend /dev/shm/nccl-",
            "Error while creating shared memory segment",
        ],
        Code::SmallShm,
        "/dev/shm is too small",
        "Give the container at least 1 GiB there.",
    ),
    fatal(
        &[
            "is available but not working on this system",
            "is available but not supported on this system",
        ],
        Code::Imex,
        "multi-node NVLink is there, but its memory cannot be shared",
        "Give the job an IMEX channel and check nvidia-imex-ctl -N, or set NCCL_MNNVL_ENABLE=0.",
    ),
    fatal(
        &["Failed to bind NVLink SHARP (NVLS) Multicast memory"],
        Code::FabricManager,
        "the NVSwitches refused a multicast group",
        "Restart Fabric Manager and reset the GPUs, or set NCCL_NVLS_ENABLE=0.",
    ),
    fatal(
        &["(shim) mismatch enforced"],
        Code::VariableConflict,
        "Google's plugin refuses one of the job's variables",
        "Take the variables from its script: busbw env prints them.",
    ),
    fatal(
        &["Failed to initialize any NET plugin", "Error: network "],
        Code::NetworkNotFound,
        "the network that NCCL_NET names did not start",
        "Put its plugin in LD_LIBRARY_PATH, or unset NCCL_NET.",
    ),
    fatal(
        &[
            "Duplicate GPU detected",
            "Multiple Ranks are using the same GPU",
        ],
        Code::DuplicateGpu,
        "two ranks took the same GPU",
        "Start one rank for each GPU.",
    ),
];

/// The index in `KNOWN_FAULTS` of the fault that the message names.
pub fn find(message: &str) -> Option<usize> {
    static SEARCH: LazyLock<(AhoCorasick, Vec<usize>)> = LazyLock::new(|| {
        let numbered = KNOWN_FAULTS.iter().zip(0..);
        let patterns = numbered
            .flat_map(|(fault, index)| fault.patterns.iter().map(move |pattern| (*pattern, index)));
        let (patterns, indices): (Vec<&str>, Vec<usize>) = patterns.unzip();
        (
            AhoCorasick::builder()
                .kind(Some(AhoCorasickKind::DFA))
                .build(patterns)
                .expect("the marks are few and short"),
            indices,
        )
    });
    Some(SEARCH.1[SEARCH.0.find(message)?.pattern()])
}
