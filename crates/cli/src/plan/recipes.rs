//! `aforge build`, `audit` and `deploy`.

use std::io::Write;
use std::path::{Path, PathBuf};

use aforge_engine::{Engine, EngineError};
use aforge_plans::{Kind, Record, audit_plan, build_plan, builder_key, deploy_plan};
use clap::Args;

use super::{Options, finish, judge, start};
use crate::error::{CliError, Status};
use crate::terminal::{CAUTION, say, tell};

#[derive(Args)]
pub(crate) struct Build {
    /// cargo, npm, pip, make or docker [default: from the folder's files]
    #[arg(long, value_parser = |name: &str| name.parse::<Kind>().or(Err("give cargo, npm, pip, make or docker")))]
    kind: Option<Kind>,
    /// A file or a folder that the build makes [default: what that kind usually makes]
    #[arg(long, value_name = "PATH")]
    artifact: Vec<String>,
    /// Audit afterwards. No finding changes the exit status
    #[arg(long)]
    audit: bool,
    /// Copy the provenance to this file, or with - print it
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print the public key that signs provenance, and build nothing
    #[arg(long)]
    key: bool,
    /// Only judge the steps
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub(crate) struct Audit {
    /// Copy the SARIF log to this file, or with - print it
    #[arg(long, short, value_name = "FILE")]
    pub output: Option<PathBuf>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub(crate) struct Deploy {
    /// If it fails, leave things as they are
    #[arg(long)]
    keep: bool,
    /// Only judge the steps
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    pub options: Options,
}

pub(crate) fn build(engine: &Engine, arguments: Build) -> Status {
    let Build { kind, artifact, audit: audits, output, key, dry_run, options } = arguments;
    if key {
        return say(&builder_key(engine)?);
    }
    let folder = engine.context(&options.caller.folder.cwd)?.cwd;
    let plan = build_plan(&folder, kind, &artifact)?;
    if dry_run {
        return judge(engine, plan, &folder, &options.caller);
    }
    let record = start(engine, plan, (&folder, true), &options)?;
    let status = finish(&record, &options.caller)?;
    copy(record.provenance.last(), output.as_deref(), &record)?;
    if audits
        && status == 0
        && let Err(failure) = audit(engine, Audit { output: None, options })
    {
        tell(CAUTION, "not audited", &failure.to_string());
    }
    Ok(status)
}

pub(crate) fn audit(engine: &Engine, Audit { output, options }: Audit) -> Status {
    let folder = engine.context(&options.caller.folder.cwd)?.cwd;
    let record = start(engine, audit_plan(&folder)?, (&folder, true), &options)?;
    let status = finish(&record, &options.caller)?;
    copy(record.audit.as_ref().map(|audit| &audit.sarif), output.as_deref(), &record).map(|()| status)
}

pub(crate) fn deploy(engine: &Engine, Deploy { keep, dry_run, options }: Deploy) -> Status {
    let context = engine.context(&options.caller.folder.cwd)?;
    let (plan, root) = (deploy_plan(&context)?, context.project().unwrap_or(&context.cwd));
    match dry_run {
        true => judge(engine, plan, root, &options.caller),
        false => finish(&start(engine, plan, (root, keep), &options)?, &options.caller),
    }
}

fn copy(report: Option<&PathBuf>, output: Option<&Path>, record: &Record) -> Result<(), CliError> {
    let Some((report, output)) = report.zip(output) else { return Ok(()) };
    let bytes = std::fs::read(report).map_err(EngineError::read(report))?;
    if output == "-" {
        return Ok(std::io::stdout().write_all(&bytes)?);
    }
    let cannot = |error| {
        CliError::Other(format!("cannot write {}: {error}; the report is in {}", output.display(), report.display()))
    };
    std::fs::write(record.folder.join(output), bytes).map_err(cannot)
}
