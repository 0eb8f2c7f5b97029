//! A plan as it is written, and what makes one sound.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use aforge_core::{Asks, Digest, Order, Profile, start_of};
use jiff::SignedDuration;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::Display;

use crate::PlanError;
use crate::order::cycle_in;

const FORMAT_VERSION: u32 = 1;
const MAX_STEPS: usize = 1000;
const MAX_RETRIES: u32 = 20;
const MAX_AT_ONCE: usize = 32;
const DEFAULT_AT_ONCE: usize = 4;
const MAX_NAME_LEN: usize = 64;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Manifest {
    pub version: Option<u32>,
    pub name: Option<String>,
    pub parallel: Option<usize>,
    /// No two plans with the same lock are under way at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock: Option<String>,
    #[serde(rename = "step", alias = "steps")]
    pub steps: Vec<Step>,
}

/// It is sound: every way to make one ends in [`Plan::checked`].
#[derive(Debug, Clone)]
pub struct Plan {
    pub(crate) manifest: Manifest,
    /// Of each step, by the variable that holds its output.
    places: HashMap<String, usize>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Step {
    pub name: String,
    #[serde(alias = "command")]
    pub run: Option<String>,
    pub tool: Option<String>,
    pub arguments: Option<Map<String, Value>>,
    pub agent: Option<String>,
    pub profile: Option<Profile>,
    pub findings: Option<OnSevere>,
    pub prints: Option<Report>,
    pub needs: Vec<String>,
    pub retry: u32,
    pub timeout: Option<Length>,
    pub verify: Option<String>,
    pub rollback: Option<String>,
    pub optional: bool,
    pub irreversible: bool,
    pub lease: bool,
    /// The label of the workers that run its commands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<String>,
    pub allow_read: Vec<String>,
    pub allow_write: Vec<String>,
    pub allow_host: Vec<String>,
    pub allow_env: Vec<String>,
    #[serde(skip)]
    pub place: usize,
    /// The places of the steps that it needs, or whose output it names.
    #[serde(skip)]
    pub after: Vec<usize>,
    #[serde(skip)]
    pub is_output_named: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum OnSevere {
    Continue,
    Wait,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Report {
    Sarif,
    Digests,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "a number of seconds, or a length of time such as \"5m\"")]
pub(crate) enum Length {
    Seconds(f64),
    Words(String),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Part {
    Run,
    Verify,
    Rollback,
}

impl Plan {
    pub const MAX_MIB: u64 = 1;

    pub fn parse(text: &str) -> Result<Self, PlanError> {
        if text.len() as u64 > Self::MAX_MIB << 20 {
            return Err(invalid("it is over the limit of 1 MiB; move long commands into scripts".to_owned()));
        }
        Self::checked(read(text).map_err(invalid)?)
    }

    /// Whether text is meant as a plan, sound or not.
    pub fn is_in(text: &str) -> bool {
        let fields = text.contains("step").then(|| read::<Value>(text).ok()).flatten().unwrap_or_default();
        ["step", "steps"].iter().any(|name| fields.get(name).is_some_and(Value::is_array))
    }

    pub fn of_command(command: &str) -> Result<Self, PlanError> {
        let (name, steps) = (Some(start_of(command.trim(), 60)), vec![Step::new("command", command)]);
        Self::checked(Manifest { name, steps, ..Manifest::default() })
    }

    /// Returns the digest of all that the plan says.
    pub fn digest(&self) -> Result<Digest, PlanError> {
        Ok(Digest::of_json(&self.manifest)?)
    }

    #[must_use]
    pub fn or_named(mut self, name: &str) -> Self {
        self.manifest.name.get_or_insert_with(|| name.to_owned());
        self
    }

    pub(crate) fn checked(mut manifest: Manifest) -> Result<Self, PlanError> {
        manifest.flaw().map_or(Ok(()), |flaw| Err(invalid(flaw)))?;
        let mut places = HashMap::new();
        for (place, step) in manifest.steps.iter_mut().enumerate() {
            step.flaw().map_or(Ok(()), |flaw| Err(invalid(format!("step {} {flaw}", step.title(place)))))?;
            if places.insert(variable_of(&step.name), place).is_some() {
                return Err(invalid(format!("two steps are named {}, apart from case and punctuation", step.name)));
            }
            step.place = place;
        }
        let mut is_named = vec![false; places.len()];
        for step in &mut manifest.steps {
            for place in step.link(&places).map_err(|flaw| invalid(format!("step {} {flaw}", step.name)))? {
                is_named.get_mut(place).into_iter().for_each(|is_named| *is_named = true);
            }
        }
        manifest.steps.iter_mut().zip(is_named).for_each(|(step, is_named)| step.is_output_named = is_named);
        match cycle_in(&manifest.steps) {
            Some(cycle) => Err(invalid(format!("its steps wait for each other: {}", cycle.join(" needs ")))),
            None => Ok(Self { manifest, places }),
        }
    }

    pub fn name(&self) -> String {
        start_of(self.manifest.name.as_deref().unwrap_or("plan"), MAX_NAME_LEN)
    }

    pub(crate) fn steps(&self) -> &[Step] {
        &self.manifest.steps
    }

    pub(crate) fn at_once(&self) -> usize {
        self.manifest.parallel.unwrap_or(DEFAULT_AT_ONCE).min(self.steps().len())
    }

    pub(crate) fn place_of(&self, name: &str) -> Option<usize> {
        self.places.get(&variable_of(name)).copied()
    }

    /// Each variable in `text` that holds a step's output, with that step's place.
    pub(crate) fn outputs_in<'a>(&'a self, text: &'a str) -> impl Iterator<Item = (&'a str, usize)> {
        variables_in(text).filter_map(|name| Some((name, *self.places.get(name)?)))
    }
}

fn invalid(flaw: String) -> PlanError {
    PlanError::Invalid(format!("the plan cannot be used: {flaw}"))
}

fn read<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
    if text.trim_start().starts_with('{') {
        return serde_json::from_str(&text).map_err(|error| error.to_string());
    } else if text.trim_start().strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{')) {
        return Err("it is a list; write {\"step\": [...]} around it".to_owned());
    }
    toml::from_str(&text).map_err(|error| {
        let before = text.get(..error.span().map_or(0, |span| span.start)).unwrap_or_default();
        let hint =
            if error.message().contains("map, expected a sequence") { "; each step begins with [[step]]" } else { "" };
        format!("line {}: {}{hint}", before.matches('\n').count() + 1, error.message())
    })
}

fn variable_of(name: &str) -> String {
    format!("OUT_{}", name.trim().to_ascii_uppercase().replace(['-', '.', ' '], "_"))
}

fn variables_in(text: &str) -> impl Iterator<Item = &str> {
    let starts = text.split('$').skip(1).map(|rest| rest.trim_start_matches(['{', '#']));
    let names = starts.filter_map(|rest| rest.split(|c: char| !c.is_ascii_alphanumeric() && c != '_').next());
    names.filter(|name| name.starts_with("OUT_"))
}

impl Manifest {
    fn flaw(&self) -> Option<String> {
        match self.steps.len() {
            _ if self.version.is_some_and(|version| version != FORMAT_VERSION) => {
                Some(format!("this aforge reads only version {FORMAT_VERSION}; upgrade aforge"))
            }
            _ if self.parallel.is_some_and(|max| !(1..=MAX_AT_ONCE).contains(&max)) => {
                Some(format!("`parallel` is from 1 to {MAX_AT_ONCE}"))
            }
            0 => Some("it has no steps; add a [[step]] with a `name` and a `run`".to_owned()),
            count => (count > MAX_STEPS).then(|| format!("it has {count} steps, over the limit of {MAX_STEPS}")),
        }
    }
}

impl Step {
    pub(crate) fn new(name: &str, run: &str) -> Self {
        Self { name: name.to_owned(), run: Some(run.to_owned()), ..Self::default() }
    }

