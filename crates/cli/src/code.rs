//! `aforge code`.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;

use aforge_agent::Choice;
use aforge_core::{Language, mask_secrets};
use aforge_engine::{Engine, Refusal};
use aforge_tools::json::next_step;
use aforge_tools::{ToolAnswer, ToolReply, Tools, ToolsOptions};
use clap::{ArgGroup, Args};
use serde_json::Value;

use crate::error::{CliError, Status};
use crate::explain;
use crate::output::write_json;
use crate::plan::{Caller, source_text};
use crate::terminal::{BAD, CAUTION, plain, style_of, tell};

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
    let source = source.trim_start_matches('\u{feff}').to_owned();
    let tools = Tools::new(engine, &context.cwd, ToolsOptions::local(Choice::default()))?;
    let reply = tools.host_local(caller.who(), move |host, _| host.run_code(language.or(by_name), source))??;
    if caller.json {
        write_json(&mut io::stdout().lock(), &reply.to_json())?;
    }
    match reply {
        ToolReply::Answered(answer) => show_output(&answer, caller.json),
        ToolReply::Refused(refusal) => Ok(show_refusal(&refusal, caller.json)),
        ToolReply::Unavailable(why) => Err(CliError::Other(why)),
    }
}

fn show_output(answer: &ToolAnswer, is_shown_as_json: bool) -> Status {
    let command = answer.command.as_ref().ok_or(CliError::Other("the script gave no result".to_owned()))?;
    if !is_shown_as_json {
        pass_on(io::stdout(), &command.stdout)?;
        pass_on(io::stderr(), &command.stderr)?;
        if let Some(cause) = answer.fields.get("stopped_for").and_then(Value::as_str) {
            tell(BAD, "stopped", cause);
        }
    }
    Ok(command.exit_code)
}

fn show_refusal(refusal: &Refusal, is_shown_as_json: bool) -> u8 {
    let ruling = &refusal.ruling;
    if !is_shown_as_json {
        tell(style_of(ruling.decision), ruling.decision.word(), &mask_secrets(&ruling.reason));
        let safer = ruling.findings.first().and_then(|worst| worst.instead.clone());
        tell(CAUTION, "next", &safer.unwrap_or_else(|| next_step(ruling.decision, refusal.ticket.as_deref())));
    }
    explain::exit_status(ruling.decision)
}

fn pass_on(mut stream: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    match stream.is_terminal() {
        true => text.lines().try_for_each(|line| writeln!(stream, "{}", plain(line))),
        false => stream.write_all(text.as_bytes()),
    }
}
