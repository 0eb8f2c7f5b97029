//! The cockpit's list of sessions, and the page of one.

use aforge_core::plain;
use aforge_engine::SessionSummary;
use aforge_tools::{Call, parse};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::runs::needs_files;
use super::views::{position_in, shorten};
use crate::ApiError;
use crate::http::routes::Asked;

const PAGE: u32 = 20;

#[derive(Deserialize, JsonSchema)]
pub(in crate::http) struct Page {
    /// The `older` of the last page.
    before: Option<String>,
}

/// Adds the texts that are safe to show.
fn described(session: &SessionSummary) -> Value {
    let names: Vec<_> = session.projects().filter_map(|root| Some(root.file_name()?.to_string_lossy())).collect();
    let agent = session.member.iter().chain([&session.agent]).cloned().collect::<Vec<_>>().join(": ");
    json!({"summary": session, "name": plain(&session.id), "agent": plain(&agent), "project": plain(&names.join(", "))})
}

pub(in crate::http) fn list(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    let end = position_in(&parse::<Page>(&asked.input)?.before)?;
    let mut sessions = call.tools.engine.timeline()?.sessions(end, PAGE + 1)?;
    let has_more = sessions.len() > PAGE as usize;
    sessions.truncate(PAGE as usize);
    let older = sessions.last().filter(|_| has_more).map(|last| last.position.to_string());
    Ok(json!({"sessions": Vec::from_iter(sessions.iter().map(described)), "older": older}))
}

/// A review has prompts and output in it, so it takes the same right as a diff.
pub(in crate::http) fn review(call: &Call, asked: Asked) -> Result<Value, ApiError> {
    needs_files(call)?;
    let (engine, timeline) = (&call.tools.engine, call.tools.engine.timeline()?);
    let mut review = engine.review_session(&timeline, timeline.session(&asked.id)?)?;
    review.turns.iter_mut().flat_map(|turn| &mut turn.rows).for_each(shorten);
    let roots = review.changes.iter().map(|past| past.store.root());
    let projects =
        roots.map(|root| json!({"root": root, "name": plain(&root.file_name().unwrap_or_default().to_string_lossy())}));
    Ok(json!({
        "session": described(&review.session),
        "sections": review.sections(),
        "failures": review.failures,
        "turns": review.turns,
        "changed_projects": Vec::from_iter(projects),
    }))
}
