//! Connects git to the program that leads to a remote, and reads a push's updates before it passes them on.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::process::{ChildStdin, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::Duration;

use super::messages::Reply;
use super::user::wait;
use super::{Door, copy, read_updates};
use crate::send;

/// A connection that ssh keeps for later use holds its error stream open, so the end of that is not waited for long.
const LAST_ERRORS_TIMEOUT: Duration = Duration::from_millis(200);

/// Runs `command` for the shim on `stream`, and returns the last reply. For a push, `pushed_to` is the remote's address.
pub(super) fn relay(
    door: &Door,
    pushed_to: Option<&str>,
    mut command: Command,
    stream: &TcpStream,
) -> io::Result<Result<Reply, String>> {
    let mut program = command.spawn()?;
    drop(command);
    let (Some(stdin), Some(stdout), Some(stderr)) =
        (program.stdin.take(), program.stdout.take(), program.stderr.take())
    else {
        return Err(io::ErrorKind::BrokenPipe.into());
    };
    send(stream, &Reply::Allowed)?;
    let replies = Arc::new(Mutex::new(stream.try_clone()?));
    let (errors_ended, errors_end) = mpsc::channel();
    let for_errors = Arc::clone(&replies);
    std::thread::Builder::new().spawn(move || {
        pass_back(stderr, Reply::Errors, &for_errors);
        errors_ended.send(())
    })?;

    let is_refused = AtomicBool::new(false);
    let (status, passed_on) = std::thread::scope(|scope| {
        let output = scope.spawn(|| pass_back(stdout, Reply::Output, &replies));
        let input = std::thread::Builder::new().stack_size(aforge_core::STACK_BYTES).spawn_scoped(scope, || {
            pass_on(door, pushed_to, stream, stdin).inspect_err(|_| is_refused.store(true, Ordering::Relaxed))
        });
        let status = wait(&mut program, || {
            input.is_err() || is_refused.load(Ordering::Relaxed) || door.has_ended.load(Ordering::Relaxed)
        });
        let _ = output.join();
        // This ends the thread that waits for more from git.
        let _ = stream.shutdown(std::net::Shutdown::Read);
        (status, input.ok().and_then(|input| input.join().ok()))
    });
    let _ = errors_end.recv_timeout(LAST_ERRORS_TIMEOUT);
    if let Some(Err(reason)) = passed_on {
        return Ok(Err(reason));
    }
    Ok(Ok(Reply::Exited(status?.code().unwrap_or(255))))
}

/// Sends git's bytes to the program. The error is the reason why a push's updates were not sent.
fn pass_on(door: &Door, pushed_to: Option<&str>, mut git: &TcpStream, mut program: ChildStdin) -> Result<(), String> {
    let mut raw = Vec::new();
    if let Some(address) = pushed_to {
        match read_updates(&mut git, &mut raw) {
            Ok(updates) => door.check_updates(address, &updates)?,
            // Either side has hung up, and says why for itself.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(()),
            Err(error) => return Err(error.to_string()),
        }
    }
    let _ = program.write_all(&raw).and_then(|()| copy(git, program));
    Ok(())
}

/// Sends one of the program's streams to the shim, until either has gone.
fn pass_back(mut source: impl Read, reply: fn(Vec<u8>) -> Reply, replies: &Mutex<TcpStream>) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(length @ 1..) = source.read(&mut buffer) {
        let bytes = buffer.get(..length).unwrap_or_default().to_vec();
        if send(&*replies.lock().unwrap_or_else(PoisonError::into_inner), &reply(bytes)).is_err() {
            return;
        }
    }
}
