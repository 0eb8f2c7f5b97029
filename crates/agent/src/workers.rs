//! The `delegate` tool. Workers run at the same time, on their coordinator's budget and with no more than its authority.

use aforge_core::{Actor, Profile, STACK_BYTES};
use serde::Deserialize;
use serde_json::json;
use strum::VariantArray;

use crate::work::{AgentIdentity, AgentRun};
use crate::{AgentError, Conversation, Masker, Message, Stop, ToolCall, ToolOutput, ToolSpec};

pub(crate) const TOOL: &str = "delegate";
const MAX_WORKERS: usize = 8;

#[derive(Deserialize)]
struct Arguments {
    tasks: Vec<Assignment>,
}

#[derive(Deserialize)]
struct Assignment {
    task: String,
    profile: Option<Profile>,
    model: Option<String>,
}

pub(crate) fn spec() -> ToolSpec {
    let fields = json!({"task": {"type": "string"}, "profile": {"type": "string", "enum": Profile::VARIANTS}});
    let tasks = json!({"type": "array", "items": {"type": "object", "properties": fields, "required": ["task"]}});
    ToolSpec {
        name: TOOL.to_owned(),
        description: "Give up to 8 independent tasks to workers that run at the same time. Each sees only its task."
            .into(),
        schema: json!({"type": "object", "properties": {"tasks": tasks}, "required": ["tasks"]}),
        can_read: true,
    }
}

pub(crate) fn delegate(
    agent_run: &AgentRun<'_>,
    call: &ToolCall,
    coordinator: &Actor,
    talk: &Conversation,
) -> Result<ToolOutput, String> {
    let Arguments { tasks } = Arguments::deserialize(&call.arguments)
        .map_err(|error| format!("the arguments do not fit the schema: {error}"))?;
    if !(1..=MAX_WORKERS).contains(&tasks.len()) {
        return Err(format!("give from 1 to {MAX_WORKERS} tasks"));
    }
    let work = |worker: usize, Assignment { task, profile, model }: Assignment| {
        let profile = profile.unwrap_or(talk.profile).min(talk.profile);
        let converse = || {
            let context = agent_run.agent.engine.context(&talk.folder).map_err(AgentError::from)?;
            let messages = vec![Message::User { text: Masker::new(&context).mask(&task) }];
            let mut own = Conversation { id: talk.id.clone(), messages, ..Conversation::new(&talk.folder, profile)? };
            agent_run.converse(&mut own, &AgentIdentity { worker, model, coordinator: coordinator.model.clone() }, None)
        };
        let report = converse().unwrap_or_else(|stop: Stop| format!("It did not finish: {stop}"));
        format!("Worker {worker} ({profile}): {report}")
    };
    std::thread::scope(|scope| {
        let start = |(worker, task)| {
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, move || work(worker, task))
        };
        let threads: Vec<_> =
            (1..).zip(tasks).map(start).collect::<Result<_, _>>().map_err(|error| error.to_string())?;
        let reports: Result<Vec<String>, _> = threads.into_iter().map(|thread| thread.join()).collect();
        Ok(ToolOutput::of_words(format!("ok\n{}", reports.or(Err("a worker was lost"))?.join("\n"))))
    })
}
