//! A session's health, measured by how its last actions went.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use crate::Digest;

/// The number of actions over which vitality is measured.
const WINDOW: usize = 20;
/// A session below this is thrashing. Failures alone never bring it there, since tests fail all day.
const MIN_VITALITY: f64 = 0.3;

/// How one action went.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Succeeded,
    Failed,
    /// It failed just as the action before it did.
    Repeated,
    Denied,
    /// It took earlier work back.
    Undid,
}

/// The last actions of a session. It is empty while all of them have gone well.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vitality {
    recent: VecDeque<Fate>,
    /// This is the digest of the last action, if that failed.
    last_failure: Option<Digest>,
}

impl Vitality {
    /// Takes in one more action, whose words are `command`.
    pub fn note(&mut self, mut fate: Fate, command: &str) {
        let failure = (fate == Fate::Failed).then(|| Digest::of_bytes(command.as_bytes()));
        if failure.is_some() && failure == self.last_failure {
            fate = Fate::Repeated;
        }
        self.last_failure = failure;
        self.recent.push_back(fate);
        if self.recent.len() > WINDOW {
            self.recent.pop_front();
        }
        if self.count(Fate::Succeeded) == self.recent.len() {
            self.recent.clear();
        }
    }

    /// Returns a number from 0 to 1. A failure costs half of what a repeat, a denial or an undo does.
    pub fn score(&self) -> f64 {
        let halves = self.count(Fate::Failed)
            + 2 * (self.count(Fate::Repeated) + self.count(Fate::Denied) + self.count(Fate::Undid));
        (2 * WINDOW).saturating_sub(halves) as f64 / (2 * WINDOW) as f64
    }

    /// Says in words how the session is thrashing, if it is.
    pub fn thrashing(&self) -> Option<String> {
        let [failed, repeated, denied, undid] =
            [Fate::Failed, Fate::Repeated, Fate::Denied, Fate::Undid].map(|fate| self.count(fate));
        (self.score() < MIN_VITALITY).then(|| {
            format!(
                "this session is thrashing: of its last {} actions, {failed} failed, {repeated} repeated a failure, {denied} were denied and {undid} were undos",
                self.recent.len()
            )
        })
    }

    fn count(&self, fate: Fate) -> usize {
        self.recent.iter().filter(|noted| **noted == fate).count()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_repeats_denials_and_undos_make_a_session_thrash() {
        let after = |actions: &[(Fate, &str)]| {
            let mut vitality = Vitality::default();
            actions.iter().cycle().take(40).for_each(|(fate, command)| vitality.note(*fate, command));
            (vitality.score(), vitality.thrashing().is_some())
        };
        assert_eq!(after(&[(Fate::Succeeded, "ls")]), (1.0, false));
        assert_eq!(after(&[(Fate::Failed, "make a"), (Fate::Failed, "make b")]), (0.5, false));
        assert_eq!(after(&[(Fate::Succeeded, "edit"), (Fate::Failed, "make")]), (0.75, false));
        assert_eq!(after(&[(Fate::Failed, "make")]), (0.0, true));
        assert_eq!(after(&[(Fate::Failed, "make"), (Fate::Undid, "undo")]), (0.25, true));
    }
}
