//! A JSON document among a log's lines, or by itself.

use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};

use super::builder::RecordBuilder;
use super::prefix::Source;
use super::{FORMATS, nccl, nvbandwidth, too_large, unreadable};
use crate::error::Result;
use crate::record::{Record, SCHEMA};

pub const MAX_BYTES: usize = 1 << 30;
const MAX_DEPTH: usize = 32;
/// An empty row takes three bytes to write, and hundreds to hold.
const MAX_OBJECTS: usize = 8_000_000;

#[derive(Default)]
pub struct JsonBuffer {
    /// Where it starts.
    pub line: u64,
    /// None if its lines have no prefix.
    pub source: Option<Source>,
    text: String,
    depth: usize,
    objects: usize,
    /// The end of the latest whole object in a list of the outermost one.
    last_entry: Option<usize>,
    in_string: bool,
    is_escaped: bool,
}

/// The keys that show which tool wrote a document.
#[derive(Deserialize)]
struct IdentifyingKeys {
    schema: Option<serde_json::Value>,
    nvbandwidth: Option<IgnoredAny>,
    args: Option<IgnoredAny>,
    nccl_version: Option<IgnoredAny>,
    out_of_bounds: Option<IgnoredAny>,
}

impl IdentifyingKeys {
    fn is_of_nccl_tests(&self) -> bool {
        let start = self.args.and(self.nccl_version);
        start.or(self.out_of_bounds).is_some()
    }
}

impl JsonBuffer {
    pub fn new(line: u64, source: Option<Source>) -> Self {
        Self {
            line,
            source,
            ..Self::default()
        }
    }

    pub fn can_start(body: &str) -> bool {
        body.strip_prefix('{').is_some_and(Self::can_follow_brace)
    }

    pub fn can_follow_brace(text: &str) -> bool {
        let text = text.trim_start();
        text.is_empty() || text.starts_with('"')
    }

    /// Only `{` has been read, which any program could have printed.
    pub fn is_bare(&self) -> bool {
        self.text.len() < 64 && self.text.trim() == "{"
    }

    /// If the document ends in this line, returns the rest of the line.
    pub fn add<'a>(&mut self, line: &'a str) -> Result<Option<&'a str>> {
        if self.text.len() + line.len() > MAX_BYTES {
            return Err(too_large("it has a JSON document of more than 1 GiB"));
        }
        for (at, byte) in line.bytes().enumerate() {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => self.is_escaped = byte == b'\\',
                b'{' | b'[' if self.depth == MAX_DEPTH => {
                    let cause = format!("its JSON is nested more than {MAX_DEPTH} deep");
                    return Err(unreadable(cause, FORMATS));
                }
                b'{' if self.objects == MAX_OBJECTS => {
                    return Err(too_large("its JSON has more than 8,000,000 objects"));
                }
                b'{' | b'[' => {
                    self.depth += 1;
                    self.objects += usize::from(byte == b'{');
                }
                b'}' | b']' if self.depth <= 1 => {
                    self.text += &line[..=at];
                    return Ok(Some(&line[at + 1..]));
                }
                b'}' | b']' => {
                    self.depth -= 1;
                    if byte == b'}' && self.depth == 2 {
                        self.last_entry = Some(self.text.len() + at + 1);
                    }
                }
                _ => {}
            }
        }
        self.text += line;
        self.text.push('\n');
        Ok(None)
    }

    /// Returns the document if it is a busbw Record. Another tool's runs go to the builder. A
    /// document that holds no result is skipped, like any other unknown text in a log.
    pub fn read(self, builder: &mut RecordBuilder) -> Result<Option<Record>> {
        let keys: IdentifyingKeys = self.parse()?;
        match keys.schema.as_ref().and_then(serde_json::Value::as_u64) {
            Some(schema) if schema == u64::from(SCHEMA) => return self.parse().map(Some),
            Some(schema) if schema > u64::from(SCHEMA) => {
                return Err(unreadable(
                    format!("it is a Record of schema {schema}, and this busbw reads {SCHEMA}"),
                    "Use a newer busbw.",
                ));
            }
            _ => {}
        }
        if keys.nvbandwidth.is_some() {
            nvbandwidth::json::read(self.parse()?, self.line, builder);
        } else if keys.is_of_nccl_tests() {
            nccl::json::read(self.parse()?, self.line, builder);
        }
        Ok(None)
    }

    /// nccl-tests writes its results one by one, so those before a kill are kept. Any other
    /// unfinished document is refused, because a part of it could look like a complete result.
    pub fn read_unfinished(mut self, builder: &mut RecordBuilder) -> Result<()> {
        self.text.truncate(self.last_entry.unwrap_or(0));
        self.text += "]}";
        if !self
            .parse()
            .is_ok_and(|keys: IdentifyingKeys| keys.is_of_nccl_tests())
        {
            let cause = format!("the JSON that starts at line {} is cut short", self.line);
            return Err(unreadable(cause, "Its run or its copying did not finish."));
        }
        nccl::json::read(self.parse()?, self.line, builder);
        Ok(())
    }

    fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_json::from_str(&self.text).map_err(|cause| {
            let cause = format!("in the JSON that starts at line {}: {cause}", self.line);
            unreadable(cause, "Keep other output out of it, and do not edit it.")
        })
    }
}
