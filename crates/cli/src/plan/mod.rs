//! `aforge plan`, and what `build`, `audit` and `deploy` share with it.

mod progress;
pub(crate) mod recipes;
mod showing;

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_agent::Choice;
use aforge_engine::{Engine, PERSON, ProjectContext, read_text_up_to};
use aforge_inspect::real_path;
use aforge_plans::{Plan, Record, Runner, Store, check};
use aforge_tools::{LocalCaller, PlanHost, Tools, ToolsOptions};
use clap::{Args, Subcommand};

use crate::arguments::common::{Folder, seconds};
use crate::channels;
use crate::error::{CliError, Status};
use crate::output::write_json;

#[derive(Subcommand)]
#[command(after_help = "Exit status: 0 completed, 1 failed, 75 held, 77 denied, 130 interrupted.")]
pub(crate) enum Command {
    /// Validate a plan and judge every step. Runs and records nothing
    Check {
        /// TOML or JSON, or - for standard input
        file: PathBuf,
        #[command(flatten)]
        caller: Caller,
    },
    /// Judge a plan whole, have it approved once if need be, run it, and roll it back if it fails
    Run {
        /// TOML or JSON, or - for standard input
        file: PathBuf,
        /// If it fails, leave things as they are
        #[arg(long)]
        keep: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Go on with a plan that was interrupted, held or kept. No finished step is repeated
    Resume {
        /// The plan's id, or the start of it [default: the last unfinished plan here]
        id: Option<String>,
        /// This step was interrupted, and you have found that it did take effect
        #[arg(long, value_name = "STEP")]
        done: Vec<String>,
        /// Roll the plan back instead
        #[arg(long)]
        abort: bool,
        #[command(flatten)]
        options: Options,
    },
    /// Show how a plan stands, or list this project's
    Status {
        /// The plan's id, or the start of it
        id: Option<String>,
        #[command(flatten)]
        caller: Caller,
    },
}

#[derive(Args, Clone)]
pub(crate) struct Caller {
    #[command(flatten)]
    pub folder: Folder,
    /// Answer in JSON
    #[arg(long)]
    pub json: bool,
    /// The hook adds this to what an agent asks for
    #[arg(long, hide = true, default_value = PERSON)]
    pub actor: String,
}

#[derive(Args, Clone)]
pub(crate) struct Options {
    #[command(flatten)]
    pub caller: Caller,
    /// If it is held, wait this long for a person
    #[arg(long, value_name = "SECS", value_parser = seconds)]
    pub wait: Option<Duration>,
    #[arg(skip)]
    pub is_job: bool,
}

impl Caller {
    /// The hook names an agent with `--actor`. Without that flag, the person typed the command.
    pub(crate) fn who(&self) -> LocalCaller {
        match own_name(self) {
            Some(agent) => LocalCaller::Agent(agent.to_owned()),
            None => LocalCaller::Person,
        }
    }
}

impl Command {
    pub(crate) fn caller(&self) -> &Caller {
        match self {
            Self::Check { caller, .. } | Self::Status { caller, .. } => caller,
            Self::Run { options, .. } | Self::Resume { options, .. } => &options.caller,
        }
    }
}

pub(crate) fn plan(engine: &Engine, command: Command) -> Status {
    let context = engine.context(&command.caller().folder.cwd)?;
    match command {
        Command::Check { file, caller } => judge(engine, read(&context, &file)?, &context.cwd, &caller),
        Command::Run { file, keep, options } => {
            finish(&start(engine, read(&context, &file)?, (&context.cwd, keep), &options)?, &options.caller)
        }
        Command::Resume { id, done, abort, mut options } => {
            let Record { id, folder, actor, .. } = match id {
                Some(id) => find(engine, &id, &options.caller)?,
                None => list(engine, &context, &options.caller)?
                    .into_iter()
                    .find(|record| !record.is_over())
                    .ok_or(CliError::Other("no plan here is unfinished; `aforge plan status` lists them".to_owned()))?,
            };
            // Its approval is for that actor's steps.
            options.caller.actor = actor;
            let open = move |engine: &Engine, host: Box<PlanHost>| {
                let runner = Runner::open(engine, host, &id)?;
                done.iter().try_for_each(|step| runner.take_as_done(step))?;
                abort.then(|| runner.abort()).transpose().map(|_| runner)
            };
            finish(&carry_out(engine, &folder, &options, open)?, &options.caller)
        }
        Command::Status { id: Some(id), caller } => showing::status(&find(engine, &id, &caller)?, caller.json),
        Command::Status { id: None, caller } => showing::list(&list(engine, &context, &caller)?, caller.json),
    }
}

/// A file that a person or an agent has written, or standard input. An error could quote it, so it may be no secret.
pub(crate) fn source_text(context: &ProjectContext, file: &Path) -> Result<String, CliError> {
    let real = real_path(&context.cwd.join(file));
    if file == "-" {
        let text = io::read_to_string(io::Read::take(io::stdin(), (Plan::MAX_MIB << 20) + 1));
        text.map_err(|error| CliError::Other(format!("cannot read standard input: {error}")))
    } else if context.hides(&real) || context.is_secret(&real) {
        Err(CliError::Other(format!(
            "{} is a secret or a hidden file; use a copy of it, or standard input",
            file.display()
        )))
    } else {
        Ok(read_text_up_to(&real, Plan::MAX_MIB)?)
    }
}

pub(crate) fn read(context: &ProjectContext, file: &Path) -> Result<Plan, CliError> {
    let name = file.file_name().filter(|name| *name != "-").map_or("plan".into(), |name| name.to_string_lossy());
    Ok(Plan::parse(&source_text(context, file)?)?.or_named(&name))
}

fn own_name(caller: &Caller) -> Option<&str> {
    Some(caller.actor.as_str()).filter(|actor| *actor != PERSON)
}

fn find(engine: &Engine, id: &str, caller: &Caller) -> Result<Record, CliError> {
    let record =
        Some(Store::open(engine)?.find(id)?).filter(|record| own_name(caller).is_none_or(|own| own == record.actor));
    record.ok_or(CliError::Other("that plan is another's; `aforge plan status` lists yours".to_owned()))
}

fn list(engine: &Engine, context: &ProjectContext, caller: &Caller) -> Result<Vec<Record>, CliError> {
    Ok(Store::open(engine)?.list(context.project().unwrap_or(&context.cwd), own_name(caller))?)
}

fn judge(engine: &Engine, plan: Plan, folder: &Path, caller: &Caller) -> Status {
    let (tools, engine, folder) =
        (Tools::new(engine, folder, ToolsOptions::local(Choice::default()))?, engine.clone(), folder.to_owned());
    let judged = tools.host_local(caller.who(), move |host, _| check(&engine, Box::new(host), plan, &folder))??;
    showing::rulings(&judged, caller.json)
}

fn start(engine: &Engine, plan: Plan, (folder, keeps): (&Path, bool), options: &Options) -> Result<Record, CliError> {
    let own = folder.to_owned();
    carry_out(engine, folder, options, move |engine, host| {
        Runner::new(engine, host, plan, &own).and_then(|runner| runner.keep(keeps).map(|()| runner))
    })
}

fn carry_out(
    engine: &Engine,
    folder: &Path,
    options: &Options,
    open: impl FnOnce(&Engine, Box<PlanHost>) -> Result<Runner, aforge_plans::PlanError> + Send + 'static,
) -> Result<Record, CliError> {
    channels::start_quietly(engine, false)?;
    let (tools, own, Options { caller, wait, is_job }) =
        (Tools::new(engine, folder, ToolsOptions::local(Choice::default()))?, engine.clone(), options.clone());
    let record = tools.host_local(options.caller.who(), move |host, stop| {
        let mut runner = open(&own, Box::new(host))?;
        runner.stop = stop;
        if !is_job {
            runner.list()?;
        }
        if !caller.json {
            runner.listener = progress::listener(&runner.record());
        }
        runner.run(wait.unwrap_or_default(), &|record| showing::tell_ending(record, true))
    })??;
    Ok(record)
}

fn finish(record: &Record, caller: &Caller) -> Status {
    if caller.json {
        write_json(&mut io::stdout().lock(), &record.as_json())?;
    } else {
        showing::tell_ending(record, false);
    }
    Ok(showing::exit_status(record.status))
}
