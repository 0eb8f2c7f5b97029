//! What aforge says after a run. Its own words go to the error stream, and only when they matter.

use std::path::Path;

use aforge_core::{Ending, Verdict};
use aforge_engine::{ProjectContext, RunReport};
use aforge_judge::Judgement;

use crate::terminal::{BAD, CAUTION, GOOD, counted, some_of, tell};

/// How programs report that a name could not be looked up.
const REFUSED_NETWORK: [&str; 7] = [
    "name resolution",
    "resolve host",
    "getaddrinfo",
    "eai_again",
    "name or service not known",
    "dns error",
    "dial udp",
];

pub(crate) fn report(context: &ProjectContext, run: &str, judgement: &Judgement, ran: &RunReport) {
    let (outcome, limits) = (&ran.outcome, judgement.rights.limits);
    let over = |limit: String, setting: &str| {
        format!("the command went over the limit of {limit}; `limits.{setting}` in aforge.toml sets it")
    };
    match &outcome.ending {
        Ending::Exited(_) | Ending::Signalled(_) | Ending::Delegated => {}
        Ending::Failed(cause) => tell(BAD, "failed", cause),
        Ending::TimedOut if outcome.milliseconds / 1000 >= limits.seconds.into() => {
            tell(BAD, "timed out", &over(counted(limits.seconds, "second"), "seconds"))
        }
        Ending::TimedOut => {
            tell(BAD, "timed out", "the command and all that it started were stopped; give a longer --timeout")
        }
        Ending::Halted => tell(BAD, "stopped", "a person ran `aforge halt`"),
        Ending::MemoryLimit => {
            tell(BAD, "stopped", &over(format!("{} MiB of memory", limits.memory_mib), "memory_mib"))
        }
        Ending::ProcessLimit => tell(BAD, "stopped", &over(format!("{} processes", limits.processes), "processes")),
        Ending::OutputLimit => {
            tell(BAD, "stopped", &over(format!("{} MiB of output", limits.output_mib), "output_mib"))
        }
    }
    report_files(context, ran);
    if outcome.unlike_preview {
        let next = format!("`aforge diff {run}` shows what it did, and `aforge undo {run}` puts that back");
        tell(CAUTION, "unlike its preview", &format!("the throw-away run left other files than this one; {next}"));
    }
    if outcome.strays > 0 {
        tell(
            CAUTION,
            "stopped",
            &format!(
                "{} that the command left running; to keep a server, start it with `&`",
                counted(outcome.strays, "background job")
            ),
        );
    }
    if outcome.detached {
        let next = format!("`aforge jobs log {run}` shows its output, and `aforge jobs cancel {run}` stops it");
        tell(GOOD, "running", &format!("the command left a background job; {next}"));
    }
    report_refusals(context, judgement, ran);
    ran.notes.iter().for_each(|note| tell(CAUTION, "note", note));
    let loss = judgement.ruling.findings.iter().find(|finding| finding.verdict == Verdict::Provisional);
    if loss.is_none() && !outcome.databases.is_empty() {
        let names = some_of(&outcome.databases);
        tell(CAUTION, "undoable", &format!("the database {names} changed; `aforge undo {run}` takes that back"));
    }
    let has_lost = outcome.changes.deleted + outcome.changes.modified > 0 || !outcome.databases.is_empty();
    if let Some(loss) = loss.filter(|_| has_lost) {
        let omitted = some_of(&ran.omitted.iter().map(|path| context.relative(path)).collect::<Vec<_>>());
        let except = if omitted.is_empty() { omitted } else { format!(", except the build output in {omitted}") };
        tell(
            CAUTION,
            "undoable",
            &format!(
                "{}; `aforge undo {run}` brings it back{except} ({})",
                aforge_core::mask_secrets(&loss.reason),
                loss.verdict
            ),
        );
    }
}

