//! Ranks tools for a request by the words that they share with it, or that mean the same. It takes no model.

mod terms;

use std::collections::HashMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use self::terms::{Term, stems, terms_of_request};
use crate::{Offered, Offers};

/// How much a word counts in each part of a tool.
const IN_NAME: f64 = 1.0;
const IN_FIRST_SENTENCE: f64 = 0.75;
const IN_ORGAN: f64 = 0.7;
const IN_DESCRIPTION: f64 = 0.5;
const IN_ARGUMENT_NAME: f64 = 0.5;
const IN_ARGUMENT: f64 = 0.3;
/// A tool fits better the more of its own name the request accounts for.
const WHOLE_NAME: f64 = 0.5;
const LEAST_SCORE: f64 = 0.9;
const LONGEST_SUMMARY: usize = 200;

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
    name: Vec<String>,
    /// Each stem, with the weight and the name of the best part that has it.
    stems: HashMap<String, (f64, &'static str)>,
}

/// Best first. Empty if no tool fits.
pub fn rank(offers: &[Arc<Offers>], request: &str, organ: Option<&str>, limit: usize) -> Vec<Route> {
    let entries: Vec<Entry<'_>> =
        offers.iter().flat_map(|offers| offers.listed_tools().map(|tool| Entry::of(&offers.organ, tool))).collect();
    let terms = terms_of_request(request);
    // A word that few tools answer to says more. One that only a single tool does counts as 1.
    let rarity = |term: &Term| {
        let (having, all) = (
            entries.iter().map(|entry| entry.best_match(term).map_or(0.0, |found| found.0)).sum::<f64>(),
            entries.len() as f64 + 10.0,
        );
        (1.0 + all / having.max(1.0)).ln() / (1.0 + all).ln()
    };
    let terms: Vec<(&Term, f64)> = terms.iter().map(|term| (term, rarity(term))).collect();
    let wanted = entries.iter().filter(|entry| organ.is_none_or(|organ| organ == entry.organ));
    let mut routes: Vec<Route> = wanted.filter_map(|entry| entry.route(&terms)).collect();
    routes.sort_by(|a, b| b.score.total_cmp(&a.score));
    routes.truncate(if routes.first().is_some_and(|best| best.score >= LEAST_SCORE || organ.is_some()) {
        limit
    } else {
        0
    });
    routes
}

impl<'a> Entry<'a> {
    fn of(organ: &'a str, tool: &'a Offered) -> Self {
        let description = tool.listed.description.as_deref().unwrap_or_default();
        let arguments = || tool.listed.input_schema.get("properties").and_then(Value::as_object).into_iter().flatten();
        let explained = arguments().map(|(_, schema)| {
            format!("{} {} ", schema.get("description").unwrap_or_default(), schema.get("enum").unwrap_or_default())
        });
        let name = stems(&tool.current.name);
        let parts = [
            (stems(&explained.collect::<String>()), IN_ARGUMENT, "arguments"),
            (arguments().flat_map(|(name, _)| stems(name)).collect(), IN_ARGUMENT_NAME, "arguments"),
            (stems(description), IN_DESCRIPTION, "description"),
            (stems(organ), IN_ORGAN, "server's name"),
            (stems(first_sentence(description)), IN_FIRST_SENTENCE, "description"),
            (name.clone(), IN_NAME, "name"),
        ];
        let stems = parts
            .into_iter()
            .flat_map(|(stems, weight, part)| stems.into_iter().map(move |stem| (stem, (weight, part))));
        Self { organ, tool, name, stems: stems.collect() }
    }

    /// The weight, the stem that matched, and the part that has it.
    fn best_match<'t>(&self, term: &'t Term) -> Option<(f64, &'t str, &'static str)> {
        let found = term.meanings.iter().filter_map(|(stem, closeness)| {
            self.stems.get(stem).map(|(weight, part)| (weight * closeness, stem.as_str(), *part))
        });
        found.max_by(|a, b| a.0.total_cmp(&b.0))
    }

    fn route(&self, terms: &[(&Term, f64)]) -> Option<Route> {
        let mut matches: Vec<_> = terms
            .iter()
            .filter_map(|(term, rarity)| {
                self.best_match(term).map(|(weight, stem, part)| (weight * rarity, stem, part, *term))
            })
            .collect();
        matches.sort_by(|a, b| b.0.total_cmp(&a.0));
        // Several words for the same thing are little more evidence than one.
        let is_repeated = |place: usize, stem: &str| matches.iter().take(place).any(|earlier| earlier.1 == stem);
        let sum: f64 = matches
            .iter()
            .enumerate()
            .map(|(place, found)| if is_repeated(place, found.1) { found.0 / 3.0 } else { found.0 })
            .sum();
        let closeness = |stem: &String| {
            terms
                .iter()
                .flat_map(|(term, _)| &term.meanings)
                .filter(|(meant, _)| meant == stem)
                .map(|(_, closeness)| *closeness)
                .fold(0.0, f64::max)
        };
        let named = self.name.iter().map(closeness).sum::<f64>() / self.name.len().max(1) as f64;
        let reasons = matches.iter().take(4).map(|(_, stem, part, term)| match term.meanings.first() {
            Some((own, _)) if own == stem && !term.is_shape => format!("\"{}\" is in its {part}", term.word),
            _ => format!("\"{}\" suggests \"{stem}\", in its {part}", term.word),
        });
        let description = first_sentence(self.tool.listed.description.as_deref().unwrap_or_default());
        (!matches.is_empty()).then(|| Route {
            tool: self.tool.listed.name.to_string(),
            organ: self.organ.to_owned(),
            organ_tool: self.tool.current.name.to_string(),
            score: ((sum + WHOLE_NAME * named) * 100.0).round() / 100.0,
            reason: reasons.collect::<Vec<_>>().join("; "),
            description: description.chars().take(LONGEST_SUMMARY).collect(),
        })
    }
}

fn first_sentence(text: &str) -> &str {
    text.trim().split(". ").next().and_then(|start| start.lines().next()).unwrap_or_default()
}
