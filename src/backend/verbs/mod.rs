//! Reliable connections (RC) over libibverbs. The sideway crate sets them up. Posting and polling
//! use its raw handles, because its own calls allocate.

mod data_direct;
mod region;
mod route;

use std::mem::{MaybeUninit, zeroed};
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Arc;

use rdma_mummy_sys::{self as sys, ibv_send_flags, ibv_wr_opcode};
use serde::{Deserialize, Serialize};
use sideway::ibverbs::address::AddressHandleAttribute;
use sideway::ibverbs::completion::{BasicCompletionQueue, CompletionQueue};
use sideway::ibverbs::device::{DeviceInfo, DeviceList};
use sideway::ibverbs::device_context::{DeviceContext, Mtu};
use sideway::ibverbs::protection_domain::ProtectionDomain;
use sideway::ibverbs::queue_pair::{BasicQueuePair, QueuePair, QueuePairAttribute, QueuePairState};

pub use self::data_direct::DataDirect;
use self::region::{Region, remote_access};
pub use self::route::Route;
use super::channel::{Channel, ChannelBuffers, Counts, Nic, Work, decode, encode};
use crate::error::{Error, ErrorKind, Result};
use crate::record::Queueing;

/// Each of eight tries waits 4.096 µs × 2^16, so a dead peer is detected in about two seconds.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;
/// An RNR (receiver not ready) retry count of 7 means no limit.
const RNR_RETRY_FOREVER: u8 = 7;
/// Ask for a completion at least once in this many bytes, so that a slow link still shows progress.
const SIGNAL_BYTES: usize = 1 << 20;
const CONTROL_DEPTH: usize = 4;
/// Bit 0 of a work request's id marks a receive. Above it are the queue pair's index and, from bit
/// 32, the number of requests that the completion covers.
const RECEIVE: u64 = 1;

#[derive(Clone)]
pub struct VerbsNic {
    context: Arc<DeviceContext>,
    domain: Arc<ProtectionDomain>,
    port: u8,
    route: Route,
    end: PortInfo,
}

#[derive(Clone, Serialize, Deserialize)]
struct PortInfo {
    lid: u16,
    /// InfiniBand needs no GID within one subnet.
    gid: Option<Ipv6Addr>,
    mtu: Mtu,
    reads: u8,
}

#[derive(Clone, Serialize, Deserialize)]
struct Address {
    end: PortInfo,
    queue_pairs: Vec<u32>,
    outbox: u64,
    inbox: u64,
    key: u32,
}

struct TrackedQueuePair {
    queue_pair: BasicQueuePair,
    sending: usize,
    unsignalled: usize,
    receiving: usize,
}

struct VerbsChannel {
    /// The last queue pair carries control messages. This field comes first, so that the queue
    /// pairs are dropped before their memory region.
    qps: Vec<TrackedQueuePair>,
    completions: Arc<BasicCompletionQueue>,
    region: Region,
    nic: VerbsNic,
    queueing: Queueing,
    local: Address,
    peer: Address,
    /// Both ends use the queue pairs in round-robin order.
    next_send: usize,
    next_receive: usize,
}

/// sideway's error names the step that failed, and its source gives the cause.
fn failed<E: std::error::Error>(remedy: &'static str) -> impl Fn(E) -> Error {
    move |error| {
        let cause = error
            .source()
            .map(|cause| format!(": {cause}"))
            .unwrap_or_default();
        ErrorKind::Unsupported.error(format!("{error}{cause}"), remedy)
    }
}

const DOCTOR: &str = "Run busbw doctor there.";
const LIMITS: &str =
    "Lower --depth, --queue-pairs or --inline, and check the limit that `ulimit -l` shows.";

fn open_device(device: &str) -> Result<Arc<DeviceContext>> {
    let devices =
        DeviceList::new().map_err(failed("Install libibverbs and its provider for this NIC."))?;
    let found = devices.iter().find(|found| found.name() == device);
    let found = found.ok_or_else(|| {
        ErrorKind::Unsupported.error(format!("libibverbs does not list {device}"), DOCTOR)
    })?;
    found.open().map_err(failed(DOCTOR))
}

/// Asks libmlx5 whether the device has Data Direct.
pub fn find_data_direct(device: &str) -> DataDirect {
    let found = data_direct::Library::load().and_then(|library| {
        let context = open_device(device)?;
        Ok(library.find(&context))
    });
    found.unwrap_or_else(DataDirect::Unknown)
}

/// Registers the buffers with the device and releases them, to learn whether it can use them.
///
/// # Safety
/// The buffers must stay allocated during the call.
pub unsafe fn try_registering(device: &str, buffers: ChannelBuffers) -> Result<()> {
    let domain = open_device(device)?.alloc_pd().map_err(failed(DOCTOR))?;
    // SAFETY: the region is dropped before the call returns.
    unsafe { register(&domain, buffers) }.map(drop)
}

