//! `aforge chat`.

mod command_list;
mod commands;
mod editor;
mod markdown;
mod screen;
mod sessions;
mod task;

use std::io::{self, IsTerminal};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use aforge_agent::{Agent, Choice, Conversation, Limits, Message, Outcome, Records, Run};
use aforge_core::{Profile, Provider, wildcard};
use aforge_engine::{Engine, ProjectContext};
use aforge_tools::{ChatHost, Interrupts, Tools, ToolsOptions};
use clap::Args;
use tokio_util::sync::CancellationToken;

use self::screen::Screen;
use self::task::Task;
use crate::arguments::common::seconds;
use crate::channels;
use crate::error::{CliError, Status};
use crate::explain::ignored_settings;
use crate::output::write_json;
use crate::scoreboard::spent_in_words;
use crate::terminal::{BAD, CAUTION, FAINT, counted, plain, say, tell, tell_styled};

#[derive(Args)]
#[command(after_help = "Exit status with -p: 0 done, 1 failed, 3 over budget, 75 held, 77 refused, 130 interrupted.")]
pub(crate) struct Arguments {
    /// Do this one task, print the replies and exit. Piped input is added to it, or with `-` is the task
    #[arg(short = 'p', long = "prompt", value_name = "TASK", allow_hyphen_values = true)]
    pub task: Option<String>,
    /// [default: AFORGE_MODEL, `model` under [chat], or the cheapest capable one under [models]]
    #[arg(long, short, value_name = "NAME")]
    model: Option<String>,
    /// openai (any compatible endpoint), anthropic, gemini, openrouter, minimax, sea_lion or ollama [default: from the name and the environment]
    #[arg(long, value_parser = provider)]
    provider: Option<Provider>,
    /// The model that takes over when that one fails
    #[arg(long, value_name = "NAME")]
    fallback: Option<String>,
    /// explore only reads; audit also runs code, read-only; forge also changes the project; general [default] also what the policy allows
    #[arg(long, alias = "agent", value_parser = profile)]
    profile: Option<Profile>,
    /// Act as if started in this folder
    #[arg(long, alias = "workdir", value_name = "FOLDER", default_value = ".", hide_default_value = true)]
    pub cwd: PathBuf,
    /// The tokens that one task may use, in and out [default: 5000000]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZeroU32>,
    /// The dollars that this process may spend, over all its tasks
    #[arg(long, value_name = "DOLLARS", value_parser = dollars)]
    max_cost: Option<f64>,
    /// The model calls that one task may take [default: 50]
    #[arg(long, value_name = "N")]
    max_turns: Option<NonZeroU32>,
    /// Offer no tools, for a model that cannot call them
    #[arg(long)]
    no_tools: bool,
    /// Take up the last conversation in this folder
    #[arg(long = "continue", short = 'c', conflicts_with = "load")]
    continues: bool,
    /// Take up this conversation
    #[arg(long, value_name = "NAME")]
    load: Option<String>,
    /// List this folder's conversations, and exit
    #[arg(long)]
    sessions: bool,
    /// With no terminal, wait this long for a person to answer a hold
    #[arg(long, value_name = "SECS", value_parser = seconds)]
    pub wait: Option<Duration>,
    /// Print one JSON object at the end, in place of the replies
    #[arg(long)]
    json: bool,
    #[arg(hide = true)]
    stray: Vec<String>,
}

fn provider(name: &str) -> Result<Provider, &'static str> {
    name.replace('-', "_").parse().or(Err("give openai, anthropic, gemini, openrouter, minimax, sea_lion or ollama"))
}

fn profile(name: &str) -> Result<Profile, &'static str> {
    name.parse().or(Err("give explore, audit, forge or general"))
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    let amount = text.trim_start_matches('$').parse().ok();
    amount.filter(|amount: &f64| amount.is_finite() && *amount >= 0.0).ok_or("give dollars, such as 0.50")
}

struct Chat {
    host: ChatHost,
    interrupts: Interrupts,
    screen: Screen,
    records: Records,
    talk: Conversation,
    limits: Limits,
    /// The one that the person asked for, which a loaded conversation takes on.
    profile: Option<Profile>,
}

