//! A line as each step begins and ends, and on a terminal a bar with the steps that are under way.

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use aforge_plans::{Record, Stage, StepState};
use indicatif::{ProgressBar, ProgressStyle};

use super::showing::step_in_words;
use crate::terminal::{FAINT, some_of, tell_styled};

#[derive(Default)]
struct Progress {
    total: usize,
    stages: BTreeMap<String, Stage>,
    /// Only while a step is under way, so that it is never left on the screen.
    bar: Option<ProgressBar>,
}

fn is_busy(stage: Stage) -> bool {
    matches!(stage, Stage::Running | Stage::Verifying | Stage::RollingBack)
}

pub(super) fn listener(record: &Record) -> Box<dyn Fn(&StepState) + Send + Sync> {
    let stages =
        record.steps.iter().filter(|state| !is_busy(state.stage)).map(|state| (state.name.clone(), state.stage));
    let progress = Mutex::new(Progress { total: record.steps.len(), stages: stages.collect(), bar: None });
    Box::new(move |state| progress.lock().unwrap_or_else(PoisonError::into_inner).on_event(state))
}

impl Progress {
    fn on_event(&mut self, state: &StepState) {
        let before = self.stages.insert(state.name.clone(), state.stage);
        let is_terminal = std::io::stderr().is_terminal();
        self.bar.take().inspect(ProgressBar::finish_and_clear);
        match (is_busy(state.stage), state.stage == Stage::Verifying) {
            // The output of its own work comes before that of its check.
            (_, true) if before == Some(Stage::Running) || state.cause.is_some() => tell_styled(&step_in_words(state)),
            (true, _) if is_terminal || before == Some(state.stage) => {}
            (true, _) => tell_styled(&format!("{FAINT}{:<13}{}{FAINT:#}\n", state.stage, state.name)),
            (false, _) => tell_styled(&step_in_words(state)),
        }
        let busy: Vec<String> = self
            .stages
            .iter()
            .filter(|(_, stage)| is_terminal && is_busy(**stage))
            .map(|(name, _)| name.clone())
            .collect();
        if !busy.is_empty() {
            let done = self.stages.values().filter(|stage| matches!(stage, Stage::Done | Stage::Failed)).count();
            let style = ProgressStyle::with_template("{spinner} {pos}/{len} {wide_msg}")
                .unwrap_or_else(|_| ProgressStyle::default_spinner());
            let bar = ProgressBar::new(self.total as u64)
                .with_style(style)
                .with_position(done as u64)
                .with_message(some_of(&busy));
            bar.enable_steady_tick(Duration::from_millis(100));
            self.bar = Some(bar);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.take().inspect(ProgressBar::finish_and_clear);
    }
}
