//! The transport, in words and as shell exports.

use crate::record::{Code, Finding, Transport};
use crate::transport::Variables;
use crate::transport::choice::Choice;

pub fn summary(transport: &Transport) -> String {
    let selected = transport.selected.map(|wire| format!("selected {wire}"));
    let observed = match (transport.observed, transport.proven) {
        (Some(wire), true) => format!("traffic seen over {wire}"),
        (Some(wire), false) => format!("NCCL chose {wire}, but no connection over it was seen"),
        (None, _) => "the wire was not observed".into(),
    };
    let features = [
        ("GPUDirect", transport.gpudirect),
        ("MNNVL", transport.mnnvl),
        ("NVLS", transport.nvls),
    ];
    let known = features
        .into_iter()
        .filter_map(|(name, used)| Some(format!("{name} {}", if used? { "yes" } else { "no" })));
    Vec::from_iter(selected.into_iter().chain([observed]).chain(known)).join("; ")
}

pub fn variables_note(transport: &Transport) -> Option<Finding> {
    let pairs = Vec::from_iter(
        transport
            .variables
            .iter()
            .map(|(name, value)| format!("{name}={value}")),
    );
    let message = format!("for {}, busbw set {}", transport.selected?, pairs.join(" "));
    let remedy = "Other jobs will not have these: busbw env prints what they need.";
    (!pairs.is_empty()).then(|| Finding::new(Code::VariablesSet, message, remedy))
}

/// The variables as shell commands, for `eval`.
pub fn exports(choice: &Choice, variables: &Variables) -> String {
    let comment = format!("# transport {}: {}", choice.wire, choice.reasons.join("; "));
    let export = |(name, value): (&String, &String)| {
        Some(format!("export {name}={}\n", shlex::try_quote(value).ok()?))
    };
    super::one_line(&comment) + &String::from_iter(variables.iter().filter_map(export))
}
