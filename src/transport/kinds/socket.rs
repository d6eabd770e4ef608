//! TCP sockets, which `auto` selects when a host has no usable fabric.

use crate::error::Result;
use crate::record::Wire;
use crate::transport::builder::SettingsBuilder;
use crate::transport::descriptor::Descriptor;

pub const DESCRIPTOR: Descriptor = Descriptor {
    configure_nccl,
    network_names: &["Socket", "FastSocket"],
    ..Descriptor::new(Wire::Socket)
};

fn configure_nccl(settings: &mut SettingsBuilder) -> Result<()> {
    // Force sockets only if the user asked: NCCL may find a network that busbw does not know.
    if settings.is_named {
        settings.require("NCCL_NET", "Socket");
    }
    Ok(())
}
