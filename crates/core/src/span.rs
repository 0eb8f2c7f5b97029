//! Names a whole session, or one turn of it, where a run's id could stand.

use std::fmt;

/// All the runs of a session, or those that followed one of the user's prompts.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    pub session: String,
    /// The first prompt begins turn 1, and turn 0 is whatever came before it.
    pub turn: Option<usize>,
}

impl Span {
    /// Names a whole session.
    pub fn whole(session: &str) -> Self {
        Self { session: session.to_owned(), turn: None }
    }

    /// Reads `session:ID` or `turn:NUMBER:ID`. Any other text is a run's id.
    pub fn parse(id: &str) -> Option<Self> {
        if let Some(session) = id.strip_prefix("session:") {
            return Some(Self::whole(session));
        }
        let (number, session) = id.strip_prefix("turn:")?.split_once(':')?;
        Some(Self { session: session.to_owned(), turn: Some(number.parse().ok()?) })
    }

    /// Returns the flags by which `undo` and `diff` are given this span.
    pub fn flags(&self) -> String {
        let turn = self.turn.map(|number| format!(" --turn {number}")).unwrap_or_default();
        format!("--session {}{turn}", crate::shell_quote(self.session.as_bytes()))
    }

    /// Names the span for a person.
    pub fn in_words(&self) -> String {
        match self.turn {
            Some(number) => format!("turn {number} of session {}", self.session),
            None => format!("session {}", self.session),
        }
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.turn {
            Some(number) => write!(f, "turn:{number}:{}", self.session),
            None => write!(f, "session:{}", self.session),
        }
    }
}
