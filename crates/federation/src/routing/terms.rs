//! From a request to its words, and to what each may mean in a tool's description.

use std::collections::HashMap;
use std::sync::LazyLock;

use aforge_forge::words_of;
use rust_stemmers::{Algorithm, Stemmer};

const LITTLE_WORDS: &str = "a an the of to in on at for from by with and or as is are was were be been it its this that these those
    i me my we us our you your he she they them their do does did can could would should will please just so if then than
    has have had there here about into s t d ll ve m re null any some tool use used using need want";
const MOST_WORDS: usize = 100;
const OTHER_WORD: f64 = 0.75;
const SHAPE: f64 = 0.8;

/// For each word or pair of words that people use, those that tools use for the same thing.
static MEANINGS: LazyLock<HashMap<String, Vec<String>>> = LazyLock::new(|| {
    let mut meanings: HashMap<String, Vec<String>> = HashMap::new();
    for (meant, said) in include_str!("meanings.txt")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once(':'))
    {
        for phrase in said.split(',').chain(meant.split(' ')) {
            let key: Vec<String> = phrase.split_whitespace().map(stem).collect();
            meanings.entry(key.join(" ")).or_default().extend(meant.split(' ').map(stem));
        }
    }
    meanings
});

pub(super) struct Term {
    pub word: String,
    /// Stems, each with how surely the word means it. Its own comes first.
    pub meanings: Vec<(String, f64)>,
    /// Whether it is a path, an address or the like, which means what its form does.
    pub is_shape: bool,
}

fn stem(word: &str) -> String {
    Stemmer::create(Algorithm::English).stem(word).into_owned()
}

fn is_telling(word: &str) -> bool {
    !word.is_empty()
        && !word.starts_with(|c: char| c.is_ascii_digit())
        && !LITTLE_WORDS.split_whitespace().any(|little| little == word)
}

pub(super) fn stems(text: &str) -> Vec<String> {
    let text = text.replace("GitHub", "github");
    words_of(&text).iter().filter(|word| is_telling(word)).map(|word| stem(word)).collect()
}

pub(super) fn terms_of_request(request: &str) -> Vec<Term> {
    let (mut terms, mut words) = (Vec::new(), Vec::new());
    for token in request.split_whitespace().take(MOST_WORDS) {
        let token = token
            .trim_start_matches(['"', '\'', '`', '('])
            .trim_end_matches(['"', '\'', '`', ')', ',', '.', '?', '!', ':', ';']);
        let token: String = token.chars().take(200).collect();
        match shape_of(&token) {
            Some(meant) => terms.extend(meant.split(", ").map(|meant| Term {
                word: token.clone(),
                meanings: meant.split(' ').map(|word| (stem(word), SHAPE)).collect(),
                is_shape: true,
            })),
            None => {
                words.extend(words_of(&token.replace("GitHub", "github")).into_iter().filter(|word| !word.is_empty()))
            }
        }
    }
    let others = |key: &str| MEANINGS.get(key).into_iter().flatten().map(|meant| (meant.clone(), OTHER_WORD));
    for pair in words.windows(2) {
        let meanings: Vec<_> = others(&pair.iter().map(|word| stem(word)).collect::<Vec<_>>().join(" ")).collect();
        terms.extend((!meanings.is_empty()).then(|| Term { word: pair.join(" "), meanings, is_shape: true }));
    }
    for word in words.into_iter().filter(|word| is_telling(word)) {
        let own = stem(&word);
        if terms.iter().all(|term| term.is_shape || term.word != word) {
            terms.push(Term {
                meanings: [(own.clone(), 1.0)].into_iter().chain(others(&own)).collect(),
                word,
                is_shape: false,
            });
        }
    }
    terms
}

/// What a token stands for, if its form says more than its letters. Commas part separate things, and spaces other words for one.
fn shape_of(token: &str) -> Option<&'static str> {
    let is_number = |text: &str| !text.is_empty() && text.chars().all(|c| c.is_ascii_digit() || ".,-".contains(c));
    let ending =
        token.rsplit('/').next()?.rsplit_once('.').map(|(_, ending)| ending.to_ascii_lowercase()).unwrap_or_default();
    let ends_in = |list: &str| list.split(' ').any(|known| known == ending);
    let clock = token.to_ascii_lowercase().trim_end_matches(['a', 'p', 'm']).to_owned();
    Some(match token {
        _ if token.contains("://")
            || token.starts_with("www.")
            || (!token.contains('/') && ends_in("com org net io dev")) =>
        {
            "url, internet web fetch"
        }
        _ if token.strip_prefix('#').is_some_and(is_number) => "issue pull",
        _ if (token.contains(':') || clock.len() < token.len()) && is_number(&clock.replace(':', "")) => "time",
        _ if is_number(token) => "number",
        _ if token.starts_with("HEAD")
            || (token.len() >= 7
                && token.chars().all(|c| c.is_ascii_hexdigit())
                && token.contains(|c: char| c.is_ascii_digit())) =>
        {
            "commit revision"
        }
        _ if token.contains('*') => "pattern glob, file",
        _ if ends_in("png jpg jpeg gif webp svg bmp mp3 wav ogg flac") => "file, image audio media",
        _ if (1..=6).contains(&ending.len()) && ending.starts_with(|c: char| c.is_ascii_alphabetic()) => "file",
        _ if token.ends_with('/') || token.starts_with(['/', '~']) || token.starts_with("./") => "directory path",
        _ if ["feature/", "feat/", "fix/", "hotfix/", "release/", "bugfix/", "origin/"]
            .iter()
            .any(|start| token.starts_with(start)) =>
        {
            "branch"
        }
        _ if token.contains('/') => "repository directory timezone",
        _ => return None,
    })
}
