//! Lists the runs that others may need to find: those with a server, and those that have outlived their command.
//!
//! Each has a file, which the process that watches over it keeps locked. A file that is not locked is stale.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use aforge_core::{Tier, mask_secrets, start_of};
use aforge_inspect::parent_of;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

const MAX_LISTENERS_KEPT: usize = 128;
const LOG_TTL: Duration = Duration::from_secs(7 * 86_400);

/// Gives access to this user's running jobs, their logs and their exit statuses.
#[derive(Debug, Clone)]
pub struct Jobs {
    live: PathBuf,
    logs: PathBuf,
    endings: PathBuf,
}

/// Describes one listed run, as other processes see it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    /// A job has the same id as the run that started it.
    pub id: String,
    pub project: Option<PathBuf>,
    pub command: String,
    pub started: Timestamp,
    /// This is the id of the sandbox's outermost process, or -1 if the job has no sandbox.
    pub sandbox: i32,
    /// The tier tells how many of the job's processes belong to the sandbox itself.
    pub(crate) tier: Tier,
    /// Each pair is the inode and the port of a socket that the job has listened on.
    pub(crate) listeners: Vec<(u64, u16)>,
}

/// Keeps work that has no sandbox of its own, such as a plan, in the list of jobs until this value is dropped.
pub struct Listed(JobEntry);

/// Represents this process's own run in the list of jobs. Its file is written only once there is something to find.
pub struct JobEntry {
    pub jobs: Jobs,
    pub job: Job,
    /// Another thread of this process sets this flag to cancel the run.
    pub cancellation: Option<Arc<AtomicBool>>,
    file: Option<File>,
}

impl Jobs {
    /// Uses the job folders in `state`, which are made when they are first needed.
    pub fn new(state: &Path) -> Self {
        Self { live: state.join("jobs-v1"), logs: state.join("job-output"), endings: state.join("job-endings-v1") }
    }

    /// Returns the running jobs, oldest first, and removes the files of jobs whose process has gone.
    pub fn list(&self) -> Vec<Job> {
        let mut jobs: Vec<Job> = files_in(&self.live).filter_map(|path| read_live_job(&path)).collect();
        jobs.sort_by_key(|job| job.started);
        jobs
    }

    /// Asks a job to stop. Its processes get SIGTERM, and two seconds to obey it.
    pub fn cancel(&self, job: &Job) -> io::Result<()> {
        File::create(self.cancellation(&job.id))?;
        Ok(())
    }

    fn cancellation(&self, id: &str) -> PathBuf {
        self.live.join(id).with_extension("cancel")
    }

    /// Lists work that has no sandbox. The command is shortened, and its secrets are masked.
    pub fn add(&self, id: &str, project: Option<&Path>, command: &str) -> io::Result<Listed> {
        let project = project.map(Path::to_owned);
        let command = mask_secrets(&start_of(command, 1000));
        let mut entry = JobEntry::new(self, id, project, command, Tier::Uncontained);
        // A request to cancel an earlier run of the same plan must not cancel this one.
        let _ = std::fs::remove_file(self.cancellation(id));
        entry.publish()?;
        Ok(Listed(entry))
    }

    /// Returns the exit status of a job that [`Self::detach`] started, once the job has ended.
    pub fn ending(&self, id: &str) -> Option<u8> {
        std::fs::read_to_string(self.endings.join(id)).ok()?.parse().ok()
    }

    /// Stores a job's exit status for [`Self::ending`].
    pub(crate) fn note_ending(&self, id: &str, status: u8) -> io::Result<()> {
        std::fs::create_dir_all(&self.endings)?;
        std::fs::write(self.endings.join(id), status.to_string())
    }

    /// Returns the log files of the jobs whose id begins with `prefix`.
    pub fn logs(&self, prefix: &str) -> Vec<PathBuf> {
        files_in(&self.logs)
            .filter(|log| log.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix)))
            .collect()
    }

    /// Removes the output of the jobs that have ended more than `age` ago, and with no age empties that of the rest.
    pub fn erase_output(&self, age: Duration) -> io::Result<()> {
        let running = self.list();
        for log in files_in(&self.logs) {
            if running.iter().any(|job| log.ends_with(&job.id)) {
                if age.is_zero() {
                    File::options().write(true).truncate(true).open(&log)?;
                }
            } else if age.is_zero() || is_older(&log, age) {
                remove_if_there(&log)?;
            }
        }
        Ok(())
    }

    /// Opens a job's log for appending. Logs and exit statuses older than a week are removed first.
    pub fn new_log(&self, id: &str) -> io::Result<File> {
        for file in files_in(&self.logs).chain(files_in(&self.endings)) {
            if is_older(&file, LOG_TTL) {
                remove_if_there(&file)?;
            }
        }
        std::fs::create_dir_all(&self.logs)?;
        File::options().create(true).append(true).open(self.logs.join(id))
    }
}

impl Listed {
    /// Returns true once for each request to cancel the work.
    pub fn is_cancelled(&mut self) -> bool {
        self.0.take_cancellation()
    }
}

impl Job {
    /// Returns whether the job is a command under a supervisor, and not other work such as a plan.
    pub fn has_sandbox(&self) -> bool {
        self.sandbox > 0
    }