/// # Safety
/// The buffers must stay allocated until the region is dropped.
unsafe fn register(domain: &Arc<ProtectionDomain>, buffers: ChannelBuffers) -> Result<Region> {
    let bytes = 2 * buffers.bytes;
    // SAFETY: the caller guarantees that the memory stays valid, and the file covers all of it.
    unsafe {
        match buffers.dma_buf {
            // There is no fallback here, because the Record already says that Data Direct is used.
            Some(file) if buffers.data_direct => {
                return data_direct::Library::load()?.register(
                    domain,
                    buffers.address,
                    bytes,
                    file,
                );
            }
            Some(file) => {
                if let Some(region) = Region::of_file(domain, buffers.address, bytes, file) {
                    return Ok(region);
                }
            }
            None => {}
        }
        // Without DMA-BUF, GPU memory needs a peer-memory module.
        Region::of_memory(domain, buffers.address, bytes).map_err(failed(match buffers.gpu {
            Some(_) => "GPU memory needs DMA-BUF (NVIDIA's open module) or nvidia-peermem. --buffers host needs neither.",
            None => "Raise the limit that `ulimit -l` shows, or give the container IPC_LOCK.",
        }))
    }
}

/// The entry of the port's partition table, or `None` if the table is shorter.
fn partition_key(context: &DeviceContext, port: u8, index: u16) -> Option<u16> {
    let mut key = 0;
    // SAFETY: the context is open, and the pointer is to a key.
    let status =
        unsafe { sys::ibv_query_pkey(context.context().as_ptr(), port, index.into(), &mut key) };
    (status == 0).then_some(u16::from_be(key))
}

impl VerbsNic {
    pub fn open(device: &str, port: u8, route: Route) -> Result<Self> {
        let context = open_device(device)?;
        let (state, limits) = (
            context.query_port(port).map_err(failed(DOCTOR))?,
            context.query_device().map_err(failed(DOCTOR))?,
        );
        let route = Route {
            gid_index: route.gid_index.or((state.lid() == 0).then_some(0)),
            ..route
        };
        let gid = route
            .gid_index
            .map(|index| context.query_gid(port, index.into()))
            .transpose()
            .map_err(failed("Leave --gid-index out."))?;
        if gid.is_some_and(|gid| gid.is_zero()) {
            return Err(ErrorKind::Unsupported.error(
                "the GID that was asked for is empty",
                "Leave --gid-index and NCCL_IB_GID_INDEX out.",
            ));
        }
        route.check_partition(device, |index| partition_key(&context, port, index))?;
        let reads = limits
            .max_qp_rd_atom()
            .min(limits.max_qp_init_rd_atom())
            .clamp(1, 16) as u8;
        let end = PortInfo {
            lid: state.lid(),
            gid: gid.map(Into::into),
            mtu: route.path_mtu(device, state.active_mtu())?,
            reads,
        };
        Ok(Self {
            domain: context.alloc_pd().map_err(failed(DOCTOR))?,
            context,
            port,
            route,
            end,
        })
    }
}

/// This is more than the send depth, so that the receives do not run out while they are being
/// reposted.
fn receive_depth(queueing: Queueing) -> usize {
    2 * queueing.depth + CONTROL_DEPTH
}

