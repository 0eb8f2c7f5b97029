//! A task's life: taken, carried out, held until a person answers, cancelled, or picked up after a restart.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use a2a::{A2AError, Artifact, Message, Part, PartContent, Task, TaskState, TaskStatus};
use aforge_core::{Digest, mask_secrets};
use aforge_engine::DelegatedScope;
use aforge_federation::CallControl;
use aforge_tools::Caller;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::records::{Owner, Record};
use crate::keys::SessionArguments;
use crate::{ApiError, Server, reply};

/// A person, or another server, can change a task or a ticket with no word to this process.
const POLL: Duration = Duration::from_millis(250);
const MAX_OPEN_TASKS: usize = 100;
const MAX_HISTORY: usize = 20;
const HOW_TO_ASK: &str = "Send a shell command as text, or a data part with `tool` and `arguments`.";

impl Server {
    pub(crate) async fn task(&self, caller: &Caller, id: &str) -> Result<Task, A2AError> {
        let record = self.tasks.get(id).await?.filter(|record| caller.sees(&record.owner.name));
        Ok(record.ok_or_else(|| A2AError::task_not_found(&format!("{id:.100}")))?.task)
    }

    /// `None` if the server is stopping, or the task cannot be read.
    pub(super) async fn next_state(&self, known: &Task) -> Option<Task> {
        let mut changes = self.tasks.changes.subscribe();
        loop {
            let task = self.tasks.get(&known.id).await.ok()??.task;
            if task.status != known.status {
                return Some(task);
            }
            // Either way, the task is read again.
            let _ = self.tools.closing.run_until_cancelled(timeout(POLL * 4, changes.changed())).await?;
        }
    }

    /// A task's id follows from its first message's, so that a message which is sent again starts nothing.
    pub(super) async fn take_message(self: &Arc<Self>, caller: &Caller, message: Message) -> Result<Task, A2AError> {
        if message.message_id.is_empty() || message.parts.is_empty() || caller.identity.is_none() {
            return Err(A2AError::invalid_params("a message needs a messageId, a part, and an actor's key"));
        }
        let [named, context] = [&message.task_id, &message.context_id].map(|id| id.clone().filter(|id| !id.is_empty()));
        self.keys
            .in_session(caller.clone(), SessionArguments { session_id: context.clone(), session_token: None })
            .map_err(ApiError::from)?;
        if let Some(id) = &named {
            let task = self.task(caller, id).await?;
            if !matches!(task.status.state, TaskState::InputRequired | TaskState::AuthRequired) {
                return Err(A2AError::unsupported_operation(
                    "the task takes no more messages; send one that names no task",
                ));
            } else if context.as_ref().is_some_and(|context| *context != task.context_id) {
                return Err(A2AError::invalid_params("the task is of another context"));
            }
        }
        let own_id = Digest::of_bytes(
            format!("{}\0{:?}\0{}", self.tools.cwd.display(), caller.identity, message.message_id).as_bytes(),
        );
        let id = named.unwrap_or_else(|| format!("{:.32}", own_id.as_str()));
        let (name, own) = (caller.name.clone(), id.clone());
        let count_others = move |count: &mut usize, record: Record| {
            *count += usize::from(record.owner.name == name && record.task.id != own)
        };
        if self.tasks.fold(None, 0, count_others).await? >= MAX_OPEN_TASKS && self.tasks.get(&id).await?.is_none() {
            return Err(A2AError::invalid_request(format!(
                "you have {MAX_OPEN_TASKS} open tasks, which is the limit; cancel some"
            )));
        }
        let (owner, work) = (owner_of(caller, &message)?, self.work_in(caller, &message).await?);
        let status = TaskStatus { state: TaskState::Submitted, message: None, timestamp: None };
        let context_id = context.unwrap_or_else(a2a::new_context_id);
        let task = Task { id: id.clone(), context_id, status, artifacts: None, history: None, metadata: None };

        let take = move |known: Option<Record>| {
            let is_repeated =
                |known: &Record| known.task.history.iter().flatten().any(|old| old.message_id == message.message_id);
            // No message can stand in for a person's approval, or change what is waiting for it.
            let mut task = match known {
                Some(known)
                    if known.task.status.state != TaskState::InputRequired
                        || known.owner.name != owner.name
                        || is_repeated(&known) =>
                {
                    return None;
                }
                known => known.map_or(task, |known| known.task),
            };
            let (history, parts) =
                (task.history.get_or_insert_default(), message.parts.iter().map(fit_to_keep).collect());
            history.drain(..history.len().saturating_sub(MAX_HISTORY));
            history.push(Message {
                parts,
                metadata: None,
                task_id: Some(task.id.clone()),
                context_id: Some(task.context_id.clone()),
                ..message
            });
            let mut record = Record { task, owner, work: work.clone().ok(), ticket: None, process: std::process::id() };
            record.set_state(
                if work.is_ok() { TaskState::Submitted } else { TaskState::InputRequired },
                work.err().unwrap_or_default(),
            );
            Some(record)
        };
        let (record, is_new) = self.tasks.change(&id, take).await?;
        let record = record.ok_or_else(|| A2AError::task_not_found(&id))?;
        if is_new && record.work.is_some() {
            self.take_up(id);
        }
        Ok(record.task)
    }

