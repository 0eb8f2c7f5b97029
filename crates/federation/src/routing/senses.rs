//! From a request to its senses: for each, the words by which a tool might say the same.

use std::collections::HashMap;
use std::sync::LazyLock;

use aforge_inspect::words_of;
use rust_stemmers::{Algorithm, Stemmer};

const LITTLE_WORDS: &str = "a an the of to in on at for from by with and or as is are was were be been it its this that these those
    i me my we us our you your he she they them their do does did can could would should will please just so if then than
    has have had there here about into s t d ll ve m re null any some tool use used using oops ok okay hey hi let off up out
    what which who when where why how not no only all each";
const QUESTION_WORDS: &str = "what which who whose when where why how is are was were do does did has have any";
const SQL_VERBS: &str = "SELECT INSERT UPDATE DELETE CREATE ALTER DROP";
const TIME_REGIONS: &str = "Africa America Asia Australia Europe Pacific";
const BRANCH_KINDS: &str = "feature feat fix hotfix bugfix chore release spike origin";
const DEFAULT_FOLDERS: &str =
    "src lib app test tests docs doc build dist bin data assets config scripts tmp logs public packages";
const MAX_WORDS: usize = 100;
/// The strength of a word's own sense where the glossary has it too, of the glossary's, and of a word's second sighting.
const OWN_WORD: f64 = 0.5;
const OTHER_WORD: f64 = 0.75;
const AGAIN: f64 = 0.25;

/// For each word or pair of words that people use, the lists of words that tools use for the same thing.
static GLOSSARY: LazyLock<HashMap<String, Vec<&'static str>>> = LazyLock::new(|| {
    let (mut glossary, lines) = (HashMap::<String, Vec<&str>>::new(), include_str!("glossary.txt").lines());
    for (meant, said) in lines.filter(|line| !line.starts_with('#')).filter_map(|line| line.split_once(':')) {
        for phrase in said.split(',').chain(meant.split(' ')) {
            let senses = glossary.entry(phrase.split_whitespace().map(stem).collect::<Vec<_>>().join(" ")).or_default();
            senses.extend((!senses.contains(&meant)).then_some(meant));
        }
    }
    glossary
});

pub(super) struct Reading {
    pub senses: Vec<Sense>,
    pub is_question: bool,
    /// The first word, if that may be an order.
    pub verb: Option<String>,
}

pub(super) struct Sense {
    /// Any one of these will do. Each is a stem and its word.
    pub meant: Vec<(String, String)>,
    /// What the request says that has this sense.
    pub words: Vec<String>,
    pub strength: f64,
}

fn among(word: &str, list: &str) -> bool {
    list.split_whitespace().any(|listed| listed == word)
}

fn stem(word: &str) -> String {
    Stemmer::create(Algorithm::English).stem(word).into_owned()
}

fn plain_words(text: &str) -> impl Iterator<Item = String> + use<> {
    words_of(&text.replace("GitHub", "github").replace("SQLite", "sqlite")).into_iter().filter(|word| !word.is_empty())
}

fn is_telling(word: &str) -> bool {
    !word.starts_with(|c: char| c.is_ascii_digit()) && !among(word, LITTLE_WORDS)
}

pub(super) fn stems(text: &str) -> Vec<String> {
    plain_words(text).filter(|word| is_telling(word)).map(|word| stem(&word)).collect()
}

impl Reading {
    pub(super) fn of(request: &str) -> Self {
        // The names in a statement are the database's, and say nothing of the tool.
        let request = match request.split_whitespace().find(|word| among(word, SQL_VERBS)) {
            Some(verb) => &format!("{verb} sql query"),
            None => request,
        };
        let (mut reading, mut words, mut files) =
            (Self { senses: Vec::new(), is_question: false, verb: None }, Vec::new(), 0);
        for token in request.split_whitespace().take(MAX_WORDS) {
            let bare = token
                .trim_start_matches(['"', '\'', '`', '('])
                .trim_end_matches(['"', '\'', '`', ')', ',', '.', '?', '!', ':', ';']);
            let token: String = bare.trim_end_matches("'s").chars().take(200).collect();
            let shape = shape_of(&token);
            shape.iter().for_each(|meant| reading.add_meanings_of(meant, &token, OTHER_WORD));
            files += usize::from(shape == ["file"]);
            words.extend(if shape.is_empty() { plain_words(bare).collect() } else { vec!["_".to_owned()] });
        }
        words.extend((files > 1).then(|| "several".to_owned()));
        reading.is_question = words.first().is_some_and(|first| among(first, QUESTION_WORDS));
        reading.verb = words.first().filter(|first| is_telling(first) && *first != "_").cloned();
        for pair in words.windows(2) {
            reading.add_meanings_of(&pair.join(" "), &pair.join(" "), OTHER_WORD);
        }
        for word in words.iter().filter(|word| *word != "_") {
            let mut known = GLOSSARY.get(&stem(word)).into_iter().flatten();
            if is_telling(word) {
                let is_head = known.any(|meant| meant.split(' ').any(|head| stem(head) == stem(word)));
                reading.add(word, word, if is_head { OWN_WORD } else { 1.0 });
            }
            reading.add_meanings_of(word, word, OTHER_WORD);
        }
        reading
    }

