//! The shims that show the broker a push: its refs over each transport, and its objects over all of them.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};

use aforge_inspect::real_path;

use super::{ask_broker, become_program, code_of, converse, git, next_reply, repository, unbuffered};
use crate::broker::copy;
use crate::broker::messages::{Reply, Request};
use crate::broker::updates::{RefUpdate, read_packet, read_updates};

/// A push has pack-objects make what it sends, and tells it what the remote lacks. The pack is made only if the broker agrees.
pub(super) fn pack_objects(arguments: &[OsString]) -> io::Result<i32> {
    let mut pack = git();
    pack.arg("pack-objects").args(arguments);
    if !["--all-progress-implied", "--revs"].iter().all(|flag| arguments.contains(&flag.into())) {
        return become_program(&mut pack);
    }
    let mut revisions = Vec::new();
    io::stdin().read_to_end(&mut revisions)?;
    let input = || crate::files::in_memory(&revisions, rustix::fs::MemfdFlags::CLOEXEC);

    let mut broker = ask_broker(&Request::Objects)?;
    let listing =
        ["--no-replace-objects", "rev-list", "--objects", "--in-commit-order", "--topo-order", "--reverse", "--stdin"];
    let mut list = git().args(listing).stdin(input()?).stdout(Stdio::piped()).spawn()?;
    let mut contents = git();
    contents.args(["--no-replace-objects", "cat-file", "--batch=%(objecttype) %(objectname) %(objectsize) %(rest)"]);
    contents
        .stdin(list.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?)
        .stdout(std::os::fd::OwnedFd::from(broker.try_clone()?));
    let is_whole = contents.status()?.success() & list.wait()?.success();
    broker.write_all(if is_whole { b"end\n" } else { b"cut\n" })?;
    next_reply(&broker)?;
    become_program(pack.stdin(input()?))
}

/// Over HTTP, send-pack prints the request in packets, and its last argument is the remote's address.
pub(super) fn send_pack(arguments: &[OsString]) -> io::Result<i32> {
    let mut command = git();
    command.arg("send-pack").args(arguments);
    let address = arguments.iter().filter_map(|word| word.to_str()).find(|word| word.starts_with("http"));
    let Some(address) = address.filter(|_| arguments.contains(&"--stateless-rpc".into())) else {
        return become_program(&mut command);
    };
    let mut child = command.stdout(Stdio::piped()).spawn()?;
    let mut printed = child.stdout.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let (mut raw, mut request) = (Vec::new(), Vec::new());
    // With nothing to send, the first packet is the one that ends the request.
    while let Some(packet) = read_packet(&mut printed, &mut raw)? {
        request.extend(packet);
        let checked = match read_updates(&mut request.as_slice(), &mut Vec::new()) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => continue,
            updates => updates.and_then(|updates| check(address, updates)),
        };
        if let Err(error) = checked {
            child.kill()?;
            return Err(error);
        }
        break;
    }
    copy(raw.as_slice().chain(printed), unbuffered(io::stdout())?)?;
    // When no pack can be made, send-pack closes its output, and waits until git has noticed that.
    rustix::stdio::dup2_stdout(std::fs::File::open("/dev/null")?)?;
    child.wait().map(code_of)
}

/// Git starts receive-pack itself for a remote on this disk.
pub(super) fn receive_pack(arguments: &[OsString]) -> io::Result<i32> {
    let mut command = git();
    command.arg("receive-pack").args(arguments);
    let [path] = arguments else { return become_program(&mut command) };
    let remote = real_path(&std::env::current_dir()?.join(path));
    let broker = ask_broker(&Request::Receive { remote: remote.clone(), repository: repository() })?;
    if !matches!(next_reply(&broker)?, Reply::Declined(_)) {
        return converse(&broker);
    }
    run_checked(&mut command, remote.to_string_lossy().into_owned())
}

/// Runs the program that takes a push to `remote`, and lets it have the updates only once the broker agrees.
pub(super) fn run_checked(command: &mut Command, remote: String) -> io::Result<i32> {
    let mut child = command.stdin(Stdio::piped()).spawn()?;
    let mut receiver = child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
    let mut from_git = unbuffered(io::stdin())?;
    let (refused, refusal) = std::sync::mpsc::channel();
    // The program may end before git has said anything, so this thread is not waited for.
    std::thread::Builder::new().spawn(move || {
        let mut raw = Vec::new();
        match read_updates(&mut from_git, &mut raw).and_then(|updates| check(&remote, updates)) {
            Ok(()) => drop(copy(raw.as_slice().chain(from_git), receiver)),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(error) => {
                let _ = refused.send(error);
                // An empty list of updates ends the program without a complaint of its own.
                let _ = receiver.write_all(b"0000");
            }
        }
    })?;
    let status = child.wait()?;
    refusal.try_recv().map_or(Ok(code_of(status)), Err)
}

fn check(remote: &str, updates: Vec<RefUpdate>) -> io::Result<()> {
    if updates.is_empty() {
        return Ok(());
    }
    next_reply(&ask_broker(&Request::Updates { remote: remote.to_owned(), repository: repository(), updates })?)
        .map(drop)
}
