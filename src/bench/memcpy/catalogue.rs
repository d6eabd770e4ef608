//! The test cases. The first 48 are those of nvbandwidth 0.8, at the same indices. Its later cases
//! and busbw's own follow.

use self::Access::*;
use self::CopyPattern::*;
use self::Engine::*;
use crate::record::Matrix;

#[derive(Clone, Copy, Debug)]
pub struct TestCase {
    pub name: &'static str,
    pub engine: Engine,
    pub pattern: CopyPattern,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// A copy engine.
    Ce,
    /// A kernel's loads and stores.
    Sm,
    /// A kernel's bulk copies.
    Tma,
    Cpu,
}

/// A read is issued by the GPU that receives, and a write by the one that sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyPattern {
    /// Each GPU reads or writes pinned memory, perhaps with a load beside it.
    Host(Access, Load),
    /// The row's GPU reads or writes the column's.
    Pair(Access),
    /// The two GPUs read or write each other's memory at the same time.
    Duplex(Access),
    /// All its peers read or write the column's GPU.
    AllToOne(Access),
    /// The column's GPU reads or writes all its peers.
    OneToAll(Access),
    Local,
    /// Each GPU only reads or only writes its own memory.
    LocalOnly(Access),
    HostLatency,
    PeerLatency,
    /// This case is listed but never run: see `COUNTED_WRITES`.
    CountedLatency,
    /// Each GPU in turn writes multicast memory.
    Broadcast,
    /// All GPUs write multicast memory at the same time.
    AllBroadcast,
    /// The first GPU writes multicast memory, or reads the sum over its members.
    Multicast(Access),
    /// Each GPU writes to the one half-way round the job.
    Bisect,
    /// A CPU test: the row's NUMA node works on the memory of the column's node.
    Memory(Task),
}

/// The background traffic that runs during the measured copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Load {
    pub reverse: bool,
    pub other_gpus: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    CopyAlone,
    Copy,
    Load,
    Store,
    Latency,
}

const ALONE: Load = Load {
    reverse: false,
    other_gpus: false,
};
const REVERSE: Load = Load {
    reverse: true,
    ..ALONE
};
const OTHERS: Load = Load {
    other_gpus: true,
    ..ALONE
};
const BOTH: Load = Load {
    reverse: true,
    ..OTHERS
};

pub const COUNTED_WRITES: &str =
    "busbw has no counted writes, since they need an undocumented compiler builtin";

macro_rules! cases {
    ($($name:ident $engine:ident $pattern:expr;)*) => {
        &[$(TestCase { name: stringify!($name), engine: $engine, pattern: $pattern }),*]
    };
}

