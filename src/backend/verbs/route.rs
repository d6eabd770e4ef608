//! The site's settings for addressing and prioritising packets, and whether a port can obey them.

use sideway::ibverbs::device_context::Mtu;

use crate::error::{ErrorKind, Result};

/// The top bit of a partition key gives only the kind of membership.
const PARTITION_BITS: u16 = 0x7fff;

const MTUS: [(usize, Mtu); 5] = [
    (256, Mtu::Mtu256),
    (512, Mtu::Mtu512),
    (1024, Mtu::Mtu1024),
    (2048, Mtu::Mtu2048),
    (4096, Mtu::Mtu4096),
];

#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub gid_index: Option<u8>,
    pub traffic_class: Option<u8>,
    pub service_level: u8,
    /// An index into the port's partition table.
    pub pkey_index: Option<u16>,
    /// In bytes. `None` takes the port's active MTU.
    pub mtu: Option<usize>,
}

impl Route {
    pub fn is_mtu(bytes: usize) -> bool {
        MTUS.iter().any(|&(size, _)| size == bytes)
    }

    /// perftest lowers an MTU that is too large. That would measure something else than was asked.
    pub(super) fn path_mtu(&self, device: &str, active: Mtu) -> Result<Mtu> {
        let Some(asked) = self.mtu else {
            return Ok(active);
        };
        let allowed = || MTUS.into_iter().filter(|&(_, mtu)| mtu <= active);
        let found = allowed().find(|&(size, _)| size == asked);
        found.map(|(_, mtu)| mtu).ok_or_else(|| {
            let most = allowed().fold(0, |most, (size, _)| most.max(size));
            ErrorKind::Unsupported.error(
                format!("--mtu is {asked}, but the active MTU of {device} is {most}"),
                "Lower --mtu, or raise the port's MTU. On RoCE it follows that of the network interface.",
            )
        })
    }

    /// The kernel accepts an empty entry, and the peer would then look dead. `key_at` reads the
    /// port's partition table.
    pub(super) fn check_partition(
        &self,
        device: &str,
        key_at: impl FnOnce(u16) -> Option<u16>,
    ) -> Result<()> {
        let Some(index) = self.pkey_index else {
            return Ok(());
        };
        if key_at(index).is_some_and(|key| key & PARTITION_BITS != 0) {
            return Ok(());
        }
        Err(ErrorKind::Unsupported.error(
            format!("{device} has no partition key at index {index}"),
            format!(
                "--pkey-index and NCCL_IB_PKEY take an index, not the key itself: see /sys/class/infiniband/{device}/ports/*/pkeys."
            ),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_mtu_is_at_most_the_active_one() {
        let path = |mtu| {
            Route {
                mtu,
                ..Route::default()
            }
            .path_mtu("nic", Mtu::Mtu1024)
        };
        assert_eq!(
            [None, Some(256), Some(1024)].map(|mtu| path(mtu).unwrap()),
            [Mtu::Mtu1024, Mtu::Mtu256, Mtu::Mtu1024]
        );
        assert_eq!(
            path(Some(2048)).unwrap_err().cause,
            "--mtu is 2048, but the active MTU of nic is 1024"
        );
    }

    #[test]
    fn a_partition_must_have_a_key() {
        let table = [0xffff, 0x0012, 0x8000, 0];
        let is_accepted = |index| {
            let route = Route {
                pkey_index: Some(index),
                ..Route::default()
            };
            route
                .check_partition("nic", |index| table.get(usize::from(index)).copied())
                .is_ok()
        };
        assert_eq!(
            [0, 1, 2, 3, 0x8012].map(is_accepted),
            [true, true, false, false, false]
        );
    }
}
