//! Makes NCCL log at level INFO, and shows the user only the lines that they asked for.
//!
//! busbw needs only the subsystem INIT. It logs nothing for each operation, so it costs no time.

use std::borrow::Cow;

use super::Variables;

/// The starts of lines that only INIT logs. They are hidden from a user who left INIT out. A line
/// does not name its subsystem, so a few other INIT lines still get through.
const INIT_ONLY: [&str; 9] = [
    "Using network ",
    "comm 0x",
    "ncclCommInit",
    "Init timings",
    "Connected ",
    "Trees ",
    "MNNVL ",
    "cudaDriverVersion",
    "P2P Chunksize",
];

/// Parts of the lines that TUNING logs. The collectives switch it on for one operation in each row.
const TUNING_ONLY: [&str; 3] = [" Bytes -> ", "Best tuning, ", " nor symKernelId available "];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Level {
    None,
    Version,
    Warn,
    /// Notices, from 2.32.
    Attention,
    Info,
}

/// The user's own `NCCL_DEBUG` settings.
#[derive(Clone, Debug)]
pub struct LogSettings {
    level: Level,
    /// `NCCL_DEBUG` must be raised to INFO. `NCCL_DEBUG_LEVELS` is not enough, because NCCL before
    /// 2.32 ignores it.
    needs_level: bool,
    subsystems: Option<String>,
    file: Option<String>,
    /// Whether the last message was shown. A line without NCCL's prefix continues that message.
    showing: bool,
    /// Warnings and notices start with an empty line, which is shown only if they are.
    after_empty_line: bool,
}

impl LogSettings {
    pub fn new(user: &Variables) -> Self {
        let variable = |name| user.get(name).filter(|value| !value.is_empty()).cloned();
        let names =
            ["NCCL_DEBUG", "NCCL_DEBUG_LEVELS"].map(|name| variable(name).unwrap_or_default());
        let names = names.join(",").to_uppercase();
        let level = |name: &str| match name.trim() {
            "VERSION" => Level::Version,
            "WARN" => Level::Warn,
            "ATTN" => Level::Attention,
            "INFO" | "ABORT" | "TRACE" => Level::Info,
            _ => Level::None,
        };
        Self {
            level: names.split(',').map(level).fold(Level::None, Level::max),
            needs_level: names.split(',').next().map(level) < Some(Level::Info),
            subsystems: variable("NCCL_DEBUG_SUBSYS").map(|list| list.to_uppercase()),
            file: variable("NCCL_DEBUG_FILE"),
            showing: true,
            after_empty_line: false,
        }
    }

    /// The variables to give NCCL instead of the user's.
    pub fn variables(&self) -> Variables {
        let mut variables = Variables::new();
        if self.needs_level {
            variables.insert("NCCL_DEBUG".into(), "INFO".into());
        }
        if self.level < Level::Info {
            variables.insert("NCCL_DEBUG_SUBSYS".into(), "INIT".into());
        } else if let Some(list) = self.subsystems.as_ref().filter(|_| !self.wants_init()) {
            let with_init = match list.strip_prefix('^') {
                None => format!("{list},INIT"),
                Some(unwanted) => {
                    match Vec::from_iter(unwanted.split(',').filter(|&s| s != "INIT" && s != "ALL"))
                    {
                        _ if unwanted.contains("ALL,") || unwanted.ends_with("ALL") => {
                            "INIT".into()
                        }
                        rest if rest.is_empty() => "ALL".into(),
                        rest => format!("^{}", rest.join(",")),
                    }
                }
            };
            variables.insert("NCCL_DEBUG_SUBSYS".into(), with_init);
        }
        if self.file.is_some() {
            // NCCL takes an empty name for standard output, and has no file to close and open again.
            variables.insert("NCCL_DEBUG_FILE".into(), String::new());
        }
        variables
    }

    /// Where this process's lines go, if not to standard output.
    pub fn file(&self, host: &str, pid: u32) -> Option<String> {
        let pattern = self
            .file
            .as_ref()
            .filter(|file| self.level >= Level::Warn && *file != "/dev/stdout")?;
        let expand = |part: &str| part.replace("%h", host).replace("%p", &pid.to_string());
        Some(Vec::from_iter(pattern.split("%%").map(expand)).join("%"))
    }

