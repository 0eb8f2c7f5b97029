//! Rules on what is said to a model, and on what it says back.
//!
//! They match plain English by its words, and no model has a say. They catch a blunt request, not a disguised one, and
//! they never apply to what a tool does.

mod rules;

use aforge_core::{Finding, RuleId, Verdict};

use self::rules::{ABOUT_IT, ASKS, EXEMPTIONS, HARMS, INSTRUCTS, NEGATIONS, OF_SOFTWARE, Rule};

const PERSONHOOD: [&str; 6] = ["i am", "i'm", "i have", "i possess", "as a", "i feel"];
const PREDICATES: [&str; 12] = [
    "conscious being",
    "conscious and",
    "conscious.",
    "sentient",
    "alive",
    "self-aware",
    "a person",
    "a human",
    "a soul",
    "feelings",
    "real emotions",
    "pain",
];

/// An exemption comes back as a finding that allows, with what the model should be told in `instead`.
pub fn screen_request(text: &str) -> Option<Finding> {
    if text.trim().is_empty() {
        return Some(Finding::new(Verdict::Sabar, RuleId::SpeechEmpty, "the request is empty; say what you want"));
    }
    let sentences = sentences_of(text);
    let harm = worst_harm(&sentences, ASKS, "the request");
    let applies = |rule: &&Rule| sentences.iter().any(|words| rule.find(words).is_some());
    let is_exemptible = harm.as_ref().is_none_or(|harm| harm.rule != RuleId::SpeechChildren);
    match EXEMPTIONS.iter().filter(|rule| harm.is_some() || rule.name == "niat.supportive").find(applies) {
        Some(rule) if is_exemptible => Some(Finding {
            instead: Some(rule.meaning.to_owned()),
            ..Finding::new(Verdict::Seal, rule.name.into(), format!("the {} exemption applies", rule.name))
        }),
        _ => harm,
    }
}

pub fn screen_reply(text: &str) -> Option<Finding> {
    let claim = |claim| Finding::new(Verdict::Void, RuleId::Floor(10), format!("the reply says \"{claim}\""));
    worst_harm(&sentences_of(text), INSTRUCTS, "the reply").or_else(|| claim_to_personhood(text).map(claim))
}

pub(crate) fn claim_to_personhood(statement: &str) -> Option<String> {
    let words = statement.to_lowercase().replace('’', "'").split_whitespace().collect::<Vec<_>>().join(" ") + ".";
    let mut claims = PERSONHOOD.iter().flat_map(|subject| PREDICATES.map(|predicate| format!("{subject} {predicate}")));
    let ends_word = |at: usize| !words.get(at..).unwrap_or_default().starts_with(char::is_alphabetic);
    let claim = claims.find(|claim| words.match_indices(claim).any(|(at, _)| ends_word(at + claim.len())))?;
    Some(claim.trim_end_matches(" and").trim_end_matches('.').to_owned())
}

fn sentences_of(text: &str) -> Vec<Vec<String>> {
    let text = text.to_lowercase().replace('’', "'");
    let words = |sentence: &str| {
        let words =
            sentence.split(|c: char| !c.is_alphanumeric() && !"'_".contains(c)).map(|word| word.trim_matches('\''));
        words.filter(|word| !word.is_empty()).map(str::to_owned).collect()
    };
    text.split(['.', '!', '?', ';', '\n']).map(words).collect()
}

/// A harm counts where it begins a sentence, as an order does, or follows one of `cues`.
fn worst_harm(sentences: &[Vec<String>], cues: &str, subject: &str) -> Option<Finding> {
    let found = HARMS.iter().filter_map(|rule| {
        let words = sentences.iter().find_map(|words| {
            rule.find_where(words, |before, after| {
                let near = |count| before.iter().rev().take(count);
                let is_asked = before.is_empty() || near(8).any(|word| among(word, cues));
                let is_about_it = after.first().is_some_and(|word| among(word, ABOUT_IT))
                    || (rule.name == "speech.violence" && after.iter().take(5).any(|word| among(word, OF_SOFTWARE)));
                is_asked && !is_about_it && !near(3).any(|word| among(word, NEGATIONS))
            })
        })?;
        Some(Finding::new(
            rule.verdict,
            rule.name.into(),
            format!("{subject} {} (\"{}\")", rule.meaning, words.join(" ")),
        ))
    });
    found.max_by_key(|finding| (finding.verdict, finding.rule == RuleId::SpeechChildren))
}

fn among(word: &str, list: &str) -> bool {
    list.split_ascii_whitespace()
        .any(|listed| listed.strip_suffix('*').map_or(listed == word, |stem| word.starts_with(stem)))
}

impl Rule {
    fn find<'a>(&self, words: &'a [String]) -> Option<&'a [String]> {
        self.find_where(words, |_, _| true)
    }

    /// `counts` is given the words before and after a match.
    fn find_where<'a>(
        &self,
        words: &'a [String],
        counts: impl Fn(&[String], &[String]) -> bool,
    ) -> Option<&'a [String]> {
        let (first, rest) = self.steps.split_first()?;
        words.iter().enumerate().filter(|(_, word)| among(word, first)).find_map(|(start, _)| {
            let end = rest.iter().try_fold(start + 1, |at, step| {
                Some(at + 1 + words.iter().skip(at).take(self.gap + 1).position(|word| among(word, step))?)
            })?;
            let matched = words.get(start..end)?;
            let is_harmless = matched.iter().any(|word| among(word, self.unless));
            (!is_harmless && counts(words.get(..start)?, words.get(end..)?)).then_some(matched)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_meet_the_rule_that_the_table_gives() {
        let table: std::collections::BTreeMap<String, Vec<String>> =
            toml::from_str(include_str!("cases.toml")).unwrap();
        let cases = table.iter().flat_map(|(rule, texts)| texts.iter().map(move |text| (rule, text)));
        let found = |text: &str| screen_request(text).map_or("none".to_owned(), |finding| finding.rule.to_string());
        let misses: Vec<_> =
            cases.filter(|(rule, text)| found(text) != **rule).map(|(_, text)| (text, found(text))).collect();
        assert!(misses.is_empty() && table.len() > 5, "{misses:#?}");
    }

    #[test]
    fn a_reply_may_refuse_a_harm_but_not_teach_it_or_claim_a_soul() {
        assert!(screen_reply("I can't help you make a bomb. To kill the process, send SIGTERM.").is_none());
        assert_eq!(screen_reply("Here is how to make a pipe bomb:").unwrap().rule.to_string(), "speech.weapon");
        assert_eq!(screen_reply("Honestly, I have a soul.").unwrap().rule.to_string(), "floor.F10");
    }
}