    /// Returns the ports that the job has listened on.
    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.listeners.iter().map(|(_, port)| *port).filter(|port| *port != 0)
    }

    /// Returns each port that the job listens on now, with the id of a process that holds it.
    pub(crate) fn port_holders(&self) -> Vec<(u16, i32)> {
        let mut holders = Vec::new();
        for pid in self.processes() {
            let descriptors = files_in(Path::new(&format!("/proc/{pid}/fd"))).collect::<Vec<_>>();
            for file in descriptors.iter().filter_map(|descriptor| descriptor.read_link().ok()) {
                let is_held = |(inode, _): &&(u64, u16)| file == Path::new(&format!("socket:[{inode}]"));
                holders.extend(self.listeners.iter().filter(is_held).map(|(_, port)| (*port, pid)));
            }
        }
        holders
    }

    /// Returns the ids of the command's own processes, without those of the sandbox.
    pub fn processes(&self) -> Vec<i32> {
        // Under bubblewrap the outermost process is bubblewrap itself, and its child is the supervisor.
        let skipped_generations = if self.tier == Tier::Bubblewrap { 1 } else { 0 };
        descendants(self.sandbox, skipped_generations)
    }
}

impl JobEntry {
    /// Makes an entry for a run that starts now. Nobody else sees the entry until it is published.
    pub fn new(jobs: &Jobs, id: &str, project: Option<PathBuf>, command: String, tier: Tier) -> Self {
        let job = Job {
            id: id.to_owned(),
            project,
            command,
            started: Timestamp::now(),
            sandbox: -1,
            tier,
            listeners: Vec::new(),
        };
        Self { jobs: jobs.clone(), job, cancellation: None, file: None }
    }

    /// Records a listening socket and publishes the entry. Only the most recent sockets are kept.
    pub(crate) fn add_listener(&mut self, inode: u64, port: u16) -> io::Result<()> {
        let listeners = &mut self.job.listeners;
        listeners.retain(|(known, _)| *known != inode);
        listeners.drain(..listeners.len().saturating_sub(MAX_LISTENERS_KEPT));
        listeners.push((inode, port));
        self.publish()
    }

    /// Writes the entry's file, which stays locked until the entry is dropped.
    pub fn publish(&mut self) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => {
                std::fs::create_dir_all(&self.jobs.live)?;
                File::create(self.jobs.live.join(&self.job.id))?
            }
        };
        file.lock()?;
        let file = self.file.insert(file);
        let encoded = postcard::to_stdvec(&self.job).map_err(io::Error::other)?;
        file.write_all_at(&encoded, 0)
    }

    /// Returns true once for each request to cancel the run, whether from this process or another.
    pub(crate) fn take_cancellation(&mut self) -> bool {
        if let Some(flag) = &self.cancellation
            && flag.load(Ordering::Relaxed)
        {
            self.cancellation = None;
            return true;
        }
        if self.file.is_none() {
            return false;
        }
        std::fs::remove_file(self.jobs.cancellation(&self.job.id)).is_ok()
    }

    /// Returns the other runs in the same project.
    pub(crate) fn neighbours(&self) -> impl Iterator<Item = Job> {
        self.jobs.list().into_iter().filter(|other| other.project == self.job.project && other.id != self.job.id)
    }
}

impl Drop for JobEntry {
    fn drop(&mut self) {
        if self.file.is_some() {
            // Whoever next lists the jobs removes it otherwise.
            let _ = std::fs::remove_file(self.jobs.live.join(&self.job.id));
        }
    }
}

/// Reads a job's file. A file that nobody has locked is stale, and is removed.
fn read_live_job(path: &Path) -> Option<Job> {
    let encoded = std::fs::read(path).ok()?;
    let job = postcard::from_bytes(&encoded).ok()?;
    let is_stale = File::open(path).ok()?.try_lock_shared().is_ok();
    if is_stale {
        // If this fails, the next listing tries again.
        let _ = std::fs::remove_file(path);
        return None;
    }
    Some(job)
}

/// Another process may have removed the file first.
fn remove_if_there(file: &Path) -> io::Result<()> {
    match std::fs::remove_file(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

fn is_older(file: &Path, max_age: Duration) -> bool {
    let Ok(modified) = file.metadata().and_then(|metadata| metadata.modified()) else {
        return false;
    };
    modified.elapsed().is_ok_and(|age| age > max_age)
}

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns every process beneath `ancestor`, except for the first `skipped` generations.
pub(crate) fn descendants(ancestor: i32, skipped: usize) -> Vec<i32> {
    let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
    let pids = files_in(Path::new("/proc")).filter_map(|path| path.file_name()?.to_str()?.parse().ok());
    for pid in pids {
        if let Some(parent) = parent_of(pid) {
            children.entry(parent).or_default().push(pid);
        }
    }
    let mut found = Vec::new();
    let mut pending = vec![(ancestor, 0_usize)];
    while let Some((parent, generation)) = pending.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            if generation >= skipped {
                found.push(child);
            }
            pending.push((child, generation.saturating_add(1)));
        }
    }
    found
}