    fn title(&self, place: usize) -> String {
        if self.name.trim().is_empty() { (place + 1).to_string() } else { start_of(&self.name, MAX_NAME_LEN) }
    }

    fn flaw(&self) -> Option<&'static str> {
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_. ".contains(c);
        let kinds = [self.run.is_some(), self.tool.is_some(), self.agent.is_some(), self.findings.is_some()];
        let texts = [&self.run, &self.tool, &self.agent, &self.verify, &self.rollback];
        let flaws = [
            (self.name.trim().is_empty(), "has no `name`"),
            (
                self.name.len() > MAX_NAME_LEN || !self.name.chars().all(is_plain),
                "needs a name of up to 64 ASCII letters, digits, spaces and -_.",
            ),
            (
                kinds.iter().filter(|is_so| **is_so).count() != 1,
                "needs just one of `run`, `tool`, `agent` and `findings`",
            ),
            (texts.into_iter().flatten().any(|text| text.trim().is_empty()), "has an empty command; leave it out"),
            (self.arguments.is_some() && self.tool.is_none(), "has `arguments`, which go only with `tool`"),
            (self.profile.is_some() && self.agent.is_none(), "has a `profile`, which goes only with `agent`"),
            (
                (self.prints.is_some() || self.lease) && self.run.is_none(),
                "has `prints` or `lease`, which go only with `run`",
            ),
            (
                self.on.is_some() && (self.run.is_none() || self.prints.is_some() || self.lease),
                "has `on`, which goes only with `run`, and not with `prints` or `lease`",
            ),
            (self.on.is_some() && self.label().is_none(), "needs an `on` of up to 64 letters, digits, - and _"),
            (self.retry > MAX_RETRIES, "has a `retry` over the limit of 20"),
            (
                self.timeout.is_some() && self.time_limit().is_none(),
                "needs a `timeout` in seconds above zero, or such as \"5m\"",
            ),
        ];
        flaws.into_iter().find_map(|(is_so, flaw)| is_so.then_some(flaw))
    }

