//! Lets a command deal with the project's own jobs by the usual tools: `lsof` finds their ports, and tmux is private.

use std::ffi::OsString;
use std::io;
use std::path::Path;

use aforge_core::Digest;

use crate::{Job, Layout, kept_file, spare_scratch};

/// A command may not look at another run's descriptors, so the real lsof misses a job's port. This adds it.
const LSOF: &str = r#"#!/bin/sh
PATH=$AFORGE_SEARCH_PATH lsof "$@"
status=$?
for holder in $AFORGE_JOB_PORTS; do
  port=${holder%:*} pid=${holder#*:}
  case " $* " in *":$port "* | *":$port,"* | *",$port "* | *",$port,"* | *" -i "-* | *" -i " | *" -iTCP "*) ;; *) continue ;; esac
  status=0
  case " $* " in
    *" -t"* | *" -nt"* | *" -nPt"*) echo "$pid" ;;
    *) echo "$(cat "/proc/$pid/comm") $pid $(id -un) - IPv4 - 0t0 TCP localhost:$port (LISTEN)" ;;
  esac
done
exit $status
"#;

impl Layout {
    /// Puts an `lsof` that knows the ports of `jobs` first on the search path. Returns the variables for that.
    pub fn add_lsof(&mut self, jobs: &[Job], state: &Path) -> io::Result<Vec<(OsString, OsString)>> {
        let holders: Vec<String> =
            jobs.iter().flat_map(Job::port_holders).map(|(port, pid)| format!("{port}:{pid}")).collect();
        if holders.is_empty() {
            return Ok(Vec::new());
        }
        let mut folder = kept_file(&state.join("lsof"), Path::new("lsof"), LSOF, 0o755)?;
        folder.pop();
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        let with_lsof = std::env::join_paths([folder.clone()].into_iter().chain(std::env::split_paths(&search_path)));
        self.revealed.push(folder);
        Ok(vec![
            ("PATH".into(), with_lsof.map_err(io::Error::other)?),
            ("AFORGE_SEARCH_PATH".into(), search_path),
            ("AFORGE_JOB_PORTS".into(), holders.join(" ").into()),
        ])
    }
}

/// Returns the variable that gives the project's commands a tmux of their own, so that the person never joins a server that a
/// command started. If the person's is running, a command may mean that one, and gets a ticket for its socket.
pub fn private_tmux(scratch: &Path, project: &Path) -> Option<(OsString, OsString)> {
    let usual = std::env::var_os("TMUX_TMPDIR").unwrap_or_else(|| "/tmp".into());
    let persons = Path::new(&usual).join(format!("tmux-{}/default", rustix::process::getuid().as_raw()));
    if std::env::var_os("TMUX").is_some() || std::os::unix::net::UnixStream::connect(persons).is_ok() {
        return None;
    }
    let name = Digest::of_bytes(project.as_os_str().as_encoded_bytes());
    let folder = spare_scratch(scratch).ok()?.join(format!("tmux-{}", name.as_str().get(..8)?));
    std::fs::create_dir_all(&folder).ok()?;
    Some(("TMUX_TMPDIR".into(), folder.into()))
}
