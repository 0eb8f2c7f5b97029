//! Makes a conversation fit its model's context.
//!
//! Old tool output is shortened first. If that is not enough, the model writes a summary of the oldest exchanges. What
//! the user said stays word for word.

use std::ops::Range;

use aforge_core::start_of;

use crate::message::{BYTES_PER_TOKEN, tokens_in};
use crate::{Conversation, Message, prompt};

/// An old result keeps this much of its start and end. A shorter one stays whole until it is summarised.
const OLD_RESULT_BYTES: usize = 800;
const BRIEF_STEP_LEN: usize = 160;
const MAX_SUMMARY_TOKENS: u64 = 4000;
/// Covers the heading that a summary is given.
const SUMMARY_HEADING_TOKENS: u64 = 24;

/// What a conversation may take up.
#[derive(Debug, Clone, Copy)]
pub struct Window {
    pub tokens: u64,
    pub messages: usize,
}

impl Window {
    /// Making room goes this far, so that it is seldom needed and a provider's cache holds in between.
    fn comfortable(self) -> Self {
        Self { tokens: self.tokens / 3 * 2, messages: (self.messages / 3 * 2).max(1) }
    }

    fn summary_bytes(self) -> usize {
        (self.tokens / 6).min(MAX_SUMMARY_TOKENS) as usize * BYTES_PER_TOKEN
    }
}

/// Whether a message stays when the exchanges around it are summarised.
fn stays(message: &Message) -> bool {
    match message {
        Message::User { .. } => true,
        Message::Note { text } => prompt::is_recalled(text),
        Message::Assistant { .. } | Message::Result { .. } => false,
    }
}

impl Conversation {
    /// Returns an estimate of the tokens that a model is sent, apart from its instructions and tools.
    pub fn tokens(&self) -> u64 {
        let summary = self.summary.iter().map(|line| line.len() + 1).sum();
        let heading = if self.summary.is_empty() { 0 } else { SUMMARY_HEADING_TOKENS };
        heading + tokens_in(summary) + self.messages.iter().map(Message::tokens).sum::<u64>()
    }

    /// What the user and aforge say in a row is sent as one message, and so counts as one.
    pub(crate) fn fits(&self, window: Window) -> bool {
        let sent = self.messages.chunk_by(|one, next| one.is_said_to_model() && next.is_said_to_model()).count();
        self.tokens() <= window.tokens && sent <= window.messages
    }

    /// Makes room. `summarise` is given a request for a summary. If it fails, the exchanges stay as they are.
    ///
    /// Returns whether something had to be cut that is not old: the newest results, or what was piped in or said.
    pub(crate) fn make_room<E>(
        &mut self,
        window: Window,
        mut summarise: impl FnMut(&str) -> Result<String, E>,
    ) -> Result<bool, E> {
        let goal = window.comfortable();
        self.drop_earlier_recalls();
        self.shorten_old_results(goal.tokens);
        while !self.fits(goal)
            && let Some(span) = self.oldest_exchanges(window)
        {
            let summary = summarise(&self.summary_request(span.clone(), window))?;
            self.replace_with_summary(span, &summary, window);
        }
        let is_too_long = self.tokens() > window.tokens;
        self.shorten_what_is_left(window);
        Ok(is_too_long)
    }

    /// The newest note of memories has all that the task in hand needs.
    fn drop_earlier_recalls(&mut self) {
        let is_recall = |message: &Message| matches!(message, Message::Note { text } if prompt::is_recalled(text));
        let newest = self.messages.iter().rposition(is_recall).unwrap_or(0);
        self.messages.extract_if(..newest, |message| is_recall(message)).for_each(drop);
    }

    /// Returns where the newest exchange begins. It stays, since the model has yet to see its results.
    fn newest_exchange(&self) -> usize {
        self.messages.iter().rposition(|message| matches!(message, Message::Assistant { .. })).unwrap_or(0)
    }

    fn shorten_old_results(&mut self, goal: u64) {
        let (mut tokens, newest) = (self.tokens(), self.newest_exchange());
        for message in self.messages.iter_mut().take(newest) {
            let before = message.tokens();
            if tokens > goal && !stays(message) {
                message.shorten(OLD_RESULT_BYTES);
            }
            tokens = tokens + message.tokens() - before;
        }
    }

    /// Returns the next messages to be summarised. They end before a reply, so no call is parted from its results.
    fn oldest_exchanges(&self, window: Window) -> Option<Range<usize>> {
        let (start, newest) = (self.messages.iter().position(|message| !stays(message))?, self.newest_exchange());
        let mut later_tokens: u64 = self.messages.iter().skip(start).map(Message::tokens).sum();
        let (mut taken_tokens, mut end) = (0, None);
        for (place, message) in self.messages.iter().enumerate().take(newest + 1).skip(start) {
            if place > start && matches!(message, Message::Assistant { .. }) {
                if end.is_some() && taken_tokens > window.tokens / 2 {
                    break;
                }
                end = Some(place);
                if later_tokens <= window.tokens / 4 && self.messages.len() - place <= window.messages / 3 {
                    break;
                }
            }
            (taken_tokens, later_tokens) = (taken_tokens + message.tokens(), later_tokens - message.tokens());
        }
        end.map(|end| start..end)
    }

