//! `aforge jobs`.

use std::io::{self, IsTerminal, Write};

use aforge_forge::{Forge, ForgeError, local_time};
use serde_json::json;

use crate::Status;
use crate::arguments::Jobs;
use crate::check::write_json;
use crate::explain::detail;
use crate::terminal::{GOOD, STRONG, plain, say};

pub(crate) fn jobs(forge: &Forge, action: Option<&Jobs>, json: bool) -> Status {
    match action {
        None => list(forge, json),
        Some(Jobs::Cancel { id }) => say(&format!("{GOOD}stopped:{GOOD:#} {}", plain(&forge.cancel(id)?.command))),
        Some(Jobs::Log { id }) => match forge.jobs.logs(&id.trim().to_lowercase()).as_slice() {
            [] => Err(ForgeError::NoSuchJob(id.clone()).into()),
            [log] => show(std::fs::File::open(log).map_err(ForgeError::read(log))?),
            _ => Err(ForgeError::AmbiguousRun(id.clone()).into()),
        },
    }
}

fn show(log: std::fs::File) -> Status {
    let (mut log, mut out) = (io::BufReader::new(log), io::stdout().lock());
    match out.is_terminal() {
        true => io::BufRead::split(log, b'\n')
            .try_for_each(|line| writeln!(out, "{}", plain(&String::from_utf8_lossy(&line?))))?,
        false => io::copy(&mut log, &mut out).map(drop)?,
    }
    Ok(0)
}

fn list(forge: &Forge, json: bool) -> Status {
    let (jobs, mut text) = (forge.jobs.list(), String::new());
    for job in &jobs {
        let ports: Vec<u16> = job.ports().collect();
        if json {
            let fields = json!({"id": job.id, "command": job.command, "project": job.project, "started": job.started, "ports": ports});
            write_json(&mut io::stdout().lock(), &fields)?;
            continue;
        }
        text += &format!("{STRONG}{}{STRONG:#} {}\n", job.id, plain(&job.command));
        job.project.iter().for_each(|root| detail(&mut text, "in", &root.to_string_lossy()));
        detail(&mut text, "since", &local_time(job.started));
        ports.iter().for_each(|port| detail(&mut text, "serves", &format!("localhost:{port}")));
    }
    match jobs.is_empty() {
        _ if json => Ok(0),
        true => say("No job is running."),
        false => {
            say(&format!("{text}`aforge jobs log ID` shows a job's output, and `aforge jobs cancel ID` stops it."))
        }
    }
}
