//! Which switches lie above each host.

use std::collections::HashMap;

use super::hostlist;

/// No fabric has this many tiers, so a file that does has a loop.
const MAX_TIERS: usize = 16;
const MAX_LINKS: usize = 1_000_000;

/// Names are in lower case, and hosts have no domain.
#[derive(Debug, Default)]
pub struct Switches {
    above_host: HashMap<String, Vec<String>>,
    above_switch: HashMap<String, Vec<String>>,
}

impl Switches {
    /// Slurm's `topology.conf`, or lines of `HOSTS SWITCH...` with the nearest switch first.
    pub fn parse(text: &str) -> Result<Self, String> {
        let (mut switches, mut links) = (Self::default(), 0);
        let text = text
            .trim_start_matches('\u{feff}')
            .replace("\\\r\n", " ")
            .replace("\\\n", " ");
        for (index, line) in text.lines().enumerate() {
            let words = Vec::from_iter(
                line.split('#')
                    .next()
                    .unwrap_or_default()
                    .split_whitespace(),
            );
            let value = |keys: &[&str]| {
                let mut pairs = words.iter().filter_map(|word| word.split_once('='));
                pairs
                    .find(|(key, _)| keys.iter().any(|wanted| key.eq_ignore_ascii_case(wanted)))
                    .map(|(_, value)| value.trim_matches('"'))
            };
            let at_line = |what: &str| format!("line {} {what}", index + 1);
            let (hosts, below, above) = match (value(&["SwitchName", "BlockName"]), &words[..]) {
                (Some(name), _) => (value(&["Nodes"]), value(&["Switches"]), vec![name]),
                _ if words.is_empty() || value(&["BlockSizes"]).is_some() => continue,
                (None, [hosts, above @ ..])
                    if !above.is_empty() && !words.concat().contains('=') =>
                {
                    (Some(*hosts), None, above.to_vec())
                }
                _ => {
                    return Err(at_line(
                        "is neither a line of topology.conf nor a host and its switches",
                    ));
                }
            };
            for (list, table) in [
                (hosts, &mut switches.above_host),
                (below, &mut switches.above_switch),
            ] {
                let members = hostlist::expand(list.unwrap_or_default())
                    .ok_or_else(|| at_line("has a list that is malformed or too long"))?;
                links += members.len() * above.len();
                if links > MAX_LINKS {
                    return Err(at_line("takes it past a million links"));
                }
                members.iter().for_each(|member| {
                    table
                        .entry(key(member))
                        .or_default()
                        .extend(above.iter().map(|&name| name.into()))
                });
            }
        }
        Ok(switches)
    }

    /// The switches above a host, the nearest first.
    pub fn above(&self, host: &str) -> Vec<String> {
        let (mut all, mut tier) = (
            Vec::new(),
            self.above_host.get(&key(host)).cloned().unwrap_or_default(),
        );
        for _ in 0..MAX_TIERS {
            let next = tier
                .iter()
                .filter_map(|name| self.above_switch.get(&key(name)))
                .flatten();
            let mut next = Vec::from_iter(
                next.filter(|name| !all.contains(*name) && !tier.contains(name))
                    .cloned(),
            );
            next.sort();
            next.dedup();
            all.append(&mut tier);
            tier = next;
        }
        all
    }

    /// The switches in a value of `SLURM_TOPOLOGY_ADDR` like `spine.leaf.host`, the nearest first.
    pub fn in_address(address: &str) -> Vec<String> {
        address
            .trim()
            .rsplit('.')
            .skip(1)
            .filter(|name| !name.is_empty())
            .map(String::from)
            .collect()
    }
}

fn key(name: &str) -> String {
    let is_address = name.parse::<std::net::Ipv4Addr>().is_ok();
    name.split('.')
        .next()
        .filter(|_| !is_address)
        .unwrap_or(name)
        .to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_forms_are_read_as_people_save_them() {
        let conf = "\u{feff}# racks\r\nswitchname=Leaf1 \\\r\n nodes=Node[1-2] LinkSpeed=400\r\n\r\nSwitchName=spine Switches=leaf[0-1],spine\r\n";
        for text in [conf, "node[1-2].example.org\tLeaf1  spine # ours"] {
            let switches = Switches::parse(text).unwrap();
            assert_eq!(switches.above("node2.cluster"), ["Leaf1", "spine"]);
            assert!(switches.above("node3").is_empty());
        }
        assert_eq!(
            Switches::in_address("spine.Leaf1.node2"),
            ["Leaf1", "spine"]
        );
        assert!(
            Switches::parse("\nnode1")
                .unwrap_err()
                .starts_with("line 2 is neither")
        );
        assert!(
            Switches::parse("SwitchName=a Nodes=n[1-")
                .unwrap_err()
                .contains("malformed")
        );
        assert!(
            Switches::parse(&"n[1-99999] a b c d e f g h i j k\n".repeat(99))
                .unwrap_err()
                .contains("million")
        );
    }
}
