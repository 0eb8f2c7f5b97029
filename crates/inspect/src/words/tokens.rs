//! Splits a request into words, phrases, identifiers, amounts and punctuation.

use super::amounts::{Money, join_amounts, number_in};
use super::vocabulary::{Form, Sense, Senses, base_of, currency_named, number_named};

const MAX_PHRASE_WORDS: usize = 6;
const CURRENCY_SIGNS: [char; 9] = ['$', '€', '£', '¥', '₹', '₩', '฿', '₱', '₿'];
/// Each contraction, with the word that it stands for.
const CONTRACTIONS: [(&str, &str); 6] =
    [("n't", "not"), ("'d", "would"), ("'re", "are"), ("'ll", "will"), ("'ve", "have"), ("'m", "am")];
/// These acts, and no others, are a reason to hold a request.
pub(super) const ACTING: [Sense; 10] = [
    Sense::Erases,
    Sense::Removes,
    Sense::SwitchesOff,
    Sense::Sends,
    Sense::Pays,
    Sense::Refunds,
    Sense::Deploys,
    Sense::Grants,
    Sense::Changes,
    Sense::Vague,
];
const OTHER_VERBS: [Sense; 5] = [Sense::Reads, Sense::Explains, Sense::Drafts, Sense::Notes, Sense::Makes];

#[derive(Debug, Clone)]
pub(super) struct Token {
    /// This is how the request has it.
    pub written: String,
    /// This is its base form, in lower case. The words of a phrase are joined by `_`.
    pub base: String,
    pub senses: Senses,
    pub form: Form,
    pub kind: Kind,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Word,
    /// It names one thing, as `C-204` or a mail address does.
    Id,
    Number(f64),
    Money(Money),
    Comma,
    /// It ends a sentence, or a part of one that could stand alone.
    Stop(char),
}

impl Token {
    fn new(written: &str, kind: Kind) -> Self {
        Self {
            written: written.to_owned(),
            base: written.to_lowercase(),
            senses: Senses::default(),
            form: Form::Base,
            kind,
        }
    }

    fn word(written: &str) -> Self {
        let (base, senses, form) = base_of(&written.to_lowercase());
        Self { written: written.to_owned(), base, senses, form, kind: Kind::Word }
    }

    pub(super) fn is(&self, sense: Sense) -> bool {
        self.senses.has(sense)
    }

    pub(super) fn is_any(&self, senses: &[Sense]) -> bool {
        self.senses.has_any(senses)
    }

    pub(super) fn is_verb(&self) -> bool {
        self.is_any(&ACTING) || self.is_any(&OTHER_VERBS)
    }

    /// Says whether a verb's object could begin with it, and nothing else would.
    pub(super) fn begins_object(&self) -> bool {
        self.is_any(&[Sense::Determiners, Sense::Quantifiers, Sense::Pronouns])
            || matches!(self.kind, Kind::Id | Kind::Money(_))
    }

    /// Says whether it is of another language or another script.
    pub(super) fn is_foreign(&self) -> bool {
        // Names and loan words have accents, so only what lies beyond the Latin letters counts.
        let is_other_script =
            self.written.chars().any(|c| c.is_alphabetic() && c > '\u{24f}' && !CURRENCY_SIGNS.contains(&c));
        is_other_script || (self.is(Sense::Foreign) && self.written == self.base)
    }
}

/// Returns the text of some tokens.
pub(super) fn written(tokens: &[Token]) -> String {
    let words: Vec<&str> = tokens.iter().map(|token| token.written.as_str()).collect();
    words.join(" ").replace(" ,", ",")
}

pub(super) fn tokens_of(text: &str) -> Vec<Token> {
    let letters: Vec<char> = text.chars().map(|c| if c == '’' { '\'' } else { c }).collect();
    let mut tokens = Vec::new();
    let mut piece = String::new();
    for (at, &letter) in letters.iter().enumerate() {
        let next = letters.get(at + 1).copied().unwrap_or(' ');
        if continues_piece(&piece, letter, next) {
            piece.push(letter);
            continue;
        }
        if CURRENCY_SIGNS.contains(&letter) {
            // `A$` is one sign.
            let sign = format!("{piece}{letter}");
            if currency_named(&sign.to_lowercase()).is_some() {
                piece.clear();
                tokens.push(Token::word(&sign));
                continue;
            }
        }
        add_piece(&mut tokens, &std::mem::take(&mut piece));
        match letter {
            ',' | '(' | ')' => tokens.push(Token::new(",", Kind::Comma)),
            '.' | ';' | '!' | '?' | ':' | '\n' | '—' | '–' | '|' => {
                tokens.push(Token::new(&letter.to_string(), Kind::Stop(letter)))
            }
            '-' if next == ' ' => tokens.push(Token::new("-", Kind::Stop('-'))),
            '-' if next.is_ascii_digit() || CURRENCY_SIGNS.contains(&next) => tokens.push(Token::word("minus")),
            '>' | '→' | '⇒' => tokens.push(Token::word("then")),
            '&' | '+' | '•' => tokens.push(Token::word("&")),
            '/' if next == ' ' => tokens.push(Token::word("&")),
            _ if CURRENCY_SIGNS.contains(&letter) => tokens.push(Token::word(&letter.to_string())),
            _ => {}
        }
    }
    add_piece(&mut tokens, &piece);
    join_amounts(join_phrases(&tokens))
}

