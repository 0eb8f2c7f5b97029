//! A policy: the default rules, with the user's files and then the project's laid over them.

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};

use aforge_core::{Digest, EffectKind, Finding};

use crate::cedar::{CedarRequest, DEFAULT_RULES, MAX_POLICY_TOKENS, Rules};
use crate::defaults::DefaultResponses;
use crate::{AgentRule, PolicyError, Settings};

/// One policy file: `aforge.toml`, or a Cedar file.
#[derive(Debug, Clone)]
pub struct Source {
    pub path: PathBuf,
    pub text: String,
    /// Where its relative paths start.
    pub base: PathBuf,
    /// A file that is not trusted can only tighten.
    pub trusted: bool,
}

pub struct Policy {
    pub settings: Settings,
    /// What the project's files would loosen if they were trusted.
    pub ignored: Vec<String>,
    digest: Digest,
    /// Each Cedar file, and whether it is trusted.
    pub(crate) added: Vec<(Rules, bool)>,
    defaults: RefCell<HashMap<EffectKind, DefaultResponses>>,
}

impl Policy {
    pub fn new(sources: &[Source], home: &Path) -> Result<Self, PolicyError> {
        let (mut settings, mut added, mut ignored) = (Settings::default(), Vec::new(), Vec::new());
        let mut contents = DEFAULT_RULES.to_owned();
        let mut room = MAX_POLICY_TOKENS;
        for source in sources {
            contents += &format!("\0{}\0{}", source.trusted, source.text);
            if source.path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("cedar")) {
                let rules = Rules::validated(source, &mut room)?;
                if rules.has_permits() && !source.trusted {
                    ignored.push(format!("the permits in {}", source.path.file_name().unwrap_or_default().display()));
                }
                added.push((rules, source.trusted));
            } else {
                ignored.extend(settings.apply(source, home)?.into_iter().map(str::to_owned));
            }
        }
        let digest = Digest::of_bytes(contents.as_bytes());
        Ok(Self { settings, ignored, digest, added, defaults: RefCell::default() })
    }

    /// Returns the digest that a grant binds: that of the policy files, together with the actor's own rules.
    pub fn digest_with(&self, agent_rules: &[AgentRule]) -> Digest {
        if agent_rules.is_empty() {
            return self.digest.clone();
        }
        Digest::of_bytes(format!("{}{agent_rules:?}", self.digest).as_bytes())
    }

    /// The default rules say nothing about routine effects.
    pub(crate) fn default_findings(&self, question: &CedarRequest<'_>) -> Vec<Finding> {
        if question.effect.kind.is_routine() {
            return Vec::new();
        }
        let kind = question.effect.kind;
        self.defaults.borrow_mut().entry(kind).or_insert_with(|| DefaultResponses::about(kind)).to(question)
    }
}
