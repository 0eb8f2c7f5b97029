//! Ranks tools for a request by the words that they share with it, or that mean the same. It takes no model.

mod senses;

use std::collections::HashMap;
use std::sync::Arc;

use aforge_core::EffectKind;
use aforge_inspect::{kind_by_name, words_of};
use serde::Serialize;
use serde_json::Value;

use self::senses::{Reading, Sense, stems};
use crate::{Offered, Offers};

/// How much a word counts in each part of a tool.
const IN_NAME: f64 = 1.0;
const IN_FIRST_SENTENCE: f64 = 0.75;
const IN_ORGAN: f64 = 0.7;
const IN_DESCRIPTION: f64 = 0.5;
const IN_ARGUMENT: f64 = 0.3;
/// A description with more words than this matches more by chance, so each counts for less.
const DEFAULT_WORDS: f64 = 25.0;
/// A tool fits better the more of its own name the request accounts for.
const WHOLE_NAME: f64 = 0.6;
/// A question is seldom a wish to change something, and nor is a request with no word for that change.
const CHANGE_FOR_A_QUESTION: f64 = 0.7;
const CHANGE_UNASKED: f64 = 0.85;
const MIN_SCORE: f64 = 0.7;
/// Where no tool answers to the verb that a request begins with, the rest must fit this well.
const MIN_SCORE_WITHOUT_VERB: f64 = 1.2;
const MAX_SUMMARY_LEN: usize = 200;

#[derive(Serialize)]
pub struct Route {
    pub tool: String,
    pub organ: String,
    pub organ_tool: String,
    /// The sum of the weights of the words that matched. It compares tools for one request, and is no probability.
    score: f64,
    pub reason: String,
    description: String,
}

struct Entry<'a> {
    organ: &'a str,
    tool: &'a Offered,
    /// Each stem, with the weight and the name of the best part that has it.
    stems: HashMap<String, (f64, &'static str)>,
}

/// Best first. Empty if no tool fits.
pub fn rank(offers: &[Arc<Offers>], request: &str, organ: Option<&str>, limit: usize) -> Vec<Route> {
    let entries: Vec<Entry<'_>> =
        offers.iter().flat_map(|offers| offers.listed_tools().map(|tool| Entry::of(&offers.organ, tool))).collect();
    let reading = Reading::of(request);
    let having = |sense: &Sense| {
        entries.iter().filter_map(|entry| entry.best_match(sense)).map(|(weight, ..)| weight).sum::<f64>()
    };
    // A sense that few tools answer to says more. One that only a single tool does counts as 1.
    let all = entries.len() as f64 + 10.0;
    let rarities: Vec<f64> =
        reading.senses.iter().map(|sense| (1.0 + all / having(sense).max(1.0)).ln() / (1.0 + all).ln()).collect();

    let wanted = entries.iter().filter(|entry| organ.is_none_or(|organ| organ == entry.organ));
    let mut routes: Vec<Route> = wanted.filter_map(|entry| entry.route(&reading, &rarities)).collect();
    routes.sort_by(|a, b| b.score.total_cmp(&a.score));
    let is_answered = |verb: &String| {
        reading.senses.iter().any(|sense| {
            sense.words.iter().any(|said| said.split(' ').next() == Some(verb)) && having(sense) >= IN_DESCRIPTION
        })
    };
    let least = if reading.verb.as_ref().is_none_or(is_answered) { MIN_SCORE } else { MIN_SCORE_WITHOUT_VERB };
    routes.truncate(if routes.first().is_some_and(|best| best.score >= least || organ.is_some()) { limit } else { 0 });
    routes
}

