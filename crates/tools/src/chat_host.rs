//! The tools as the host of aforge's own agent.

use std::sync::{Arc, Mutex, PoisonError};

use aforge_agent::{AgentError, Conversation, Host, Models, ToolCall, ToolResult, ToolSpec};
use aforge_core::{Actor, Band};
use aforge_engine::{Engine, Principal};
use aforge_federation::{CallControl, Probe};
use aforge_judge::Content;
use serde_json::Value;
use tokio::runtime::Handle;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::catalog::WORKING_TOOLS;
use crate::{Caller, Tool, ToolError, Tools};

/// Gives one conversation its tools and its session.
pub struct ChatHost {
    tools: Arc<Tools>,
    runtime: Handle,
    caller: Caller,
}

/// Turns Ctrl-C into the end of the work in hand, and not of the process.
#[derive(Clone, Default)]
pub struct Interrupts(Arc<Mutex<CancellationToken>>);

impl Interrupts {
    /// A token that the next Ctrl-C cancels.
    pub fn renew(&self) -> CancellationToken {
        let mut token = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *token = CancellationToken::new();
        token.clone()
    }

    pub fn has_come(&self) -> bool {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).is_cancelled()
    }
}

impl Tools {
    /// Runs `work` on a thread that may block, with the federation connected.
    pub fn host_chat<T: Send + 'static>(
        self: Arc<Self>,
        work: impl FnOnce(ChatHost, Interrupts) -> T + Send + 'static,
    ) -> Result<T, ToolError> {
        crate::run(self.connected(async {
            let (mut signals, interrupts) = (signal(SignalKind::interrupt())?, Interrupts::default());
            let host = ChatHost::new(&self);
            let heard = interrupts.clone();
            let mut working = tokio::task::spawn_blocking(move || work(host, heard));
            loop {
                tokio::select! {
                    done = &mut working => return Ok(done?),
                    _ = signals.recv() => interrupts.0.lock().unwrap_or_else(PoisonError::into_inner).cancel(),
                }
            }
        }))
    }
}

impl ChatHost {
    /// Only on a thread of the runtime.
    pub(crate) fn new(tools: &Arc<Tools>) -> Self {
        Self { tools: tools.clone(), runtime: Handle::current(), caller: Caller::anonymous() }
    }

    /// Its changes are then undone with that session's.
    pub(crate) fn work_in(&mut self, session: &str) {
        self.caller.session = Some(session.to_owned());
    }

    /// Calls are made in this conversation's session from now on, with all that it has read held against it.
    pub fn enter(&mut self, conversation: &Conversation) -> Result<(), ToolError> {
        let session = Some(conversation.id.clone());
        self.caller = Caller { identity: session.clone(), session, ..Caller::local("chat", Band::LimitedMutate)? };
        Ok(self.tools.engine.restore_session(&self.caller.principal(), &conversation.conduct)?)
    }

    /// Text that was piped in may be the person's own, or a stranger's.
    pub fn note_piped(&self, text: &str) -> Result<(), ToolError> {
        let principal = self.caller.principal();
        self.tools.engine.note_reading(&principal, "its input", &[Content::Private, Content::Untrusted])?;
        self.tools.engine.scan_for_injection(&principal, "its input", text)?;
        Ok(())
    }

    pub fn engine(&self) -> &Engine {
        &self.tools.engine
    }

    pub fn models(&self) -> &Models {
        self.tools.models()
    }

    pub fn probe(&self) -> Probe {
        self.runtime.block_on(self.tools.federation.probe())
    }
}

impl Host for ChatHost {
    fn tools(&self) -> Vec<ToolSpec> {
        let own = WORKING_TOOLS.into_iter().filter_map(|name| {
            let tool = Tool::named(name)?;
            let can_read = !["write", "edit"].contains(&name);
            let (name, description) = (name.to_owned(), tool.description.to_owned());
            Some(ToolSpec { name, description, schema: portable((tool.schema)().into()), can_read })
        });
        let offers = self.runtime.block_on(self.tools.federation.known_offers());
        let federated = offers.iter().flat_map(|offers| offers.listed_tools()).map(|tool| ToolSpec {
            name: tool.listed.name.to_string(),
            description: tool.listed.description.as_deref().unwrap_or_default().to_owned(),
            schema: (*tool.listed.input_schema).clone().into(),
            can_read: true,
        });
        own.chain(federated).collect()
    }

    fn call(&self, actor: &Actor, call: &ToolCall, stop: &CancellationToken) -> ToolResult {
        if !WORKING_TOOLS.contains(&call.name.as_str()) && !self.tools.is_federated(&call.name) {
            return ToolResult::Failed(format!("there is no tool {:.100}", call.name));
        }
        let mut arguments = call.arguments.clone();
        if let Some(fields) = arguments.as_object_mut().filter(|_| !self.tools.is_federated(&call.name)) {
            fields.retain(|_, value| !value.is_null());
        }
        let control = CallControl { cancellation: stop.clone(), ..CallControl::default() };
        let caller = Caller { agent: Some(actor.clone()), control, ..self.caller.clone() };
        match self.runtime.block_on(self.tools.call(caller, &call.name, arguments)) {
            Ok(reply) => reply.into(),
            Err(error) => ToolResult::Failed(error.to_string()),
        }
    }

    fn principal(&self) -> Principal {
        self.caller.principal()
    }

    fn note_recalled(&self, text: &str, is_the_persons: bool) -> Result<(), AgentError> {
        let content: &[Content] =
            if is_the_persons { &[Content::Private] } else { &[Content::Private, Content::Untrusted] };
        let principal = self.caller.principal();
        self.tools.engine.note_reading(&principal, "memory", content)?;
        self.tools.engine.scan_for_injection(&principal, "a recalled memory", text)?;
        Ok(())
    }
}

/// Several providers take neither a list of types nor a choice of schemas, and an optional field needs neither.
fn portable(mut schema: Value) -> Value {
    for field in
        schema.get_mut("properties").and_then(Value::as_object_mut).into_iter().flat_map(|all| all.values_mut())
    {
        let Some(field) = field.as_object_mut() else { continue };
        if let Some(Value::Object(first)) = field.shift_remove("anyOf").and_then(|any| any.get(0).cloned()) {
            field.extend(first);
        }
        if let Some(first) = field.get("type").and_then(|kinds| kinds.get(0)).cloned() {
            field.insert("type".to_owned(), first);
        }
        field
            .get_mut("enum")
            .and_then(Value::as_array_mut)
            .into_iter()
            .for_each(|words| words.retain(|word| !word.is_null()));
        field.retain(|name, _| !["format", "default", "minimum", "maximum"].contains(&name.as_str()));
    }
    schema
}
