//! Turns NCCL's log line for each operation on and off, so that the timed loop does not log.
//!
//! The line belongs to the TUNING subsystem. From 2.24, NCCL can be told to read
//! `NCCL_DEBUG_SUBSYS` again. A plugin would work too, but could displace one that the site has
//! installed.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU8, Ordering};

use super::Nccl;
use crate::error::Result;

pub const SUBSYSTEMS: &str = "NCCL_DEBUG_SUBSYS";
/// NCCL's default, from 2.24.
const DEFAULT_SUBSYSTEMS: &str = "INIT,BOOTSTRAP,ENV";

/// `setenv` must not be called once there are threads. A string that was given to `putenv` stays
/// part of the environment, and may be rewritten in place.
struct Variable {
    bytes: Box<[AtomicU8]>,
    off: String,
    on: String,
}

static VARIABLE: OnceLock<Variable> = OnceLock::new();

impl Variable {
    fn new(subsystems: &str) -> Self {
        let off = format!("{SUBSYSTEMS}={subsystems}");
        let on = format!("{SUBSYSTEMS}={}", with_tuning(subsystems));
        let bytes = (0..=off.len().max(on.len())).map(|_| AtomicU8::new(0));
        Self {
            bytes: bytes.collect(),
            off,
            on,
        }
    }

    /// The name and the last zero never change, so a reader always finds a whole string.
    fn write(&self, is_on: bool) {
        let text = if is_on { &self.on } else { &self.off };
        for (place, byte) in self.bytes.iter().zip(text.bytes().chain([0])) {
            place.store(byte, Ordering::Relaxed);
        }
    }
}

impl Nccl {
    /// NCCL 2.18 and 2.19 never log which algorithm they chose.
    pub fn logs_algorithm(self) -> bool {
        self.version >= 22_000
    }

    pub fn can_switch_log(self) -> bool {
        self.library.ncclResetDebugInit.is_ok()
    }

    /// Call this while the process has one thread, and before NCCL has logged anything.
    /// `subsystems` is the value that NCCL would read now. With `is_needed`, a release that cannot
    /// switch logs every operation.
    pub fn prepare_tuning_log(self, subsystems: Option<&str>, is_needed: bool) {
        let stays_on = is_needed && self.logs_algorithm() && !self.can_switch_log();
        if !stays_on && !self.can_switch_log() {
            return;
        }
        let variable =
            VARIABLE.get_or_init(|| Variable::new(subsystems.unwrap_or(DEFAULT_SUBSYSTEMS)));
        variable.write(stays_on);
        // SAFETY: the string ends in a zero and is never freed, and no other thread exists.
        unsafe { libc::putenv(variable.bytes.as_ptr().cast_mut().cast()) };
    }

    /// Call this from only one thread of the process, and outside any group.
    pub fn switch_tuning_log(self, is_on: bool) -> Result<()> {
        let (Some(variable), Ok(reset)) = (VARIABLE.get(), &self.library.ncclResetDebugInit) else {
            return Ok(());
        };
        variable.write(is_on);
        // SAFETY: it takes no arguments.
        unsafe { reset() };
        // NCCL rereads its variables in the next call that could log. Make that call now, so that
        // it is not a timed one.
        self.grouped(|| Ok(()))
    }
}

fn with_tuning(subsystems: &str) -> String {
    let Some(unwanted) = subsystems.strip_prefix('^') else {
        return format!("{subsystems},TUNING");
    };
    let is_other = |name: &&str| !name.eq_ignore_ascii_case("TUNING");
    match Vec::from_iter(unwanted.split(',').filter(is_other)) {
        others if others.is_empty() => "ALL".into(),
        others => format!("^{}", others.join(",")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_gains_tuning_and_returns_to_what_it_was() {
        for (off, on) in [
            ("INIT", "INIT,TUNING"),
            ("^tuning,COLL", "^COLL"),
            ("^TUNING", "ALL"),
            ("^COLL", "^COLL"),
        ] {
            let variable = Variable::new(off);
            for (is_on, expected) in [(true, on), (false, off), (true, on)] {
                variable.write(is_on);
                let bytes = variable
                    .bytes
                    .iter()
                    .map(|byte| byte.load(Ordering::Relaxed));
                let text = String::from_iter(bytes.take_while(|&byte| byte > 0).map(char::from));
                assert_eq!(text, format!("NCCL_DEBUG_SUBSYS={expected}"));
            }
        }
    }
}
