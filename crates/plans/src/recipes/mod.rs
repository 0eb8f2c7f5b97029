//! The plans that aforge writes itself. They are judged and run like any other.

mod audit;
mod build;
mod deploy;

use aforge_core::shell_quote;

pub use self::audit::audit_plan;
pub use self::build::{Kind, build_plan};
pub use self::deploy::deploy_plan;
use crate::manifest::{Manifest, Step};
use crate::{Plan, PlanError};

/// Steps that follow one another.
#[derive(Default)]
struct Chain(Vec<Step>);

impl Chain {
    fn then(&mut self, step: Step) {
        self.at_once([step]);
    }

    fn at_once(&mut self, steps: impl IntoIterator<Item = Step>) {
        let is_needed = |step: &Step| self.0.iter().any(|later| later.needs.contains(&step.name));
        let needs: Vec<String> = self.0.iter().filter(|step| !is_needed(step)).map(|step| step.name.clone()).collect();
        self.0.extend(steps.into_iter().map(|step| Step { needs: needs.clone(), ..step }));
    }

    fn named(self, name: &str) -> Result<Plan, PlanError> {
        Plan::checked(Manifest { name: Some(name.to_owned()), steps: self.0, ..Manifest::default() })
    }
}

fn quoted(word: &str) -> String {
    shell_quote(word.as_bytes())
}