    /// Fills in `after`, and returns the places of the steps whose output it names.
    fn link(&mut self, places: &HashMap<String, usize>) -> Result<Vec<usize>, String> {
        let (mut after, mut named) = (Vec::new(), Vec::new());
        for need in &self.needs {
            let unknown = || format!("needs {:?}, and no step has that name", start_of(need, MAX_NAME_LEN));
            after.push(*places.get(&variable_of(need)).ok_or_else(unknown)?);
        }
        for (part, text) in self.parts() {
            let assigned: HashSet<&str> = text
                .split(|c: char| !c.is_ascii_alphanumeric() && !"_=".contains(c))
                .filter_map(|word| Some(word.split_once('=')?.0))
                .collect();
            for name in variables_in(&text) {
                match places.get(name) {
                    Some(&place) => {
                        named.push(place);
                        after.extend((place != self.place || part == Part::Run).then_some(place));
                    }
                    None if assigned.contains(name) || std::env::var_os(name).is_some() => {}
                    None => return Err(format!("uses ${name:.80}, which is the output of no step")),
                }
            }
        }
        after.sort_unstable();
        after.dedup();
        self.after = after;
        Ok(named)
    }

    pub(crate) fn text(&self, part: Part) -> Option<String> {
        match (part, &self.tool) {
            (Part::Run, Some(tool)) => Some(format!("{tool} {}", self.tool_arguments())),
            (Part::Run, None) => self.run.clone().or(self.agent.clone()),
            (Part::Verify, _) => self.verify.clone(),
            (Part::Rollback, _) => self.rollback.clone(),
        }
    }

    pub(crate) fn parts(&self) -> impl Iterator<Item = (Part, String)> {
        [Part::Run, Part::Verify, Part::Rollback].into_iter().filter_map(|part| Some((part, self.text(part)?)))
    }

    pub(crate) fn tool_arguments(&self) -> Value {
        self.arguments.clone().unwrap_or_default().into()
    }

    pub(crate) fn time_limit(&self) -> Option<Duration> {
        let limit = match self.timeout.as_ref()? {
            Length::Seconds(seconds) => Duration::try_from_secs_f64(*seconds).ok(),
            Length::Words(words) => words.trim().parse::<SignedDuration>().ok()?.try_into().ok(),
        };
        limit.filter(|limit| !limit.is_zero())
    }

    pub(crate) fn label(&self) -> Option<String> {
        Order::label(self.on.as_ref()?).ok()
    }

    pub(crate) fn asks(&self) -> Asks {
        let (read, write) = (self.allow_read.clone(), self.allow_write.clone());
        Asks { read, write, hosts: self.allow_host.clone(), variables: self.allow_env.clone() }
    }
}

#[cfg(test)]
mod tests;
