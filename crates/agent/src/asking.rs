//! Asks a model for its next step, and first makes room if the conversation has outgrown its context.

use aforge_engine::{ProjectContext, Waited};

use crate::window::Window;
use crate::{Agent, AgentEvent, Conversation, Masker, Message, ModelRequest, Observer, Reply, Stop, prompt};

/// Each refusal takes a quarter off the request, so this many are enough for a context a thousand times too small.
const MAX_SHRINKS: usize = 24;

/// Passes on all but the model's words, since a summary is no reply to the person.
struct Quiet<'a>(&'a dyn Observer);

impl Observer for Quiet<'_> {
    fn on_event(&self, worker: usize, event: AgentEvent<'_>) {
        if matches!(event, AgentEvent::Notice(_)) {
            self.0.on_event(worker, event);
        }
    }

    fn wait_for_answer(&self, ticket: &str) -> Waited {
        self.0.wait_for_answer(ticket)
    }
}

impl Agent<'_> {
    /// Sends `question` with the conversation as its messages.
    pub(crate) fn ask_within_window(
        &self,
        context: &ProjectContext,
        talk: &mut Conversation,
        question: ModelRequest<'_>,
    ) -> Result<Reply, Stop> {
        let (masker, mut window) = (Masker::new(context), self.limits.window);
        for _ in 0..MAX_SHRINKS {
            let asked = self.fit(context, talk, window, &question).and_then(|()| {
                // What cannot be made to fit is still sent, since the model's room is only an estimate.
                let can_shrink = talk.tokens() <= window.tokens;
                let messages = &prompt::messages(talk, &masker);
                self.models.ask(context, &ModelRequest { messages, can_shrink, ..question })
            });
            match asked {
                Err(Stop::TooLong { room }) => window.tokens = room.min(window.tokens.saturating_sub(1)),
                asked => return asked,
            }
        }
        Err(Stop::TooLong { room: window.tokens })
    }

    fn fit(
        &self,
        context: &ProjectContext,
        talk: &mut Conversation,
        window: Window,
        question: &ModelRequest<'_>,
    ) -> Result<(), Stop> {
        if talk.fits(window) {
            return Ok(());
        }
        let has_cut_input = talk.make_room(window, |request| {
            let notice = "the context is nearly full, so the model is summarising its earlier steps";
            self.observer.on_event(question.worker, AgentEvent::Notice(notice.to_owned()));
            let messages = &[Message::Note { text: Masker::new(context).mask(request) }];
            let (system, observer) = (prompt::SUMMARISER, &Quiet(self.observer));
            match self.models.ask(context, &ModelRequest { system, messages, tools: &[], observer, ..*question }) {
                Ok(reply) => Ok(reply.message.text().to_owned()),
                // The steps are then listed in brief. If the model is down, the next call says so.
                Err(Stop::Failed(_) | Stop::Declined(_) | Stop::Withheld(_)) => Ok(String::new()),
                Err(stop) => Err(stop),
            }
        })?;
        if has_cut_input {
            let notice = "the context is too small for all of its input, so the middle of the longest was left out";
            self.observer.on_event(question.worker, AgentEvent::Notice(notice.to_owned()));
        }
        Ok(())
    }
}