    /// The request takes no more than the window.
    fn summary_request(&self, span: Range<usize>, window: Window) -> String {
        let share = |divisor: u64| (window.tokens / divisor) as usize * BYTES_PER_TOKEN;
        let requests = self.messages.iter().filter(|message| matches!(message, Message::User { .. }));
        let requests = requests.map(Message::text).collect::<Vec<_>>().join("\n");
        let steps = self.messages.get(span).unwrap_or_default().iter().map(step_in_words).collect::<String>();
        prompt::summary_request(
            &crate::message::shortened(&requests, share(8)),
            &crate::message::shortened(&self.summary.join("\n"), window.summary_bytes()),
            &crate::message::shortened(&steps, share(2) + share(16)),
            window.summary_bytes() / 8,
        )
    }

    /// Where the model wrote no summary, the earlier one stays, with the start of each step.
    fn replace_with_summary(&mut self, span: Range<usize>, summary: &str, window: Window) {
        let removed: Vec<Message> = self.messages.extract_if(span, |message| !stays(message)).collect();
        let summary = if summary.trim().is_empty() {
            let lines = removed.iter().map(|step| start_of(step_in_words(step).trim(), BRIEF_STEP_LEN));
            self.summary.drain(..).chain(lines).collect::<Vec<_>>().join("\n")
        } else {
            summary.trim().to_owned()
        };
        self.summary = crate::message::shortened(&summary, window.summary_bytes()).lines().map(String::from).collect();
    }

    /// In a small context, the newest exchange and aforge's notes give way too. Only if the user's own words alone are
    /// too long are the earlier of those shortened. The longest are cut most.
    fn shorten_what_is_left(&mut self, window: Window) {
        let is_request = |message: &Message| matches!(message, Message::User { .. });
        let task = self.messages.iter().rposition(is_request);
        if task.and_then(|task| self.messages.get(task)).is_some_and(|task| task.tokens() > window.tokens) {
            return;
        }
        for cuts_requests in [false, true] {
            let mut longest = window.tokens as usize * BYTES_PER_TOKEN;
            while self.tokens() > window.tokens && longest > 0 {
                longest = longest / 5 * 4;
                for (place, message) in self.messages.iter_mut().enumerate() {
                    if is_request(message) == cuts_requests && Some(place) != task {
                        message.shorten(longest);
                    }
                }
            }
        }
    }
}

fn step_in_words(message: &Message) -> String {
    let calls = message.calls().iter().map(|call| format!("You called {} {}\n", call.name, call.arguments));
    match message {
        Message::User { text } => format!("The user said: {}\n", start_of(text, 200)),
        Message::Assistant { text, .. } if text.is_empty() => calls.collect(),
        Message::Assistant { text, .. } => format!("You said: {text}\n{}", calls.collect::<String>()),
        Message::Result { text, .. } => format!("Result: {}\n", &**text),
        Message::Note { .. } if stays(message) => String::new(),
        Message::Note { text } => format!("Note: {}\n", &**text),
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::path::Path;

    use aforge_core::Profile;

    use super::*;
    use crate::ToolCall;

    #[test]
    fn every_request_stays_and_no_call_is_parted_from_its_result() {
        for window in [Window { tokens: 4000, messages: usize::MAX }, Window { tokens: 30_000, messages: 12 }] {
            let mut seed = 7u64;
            let mut below = |limit: u64| {
                seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
                ((seed >> 33) % limit) as usize
            };
            let (mut talk, mut tasks) = (Conversation::new(Path::new("/"), Profile::General).unwrap(), Vec::new());
            for task in 0..40 {
                tasks.push(Message::User { text: format!("task {task}").as_str().into() });
                talk.messages.extend(tasks.last().cloned());
                for step in 0..below(15) {
                    let call = |n| ToolCall { id: format!("{step}-{n}"), name: "shell".into(), arguments: "ls".into() };
                    let calls: Vec<_> = (0..=below(4)).map(call).collect();
                    let (model, text, thoughts) = Default::default();
                    talk.messages.push(Message::Assistant { model, text, thoughts, calls: calls.clone() });
                    for call in calls {
                        let text = "é".repeat(below(3000)).as_str().into();
                        talk.messages.push(Message::Result { call: call.id, text });
                    }
                    if !talk.fits(window) {
                        let summarise = |request: &str| {
                            assert!(tokens_in(request.len()) <= window.tokens);
                            Ok::<_, Infallible>("word ".repeat(below(3) * 2000))
                        };
                        let Ok(_) = talk.make_room(window, summarise);
                    }
                    let asked: Vec<_> = talk.messages.iter().flat_map(Message::calls).map(|call| &call.id).collect();
                    let answered = talk.messages.iter().filter_map(|message| match message {
                        Message::Result { call, .. } => Some(call),
                        _ => None,
                    });
                    assert_eq!(asked, answered.collect::<Vec<_>>());
                    assert!(talk.fits(window) && !asked.is_empty());
                    assert!(talk.messages.iter().filter(|message| stays(message)).eq(&tasks));
                }
            }
        }
    }
}