/// Scripts use the indices, so a new case goes at the end.
pub const CASES: &[TestCase] = cases! {
    host_to_device_memcpy_ce                                  Ce  Host(Read, ALONE);
    device_to_host_memcpy_ce                                  Ce  Host(Write, ALONE);
    host_to_device_bidirectional_memcpy_ce                    Ce  Host(Read, REVERSE);
    device_to_host_bidirectional_memcpy_ce                    Ce  Host(Write, REVERSE);
    device_to_device_memcpy_read_ce                           Ce  Pair(Read);
    device_to_device_memcpy_write_ce                          Ce  Pair(Write);
    device_to_device_bidirectional_memcpy_read_ce             Ce  Duplex(Read);
    device_to_device_bidirectional_memcpy_write_ce            Ce  Duplex(Write);
    all_to_host_memcpy_ce                                     Ce  Host(Write, OTHERS);
    all_to_host_bidirectional_memcpy_ce                       Ce  Host(Write, BOTH);
    host_to_all_memcpy_ce                                     Ce  Host(Read, OTHERS);
    host_to_all_bidirectional_memcpy_ce                       Ce  Host(Read, BOTH);
    all_to_one_write_ce                                       Ce  AllToOne(Write);
    all_to_one_read_ce                                        Ce  AllToOne(Read);
    one_to_all_write_ce                                       Ce  OneToAll(Write);
    one_to_all_read_ce                                        Ce  OneToAll(Read);
    host_to_device_memcpy_sm                                  Sm  Host(Read, ALONE);
    device_to_host_memcpy_sm                                  Sm  Host(Write, ALONE);
    host_to_device_bidirectional_memcpy_sm                    Sm  Host(Read, REVERSE);
    device_to_host_bidirectional_memcpy_sm                    Sm  Host(Write, REVERSE);
    device_to_device_memcpy_read_sm                           Sm  Pair(Read);
    device_to_device_memcpy_write_sm                          Sm  Pair(Write);
    device_to_device_bidirectional_memcpy_read_sm             Sm  Duplex(Read);
    device_to_device_bidirectional_memcpy_write_sm            Sm  Duplex(Write);
    all_to_host_memcpy_sm                                     Sm  Host(Write, OTHERS);
    all_to_host_bidirectional_memcpy_sm                       Sm  Host(Write, BOTH);
    host_to_all_memcpy_sm                                     Sm  Host(Read, OTHERS);
    host_to_all_bidirectional_memcpy_sm                       Sm  Host(Read, BOTH);
    all_to_one_write_sm                                       Sm  AllToOne(Write);
    all_to_one_read_sm                                        Sm  AllToOne(Read);
    one_to_all_write_sm                                       Sm  OneToAll(Write);
    one_to_all_read_sm                                        Sm  OneToAll(Read);
    host_device_latency_sm                                    Sm  HostLatency;
    device_to_device_latency_sm                               Sm  PeerLatency;
    device_local_copy                                         Ce  Local;
    multinode_device_to_device_memcpy_read_ce                 Ce  Pair(Read);
    multinode_device_to_device_memcpy_write_ce                Ce  Pair(Write);
    multinode_device_to_device_bidirectional_memcpy_read_ce   Ce  Duplex(Read);
    multinode_device_to_device_bidirectional_memcpy_write_ce  Ce  Duplex(Write);
    multinode_device_to_device_memcpy_read_sm                 Sm  Pair(Read);
    multinode_device_to_device_memcpy_write_sm                Sm  Pair(Write);
    multinode_device_to_device_bidirectional_memcpy_read_sm   Sm  Duplex(Read);
    multinode_device_to_device_bidirectional_memcpy_write_sm  Sm  Duplex(Write);
    multinode_device_to_device_all_to_one_write_sm            Sm  AllToOne(Write);
    multinode_device_to_device_all_from_one_read_sm           Sm  AllToOne(Read);
    multinode_device_to_device_broadcast_one_to_all_sm        Sm  Broadcast;
    multinode_device_to_device_broadcast_all_to_all_sm        Sm  AllBroadcast;
    multinode_bisect_write_ce                                 Ce  Bisect;
    host_to_host_memcpy                                       Cpu Memory(Task::CopyAlone);
    host_to_host_memcpy_all_cores                             Cpu Memory(Task::Copy);
    host_memory_read                                          Cpu Memory(Task::Load);
    host_memory_write                                         Cpu Memory(Task::Store);
    host_memory_latency                                       Cpu Memory(Task::Latency);
    device_local_copy_sm                                      Sm  Local;
    device_local_copy_tma                                     Tma Local;
    host_to_device_memcpy_tma                                 Tma Host(Read, ALONE);
    device_to_host_memcpy_tma                                 Tma Host(Write, ALONE);
    device_to_device_memcpy_read_tma                          Tma Pair(Read);
    device_to_device_memcpy_write_tma                         Tma Pair(Write);
    device_to_device_bidirectional_memcpy_read_tma            Tma Duplex(Read);
    device_to_device_bidirectional_memcpy_write_tma           Tma Duplex(Write);
    device_local_read_sm                                      Sm  LocalOnly(Read);
    device_local_write_sm                                     Sm  LocalOnly(Write);
    device_to_device_latency_tma                              Tma PeerLatency;
    multinode_device_to_device_memcpy_read_tma                Tma Pair(Read);
    multinode_device_to_device_memcpy_write_tma               Tma Pair(Write);
    multinode_device_to_device_bidirectional_memcpy_read_tma  Tma Duplex(Read);
    multinode_device_to_device_bidirectional_memcpy_write_tma Tma Duplex(Write);
    multinode_multicast_fabric_put_sm                         Sm  Multicast(Write);
    multinode_multicast_fabric_put_tma                        Tma Multicast(Write);
    multinode_multicast_reduce                                Sm  Multicast(Read);
    device_to_device_latency_counted                          Tma CountedLatency;
};

