//! What gIB and TCPXO share. Google's plugins refuse to start unless the variables are exactly
//! those of their release, so busbw takes them from the script that comes with the plugin.

use std::process::{Command, Stdio};

use crate::error::{ErrorKind, Result};
use crate::machine::Machine;
use crate::record::{Host, Plugin};
use crate::transport::Variables;
use crate::transport::builder::{LOADER_PATH, SettingsBuilder};

pub fn is_google_machine(host: &Host) -> bool {
    host.is_product(&["Google"])
}

/// The variables that the plugin's script exports, if it has a script.
pub fn script_variables(plugin: &Plugin, machine: &Machine) -> Result<Variables> {
    match &plugin.script {
        Some(script) => source(script, &plugin.folder, machine),
        None => Ok(Variables::new()),
    }
}

/// Makes NCCL load the plugin with these variables.
pub fn configure(settings: &mut SettingsBuilder, plugin: &Plugin, variables: &Variables) {
    settings.append_library_folder(&plugin.folder);
    settings.append_library_folder("/usr/local/nvidia/lib64");
    for (name, value) in variables {
        match name.as_str() {
            LOADER_PATH => value
                .split(':')
                .filter(|folder| !folder.is_empty())
                .for_each(|folder| settings.append_library_folder(folder)),
            _ if name.starts_with("NCCL_DEBUG") => settings.set_default(name, value),
            _ => settings.require(name, value),
        }
    }
}

/// Runs a script in an empty environment, and returns the variables that it exports.
fn source(script: &str, folder: &str, machine: &Machine) -> Result<Variables> {
    const NOT_FROM_SCRIPT: [&str; 6] = ["PATH", "PWD", "OLDPWD", "SHLVL", "_", "NCCL_LIB_DIR"];
    let failure = |cause: String| {
        let cause = format!("the vendor's script {script} cannot be run: {cause}");
        ErrorKind::Unsupported.error(
            cause,
            "Mend it, or set its variables and use --transport inherit.",
        )
    };
    let output = Command::new("timeout")
        .args(["20", "bash", "-c", r#"source "$0" >&2; env -0"#])
        .arg(machine.locate(script))
        .env_clear()
        .env(
            "PATH",
            std::env::var_os("PATH").unwrap_or("/usr/bin:/bin".into()),
        )
        .env("NCCL_LIB_DIR", folder)
        .stdin(Stdio::null())
        .output()
        .map_err(|error| failure(error.to_string()))?;
    let exported = String::from_utf8_lossy(&output.stdout);
    if exported.is_empty() {
        return Err(failure(format!(
            "{}: {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    let pairs = exported.split('\0').filter_map(|pair| pair.split_once('='));
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let pairs = pairs.filter(|(name, _)| is_plain(name) && !NOT_FROM_SCRIPT.contains(name));
    Ok(pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect())
}