    /// The call that a message asks for, or else what to answer.
    async fn work_in(
        self: &Arc<Self>,
        caller: &Caller,
        message: &Message,
    ) -> Result<Result<(String, Value), Vec<Part>>, A2AError> {
        let text = message.parts.iter().filter_map(Part::as_text).collect::<Vec<_>>().join("\n");
        let data = message
            .parts
            .iter()
            .filter_map(|part| if let PartContent::Data(data) = &part.content { Some(data.clone()) } else { None });
        if let Some(mut call) =
            data.chain(serde_json::from_str(&text)).find(|data| data.get("tool").is_some_and(Value::is_string))
        {
            restore_whole_numbers(&mut call);
            let tool = call.get("tool").and_then(Value::as_str).unwrap_or_default();
            return Ok(Ok((tool.to_owned(), call.get("arguments").cloned().unwrap_or(json!({})))));
        } else if message.parts.iter().all(|part| matches!(part.content, PartContent::Raw(_) | PartContent::Url(_))) {
            return Err(A2AError::content_type_not_supported());
        }
        let command = text.clone();
        if !self.blocking(caller.clone(), move |call| Ok(call.context.is_prose(&command))).await? {
            return Ok(Ok(("shell".to_owned(), json!({"command": text}))));
        }
        let routes = self.routes(&text, None, 3).await?;
        let names: Vec<&str> = routes.iter().map(|route| route.tool.as_str()).collect();
        let fitting =
            if names.is_empty() { String::new() } else { format!(" These tools may fit: {}.", names.join(", ")) };
        Ok(Err(vec![
            Part::text(format!("This is not a command. {HOW_TO_ASK}{fitting}")),
            Part::data(json!({"candidates": routes})),
        ]))
    }

    /// Work that was under way when its server died is not repeated, since it may have had its effect.
    pub(crate) async fn resume_tasks(self: &Arc<Self>) -> Result<(), ApiError> {
        for id in self.tasks.fold(None, Vec::new(), |ids, record| ids.push(record.task.id)).await? {
            let abandon = |record: Option<Record>| {
                let mut record = record.filter(|record| {
                    record.task.status.state == TaskState::Working && !is_another_server(record.process)
                })?;
                let why =
                    "The server stopped while this was running. It is not repeated; `aforge log` shows how far it got.";
                record.set_state(TaskState::Failed, vec![Part::text(why)]);
                Some(record)
            };
            self.tasks.change(&id, abandon).await?;
            self.take_up(id);
        }
        Ok(())
    }

    fn take_up(self: &Arc<Self>, id: String) {
        let (server, cancellation) = (self.clone(), CancellationToken::new());
        self.tasks.cancellations().insert(id.clone(), cancellation.clone());
        self.tasks.running.spawn(async move {
            // A task that cannot be stored stays as it was, for the next start to deal with.
            while let Ok(true) = server.attempt(&id, &cancellation).await {}
            server.tasks.cancellations().remove(&id);
        });
    }

    /// Waits for any answer that the task needs, and then tries it. Says whether it is held.
    async fn attempt(self: &Arc<Self>, id: &str, cancellation: &CancellationToken) -> Result<bool, ApiError> {
        if let Some(ticket) = self.tasks.get(id).await?.and_then(|record| record.ticket) {
            while self.tasks.awaits(&ticket, self.tools.engine.was_seen_halted()).await? {
                if self.tools.closing.run_until_cancelled(sleep(POLL)).await.is_none() || cancellation.is_cancelled() {
                    return Ok(false);
                }
            }
        }
        let claim = move |record: Option<Record>| {
            let mut record = record
                .filter(|record| matches!(record.task.status.state, TaskState::Submitted | TaskState::AuthRequired))?;
            record.process = std::process::id();
            record.set_state(TaskState::Working, Vec::new());
            Some(record)
        };
        let (Some(Record { task, owner, work: Some((tool, arguments)), .. }), true) =
            self.tasks.change(id, claim).await?
        else {
            return Ok(false);
        };

        let control = CallControl { cancellation: cancellation.clone(), ..CallControl::default() };
        let work = async {
            let caller = self.keys.still_known(owner.identity.as_deref(), owner.band, owner.expires)?;
            let caller =
                Caller { session: Some(task.context_id.clone()), inherited: owner.inherited, control, ..caller };
            self.call(caller, &tool, arguments).await
        };
        // Another server may be the one that is asked to cancel it.
        let cancelled_elsewhere = async {
            if self.next_state(&task).await.is_some() {
                cancellation.cancel();
            }
            std::future::pending().await
        };
        let answer = tokio::select! { answer = work => answer, never = cancelled_elsewhere => never };
        let conclude = move |record: Option<Record>| {
            record
                .filter(|record| record.task.status.state == TaskState::Working)
                .map(|record| concluded(record, answer))
        };
        Ok(self
            .tasks
            .change(id, conclude)
            .await?
            .0
            .is_some_and(|record| record.task.status.state == TaskState::AuthRequired))
    }