impl TestCase {
    /// Its GPUs are the job's ranks, not those that one process sees.
    pub fn is_multinode(&self) -> bool {
        self.name.starts_with("multinode_")
    }

    pub fn is_latency(&self) -> bool {
        matches!(
            self.pattern,
            HostLatency | PeerLatency | CountedLatency | Memory(Task::Latency)
        )
    }

    /// From 0.11 on, nvbandwidth counts such a copy's bytes twice: as read, and as written.
    pub fn is_local_copy(&self) -> bool {
        self.pattern == Local
    }

    /// Whether nvbandwidth has it too.
    pub fn is_upstream(&self) -> bool {
        !matches!((self.engine, self.pattern), (Cpu, _) | (Tma, Host(..)))
    }

    /// Whether it takes two GPUs at a time, which `-P` and `--pair` choose.
    pub fn is_pairwise(&self) -> bool {
        matches!(
            self.pattern,
            Pair(_) | Duplex(_) | PeerLatency | CountedLatency
        )
    }

    pub fn needs_peers(&self) -> bool {
        self.is_pairwise() || matches!(self.pattern, AllToOne(_) | OneToAll(_))
    }

    pub fn needs_multicast(&self) -> bool {
        matches!(self.pattern, Broadcast | AllBroadcast | Multicast(_))
    }

    /// `numbers` are the numbers of the case's GPUs or NUMA nodes. The titles, including their
    /// arrows, match nvbandwidth's.
    pub fn matrices(&self, numbers: &[usize]) -> Vec<Matrix> {
        let engine = format!("{:?}", self.engine).to_uppercase();
        let copies = |rows, arrow, part| {
            format!("memcpy {engine} {rows}(row) {arrow} GPU(column) {part}bandwidth (GB/s)")
        };
        let cpu =
            |work, arrow| format!("memcpy {work} CPU(row) {arrow} CPU(column) bandwidth (GB/s)");
        let arrow = |is_forward| if is_forward { "->" } else { "<-" };
        let (all, one) = (
            Vec::from_iter(numbers.iter().map(usize::to_string)),
            vec!["0".to_owned()],
        );
        let matrix = |title: String, rows: &[String], columns: &[String]| Matrix {
            name: self.name.into(),
            title,
            rows: rows.into(),
            columns: columns.into(),
        };
        let (line, square) = (
            |title| matrix(title, &one, &all),
            |title| matrix(title, &all, &all),
        );
        let single = |title| matrix(title, &one, &one);
        vec![match self.pattern {
            Host(_, load) if load.reverse => line(copies("CPU", "<->", "")),
            Host(verb, _) => line(copies("CPU", arrow(verb == Read), "")),
            Pair(verb) => square(copies("GPU", arrow(verb == Read), "")),
            Duplex(verb) => {
                let part = |part: String| Matrix {
                    name: format!("{}_{}", self.name, part.to_lowercase()),
                    ..square(format!(
                        "memcpy {engine} GPU(row) <-> GPU(column) {part} bandwidth (GB/s)"
                    ))
                };
                return [format!("{verb:?}1"), format!("{verb:?}2"), "Total".into()]
                    .map(part)
                    .into();
            }
            AllToOne(verb) if self.is_multinode() => line(format!(
                "memcpy SM All Gpus {} GPU(column) total bandwidth (GB/s)",
                arrow(verb == Write)
            )),
            AllToOne(verb) => line(copies("GPU", arrow(verb == Read), "")),
            OneToAll(verb) => line(copies("GPU", arrow(verb == Write), "")),
            Local if self.engine == Ce => line("memcpy local GPU(column) bandwidth (GB/s)".into()),
            Local => line(format!(
                "memcpy {engine} local GPU(column) bandwidth (GB/s)"
            )),
            LocalOnly(Read) => {
                line("memcpy SM local GPU(column) read-only bandwidth (GB/s)".into())
            }
            LocalOnly(Write) => {
                line("memcpy SM local GPU(column) write-only bandwidth (GB/s)".into())
            }
            HostLatency => line("memory latency SM CPU(row) <-> GPU(column) (ns)".into()),
            PeerLatency => square(format!(
                "Device to Device Latency {engine} GPU(row) <-> GPU(column) (ns)"
            )),
            CountedLatency => {
                square("UBLKCP device-to-device counted latency GPU(row->col) (ns)".into())
            }
            Broadcast => line("multicast SM GPU(column) -> All Gpus total bandwidth (GB/s)".into()),
            AllBroadcast => single("multicast SM All -> All Gpus total bandwidth (GB/s)".into()),
            Multicast(Write) => single(format!("multicast fabric put {engine} (GB/s)")),
            Multicast(Read) => {
                single("multicast read and reduce multimem.ld_reduce.v4.f32 (GB/s)".into())
            }
            Bisect => {
                let (count, width) = (all.len(), all.last().map_or(0, String::len));
                let label = |rank| format!("{rank:width$}->{:width$}", (rank + count / 2) % count);
                matrix(
                    "Bisect benchmarking, simultaneous write CE BW".into(),
                    &Vec::from_iter((0..count).map(label)),
                    &one,
                )
            }
            Memory(Task::CopyAlone) => square(cpu("one thread", "->")),
            Memory(Task::Copy) => square(cpu("all cores", "->")),
            Memory(Task::Load) => square(cpu("read only", "<-")),
            Memory(Task::Store) => square(cpu("write only", "->")),
            Memory(Task::Latency) => square("memory latency CPU(row) <-> CPU(column) (ns)".into()),
        }]
    }