    /// A word with several meanings is less sure of each.
    fn add_meanings_of(&mut self, phrase: &str, said: &str, strength: f64) {
        let meanings = GLOSSARY
            .get(&phrase.split(' ').map(stem).collect::<Vec<_>>().join(" "))
            .map(Vec::as_slice)
            .unwrap_or_default();
        meanings.iter().for_each(|meant| self.add(meant, said, strength / (meanings.len() as f64).powf(0.3)));
    }

    fn add(&mut self, meant: &str, said: &str, strength: f64) {
        let meant: Vec<(String, String)> = meant.split(' ').map(|word| (stem(word), word.to_owned())).collect();
        match self.senses.iter_mut().find(|sense| sense.meant == meant) {
            Some(sense) => {
                let more = if sense.words.iter().any(|word| word == said) { 1.0 } else { AGAIN };
                sense.strength = (sense.strength.max(strength) + more * sense.strength.min(strength)).min(1.2);
                sense.words.push(said.to_owned());
            }
            None => self.senses.push(Sense { meant, words: vec![said.to_owned()], strength }),
        }
    }

    pub(super) fn strength_of(&self, stem: &str) -> f64 {
        let having = self.senses.iter().filter(|sense| sense.meant.iter().any(|(meant, _)| meant == stem));
        having.map(|sense| sense.strength).sum::<f64>().min(1.0)
    }
}

/// The words that a token stands for, if its form says more than its letters.
fn shape_of(token: &str) -> &'static [&'static str] {
    let is_number = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || ".,-".contains(c));
    let ending = token
        .rsplit('/')
        .next()
        .and_then(|name| name.rsplit_once('.'))
        .map(|(_, ending)| ending.to_ascii_lowercase())
        .unwrap_or_default();
    let (start, slashes) = (token.split('/').next().unwrap_or_default(), token.matches('/').count());
    let clock = token.to_ascii_lowercase().trim_end_matches(['a', 'p', 'm']).to_owned();
    let is_hash = token.len() >= 7
        && token.chars().all(|c| c.is_ascii_hexdigit())
        && token.contains(|c: char| c.is_ascii_digit());
    match token {
        _ if token.contains("/pull/") => &["pr", "github"],
        _ if token.contains("/issues/") => &["issue", "github"],
        _ if token.contains("://")
            || (start.contains('.') && [".com", ".org", ".io"].iter().any(|end| start.ends_with(end)))
            || token.starts_with("www.")
            || (slashes == 0 && among(&ending, "com org net io dev")) =>
        {
            &["url", "fetch"]
        }
        _ if token.rsplit_once('#').is_some_and(|(_, number)| is_number(number)) => &["issue", "pr"],
        _ if (token.contains(':') || clock.len() < token.len()) && is_number(&clock.replace(':', "")) => &["time"],
        _ if is_number(token) => &["number"],
        _ if token.starts_with("HEAD") || is_hash => &["revision", "commit"],
        _ if token.starts_with('v') && token.get(1..).is_some_and(is_number) => &["revision"],
        _ if token.contains('*') => &["pattern", "file"],
        _ if among(&ending, "png jpg jpeg gif webp svg bmp mp3 wav ogg flac") => &["file", "media"],
        _ if ending.starts_with(|c: char| c.is_ascii_alphabetic()) && (ending.len() < 7 || token.starts_with('.')) => {
            &["file"]
        }
        _ if token.len() > 4 && token.ends_with("file") && token.contains(char::is_uppercase) => &["file"],
        _ if slashes > 0 && among(start, TIME_REGIONS) => &["timezone"],
        _ if slashes > 0 && among(start, BRANCH_KINDS) => &["branch"],
        _ if slashes > 1
            || token.ends_with('/')
            || (slashes > 0 && (start.len() < 2 || among(start, DEFAULT_FOLDERS))) =>
        {
            &["directory"]
        }
        _ if slashes > 0 => &["github", "repository"],
        _ if token.contains('_') && !token.contains(char::is_uppercase) => &["identifier"],
        _ => &[],
    }
}
