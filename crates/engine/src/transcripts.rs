//! Adds the user's prompts, and the end of each command's output, to a session's transcript.

use aforge_core::{Effect, EffectKind, mask_secrets, start_of};
use aforge_sandbox::CapturedOutput;
use aforge_snapshot::TranscriptEntry;
use jiff::Timestamp;

use crate::{Engine, EngineError, ProjectContext};

const MAX_PROMPT_LEN: usize = 4000;
const MAX_OUTPUT_BYTES: usize = 2000;
/// This much more is masked than is kept, so that the cut falls in no secret.
const MARGIN: usize = 16 * 1024;

impl Engine {
    /// Keeps a prompt, which begins the session's next turn.
    pub fn begin_turn(&self, context: &ProjectContext, session: &str, prompt: &str) -> Result<(), EngineError> {
        self.folders.create()?;
        // Only the values that have been found by then are masked.
        context.secrets();
        let text = start_of(&mask_secrets(&start_of(prompt.trim(), MAX_PROMPT_LEN + MARGIN)), MAX_PROMPT_LEN);
        self.add_to_transcript(context, session, None, text)
    }

    /// Keeps the end of what a run printed. Nothing is kept of a run that a person allowed to show a secret.
    pub(crate) fn keep_output(&self, context: &ProjectContext, session: &str, run: &str, printed: Printed<'_>) {
        let CapturedOutput { stdout, stderr, .. } = printed.output;
        if printed.effects.iter().any(|effect| effect.kind == EffectKind::ReadSecret) {
            return;
        }
        // Where the two streams share a pipe, each has all of it.
        let streams = if stdout == stderr { vec![stdout] } else { vec![stdout, stderr] };
        let ends = streams.into_iter().filter(|text| !text.trim().is_empty()).map(|text| {
            end_of(&mask_secrets(end_of(text.trim_end(), MAX_OUTPUT_BYTES + MARGIN)), MAX_OUTPUT_BYTES).to_owned()
        });
        let text = ends.collect::<Vec<_>>().join("\n");
        if !text.is_empty()
            && let Err(error) = self.add_to_transcript(context, session, Some(run.to_owned()), text)
        {
            tracing::warn!(%error, "the end of the output could not be kept");
        }
    }

    fn add_to_transcript(
        &self,
        context: &ProjectContext,
        session: &str,
        run: Option<String>,
        text: String,
    ) -> Result<(), EngineError> {
        let entry = TranscriptEntry { time: Timestamp::now(), run, text, days: context.policy.settings.snapshot_days };
        Ok(self.snapshots.add_to_transcript(session, &entry)?)
    }
}

/// What a run printed, and what it was judged to do.
pub(crate) struct Printed<'a> {
    pub output: &'a CapturedOutput,
    pub effects: &'a [Effect],
}

/// Returns at most the last `max` bytes, from the start of a line if one begins among them.
fn end_of(text: &str, max: usize) -> &str {
    if text.len() <= max {
        return text;
    }
    let end = text.get(text.ceil_char_boundary(text.len() - max)..).unwrap_or_default();
    end.split_once('\n').map_or(end, |(_, lines)| lines)
}
