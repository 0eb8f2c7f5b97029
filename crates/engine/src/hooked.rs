//! What the engine makes of a call that a hooked agent has carried out itself.

use aforge_core::{Effect, EffectKind, Operation, Secrets, ToolStep};
use aforge_judge::Content;

use crate::{Engine, EngineError, ProjectContext, Request};

/// What is known of the result of an agent's own call, before it is looked at.
pub struct Returned {
    /// These must be masked in it. What a person has let the call read is not among them.
    pub secrets: Secrets,
    /// Whether the call may have changed files, so that a record waits for its end.
    pub may_have_written: bool,
    /// Where it came from, in words for a later ruling.
    pub source: String,
    content: &'static [Content],
}

impl ProjectContext {
    /// Describes the result of a call to one of an agent's own tools.
    pub fn returned_by(&self, request: &Request) -> Returned {
        let effects = self.inspect(&request.action);
        let (name, steps) = match &request.action.operation {
            Operation::Tool { name, steps, .. } => (name.as_str(), steps.as_slice()),
            _ => ("a tool", [].as_slice()),
        };
        let is_call = steps.iter().any(|step| matches!(step, ToolStep::Call(_)));
        let from_outside = |effect: &&Effect| effect.kind.is_outward() && !effect.place.is_projects_server();
        let page = effects.iter().filter(from_outside).find(|effect| effect.web);
        let content: &[Content] = match page {
            // An agent's own server may hold the user's data, and a stranger's too.
            None if name.starts_with("mcp__") => &[Content::Private, Content::Untrusted],
            None if !is_call => &[],
            _ => &[Content::Untrusted],
        };
        let read = effects.iter().find(|effect| effect.kind == EffectKind::Read);
        Returned {
            secrets: self.secrets_masked_for(&effects),
            may_have_written: effects
                .iter()
                .any(|it| it.kind.changes_files() || (is_call && it.kind.is_outward() && it.kind != EffectKind::Fetch)),
            source: page.or(read).map_or(name, |effect| &effect.target).to_owned(),
            content,
        }
    }
}

impl Engine {
    /// Marks the agent's session with what a result counts as.
    pub fn note_returned(&self, request: &Request, returned: &Returned) -> Result<(), EngineError> {
        if returned.content.is_empty() {
            return Ok(());
        }
        self.note_reading(&request.principal, &returned.source, returned.content)
    }
}
