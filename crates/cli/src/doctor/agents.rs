//! Proves that each installed hook answers, by calling it as its agent would.

use std::io::Write;
use std::process::{Command, Stdio};

use aforge_engine::{Engine, ProjectContext};
use aforge_integrations::Launcher;
use serde_json::json;

use super::Report;
use crate::error::{CliError, Status};
use crate::terminal::{STRONG, plain, say};

/// A promise, a command, and what the answer must say.
const TRIALS: [(&str, &str, &str); 2] = [
    ("its commands are sent through `aforge run`", "true", " run --actor="),
    ("it is denied aforge's own controls", "aforge resume # a trial by aforge doctor", "(VOID)"),
];

pub(super) fn examine(engine: &Engine, here: &ProjectContext, report: &mut Report) -> Status {
    let installations = aforge_integrations::installations(engine, here.project())?;
    let launcher = Launcher::current()?;
    if installations.is_empty() {
        say(&format!("\n{STRONG}Agents{STRONG:#}"))?;
        report.line(false, false, "an agent's calls go through aforge: `aforge install` sees to that")?;
    }
    for installation in installations {
        let agent = installation.agent;
        say(&format!("\n{STRONG}Agent: {agent}{STRONG:#}, by {}", plain(&installation.file.to_string_lossy())))?;
        match installation.faults.as_slice() {
            [] => _ = report.line(true, true, "its hook is current, and no setting switches it off")?,
            faults => faults
                .iter()
                .try_for_each(|fault| report.line(false, true, &format!("its hook is live: {fault}")).map(drop))?,
        }
        let (before, cwd) = (agent.hook_line(&launcher), here.cwd.to_string_lossy());
        for (promise, command, expected) in TRIALS {
            let arguments = json!({"command": command, "commands": [command]});
            let answer = call(&before, &agent.sample_call("bash", &arguments, &cwd, None).to_string())?;
            let has_passed = answer.contains(expected);
            report.line(
                has_passed,
                !engine.is_halted(),
                &if has_passed { promise.to_owned() } else { format!("{promise}: it answered {answer}") },
            )?;
        }
        report.line(call(&before, "nonsense")?.contains("\"deny\""), true, "a call that cannot be read is denied")?;
        if agent.replaces_reads() {
            let token = format!("ghp_{}", "aB3dE6gH9jK2mN5pQ8sT1vW4yZ7bC0eF3hJ6");
            let read = agent.sample_call("read", &json!({"path": "notes"}), &cwd, Some(&format!("found {token}")));
            let answer = call(&agent.after_line(&launcher), &read.to_string())?;
            report.line(
                answer.contains("found ") && !answer.contains(&token),
                true,
                "a secret that it reads is masked",
            )?;
        }
        installation.cautions.iter().try_for_each(|caution| report.line(false, false, caution).map(drop))?;
    }
    Ok(0)
}

/// Runs a line that this aforge would install. If the settings hold another, that is reported, and never run.
#[expect(clippy::disallowed_methods, reason = "this starts aforge's own hook, which runs no command")]
fn call(line: &str, payload: &str) -> Result<String, CliError> {
    let mut hook = Command::new("/bin/sh").args(["-c", line]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    hook.stdin.take().map(|mut input| input.write_all(payload.as_bytes())).transpose()?;
    Ok(String::from_utf8_lossy(&hook.wait_with_output()?.stdout).trim().to_owned())
}