pub(crate) fn report_files(context: &ProjectContext, ran: &RunReport) {
    if !ran.outcome.reverted.is_empty() {
        let paths =
            some_of(&ran.outcome.reverted.iter().map(|path| context.relative(Path::new(path))).collect::<Vec<_>>());
        let keep = ran.reversals.iter().map(ToString::to_string).collect::<Vec<_>>().join(" and ");
        tell(
            CAUTION,
            "put back",
            &format!(
                "{paths}, which would make code run later, outside the sandbox; a person can keep the change with {keep}"
            ),
        );
    }
    if !ran.superseded_policies.is_empty() {
        let paths = some_of(&ran.superseded_policies.iter().map(|path| context.relative(path)).collect::<Vec<_>>());
        tell(
            CAUTION,
            "note",
            &format!("git changed {paths}; the earlier rules apply too, until a person runs `aforge trust`"),
        );
    }
    for reason in &ran.refused_writes {
        tell(CAUTION, "refused", reason);
    }
    if !ran.unsaved.is_empty() {
        let paths = some_of(&ran.unsaved.iter().map(|path| context.relative(path)).collect::<Vec<_>>());
        tell(CAUTION, "not undoable", &format!("no snapshot holds {paths}: too big or unreadable"));
    }
}

fn report_refusals(context: &ProjectContext, judgement: &Judgement, ran: &RunReport) {
    let (rights, outcome) = (&judgement.rights, &ran.outcome);
    let by_proxy = &ran.captured.refused_hosts;
    by_proxy.iter().for_each(|(host, reason)| tell(CAUTION, "refused", &format!("{host}: {reason}")));
    ran.refusals.iter().for_each(|refusal| tell(CAUTION, "refused", refusal));
    let is_explained = |name: &String| {
        by_proxy.iter().any(|(host, _)| host == name)
            || ran.refusals.iter().any(|refusal| refusal.contains(name.as_str()))
    };
    let mut connections = outcome.refused_connections.clone();
    connections.retain(|connection| !is_explained(connection));
    if let Some(first) = connections.first() {
        let how = match aforge_core::split_port(first) {
            (name, Some(port)) if name != "localhost" => format!(
                "the program does not use the proxy, so ask for its host by name with `aforge run --allow-host HOST:{port}`"
            ),
            _ => "no ticket opens the session bus or aforge's own server, and one run raises three at most".to_owned(),
        };
        tell(CAUTION, "refused", &format!("a connection to {}; {how}", some_of(&connections)));
    }
    if !ran.hidden_files.is_empty() && judgement.withheld.is_empty() {
        return ran.hidden_file_notes().for_each(|note| tell(CAUTION, "hidden", &note));
    }
    if outcome.exit == 0 || rights.uncontained || !matches!(outcome.ending, Ending::Exited(_)) {
        return;
    }
    if (rights.observe || rights.signal_jobs)
        && context.has_servers()
        && judgement.ruling.effects.iter().any(|effect| effect.program == "fuser")
    {
        tell(
            CAUTION,
            "note",
            "fuser cannot see which job holds a port; `lsof -ti :PORT` can, and `aforge jobs cancel ID` stops a job",
        );
    }
    let last_words = ran.captured.stderr.to_lowercase();
    if last_words.contains("aforge: the broker did not run ssh") {
        return;
    }
    // A refused datagram reaches no supervisor, so only the program's own words tell of a name that was not looked up.
    let lacked_network =
        rights.network.direct.is_empty() && REFUSED_NETWORK.iter().any(|sign| last_words.contains(sign));
    let was_refused = lacked_network || !outcome.refused_connections.is_empty() || !ran.hidden_files.is_empty();
    if !judgement.withheld.is_empty() && (was_refused || !ran.captured.refused_writes.is_empty()) {
        let why = "because another part of the command is not understood; run the parts one at a time";
        tell(CAUTION, "withheld", &format!("{}, {why}", some_of(&judgement.withheld)));
    } else if let Some(write) = ran.captured.refused_writes.iter().find(|write| context.is_aforges(&write.path)) {
        let path = write.path.display();
        tell(
            CAUTION,
            "refused",
            &format!("{path} is part of aforge's own state or hooks, which no command can be granted"),
        );
    } else if lacked_network {
        let next = "ask with `aforge run --allow-host HOST:PORT`";
        tell(CAUTION, "refused", &format!("a program went round the proxy, and so has no network; {next}"));
    }
}
