//! The columns of `-U`, which nccl-tests' table and its JSON document share.

use serde_json::Value;

use crate::record::{Implementation, Tuning, spelling};

const UNKNOWN: &str = "N/A";

/// Each column's heading, width and key in the JSON document.
const COLUMNS: [(&str, usize, &str); 8] = [
    ("impl", 4, "implementation"),
    ("algo", 14, "algo"),
    ("proto", 8, "proto"),
    ("kernelVariant", 18, "kernelVariant"),
    ("sync", 8, "syncStrategy"),
    ("#channels", 9, "#channels"),
    ("#warps", 6, "#warps"),
    ("netChunkSize", 12, "netChunkSize"),
];

fn values(tuning: &Tuning) -> [Value; 8] {
    let (algorithm, kernel) = match tuning.implementation {
        Some(Implementation::Symmetric) => (None, tuning.algorithm.as_deref()),
        _ => (tuning.algorithm.as_deref(), None),
    };
    let values: [Value; 8] = [
        tuning.implementation.map(spelling).into(),
        algorithm.into(),
        tuning.protocol.as_deref().into(),
        kernel.into(),
        tuning.sync.as_deref().into(),
        tuning.channels.into(),
        tuning.warps.into(),
        tuning.net_chunk_bytes.into(),
    ];
    values.map(|value| {
        if value.is_null() {
            UNKNOWN.into()
        } else {
            value
        }
    })
}

fn aligned(words: [impl std::fmt::Display; 8]) -> String {
    let cells = words.iter().zip(COLUMNS);
    String::from_iter(cells.map(|(word, (_, width, _))| format!("  {word:width$}")))
}

pub fn headings() -> String {
    aligned(COLUMNS.map(|(heading, ..)| heading))
}

pub fn cells(tuning: &Tuning) -> String {
    aligned(values(tuning).map(|value| match value {
        Value::String(word) => word,
        number => number.to_string(),
    }))
}

pub fn object(tuning: &Tuning) -> Value {
    Value::from_iter(COLUMNS.map(|(.., key)| key).into_iter().zip(values(tuning)))
}