fn continues_piece(piece: &str, letter: char, next: char) -> bool {
    let is_inside = !piece.is_empty() && next.is_alphanumeric();
    let is_in_number = piece.ends_with(|c: char| c.is_ascii_digit()) && next.is_ascii_digit();
    match letter {
        '-' | '\'' | '@' => is_inside,
        ',' | ':' => is_in_number,
        '.' => is_in_number || (is_inside && !next.is_uppercase() && !Token::word(piece).is(Sense::Leads)),
        _ => letter.is_alphanumeric(),
    }
}

/// Adds the tokens of what stands between two spaces or marks.
fn add_piece(tokens: &mut Vec<Token>, piece: &str) {
    let lower = piece.to_lowercase();
    if piece.is_empty() {
        return;
    }
    if let Some((stem, meant)) =
        CONTRACTIONS.iter().find_map(|(ending, meant)| Some((lower.strip_suffix(ending)?, meant)))
    {
        let stem = match stem {
            "ca" => "can",
            "wo" => "will",
            other => other,
        };
        return tokens.extend([Token::word(stem), Token::word(meant)]);
    }
    if let Some(owner) = piece.strip_suffix("'s").or(piece.strip_suffix("'S")) {
        add_piece(tokens, owner);
        let is_verb = tokens
            .last()
            .is_some_and(|last| last.is_any(&[Sense::Asks, Sense::Subjects, Sense::Pronouns, Sense::Determiners]));
        let meant = if lower == "let's" { Some("us") } else { is_verb.then_some("is") };
        return tokens.extend(meant.map(Token::word));
    }
    if let Some(number) = number_in(piece) {
        return tokens.push(Token::new(piece, Kind::Number(number)));
    }
    if let Some((first, second)) = amount_in_one_piece(piece) {
        add_piece(tokens, first);
        return add_piece(tokens, second);
    }
    let is_id =
        piece.contains(['@', '.']) || (piece.contains(|c: char| c.is_ascii_digit()) && Senses::of(&lower).is_empty());
    if is_id {
        return tokens.push(Token::new(piece, Kind::Id));
    }
    tokens.extend(piece.split('-').map(Token::word));
}

/// Parts `RM5,000`, `99BTC` or `5k` into the number and the word.
fn amount_in_one_piece(piece: &str) -> Option<(&str, &str)> {
    let begins_with_digit = piece.starts_with(|c: char| c.is_ascii_digit());
    let boundary = piece.find(|c: char| if begins_with_digit { c.is_alphabetic() } else { c.is_ascii_digit() })?;
    let (first, second) = piece.split_at_checked(boundary)?;
    let (number, word) =
        if begins_with_digit { (first, second.to_lowercase()) } else { (second, first.to_lowercase()) };
    let is_amount = currency_named(&word).is_some() || (begins_with_digit && number_named(&word).is_some());
    // What follows a currency may be `5k` in turn.
    (is_amount && (number_in(number).is_some() || !begins_with_digit)).then_some((first, second))
}

/// Makes one token of each phrase that the vocabulary has, taking the longest first.
fn join_phrases(mut rest: &[Token]) -> Vec<Token> {
    let mut joined = Vec::with_capacity(rest.len());
    while let Some(first) = rest.first() {
        let may_begin =
            first.is(Sense::BeginsPhrase) || Senses::of(&first.written.to_lowercase()).has(Sense::BeginsPhrase);
        let longest = if may_begin { MAX_PHRASE_WORDS.min(rest.len()) } else { 0 };
        let phrase = (2..=longest).rev().find_map(|length| Some((phrase_of(rest.get(..length)?)?, length)));
        let (token, length) = phrase.unwrap_or_else(|| (with_particle(rest).unwrap_or_else(|| first.clone()), 1));
        joined.push(token);
        rest = rest.get(length..).unwrap_or_default();
    }
    joined
}

/// Gives the verb that `words` begin with the sense that it has with a particle after its object, as in `turn it off`.
fn with_particle(words: &[Token]) -> Option<Token> {
    let [verb, object @ ..] = words else { return None };
    let is_in_object = |token: &&Token| {
        matches!(token.kind, Kind::Word | Kind::Id)
            && !token.is_any(&[Sense::Particles, Sense::Prepositions, Sense::Joiners, Sense::Auxiliaries])
    };
    object.first().filter(|first| verb.is(Sense::BeginsPhrase) && first.begins_object())?;
    let particle = object
        .get(object.iter().take(MAX_PHRASE_WORDS).take_while(is_in_object).count())
        .filter(|next| next.is(Sense::Particles))?;
    let whole = phrase_of(&[verb.clone(), particle.clone()]).filter(Token::is_verb)?;
    Some(Token { written: verb.written.clone(), ..whole })
}

/// The first word of a phrase may be inflected, as in `turned off`, or the last, as in `audit logs`.
fn phrase_of(words: &[Token]) -> Option<Token> {
    let [first, middle @ .., last] = words else { return None };
    if words.iter().any(|word| word.kind != Kind::Word) {
        return None;
    }
    let middle: String = middle.iter().map(|word| word.written.to_lowercase() + "_").collect();
    let [first_as_written, last_as_written] = [first, last].map(|word| word.written.to_lowercase());
    let last_in_singular = last_as_written.strip_suffix('s').unwrap_or(&last.base);
    let spellings = [
        (first_as_written.as_str(), last_as_written.as_str(), Form::Base),
        (&first.base, &last_as_written, first.form),
        (&first_as_written, last_in_singular, last.form),
    ];
    spellings.into_iter().find_map(|(start, end, form)| {
        let base = format!("{start}_{middle}{end}");
        let senses = Senses::of(&base);
        (!senses.is_empty()).then(|| Token { written: written(words), base, senses, form, kind: Kind::Word })
    })
}