pub(crate) fn chat(engine: &Engine, mut arguments: Arguments) -> Status {
    if arguments.sessions {
        return sessions::list_sessions(&Records::open(engine)?, &engine.context(&arguments.cwd)?.cwd, arguments.json);
    }
    let has_person = io::stdin().is_terminal() && io::stdout().is_terminal();
    if let Some(word) = arguments.stray.first() {
        return Err(CliError::Other(format!(
            "{word:?} is no option; to give a task, put -p before it, and quotes around it"
        )));
    }
    let task = Task::read(arguments.task.take(), has_person)?;
    let (model, fallback) = (arguments.model.take(), arguments.fallback.take());
    let choice = Choice { model, fallback, provider: arguments.provider, fallback_provider: None };
    channels::start_quietly(engine, false)?;
    Tools::new(engine, &arguments.cwd, ToolsOptions::local(choice))?.host_chat(move |host, interrupts| {
        let mut chat = Chat::new(host, interrupts, &arguments, has_person)?;
        let status = match &task {
            Some(task) => chat.once(task, arguments.json),
            None => chat.converse(),
        };
        chat.close().and(status)
    })?
}

impl Chat {
    fn new(
        mut host: ChatHost,
        interrupts: Interrupts,
        arguments: &Arguments,
        has_person: bool,
    ) -> Result<Self, CliError> {
        let (engine, records) = (host.engine().clone(), Records::open(host.engine())?);
        let context = engine.context(&arguments.cwd)?;
        ignored_settings(context.ignored_settings()).iter().for_each(|note| tell(CAUTION, "note", note));
        let lineup = host.models().lineup(&context)?;
        let (settings, usual) = (context.chat(), Limits::of(context.chat()));
        let limits = Limits {
            tokens: arguments.max_tokens.map_or(usual.tokens, |max| max.get().into()),
            cost: arguments.max_cost.or(usual.cost),
            turns: arguments.max_turns.map_or(usual.turns, NonZeroU32::get),
            has_tools: !arguments.no_tools,
            ..usual
        };
        let talk = Conversation::new(&context.cwd, arguments.profile.or(settings.profile).unwrap_or(Profile::General))?;
        host.enter(&talk)?;
        let is_rich = has_person && !arguments.json;
        let screen = Screen::new(&engine, &context.cwd, interrupts.clone(), (is_rich, arguments.json), arguments.wait);
        let mut chat = Self { host, interrupts, screen, records, talk, limits, profile: arguments.profile };
        lineup.iter().for_each(|(model, _)| chat.note_idle_grants(model, &context));
        if arguments.continues || arguments.load.is_some() {
            chat.load(arguments.load.as_deref())?;
        }
        Ok(chat)
    }

    /// A federated tool's name has `__` in it, and its server may only be down.
    fn note_idle_grants(&self, model: &str, context: &ProjectContext) {
        let Some(granted) = context.models().get(model).and_then(|card| card.tools.as_ref()) else { return };
        let stop = CancellationToken::new();
        let agent = Agent { limits: Limits { has_tools: true, ..self.limits }, ..self.agent(&stop) };
        let tools = agent.tools(Profile::General);
        let is_idle = |name: &&String| !name.contains("__") && !tools.iter().any(|tool| wildcard(name, &tool.name));
        for name in granted.iter().filter(is_idle) {
            tell(CAUTION, "note", &format!("the card of {model} grants `{name}`, but no tool here has that name"));
        }
    }

    fn context(&self) -> Result<ProjectContext, CliError> {
        Ok(self.host.engine().context(&self.talk.folder)?)
    }

    /// It keeps the narrower of its own profile and the present one, unless the person has named one.
    fn load(&mut self, name: Option<&str>) -> Result<(), CliError> {
        let mut loaded = self.records.load(&self.talk.folder, name)?;
        loaded.profile = self.profile.unwrap_or(loaded.profile.min(self.talk.profile));
        if name.is_some_and(|name| !name.eq_ignore_ascii_case(&loaded.id)) {
            // A named copy is older than the conversation that it was made from, and must not overwrite that.
            loaded.id = aforge_agent::new_id("chat-")?;
        }
        self.switch_to(loaded)
    }

