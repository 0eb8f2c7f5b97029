//! Mistakes in policy files, each with its line and a way to mend it.

use std::path::PathBuf;

use crate::Source;

#[derive(Debug, Clone, thiserror::Error)]
#[error("{}:{line}: {problem}", path.display())]
pub struct PolicyError {
    path: PathBuf,
    line: usize,
    pub problem: String,
}

impl PolicyError {
    pub(crate) fn at(source: &Source, offset: usize, problem: impl Into<String>) -> Self {
        let line = 1 + source.text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        Self { path: source.path.clone(), line, problem: problem.into() }
    }

    pub fn in_toml(source: &Source, error: &toml::de::Error) -> Self {
        let message = error
            .message()
            .trim()
            .replace("unknown field", "unknown setting")
            .replace("unknown variant", "unknown value");
        let problem = match closest_choice(&message) {
            Some(choice) => {
                format!("{}; did you mean `{choice}`?", message.split(", expected").next().unwrap_or_default())
            }
            None => message
                .replace("a sequence", "a list, such as [\"a\", \"b\"]")
                .replace("expected u32", "expected a whole number")
                .replace("expected f64", "expected a number")
                .replace("a nonzero u32", "a whole number above zero"),
        };
        Self::at(source, error.span().map_or(0, |span| span.start), problem)
    }
}

/// Serde quotes the unknown name first, and then each name that it knows.
fn closest_choice(message: &str) -> Option<&str> {
    let mut quoted = message.strip_prefix("unknown ")?.split('`').skip(1).step_by(2);
    let given = quoted.next()?.to_lowercase();
    let scored = quoted.map(|choice| (strsim::jaro_winkler(&given, choice), choice));
    scored.filter(|(score, _)| *score > 0.75).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
}