impl Nic for VerbsNic {
    unsafe fn channel(
        &mut self,
        buffers: ChannelBuffers,
        _peer_rank: usize,
        mut queueing: Queueing,
    ) -> Result<Box<dyn Channel>> {
        // SAFETY: the caller guarantees that the memory stays valid.
        let region = unsafe { register(&self.domain, buffers)? };
        if buffers.gpu.is_some() {
            // Inline data is copied by the CPU, which cannot read GPU memory.
            queueing.inline_bytes = 0;
        }
        let entries =
            queueing.queue_pairs * (queueing.depth + receive_depth(queueing)) + 2 * CONTROL_DEPTH;
        let completions = self
            .context
            .create_cq_builder()
            .setup_cqe(entries as u32)
            .build()
            .map_err(failed(LIMITS))?;
        let mut builder = self.domain.create_qp_builder();
        builder
            .setup_send_cq(completions.clone())
            .setup_recv_cq(completions.clone())
            .setup_max_send_wr(queueing.depth.max(CONTROL_DEPTH) as u32)
            .setup_max_recv_wr(receive_depth(queueing) as u32)
            .setup_max_inline_data(queueing.inline_bytes as u32);
        let qp = |_| {
            let mut queue_pair = builder.build().map_err(failed(LIMITS))?;
            let mut first = QueuePairAttribute::new();
            first
                .setup_state(QueuePairState::Init)
                .setup_pkey_index(self.route.pkey_index.unwrap_or(0))
                .setup_port(self.port)
                .setup_access_flags(remote_access());
            queue_pair.modify(&first).map_err(failed(DOCTOR))?;
            Ok(TrackedQueuePair {
                queue_pair,
                sending: 0,
                unsignalled: 0,
                receiving: 0,
            })
        };
        let qps: Vec<TrackedQueuePair> =
            (0..=queueing.queue_pairs).map(qp).collect::<Result<_>>()?;
        let local = Address {
            end: self.end.clone(),
            queue_pairs: qps.iter().map(|qp| qp.queue_pair.qp_number()).collect(),
            outbox: buffers.address,
            inbox: buffers.address + buffers.bytes as u64,
            key: region.remote_key,
        };
        Ok(Box::new(VerbsChannel {
            qps,
            completions,
            region,
            nic: self.clone(),
            queueing,
            peer: local.clone(),
            local,
            next_send: 0,
            next_receive: 0,
        }))
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

impl Channel for VerbsChannel {
    fn address(&self) -> Vec<u8> {
        encode(&self.local)
    }

    fn connect(&mut self, peer: &[u8]) -> Result<()> {
        self.peer = decode(peer)?;
        let (local, peer, route) = (&self.local.end, &self.peer.end, self.nic.route);
        let mut path = AddressHandleAttribute::new();
        path.setup_port(self.nic.port)
            .setup_dest_lid(peer.lid)
            .setup_service_level(route.service_level);
        if let Some((gid, index)) = peer.gid.zip(route.gid_index) {
            path.setup_grh(
                &gid.into(),
                0,
                index,
                u8::MAX,
                route.traffic_class.unwrap_or(0),
            );
        }
        let reads = local.reads.min(peer.reads);
        for (qp, &number) in self.qps.iter_mut().zip(&self.peer.queue_pairs) {
            let (mut receive, mut send) = (QueuePairAttribute::new(), QueuePairAttribute::new());
            receive
                .setup_state(QueuePairState::ReadyToReceive)
                .setup_path_mtu(local.mtu.min(peer.mtu))
                .setup_dest_qp_num(number)
                .setup_rq_psn(0)
                .setup_max_dest_read_atomic(reads)
                .setup_min_rnr_timer(12)
                .setup_address_vector(&path);
            send.setup_state(QueuePairState::ReadyToSend)
                .setup_sq_psn(0)
                .setup_timeout(ACK_TIMEOUT)
                .setup_retry_cnt(RETRIES)
                .setup_rnr_retry(RNR_RETRY_FOREVER)
                .setup_max_read_atomic(reads);
            let remedy =
                "Check that the two ports' addresses can reach each other, and their GID tables.";
            [receive, send]
                .iter()
                .try_for_each(|step| qp.queue_pair.modify(step))
                .map_err(failed(remedy))?;
        }
        Ok(())
    }

    fn post(&mut self, work: Work, bytes: usize, following: usize) -> Result<bool> {
        let Queueing {
            depth,
            queue_pairs,
            inline_bytes,
            signal_every,
        } = self.queueing;
        let (index, depth) = if work == Work::Control {
            (queue_pairs, CONTROL_DEPTH)
        } else {
            (self.next_send, depth)
        };
        let qp = &mut self.qps[index];
        if qp.sending == depth {
            return Ok(false);
        }
        let (opcode, local, remote) = match work {
            Work::Send | Work::Control => (ibv_wr_opcode::IBV_WR_SEND, self.local.outbox, 0),
            Work::Write => (
                ibv_wr_opcode::IBV_WR_RDMA_WRITE,
                self.local.outbox,
                self.peer.inbox,
            ),
            Work::WriteWithImm => (
                ibv_wr_opcode::IBV_WR_RDMA_WRITE_WITH_IMM,
                self.local.outbox,
                self.peer.inbox,
            ),
            Work::Read => (
                ibv_wr_opcode::IBV_WR_RDMA_READ,
                self.local.inbox,
                self.peer.outbox,
            ),
        };
        let covered = qp.unsignalled + 1;
        // Ask for a completion by half the depth, so that the queue is refilled before it is empty.
        let signals = following < queue_pairs
            || covered >= signal_every.min(depth / 2)
            || covered * bytes >= SIGNAL_BYTES;
        let is_inline = work != Work::Read && (1..=inline_bytes).contains(&bytes);
        let mut part = sys::ibv_sge {
            addr: local,
            length: bytes as u32,
            lkey: self.region.local_key,
        };
        // SAFETY: zeros are a valid request. The call copies it, and its part lies in the region.
        let status = unsafe {
            let mut request: sys::ibv_send_wr = zeroed();
            request.wr_id = (covered as u64) << 32 | (index as u64) << 1;
            (request.sg_list, request.num_sge) = (&raw mut part, i32::from(bytes > 0));
            request.opcode = opcode;
            request.send_flags = (u32::from(signals) * ibv_send_flags::IBV_SEND_SIGNALED.0)
                | (u32::from(is_inline) * ibv_send_flags::IBV_SEND_INLINE.0);
            (request.wr.rdma.remote_addr, request.wr.rdma.rkey) = (remote, self.peer.key);
            sys::ibv_post_send(qp.queue_pair.qp().as_ptr(), &mut request, &mut null_mut())
        };
        check("ibv_post_send", status)?;
        qp.sending += 1;
        qp.unsignalled = if signals { 0 } else { covered };
        if work != Work::Control {
            self.next_send = if index + 1 == queue_pairs {
                0
            } else {
                index + 1
            };
        }
        Ok(true)
    }

    fn expect(&mut self, work: Work, bytes: usize) -> Result<bool> {
        let queue_pairs = self.queueing.queue_pairs;
        let index = if work == Work::Control {
            queue_pairs
        } else {
            self.next_receive
        };
        let qp = &mut self.qps[index];
        if qp.receiving == receive_depth(self.queueing) {
            return Ok(false);
        }
        let mut part = sys::ibv_sge {
            addr: self.local.inbox,
            length: bytes as u32,
            lkey: self.region.local_key,
        };
        let mut request = sys::ibv_recv_wr {
            wr_id: (index as u64) << 1 | RECEIVE,
            next: null_mut(),
            sg_list: &raw mut part,
            num_sge: i32::from(work == Work::Send),
        };
        // SAFETY: as in `post`.
        check("ibv_post_recv", unsafe {
            sys::ibv_post_recv(qp.queue_pair.qp().as_ptr(), &mut request, &mut null_mut())
        })?;
        qp.receiving += 1;
        if work != Work::Control {
            self.next_receive = if index + 1 == queue_pairs {
                0
            } else {
                index + 1
            };
        }
        Ok(true)
    }

    fn poll(&mut self, counts: &mut Counts) -> Result<()> {
        let mut entries = [const { MaybeUninit::<sys::ibv_wc>::uninit() }; 16];
        // SAFETY: the queue is live, and there is room for this many entries.
        let count = unsafe {
            sys::ibv_poll_cq(
                self.completions.cq().as_ptr(),
                16,
                entries.as_mut_ptr().cast(),
            )
        };
        check("ibv_poll_cq", -count.min(0))?;
        for entry in &entries[..count as usize] {
            let entry = entry.as_ptr();
            // SAFETY: the call has set these in every entry, and the length in a receive that succeeded.
            let (id, status) = unsafe { ((*entry).wr_id, (*entry).status) };
            if status != sys::ibv_wc_status::IBV_WC_SUCCESS {
                // SAFETY: as above.
                return Err(bad_completion(status, unsafe { (*entry).vendor_err }));
            }
            let index = (id as u32 >> 1) as usize;
            let (qp, is_control) = (&mut self.qps[index], index == self.queueing.queue_pairs);
            if id & RECEIVE == 0 {
                qp.sending -= (id >> 32) as usize;
                counts.done += if is_control { 0 } else { (id >> 32) as usize };
            } else if is_control {
                qp.receiving -= 1;
                counts.control_messages += 1;
            } else {
                qp.receiving -= 1;
                counts.arrived += 1;
                // SAFETY: as above.
                counts.arrived_bytes += unsafe { (*entry).byte_len } as usize;
            }
        }
        Ok(())
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

fn check(function: &str, status: i32) -> Result<()> {
    match status {
        0 => Ok(()),
        _ => Err(ErrorKind::Internal.error(
            format!(
                "{function} failed: {}",
                std::io::Error::from_raw_os_error(status)
            ),
            DOCTOR,
        )),
    }
}

#[cold]
fn bad_completion(status: u32, vendor: u32) -> Error {
    use sys::ibv_wc_status::*;
    let (name, remedy) = match status {
        IBV_WC_RETRY_EXC_ERR => (
            "retries exceeded",
            "The peer does not answer: check both ports, their cables and routes, that both are in the same partition, and that the MTU fits the whole path.",
        ),
        IBV_WC_LOC_PROT_ERR | IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR => (
            "a NIC could not reach its memory",
            "For GPU memory, look at ACS and the IOMMU with busbw doctor.",
        ),
        IBV_WC_LOC_LEN_ERR | IBV_WC_REM_INV_REQ_ERR => (
            "invalid length or request",
            "Lower -e, and compare the two ports' MTUs.",
        ),
        IBV_WC_WR_FLUSH_ERR => (
            "flushed",
            "The connection had broken before: look in the kernel's log of both hosts.",
        ),
        _ => ("unusual", "Look in the kernel's log of both hosts."),
    };
    ErrorKind::Internal.error(
        format!("a completion had status {status} ({name}), vendor error {vendor:#x}"),
        remedy,
    )
}