    pub(crate) async fn cancel_task(&self, caller: &Caller, id: &str) -> Result<Task, A2AError> {
        self.task(caller, id).await?;
        let cancel = |record: Option<Record>| {
            let mut record = record.filter(|record| !record.task.status.state.is_terminal())?;
            record.set_state(TaskState::Canceled, Vec::new());
            Some(record)
        };
        let (Some(Record { task, ticket, .. }), true) = self.tasks.change(id, cancel).await? else {
            return Err(A2AError::task_not_cancelable(id));
        };
        self.tasks.cancellations().get(id).inspect(|cancellation| cancellation.cancel());
        if let Some(ticket) = ticket {
            self.tasks.withdraw(ticket, format!("{}, by cancelling its task", caller.name)).await?;
        }
        Ok(task)
    }
}

/// What a sender says of its authority can only narrow what its key gives.
fn owner_of(caller: &Caller, message: &Message) -> Result<Owner, A2AError> {
    let mut given = message.metadata.as_ref().and_then(|metadata| metadata.get("aforge")).cloned().unwrap_or_default();
    restore_whole_numbers(&mut given);
    let inherited: Option<DelegatedScope> =
        serde_json::from_value(given).map_err(|error| A2AError::invalid_params(format!("metadata.aforge: {error}")))?;
    let band = inherited
        .as_ref()
        .and_then(|authority| authority.band)
        .map_or(caller.band, |band| caller.band.narrowed_to(band));
    Ok(Owner { name: caller.name.clone(), identity: caller.identity.clone(), band, expires: caller.expires, inherited })
}

fn concluded(mut record: Record, answer: Result<Value, ApiError>) -> Record {
    let answer = match answer {
        Ok(answer) => answer,
        Err(fault) => {
            let is_refused = matches!(fault, ApiError::Forbidden(_) | ApiError::Unauthorized(_));
            record.set_state(
                if is_refused { TaskState::Rejected } else { TaskState::Failed },
                vec![Part::text(fault.to_string())],
            );
            return record;
        }
    };
    let text_at = |pointer: &str| answer.pointer(pointer).and_then(Value::as_str);
    record.ticket = text_at("/ticket_id").filter(|_| text_at("/status") == Some("held")).map(str::to_owned);
    if let Some(ticket) = &record.ticket {
        let why = text_at("/reasons/0").unwrap_or_default();
        let text =
            format!("Held: {why}. A person can run `aforge approve {ticket}`, and the task then goes on by itself.");
        record.set_state(TaskState::AuthRequired, vec![Part::text(text), Part::data(answer)]);
    } else if reply::is_refusal(&answer) {
        record.set_state(TaskState::Rejected, vec![Part::text(reply::in_words(&answer)), Part::data(answer)]);
    } else {
        let has_failed = [Some(&answer), answer.get("result")].into_iter().flatten().any(|result| {
            result.get("status").is_some_and(|status| status == "failed" || status == "unavailable")
                || result.get("exit_code").is_some_and(|status| status != 0)
        });
        let texts =
            ["/stdout", "/content", "/content/0/text"].into_iter().filter_map(text_at).filter(|text| !text.is_empty());
        let problem = text_at("/stderr").filter(|text| has_failed && !text.is_empty()).map(Part::text);
        let parts = texts.map(Part::text).chain([Part::data(answer.clone())]).collect();
        let artifact = Artifact {
            artifact_id: "result".to_owned(),
            name: None,
            description: None,
            parts,
            metadata: None,
            extensions: None,
        };
        record.task.artifacts = Some(vec![artifact]);
        record.set_state(
            if has_failed { TaskState::Failed } else { TaskState::Completed },
            problem.into_iter().collect(),
        );
    }
    record
}

fn fit_to_keep(part: &Part) -> Part {
    match &part.content {
        PartContent::Text(text) => Part::text(mask_secrets(text)),
        PartContent::Data(data) => {
            let masked = mask_secrets(&data.to_string());
            serde_json::from_str(&masked).map_or_else(|_| Part::text(masked), Part::data)
        }
        _ => Part::text("(a file, which was not used)"),
    }
}

/// Protobuf has no whole numbers in its JSON values, so clients send 5 as 5.0.
fn restore_whole_numbers(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(restore_whole_numbers),
        Value::Object(fields) => fields.values_mut().for_each(restore_whole_numbers),
        _ if let Some(number) =
            value.as_f64().filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < 9e15) =>
        {
            *value = (number as i64).into()
        }
        _ => {}
    }
}

fn is_another_server(process: u32) -> bool {
    let name = |process: &str| std::fs::read(Path::new("/proc").join(process).join("comm")).ok();
    process != std::process::id() && name(&process.to_string()) == name("self")
}
