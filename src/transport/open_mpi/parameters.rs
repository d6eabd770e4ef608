//! Open MPI's parameters, as the environment and its parameter files set them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::machine::Machine;
use crate::transport::Variables;

pub const PREFIX: &str = "OMPI_MCA_";
const SYSTEM_FILE: &str = "openmpi-mca-params.conf";
const OVERRIDE_FILE: &str = "openmpi-mca-params-override.conf";
const USER_FILE: &str = ".openmpi/mca-params.conf";
/// Either of these replaces the user's and the system's file with a list of others.
const FILE_LISTS: [&str; 2] = ["mca_base_param_files", "mca_param_files"];
/// mpirun's `--tune` and `-am` set these.
const TUNING_FILES: [&str; 2] = ["mca_base_envar_file_prefix", "mca_base_param_file_prefix"];

pub struct Parameters(BTreeMap<String, String>);

/// The components that a framework may use.
pub enum Selection<'a> {
    Only(Vec<&'a str>),
    Except(Vec<&'a str>),
}

impl Selection<'_> {
    pub fn allows(&self, component: &str) -> bool {
        match self {
            Self::Only(names) => names.contains(&component),
            Self::Except(names) => !names.contains(&component),
        }
    }

    pub fn names(&self, component: &str) -> bool {
        matches!(self, Self::Only(names) if names.contains(&component))
    }
}

impl Parameters {
    /// `None` if this program's MPI is not Open MPI, or if one of its files cannot be found. A
    /// variable might then override a setting that busbw has not seen.
    pub fn read(machine: &Machine, user: &Variables) -> Option<Self> {
        let folder = system_folder(machine, user)?;
        let listed = |names: [&str; 2]| {
            let lists = names.map(|name| user.get(&format!("{PREFIX}{name}")));
            let files = lists
                .into_iter()
                .flatten()
                .flat_map(|list| list.split([',', ':']));
            Vec::from_iter(files.filter(|file| !file.is_empty()))
        };
        let mut files = Vec::new();
        for file in listed(TUNING_FILES) {
            let file = std::path::absolute(file).ok()?;
            files.push(machine.has_file(&file).then_some(file)?);
        }
        match &listed(FILE_LISTS)[..] {
            [] => {
                files.extend(user.get("HOME").map(|home| Path::new(home).join(USER_FILE)));
                files.push(folder.join(SYSTEM_FILE));
            }
            given => files.extend(given.iter().flat_map(std::path::absolute)),
        }

        // The first file wins. The environment wins over those, and the override file over all.
        let in_file = |file: &PathBuf| parse(&machine.text(file).unwrap_or_default());
        let mut values = BTreeMap::from_iter(files.iter().rev().flat_map(in_file));
        let in_environment = user
            .iter()
            .filter_map(|(name, value)| Some((name.strip_prefix(PREFIX)?.into(), value.clone())));
        values.extend(in_environment);
        values.extend(in_file(&folder.join(OVERRIDE_FILE)));
        Some(Self(values))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn selection(&self, framework: &str) -> Selection<'_> {
        let value = self.get(framework).unwrap_or_default();
        let names = value.trim_start_matches('^').split(',').map(str::trim);
        let names = Vec::from_iter(names.filter(|name| !name.is_empty()));
        if value.starts_with('^') || names.is_empty() {
            Selection::Except(names)
        } else {
            Selection::Only(names)
        }
    }
}

/// The folder with the system's file, for the Open MPI that this process has loaded.
fn system_folder(machine: &Machine, user: &Variables) -> Option<PathBuf> {
    let maps = machine.text("proc/self/maps")?;
    let mapping = maps.lines().find(|line| line.contains("/libopen-pal"))?;
    let library = Path::new(&mapping[mapping.find('/')?..]);

    let mut folders = Vec::from_iter(user.get("OPAL_SYSCONFDIR").map(PathBuf::from));
    folders.extend((user.get("OPAL_PREFIX")).map(|prefix| Path::new(prefix).join("etc")));
    folders.extend(library.ancestors().skip(2).map(|above| above.join("etc")));
    if library.starts_with("/usr") {
        // Where Debian's and Red Hat's packages keep it.
        folders.push("/etc/openmpi".into());
        folders.push(format!("/etc/openmpi-{}", std::env::consts::ARCH).into());
    }
    let mut folders = folders.into_iter();
    folders.find(|folder| machine.has_file(folder.join(SYSTEM_FILE)))
}

/// Reads lines like `name = value`, and like `--mca name value`, which tuning files have.
fn parse(text: &str) -> Vec<(String, String)> {
    let mut pairs = Vec::new();
    for line in text.lines().map(str::trim) {
        if line.starts_with('-') {
            let words = Vec::from_iter(line.split_whitespace());
            let settings = words.windows(3).filter(|words| words[0].ends_with("-mca"));
            pairs.extend(settings.map(|words| (words[1], words[2])));
        } else if !line.starts_with('#') {
            pairs.extend(line.split_once('='));
        }
    }
    let plain = |text: &str| text.trim().trim_matches(['"', '\'']).to_owned();
    Vec::from_iter(
        pairs
            .iter()
            .map(|(name, value)| (plain(name), plain(value))),
    )
}
