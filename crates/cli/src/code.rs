//! `aforge code`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use aforge_core::{Decision, Language};
use aforge_engine::Engine;
use aforge_server::{Role, Server};
use clap::{ArgGroup, Args};
use serde_json::{Value, json};

use crate::check::write_json;
use crate::plan::{Caller, source_text};
use crate::terminal::{BAD, CAUTION, plain, style_of, tell};
use crate::{Status, explain};

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true))]
#[command(
    after_help = "In the code, tool(\"shell\", {\"command\": \"ls\"}) calls a governed tool and returns its answer."
)]
pub(crate) struct Arguments {
    /// A .py or a .js file, or - for standard input
    #[arg(group = "what")]
    file: Option<PathBuf>,
    /// The code itself
    #[arg(short = 'c', value_name = "CODE", group = "what", allow_hyphen_values = true)]
    source: Option<String>,
    /// python or javascript [default: from the file's name, or else python]
    #[arg(long, short, alias = "lang", value_parser = |name: &str| name.parse::<Language>().or(Err("give python or javascript")))]
    language: Option<Language>,
    #[command(flatten)]
    pub caller: Caller,
}

pub(crate) fn code(engine: &Engine, Arguments { file, source, language, caller }: Arguments) -> Status {
    let context = engine.context(&caller.folder.cwd)?;
    let by_name = file.as_ref().and_then(|file| file.extension()?.to_str()?.parse().ok());
    let source = file.map(|file| source_text(&context, &file)).transpose()?.or(source).unwrap_or_default();
    let arguments = json!({"code": source.trim_start_matches('\u{feff}'), "language": language.or(by_name)});
    let server = Server::new(engine, &context.cwd, Role::All, false)?;
    let answer = server.locally(&caller.actor, |host, _| host.call("code_engine", arguments))??;

    let result = answer.get("result").unwrap_or(&answer);
    let text = |pointer: &str| result.pointer(pointer).and_then(Value::as_str);
    let decision = text("/decision").and_then(|word| word.parse().ok()).unwrap_or(Decision::Allow);
    if caller.json {
        write_json(&mut io::stdout().lock(), result)?;
    } else if decision == Decision::Allow {
        pass_on(io::stdout(), text("/stdout").unwrap_or_default())?;
        pass_on(io::stderr(), text("/stderr").unwrap_or_default())?;
        text("/stopped_for").inspect(|cause| tell(BAD, "stopped", cause));
    } else {
        tell(style_of(decision), decision.word(), text("/reasons/0").unwrap_or_default());
        text("/next_safe_action/reason")
            .or(text("/next_safe_action/action"))
            .inspect(|next| tell(CAUTION, "next", next));
    }
    let exit = result.get("exit_code").and_then(Value::as_u64).and_then(|status| status.try_into().ok());
    Ok(exit.unwrap_or(explain::exit_status(decision)))
}

fn pass_on(mut stream: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    match stream.is_terminal() {
        true => text.lines().try_for_each(|line| writeln!(stream, "{}", plain(line))),
        false => stream.write_all(text.as_bytes()),
    }
}
