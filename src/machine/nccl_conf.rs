//! NCCL's configuration files, in which a site sets variables for every job.

use std::collections::BTreeMap;
use std::path::Path;

use super::Machine;

impl Machine {
    /// The variables as NCCL sees them: the environment, over the user's file, over the host's.
    pub fn with_nccl_conf(
        &self,
        environment: &BTreeMap<String, String>,
    ) -> BTreeMap<String, String> {
        let in_home = || Some(Path::new(environment.get("HOME")?).join(".nccl.conf"));
        let user_file = environment
            .get("NCCL_CONF_FILE")
            .map(Into::into)
            .or_else(in_home);
        let mut effective = BTreeMap::new();
        for file in [self.locate("/etc/nccl.conf")].into_iter().chain(user_file) {
            let text = std::fs::read_to_string(file).unwrap_or_default();
            let pairs = text
                .lines()
                .filter(|line| !line.starts_with('#'))
                .filter_map(|line| line.split_once('='));
            effective.extend(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())));
        }
        effective.extend(environment.clone());
        effective
    }
}
