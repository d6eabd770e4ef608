//! The watchdogs' UDP datagrams. Each begins with a key that only this job knows. Datagrams without
//! the key are dropped.

use std::collections::BTreeMap;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::protocol::{BATCH, BATCH_PAUSE, Message};

/// The most that `find_addresses` waits. It returns as soon as every rank has answered.
const SEARCH_TIMEOUT: Duration = Duration::from_secs(4);
const SEARCH_PASS: Duration = Duration::from_millis(50);

pub type Key = [u8; 16];

pub struct Endpoint {
    socket: UdpSocket,
    key: Key,
    pub rank: usize,
    /// The addresses at which other ranks may reach this socket.
    pub addresses: Vec<SocketAddr>,
}

#[derive(Serialize, Deserialize)]
pub struct Datagram {
    pub from: usize,
    /// The address that the sender used. The receiver may have several.
    pub to: SocketAddr,
    pub message: Message,
}

impl Endpoint {
    /// A job on one host stays on loopback.
    pub fn open(key: Key, rank: usize, is_one_host: bool) -> io::Result<Self> {
        let mut local_ips = match is_one_host {
            true => vec![IpAddr::from(Ipv4Addr::LOCALHOST)],
            false => if_addrs::get_if_addrs()?
                .iter()
                .filter(|interface| !interface.is_loopback() && !interface.is_link_local())
                .map(|interface| interface.ip())
                .collect(),
        };
        let has_ipv4 = local_ips.iter().any(IpAddr::is_ipv4);
        local_ips.retain(|address| address.is_ipv4() == has_ipv4);
        let bound = match (is_one_host, has_ipv4) {
            (true, _) => local_ips[0],
            (_, true) => Ipv4Addr::UNSPECIFIED.into(),
            (_, false) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let socket = UdpSocket::bind((bound, 0))?;
        // Datagrams for a dead neighbour stay in the buffer, and can fill it.
        socket.set_write_timeout(Some(Duration::from_millis(1)))?;
        let port = socket.local_addr()?.port();
        Ok(Self {
            socket,
            key,
            rank,
            addresses: local_ips.into_iter().map(|ip| (ip, port).into()).collect(),
        })
    }

    /// A failure is treated as a lost datagram.
    pub fn send(&self, to: SocketAddr, message: Message) {
        let (from, mut bytes) = (self.rank, self.key.to_vec());
        if serde_json::to_writer(&mut bytes, &Datagram { from, to, message }).is_ok() {
            let _ = self.socket.send_to(&bytes, to);
        }
    }

    /// Returns a datagram and its source. It may return `None` before the time is up.
    pub fn receive(&self, at_most: Duration) -> Option<(Datagram, SocketAddr)> {
        let mut bytes = [0; 1 << 16];
        self.socket.set_read_timeout(Some(at_most)).ok()?;
        let (length, source) = self.socket.recv_from(&mut bytes).ok()?;
        let (key, datagram) = bytes[..length].split_at_checked(size_of::<Key>())?;
        bool::from(key.ct_eq(&self.key)).then_some(())?;
        Some((serde_json::from_slice(datagram).ok()?, source))
    }

    /// Rank 0 finds an address at which each rank answers, or else a rank that does not. Without
    /// this, a firewall would look like a host that has stopped.
    pub fn find_addresses(
        &self,
        offers: &[(String, Vec<SocketAddr>)],
    ) -> Result<Vec<SocketAddr>, usize> {
        let (started, mut found) = (Instant::now(), BTreeMap::new());
        let mut seen_at = *self.addresses.first().ok_or(0usize)?;
        // Try one address of each rank in a pass. Trying all at once could overflow the kernel's
        // neighbour table in a large cluster.
        for pass in 0.. {
            let missing =
                Vec::from_iter((1..offers.len()).filter(|rank| !found.contains_key(rank)));
            match missing.first() {
                None => break,
                Some(&rank) if started.elapsed() > SEARCH_TIMEOUT => return Err(rank),
                Some(_) => {}
            }
            for (index, batch) in missing.chunks(BATCH).enumerate() {
                for &rank in batch {
                    let addresses = &offers[rank].1;
                    let address = addresses.get(pass % addresses.len().max(1));
                    self.send(*address.ok_or(rank)?, Message::Ping { is_alarm: false });
                }
                let is_last = (index + 1) * BATCH >= missing.len();
                let deadline = Instant::now() + if is_last { SEARCH_PASS } else { BATCH_PAUSE };
                while Instant::now() < deadline && batch.iter().any(|r| !found.contains_key(r)) {
                    if let Some((datagram, source)) = self.receive(BATCH_PAUSE) {
                        found.entry(datagram.from).or_insert(source);
                        if offers[datagram.from].0 != offers[0].0 {
                            seen_at = datagram.to;
                        }
                    }
                }
            }
        }
        found.insert(0, seen_at);
        // Rank 0 can reach ranks on its own host at any address. Other hosts need the address at
        // which they saw that host.
        let address = |(rank, (host, offered)): (usize, &(String, Vec<SocketAddr>))| match *host
            == offers[0].0
            && offered.iter().any(|address| address.ip() == seen_at.ip())
        {
            true => SocketAddr::new(seen_at.ip(), offered[0].port()),
            false => found[&rank],
        };
        Ok(offers.iter().enumerate().map(address).collect())
    }
}
