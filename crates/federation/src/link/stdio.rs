//! A server that aforge starts, in the sandbox, and the lines that pass to and from it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use aforge_core::Ending;
use aforge_engine::{EngineError, Launch, Reply, RunOptions, RunReport};
use aforge_judge::ServerSettings;
use aforge_sandbox::{Connection, Streams};
use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, JsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::Mutex;

use super::Fate;
use super::bounds::{ENDLESS, MAX_MESSAGE_BYTES, MAX_MESSAGES, TOO_LARGE, parsed};
use crate::Shared;

const MESSAGES_A_TURN: usize = 16;
const LAST_WORDS: usize = 250;

/// Dropping this stops the server.
pub(super) struct Process {
    pub launch: Launch,
    pub connection: Arc<Connection>,
    stop: Arc<AtomicBool>,
}

/// The SDK's own transport passes over a bad line in silence, which would leave a call waiting for nothing.
pub(super) struct Lines {
    replies: BufReader<pipe::Receiver>,
    line: Vec<u8>,
    requests: Arc<Mutex<pipe::Sender>>,
    fate: Fate,
    since_result: usize,
    /// Kept here across a pause, since the SDK may drop the future that read it.
    waiting: Option<ServerJsonRpcMessage>,
}

impl Process {
    pub(super) async fn start(
        name: &str,
        argv: &[String],
        settings: &Arc<ServerSettings>,
        shared: &Arc<Shared>,
        fate: &Fate,
    ) -> Result<(Self, Lines), String> {
        let (name, argv, settings) = (name.to_owned(), argv.to_vec(), settings.clone());
        let launch = shared
            .pool
            .work(move |handle| handle.context.launch(&name, &argv, &settings))
            .await
            .map_err(|error| error.to_string())?;
        let connect = || {
            let (connection, replies, requests) = Connection::new(launch.given.clone())?;
            let replies = BufReader::new(pipe::Receiver::from_owned_fd(replies.into())?);
            let requests = Arc::new(Mutex::new(pipe::Sender::from_owned_fd(requests.into())?));
            Ok::<_, std::io::Error>((
                Arc::new(connection),
                Lines { replies, line: Vec::new(), requests, fate: fate.clone(), since_result: 0, waiting: None },
            ))
        };
        let (connection, lines) = connect().map_err(|error| format!("its pipes could not be made: {error}"))?;
        let process = Self { launch, connection, stop: Arc::default() };

        let (engine, cwd) = (shared.pool.engine.clone(), shared.pool.cwd.clone());
        let fate = fate.clone();
        let request = process.launch.request.clone();
        let (connection, stop) = (process.connection.clone(), process.stop.clone());
        shared.work.spawn_blocking(move || {
            let options = RunOptions {
                streams: Streams::Captured,
                connection: Some(&connection),
                cancellation: Some(&stop),
                ..RunOptions::default()
            };
            let reply = engine.context(&cwd).and_then(|context| engine.execute(&context, request, &options));
            fate.end(&how_it_ended(reply));
        });
        Ok((process, lines))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}

fn how_it_ended(reply: Result<Reply, EngineError>) -> String {
    let RunReport { outcome, captured, .. } = match reply {
        Ok(Reply::Completed(completed)) => completed.report,
        Ok(Reply::Refused(refusal)) => {
            let next = refusal.ticket.map(|ticket| format!("; `aforge approve {} --always` allows it", ticket.id));
            return format!("it may not start: {}{}", refusal.ruling.reason, next.unwrap_or_default());
        }
        Err(error) => return error.to_string(),
    };
    let ending = match outcome.ending {
        Ending::Exited(127) => "its `command`, or a program that it needs, was not found (status 127)".to_owned(),
        Ending::Exited(status) => format!("it ended with status {status}"),
        Ending::Signalled(signal) => format!("it was stopped by signal {signal}"),
        Ending::Halted => return "aforge was halted".to_owned(),
        Ending::Failed(cause) => return cause,
        _ => "it went over one of the [limits]".to_owned(),
    };
    let refused = outcome
        .refused_connections
        .first()
        .map(|host| format!(", after {host} was refused, as it is not among its `hosts`"));
    let said = captured.stderr.trim();
    let last =
        said.get(said.ceil_char_boundary(said.len().saturating_sub(LAST_WORDS))..).filter(|last| !last.is_empty());
    format!(
        "{ending}{}{}",
        refused.unwrap_or_default(),
        last.map(|last| format!("; its last words were: {last}")).unwrap_or_default()
    )
}

impl Lines {
    async fn next_message(&mut self) -> Result<ServerJsonRpcMessage, String> {
        loop {
            if let Some(message) = self.waiting.take() {
                return Ok(message);
            }
            let room = MAX_MESSAGE_BYTES.saturating_sub(self.line.len()) as u64;
            (&mut self.replies)
                .take(room)
                .read_until(b'\n', &mut self.line)
                .await
                .map_err(|error| error.to_string())?;
            if !self.line.ends_with(b"\n") {
                return Err(
                    if self.line.len() >= MAX_MESSAGE_BYTES { TOO_LARGE } else { "it closed its output" }.to_owned()
                );
            }
            let line = std::mem::take(&mut self.line);
            self.since_result += 1;
            if self.since_result > MAX_MESSAGES {
                return Err(ENDLESS.to_owned());
            }
            // Many servers print a banner or a log among their messages.
            let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
            match line.starts_with(b"{").then(|| parsed(line)) {
                Some(Ok(message @ (JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_)))) => {
                    self.since_result = 0;
                    return Ok(message);
                }
                // The SDK would start a task for each, and the server can write them faster than those end.
                Some(Ok(message)) => {
                    if self.since_result.is_multiple_of(MESSAGES_A_TURN) {
                        self.waiting = Some(message);
                        tokio::task::yield_now().await;
                    } else {
                        return Ok(message);
                    }
                }
                Some(Err(_)) if !line.windows(9).any(|word| word == b"\"jsonrpc\"") => {}
                Some(Err(cause)) => return Err(cause),
                None => {}
            }
        }
    }
}

impl Transport<RoleClient> for Lines {
    type Error = std::io::Error;

    fn send(&mut self, message: ClientJsonRpcMessage) -> impl Future<Output = std::io::Result<()>> + Send + 'static {
        let requests = self.requests.clone();
        async move {
            let mut line = serde_json::to_vec(&message)?;
            line.push(b'\n');
            requests.lock().await.write_all(&line).await
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.next_message().await.map_err(|cause| self.fate.end(&cause)).ok()
    }

    async fn close(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}
