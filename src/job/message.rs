//! How values are serialised between a job's processes.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result};

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(value).map_err(Error::bug)
}

pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes).map_err(|cause| {
        ErrorKind::Usage.error(
            format!("a message from another rank cannot be read: {cause}"),
            "Run the same build of busbw in every process.",
        )
    })
}