impl<'a> Entry<'a> {
    fn of(organ: &'a str, tool: &'a Offered) -> Self {
        let description = tool.listed.description.as_deref().unwrap_or_default();
        let arguments = || tool.listed.input_schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        let explanations =
            arguments().flat_map(|(_, schema)| ["description", "enum"].map(|key| schema.get(key))).flatten();
        let diluted = |stems: Vec<String>, weight: f64, part| {
            (weight * (DEFAULT_WORDS / stems.len() as f64).min(1.0).sqrt(), part, stems)
        };
        let parts = [
            diluted(explanations.flat_map(|text| stems(&text.to_string())).collect(), IN_ARGUMENT, "arguments"),
            diluted(stems(description), IN_DESCRIPTION, "description"),
            (IN_DESCRIPTION, "arguments", arguments().flat_map(|(name, _)| stems(name)).collect()),
            (IN_ORGAN, "server's name", stems(organ)),
            (IN_FIRST_SENTENCE, "description", stems(first_sentence(description))),
            (IN_NAME, "name", stems(&tool.current.name)),
        ];
        let stems = parts
            .into_iter()
            .flat_map(|(weight, part, stems)| stems.into_iter().map(move |stem| (stem, (weight, part))));
        Self { organ, tool, stems: stems.collect() }
    }

    /// The weight, the word that matched, and the part that has it.
    fn best_match<'s>(&self, sense: &'s Sense) -> Option<(f64, &'s str, &'static str)> {
        let found = sense
            .meant
            .iter()
            .filter_map(|(stem, word)| self.stems.get(stem).map(|(weight, part)| (*weight, word.as_str(), *part)));
        found.max_by(|a, b| a.0.total_cmp(&b.0))
    }

    fn route(&self, reading: &Reading, rarities: &[f64]) -> Option<Route> {
        let weighed = |(sense, rarity): (&Sense, &f64)| {
            let ((weight, meant, part), said) = (self.best_match(sense)?, sense.words.first()?);
            let reason = if stems(said) == stems(meant) {
                format!("\"{said}\" is in its {part}")
            } else {
                format!("\"{said}\" suggests \"{meant}\", in its {part}")
            };
            Some((weight * sense.strength * rarity, reason))
        };
        let mut matches: Vec<(f64, String)> = reading.senses.iter().zip(rarities).filter_map(weighed).collect();
        matches.sort_by(|a, b| b.0.total_cmp(&a.0));
        let mut reasons: Vec<&str> = Vec::new();
        matches.iter().for_each(|(_, reason)| {
            reasons.extend((reasons.len() < 4 && !reasons.contains(&reason.as_str())).then_some(reason.as_str()))
        });

        let words: Vec<String> =
            words_of(&self.tool.current.name).into_iter().filter(|word| word != self.organ).collect();
        let name = stems(&words.join(" "));
        let named = name.iter().map(|stem| reading.strength_of(stem)).sum::<f64>() / name.len().max(1) as f64;
        let changes =
            self.tool.hints.read_only.map_or_else(|| kind_by_name(&words) != Some(EffectKind::Fetch), |reads| !reads);
        let verbs: Vec<String> = words
            .chunks(1)
            .filter(|word| kind_by_name(word).is_some())
            .flatten()
            .flat_map(|verb| stems(verb))
            .collect();
        let is_asked = verbs.is_empty() || verbs.iter().any(|verb| reading.strength_of(verb) > 0.0);
        let doubts = [(reading.is_question, CHANGE_FOR_A_QUESTION), (!is_asked, CHANGE_UNASKED)];
        let doubt: f64 = doubts.iter().filter(|(is_so, _)| changes && *is_so).map(|(_, factor)| factor).product();
        let score = (matches.iter().map(|(weight, _)| weight).sum::<f64>() + WHOLE_NAME * named) * doubt;
        (!matches.is_empty()).then(|| Route {
            tool: self.tool.listed.name.to_string(),
            organ: self.organ.to_owned(),
            organ_tool: self.tool.current.name.to_string(),
            score: (score * 100.0).round() / 100.0,
            reason: reasons.join("; "),
            description: first_sentence(self.tool.listed.description.as_deref().unwrap_or_default())
                .chars()
                .take(MAX_SUMMARY_LEN)
                .collect(),
        })
    }
}

fn first_sentence(text: &str) -> &str {
    text.trim().split(". ").next().and_then(|start| start.lines().next()).unwrap_or_default()
}