    pub fn description(&self) -> String {
        let does = |verb| if verb == Read { "reads" } else { "writes" };
        let what = match self.pattern {
            Host(verb, load) => {
                let reverse = if load.reverse { ", while it copies the other way too" } else { "" };
                let others = if load.other_gpus { ", as do all the other GPUs at the same time" } else { "" };
                format!("Each GPU {} pinned host memory{reverse}{others}", does(verb))
            }
            Pair(verb) => format!("The row's GPU {} the column's", does(verb)),
            Duplex(verb) => format!("Each GPU of a pair {} the other's memory, both at once", does(verb)),
            AllToOne(verb) => format!("Every peer {} the column's GPU, all at once", does(verb)),
            OneToAll(verb) => format!("The column's GPU {} all its peers at once", does(verb)),
            Local => "Each GPU copies within its own memory; the bytes count once, or with -F twice".into(),
            LocalOnly(verb) => format!("Each GPU only {} its own memory", does(verb)),
            CountedLatency => return format!("Always waived: {COUNTED_WRITES}."),
            Multicast(Write) => "The GPU of rank 0 writes multicast memory, and so reaches all".into(),
            Multicast(Read) => "The GPU of rank 0 reads multicast memory, summed over all".into(),
            HostLatency => "Each GPU follows a chain of pointers through pinned host memory".into(),
            PeerLatency => "The row's GPU follows a chain of pointers through the column's memory".into(),
            Broadcast => "The column's GPU writes multicast memory, and so reaches all".into(),
            AllBroadcast => "All GPUs write multicast memory at once".into(),
            Bisect => "Every GPU writes to the one half-way round the job, all at once".into(),
            Memory(Task::CopyAlone) => "One thread of the row's NUMA node copies from its memory to the column's".into(),
            Memory(Task::Copy) => "All cores of the row's NUMA node copy from its memory to the column's".into(),
            Memory(Task::Load) => "All cores of the row's NUMA node read the column's memory".into(),
            Memory(Task::Store) => "All cores of the row's NUMA node write the column's memory".into(),
            Memory(Task::Latency) => "One thread of the row's NUMA node follows a random chain of pointers through the column's memory".into(),
        };
        let how = match self.engine {
            Ce => "By copy engine",
            Sm => "By kernel",
            Tma => "By a kernel's bulk copies, from sm_90",
            Cpu => "No GPU is needed",
        };
        let ranks = if self.is_multinode() {
            ", between ranks of one NVLink domain"
        } else {
            ""
        };
        format!("{what}. {how}{ranks}.")
    }
}
