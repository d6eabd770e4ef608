//! The counters of RDMA ports and network interfaces.

use std::collections::BTreeMap;

use super::Machine;
use super::bonds::INTERFACES;
use super::ports::DEVICES;
use crate::record::PortActivity;

/// An interface's counters that are outside its `statistics` folder.
const CARRIER: [&str; 2] = ["carrier_down_count", "carrier_changes"];

const RETRANSMISSIONS: [&str; 12] = [
    "out_of_sequence",
    "packet_seq_err",
    "implied_nak_seq_err",
    "local_ack_timeout_err",
    "rnr_nak_retry_err",
    "out_of_buffer",
    "roce_adp_retrans",
    "retrans_pkts",
    "retrans_timeout_events",
    "out_of_seq_request",
    "rcvd_seq_err",
    "rcvd_rnr_err",
];
const ERRORS: [&str; 14] = [
    "symbol_error",
    "link_downed",
    "link_error_recovery",
    "port_rcv_errors",
    "port_xmit_discards",
    "req_cqe_error",
    "rx_drops",
    "unresponsive_remote_events",
    "impaired_remote_conn_events",
    "rdma_write_wr_err",
    "rdma_read_wr_err",
    "retry_exceeded_err",
    "rx_errors",
    "tx_errors",
];
const CONGESTION: [&str; 4] = [
    "port_xmit_wait",
    "np_ecn_marked_roce_packets",
    "np_cnp_sent",
    "rp_cnp_handled",
];
/// Packet counters are included because Soft-RoCE has no byte counters.
const TRAFFIC: [&str; 6] = [
    "port_xmit_data",
    "port_rcv_data",
    "tx_bytes",
    "rx_bytes",
    "sent_pkts",
    "rcvd_pkts",
];

/// Values by the name of the port, and then by the name of the counter.
#[derive(Debug, Default)]
pub struct Counters(BTreeMap<String, BTreeMap<String, u64>>);

impl Machine {
    pub fn counters(&self) -> Counters {
        let known = [&TRAFFIC[..], &RETRANSMISSIONS, &ERRORS, &CONGESTION].concat();
        let read = |folder: String| {
            let names = self
                .names_in(&folder)
                .into_iter()
                .filter(|name| known.contains(&name.as_str()));
            Vec::from_iter(
                names.filter_map(|name| Some((self.number(format!("{folder}/{name}"))?, name))),
            )
        };
        let mut all = BTreeMap::new();
        let mut add = |port, values: Vec<(u64, String)>| {
            all.insert(
                port,
                values.into_iter().map(|(v, name)| (name, v)).collect(),
            )
        };
        for device in self.rdma_devices() {
            for number in self.port_numbers(&device) {
                let values = ["counters", "hw_counters"]
                    .map(|kind| read(format!("{DEVICES}/{device}/ports/{number}/{kind}")));
                add(format!("{device}:{number}"), values.concat());
            }
        }
        for interface in self
            .names_in(INTERFACES)
            .into_iter()
            .filter(|name| name != "lo")
        {
            let mut values = read(format!("{INTERFACES}/{interface}/statistics"));
            values.extend(CARRIER.into_iter().filter_map(|name| {
                let value = self.number(format!("{INTERFACES}/{interface}/{name}"))?;
                Some((value, name.to_owned()))
            }));
            add(interface, values);
        }
        Counters(all)
    }
}

impl Counters {
    /// How the counters changed, for every RDMA port and for each interface that was active.
    pub fn since(&self, before: &Self, host: &str) -> Vec<PortActivity> {
        let of_port = |(port, after): (&String, &BTreeMap<String, u64>)| {
            let before = before.0.get(port)?;
            let change = |name: &str| change(*before.get(name)?, *after.get(name)?);
            let total = |names: &[&str]| {
                names
                    .iter()
                    .filter_map(|name| change(name))
                    .reduce(u64::saturating_add)
            };
            // InfiniBand counts words of four bytes.
            let bytes = |words, bytes| {
                change(words)
                    .map(|words| words.saturating_mul(4))
                    .or(change(bytes))
            };
            let moved = after
                .keys()
                .filter_map(|name| Some((name.clone(), change(name).filter(|&by| by > 0)?)));
            let activity = PortActivity {
                host: host.into(),
                port: port.clone(),
                carried_traffic: total(&TRAFFIC).map(|total| total > 0),
                sent_bytes: bytes("port_xmit_data", "tx_bytes"),
                received_bytes: bytes("port_rcv_data", "rx_bytes"),
                retransmissions: total(&RETRANSMISSIONS),
                errors: total(&ERRORS),
                congestion: total(&CONGESTION),
                counters: moved.collect(),
            };
            (activity.is_rdma() || !activity.counters.is_empty()).then_some(activity)
        };
        self.0.iter().filter_map(of_port).collect()
    }
}

/// The increase of a counter. Many wrap at 32 bits. One that fell from far below that limit was
/// reset, so its increase is unknown.
fn change(before: u64, after: u64) -> Option<u64> {
    let wrapped = (1 << 31..1 << 32)
        .contains(&before)
        .then(|| after.wrapping_sub(before) % (1 << 32));
    after.checked_sub(before).or(wrapped)
}

#[cfg(test)]
mod tests {
    use crate::machine::tree;

    #[test]
    fn changes_are_in_bytes_and_survive_a_wrap_but_not_a_reset() {
        let counters = |values: [&str; 5]| {
            let paths = [
                "sys/class/infiniband/a/ports/1/counters/port_xmit_data",
                "sys/class/infiniband/a/ports/1/hw_counters/packet_seq_err",
                "sys/class/infiniband/a/ports/1/counters/symbol_error",
                "sys/class/infiniband/b/ports/1/hw_counters/tx_bytes",
                "sys/class/net/idle0/statistics/tx_bytes",
            ];
            tree(&Vec::from_iter(paths.into_iter().zip(values)))
                .1
                .counters()
        };
        let before = counters(["10", "4294967295", "9", "5", "7"]);
        let [a, b] = &counters(["35", "2", "0", "105", "7"]).since(&before, "h")[..] else {
            panic!()
        };
        assert_eq!(
            (a.sent_bytes, a.retransmissions, a.errors, a.congestion),
            (Some(100), Some(3), None, None)
        );
        assert_eq!(
            (b.port.as_str(), b.sent_bytes, b.received_bytes),
            ("b:1", Some(100), None)
        );
    }
}
