//! The runs that others may need to find: those with a server, and those that have outlived their command.
//!
//! Each has a file, which the process that watches over it keeps locked. A file that is not locked is litter.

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

#[derive(Debug, Clone)]
pub struct Jobs {
    live: PathBuf,
    logs: PathBuf,
    endings: PathBuf,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Job {
    /// That of its run.
    pub id: String,
    pub project: Option<PathBuf>,
    pub command: String,
    pub started: Timestamp,
    /// The outermost process of its sandbox.
    pub sandbox: i32,
    pub(crate) tier: Tier,
    /// The inode and the port of each socket that it has listened on.
    pub(crate) listeners: Vec<(u64, u16)>,
}

/// Work with no sandbox of its own, such as a plan, which is among the jobs for as long as this lives.
pub struct Listed(JobEntry);

/// This process's own run. It is written down only once there is something to find.
pub struct JobEntry {
    pub jobs: Jobs,
    pub job: Job,
    /// Set from within this process.
    pub cancellation: Option<Arc<AtomicBool>>,
    file: Option<File>,
}

impl Jobs {
    pub fn new(state: &Path) -> Self {
        Self { live: state.join("jobs-v1"), logs: state.join("job-output"), endings: state.join("job-endings-v1") }
    }

    pub fn list(&self) -> Vec<Job> {
        let read = |path: PathBuf| {
            let job = postcard::from_bytes::<Job>(&std::fs::read(&path).ok()?).ok()?;
            let is_litter = File::open(&path).ok()?.try_lock_shared().is_ok();
            if is_litter { std::fs::remove_file(path).ok().and(None) } else { Some(job) }
        };
        let mut jobs: Vec<Job> = files_in(&self.live).filter_map(read).collect();
        jobs.sort_by_key(|job| job.started);
        jobs
    }

    /// The job's processes get SIGTERM, and two seconds to obey it.
    pub fn cancel(&self, job: &Job) -> io::Result<()> {
        File::create(self.cancellation(&job.id)).map(drop)
    }

    fn cancellation(&self, id: &str) -> PathBuf {
        self.live.join(id).with_extension("cancel")
    }

    pub fn add(&self, id: &str, project: Option<&Path>, command: &str) -> io::Result<Listed> {
        let (project, command) = (project.map(Path::to_owned), mask_secrets(&start_of(command, 1000)));
        let mut entry = JobEntry::new(self, id, project, command, Tier::Uncontained);
        // A wish to cancel an earlier life of the same plan.
        let _ = std::fs::remove_file(self.cancellation(id));
        entry.publish().map(|()| Listed(entry))
    }

    /// The exit status of a job that was started as one, once it has ended.
    pub fn ending(&self, id: &str) -> Option<u8> {
        std::fs::read_to_string(self.endings.join(id)).ok()?.parse().ok()
    }

    pub(crate) fn note_ending(&self, id: &str, status: u8) -> io::Result<()> {
        std::fs::create_dir_all(&self.endings).and_then(|()| std::fs::write(self.endings.join(id), status.to_string()))
    }

    /// The files of output whose job's id begins with `prefix`.
    pub fn logs(&self, prefix: &str) -> Vec<PathBuf> {
        files_in(&self.logs)
            .filter(|log| log.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix)))
            .collect()
    }

    pub fn new_log(&self, id: &str) -> io::Result<File> {
        let is_old = |log: &PathBuf| {
            log.metadata()
                .and_then(|log| log.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LOG_TTL))
        };
        files_in(&self.logs).chain(files_in(&self.endings)).filter(is_old).try_for_each(std::fs::remove_file)?;
        std::fs::create_dir_all(&self.logs)?;
        File::options().create(true).append(true).open(self.logs.join(id))
    }
}

impl Listed {
    /// True once for each time that somebody has asked.
    pub fn is_cancelled(&mut self) -> bool {
        self.0.take_cancellation()
    }
}

impl Job {
    pub fn has_sandbox(&self) -> bool {
        self.sandbox > 0
    }

    pub fn ports(&self) -> impl Iterator<Item = u16> {
        self.listeners.iter().map(|(_, port)| *port)
    }

    /// The command's own processes, without the sandbox's.
    pub(crate) fn processes(&self) -> Vec<i32> {
        descendants(self.sandbox, usize::from(self.tier == Tier::Bubblewrap))
    }
}

impl JobEntry {
    pub fn new(jobs: &Jobs, id: &str, project: Option<PathBuf>, command: String, tier: Tier) -> Self {
        let (id, started, sandbox) = (id.to_owned(), Timestamp::now(), -1);
        Self {
            jobs: jobs.clone(),
            job: Job { id, project, command, started, sandbox, tier, listeners: Vec::new() },
            cancellation: None,
            file: None,
        }
    }

    pub(crate) fn add_listener(&mut self, inode: u64, port: u16) -> io::Result<()> {
        let listeners = &mut self.job.listeners;
        listeners.retain(|(known, _)| *known != inode);
        listeners.drain(..listeners.len().saturating_sub(MAX_LISTENERS_KEPT));
        listeners.push((inode, port));
        self.publish()
    }

    pub fn publish(&mut self) -> io::Result<()> {
        let file = match self.file.take() {
            Some(file) => file,
            None => std::fs::create_dir_all(&self.jobs.live)
                .and_then(|()| File::create(self.jobs.live.join(&self.job.id)))?,
        };
        file.lock()?;
        self.file.insert(file).write_all_at(&postcard::to_stdvec(&self.job).map_err(io::Error::other)?, 0)
    }

    pub(crate) fn take_cancellation(&mut self) -> bool {
        self.cancellation.take_if(|flag| flag.load(Ordering::Relaxed)).is_some()
            || (self.file.is_some() && std::fs::remove_file(self.jobs.cancellation(&self.job.id)).is_ok())
    }

    /// The other runs in the same project.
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

fn files_in(folder: &Path) -> impl Iterator<Item = PathBuf> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Every process beneath `ancestor`, but for the first `skipped` generations.
pub(crate) fn descendants(ancestor: i32, skipped: usize) -> Vec<i32> {
    let mut children: HashMap<i32, Vec<i32>> = HashMap::new();
    let pids = files_in(Path::new("/proc")).filter_map(|path| path.file_name()?.to_str()?.parse().ok());
    for (parent, pid) in pids.filter_map(|pid| Some((parent_of(pid)?, pid))) {
        children.entry(parent).or_default().push(pid);
    }
    let (mut found, mut waiting) = (Vec::new(), vec![(ancestor, 0)]);
    while let Some((parent, generation)) = waiting.pop() {
        let born = children.remove(&parent).unwrap_or_default();
        found.extend(born.iter().filter(|_| generation >= skipped));
        waiting.extend(born.into_iter().map(|child| (child, generation + 1)));
    }
    found
}