    fn switch_to(&mut self, talk: Conversation) -> Result<(), CliError> {
        self.close()?;
        self.talk = talk;
        Ok(self.host.enter(&self.talk)?)
    }

    fn close(&self) -> Result<(), CliError> {
        if self.talk.messages.is_empty() { Ok(()) } else { Ok(self.records.save(&self.talk, None, false)?) }
    }

    fn agent<'a>(&'a self, stop: &'a CancellationToken) -> Agent<'a> {
        let (host, observer) = (&self.host, &self.screen);
        Agent { engine: host.engine(), models: host.models(), host, observer, limits: self.limits, stop }
    }

    fn work(&mut self, task: Option<&str>) -> Result<Run, CliError> {
        let (stop, mut talk) = (self.interrupts.renew(), self.talk.clone());
        let run = self.agent(&stop).work(&mut talk, task);
        self.talk = talk;
        let run = run?;
        self.limits.cost = self.limits.cost.map(|left| (left - run.spent.cost).max(0.0));
        match (run.outcome, &run.cause) {
            _ if self.screen.has_explained() => {}
            (Outcome::Failed, Some(cause)) => tell(BAD, "failed", cause),
            (_, Some(cause)) => tell(CAUTION, "stopped", cause),
            (_, None) => {}
        }
        if let Some(model) = &run.model {
            let (spent, seconds) = (spent_in_words(&run.spent), run.milliseconds as f64 / 1e3);
            let holds = if run.holds > 0 { format!(", {}", counted(run.holds, "hold")) } else { String::new() };
            tell_styled(&format!("{FAINT}{}: {spent}, {seconds:.1} s{holds}{FAINT:#}\n", plain(model)));
        }
        Ok(run)
    }

    fn once(&mut self, task: &Task, json: bool) -> Status {
        if let Some(piped) = &task.piped {
            self.host.note_piped(piped)?;
            let masker = aforge_agent::Masker::new(&self.context()?);
            self.talk.add_piped(&masker, piped)?;
        }
        let run = self.work(Some(&task.words))?;
        if json {
            let reply = self
                .talk
                .messages
                .last()
                .filter(|last| matches!(last, Message::Assistant { .. }) && run.cause.is_none());
            let mut summary = serde_json::json!(run);
            summary.as_object_mut().map(|fields| fields.insert("reply".to_owned(), reply.map(Message::text).into()));
            write_json(&mut io::stdout().lock(), &summary)?;
        }
        Ok(match run.outcome {
            Outcome::Completed => 0,
            Outcome::Failed => 1,
            Outcome::OverBudget => 3,
            Outcome::Held => 75,
            Outcome::Refused => 77,
            Outcome::Interrupted => 130,
        })
    }

    fn converse(&mut self) -> Status {
        let mut editor = editor::Editor::new(self.records.history()?)?;
        self.greet()?;
        crate::embedder::offer_if_needed(self.host.engine(), &self.context()?)?;
        crate::embedder::index_in_background(self.host.engine(), &self.talk.folder);
        while let Some(line) = editor.read(self.talk.profile, &self.talk.spent)? {
            if line.trim().is_empty() {
                continue;
            } else if !line.starts_with(' ') {
                self.records.add_to_history(&aforge_agent::Masker::new(&self.context()?).mask(&line))?;
            }
            match self.obey(line.trim(), &mut editor) {
                Ok(true) => {}
                Ok(false) => break,
                Err(failure) => tell(BAD, "failed", &failure.to_string()),
            }
        }
        if self.talk.messages.is_empty() {
            Ok(0)
        } else {
            say(&format!("Saved as {}. `aforge chat -c` takes it up again.", self.talk.id))
        }
    }

    fn greet(&self) -> Status {
        self.show_models()?;
        let last = self.records.conversations(&self.talk.folder)?.into_iter().next();
        match last.filter(|last| last.is_open) {
            _ if !self.talk.messages.is_empty() => self.recap(),
            Some(last) => {
                say(&format!("\"{}\" was not closed. `/load {}` takes it up again.", plain(&last.title), last.name))
            }
            None => say("Say what you want done. /help lists the commands, and /undo takes back the last task."),
        }
    }
}
