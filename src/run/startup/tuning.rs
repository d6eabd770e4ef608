//! Sets up NCCL, before it starts, to report the algorithm of each operation.

use super::setup::UserSettings;
use crate::backend::nccl::{Nccl, SUBSYSTEMS, dotted, profiler};
use crate::backend::process;
use crate::bench::TuningReport;
use crate::record::{Code, Finding};
use crate::run::request::Options;
use crate::transport::Feature;

/// Call this after the other variables have been set, while the process still has one thread.
pub fn prepare(report: TuningReport, options: &mut Options, user: &UserSettings) {
    let has_columns = match report {
        TuningReport::None => return,
        TuningReport::InRecord => false,
        TuningReport::InTable => true,
    };
    // The benchmark reports a library that is missing.
    let Ok(nccl) = Nccl::load() else { return };
    // NCCL's configuration files are not in the environment yet.
    let setting = |name| {
        std::env::var(name)
            .ok()
            .or(user.effective.get(name).cloned())
    };
    let is_needed = has_columns || options.transport_request.required.contains(&Feature::Nvls);
    nccl.prepare_tuning_log(setting(SUBSYSTEMS).as_deref(), is_needed);

    let mut notify = |code, message: String, remedy| {
        options.notices.push(Finding::new(code, message, remedy));
    };
    let version = dotted(nccl.version);
    if has_columns && !nccl.logs_algorithm() {
        let message = format!("-U has nothing to show: NCCL {version} does not say what it chose");
        notify(Code::FlagIgnored, message, "Install NCCL 2.24 or later.");
    } else if is_needed && nccl.logs_algorithm() && !nccl.can_switch_log() {
        let message = format!(
            "to name the algorithm, NCCL {version} logs every operation, which slows the smallest sizes"
        );
        let remedy =
            "Leave out -U and --require nvls to measure latency, or use NCCL 2.24 or later.";
        notify(Code::TuningLog, message, remedy);
    }
    if has_columns && nccl.can_profile() {
        let is_another = |name: &String| !["", "none", profiler::BUILT_IN].contains(&name.as_str());
        if let Some(name) = setting(profiler::VARIABLE).filter(is_another) {
            let message = format!("-U takes the place of {}={name}", profiler::VARIABLE);
            let remedy = "Without -U that profiler runs, and the Record still has the algorithm.";
            notify(Code::ProfilerReplaced, message, remedy);
        }
        process::set_variables([(&profiler::VARIABLE.into(), &profiler::BUILT_IN.into())]);
    }
}