    /// What NCCL would have printed of this line under the user's settings.
    pub fn filter<'a>(&mut self, line: &'a str) -> Option<Cow<'a, str>> {
        let follows_gap = std::mem::replace(&mut self.after_empty_line, line.trim().is_empty());
        if self.after_empty_line {
            return None;
        } else if let Some((_, message)) = line.split_once("NCCL INFO ") {
            let only_init = INIT_ONLY.iter().any(|start| message.starts_with(start));
            let only_tuning = TUNING_ONLY.iter().any(|mark| message.contains(mark));
            self.showing = self.level == Level::Info
                && (self.wants_init() || !only_init)
                && (!only_tuning || self.lists("TUNING") == Some(true));
            if !self.showing && self.level > Level::None && message.starts_with("NCCL version") {
                return Some(message.into());
            }
        } else if line.contains("NCCL WARN ") {
            self.showing = self.level >= Level::Warn;
        } else if line.contains("NCCL ATTN ") {
            self.showing = self.level >= Level::Attention;
        }
        self.showing.then(|| match follows_gap {
            true => format!("\n{line}").into(),
            false => line.into(),
        })
    }

    fn wants_init(&self) -> bool {
        self.lists("INIT").unwrap_or(true)
    }

    /// Whether `NCCL_DEBUG_SUBSYS` includes this subsystem. `None` if it is not set.
    fn lists(&self, subsystem: &str) -> Option<bool> {
        self.subsystems.as_ref().map(|list| {
            let names_it = list
                .trim_start_matches('^')
                .split(',')
                .any(|name| name == subsystem || name == "ALL");
            names_it != list.starts_with('^')
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(level: &str, subsystems: &str, file: &str) -> LogSettings {
        let pairs = [
            ("NCCL_DEBUG", level),
            ("NCCL_DEBUG_SUBSYS", subsystems),
            ("NCCL_DEBUG_FILE", file),
        ];
        LogSettings::new(
            &pairs
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
        )
    }

    #[test]
    fn init_is_added_to_what_the_user_asked_for() {
        for (level, subsystems, expected) in [
            ("", "COLL", Some("INIT")),
            ("WARN", "ALL", Some("INIT")),
            ("INFO", "", None),
            ("trace", "all", None),
            ("INFO", "^COLL", None),
            ("INFO", "net,coll", Some("NET,COLL,INIT")),
            ("INFO", "^INIT,ALLOC", Some("^ALLOC")),
            ("INFO", "^INIT", Some("ALL")),
        ] {
            let variables = settings(level, subsystems, "").variables();
            assert_eq!(
                variables.get("NCCL_DEBUG_SUBSYS").map(String::as_str),
                expected,
                "{subsystems}"
            );
        }
    }

    #[test]
    fn each_level_gets_its_own_lines() {
        let log = [
            "h NCCL INFO NCCL version 2",
            "h NCCL INFO Using network IB",
            " more",
            "h NCCL WARN x",
            "h NCCL INFO op",
        ];
        let shown = |mut settings: LogSettings| {
            Vec::from_iter(log.into_iter().filter_map(|line| settings.filter(line)))
        };
        assert!(shown(settings("", "", "")).is_empty());
        assert_eq!(shown(settings("VERSION", "", "")), ["NCCL version 2"]);
        assert_eq!(shown(settings("WARN", "", "")), ["NCCL version 2", log[3]]);
        assert_eq!(shown(settings("INFO", "", "")), log);
        assert_eq!(
            shown(settings("INFO", "COLL", "")),
            [log[0], log[3], log[4]]
        );
    }

    #[test]
    fn a_notice_and_its_empty_line_are_shown_from_attn_on() {
        let log = ["", "h NCCL ATTN notice", "", "h NCCL WARN warning"];
        let shown = |level| {
            let mut settings = settings(level, "", "");
            String::from_iter(log.into_iter().filter_map(|line| settings.filter(line)))
        };
        assert_eq!(shown("WARN"), "\nh NCCL WARN warning");
        assert_eq!(shown("attn"), "\nh NCCL ATTN notice\nh NCCL WARN warning");
        assert_eq!(shown(""), "");
    }

    #[test]
    fn a_file_is_named_as_nccl_would_name_it() {
        assert_eq!(
            settings("WARN", "", "%h.%p.%%p").file("n1", 7).unwrap(),
            "n1.7.%p"
        );
        assert_eq!(settings("VERSION", "", "log").file("n1", 7), None);
    }
}
