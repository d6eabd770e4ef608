//! The columns of `-U`, from nccl-tests' table or its JSON document. They describe the last
//! operation of a size, which is in place.

use serde_json::Value;

use crate::import::named;
use crate::record::Tuning;

const COLUMNS: usize = 8;
const KEYS: [&str; COLUMNS] = [
    "implementation",
    "algo",
    "proto",
    "kernelVariant",
    "syncStrategy",
    "#channels",
    "#warps",
    "netChunkSize",
];

/// From what follows a row's figures, which with `-S` starts with a date and a time.
pub fn of_row_end(words: &[&str]) -> Option<Tuning> {
    let has_timestamp = words.get(1)?.contains(':');
    of_words(*words[2 * usize::from(has_timestamp)..].first_chunk()?)
}

/// None unless the words are those columns.
fn of_words(words: [&str; COLUMNS]) -> Option<Tuning> {
    let words = words.map(|word| Some(word).filter(|&word| word != "N/A"));
    let [
        implementation,
        algorithm,
        protocol,
        kernel,
        sync,
        numbers @ ..,
    ] = words;
    let [channels, warps, net_chunk_bytes] = numbers.map(|word| word.map(str::parse).transpose());
    let is_name = |word: &str| word.starts_with(char::is_uppercase);
    let mut names = [implementation, algorithm, protocol, kernel, sync]
        .into_iter()
        .flatten();
    names.all(is_name).then_some(Tuning {
        algorithm: algorithm.or(kernel).map(String::from),
        protocol: protocol.map(String::from),
        channels: channels.ok()?,
        implementation: implementation.and_then(named),
        sync: sync.map(String::from),
        warps: warps.ok()?,
        net_chunk_bytes: net_chunk_bytes.ok()?,
    })
}

pub fn of_object(object: &Value) -> Option<Tuning> {
    object.as_object()?;
    let words = KEYS.map(|key| match &object[key] {
        Value::Null => "N/A".into(),
        Value::String(word) => word.clone(),
        other => other.to_string(),
    });
    of_words(words.each_ref().map(String::as_str))
}
