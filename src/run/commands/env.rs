//! `busbw env`.

use super::print::print;
use crate::error::Result;
use crate::machine::Machine;
use crate::record::Severity;
use crate::run::console::Console;
use crate::run::startup::setup::{self, Setup, UserSettings};
use crate::transport::TransportRequest;
use crate::transport::settings::DataPath;
use crate::{output, verdict};

pub fn run(
    request: &TransportRequest,
    machine: &Machine,
    user: &UserSettings,
    console: &Console,
) -> Result<u8> {
    let mut host = setup::survey(machine, request, user);
    machine.inspect(&mut host);
    let setup = Setup::new(host, request, DataPath::Nccl, user, machine)?;
    let faults = verdict::host::findings(&setup.host)
        .into_iter()
        .filter(|fault| fault.severity == Severity::Error);
    for mut finding in faults.chain(setup.settings.conflicts) {
        finding.soften();
        console.notice(&finding);
    }
    print(
        output::transport::exports(&setup.choice, &setup.settings.variables).as_bytes(),
        console,
    )?;
    Ok(0)
}
