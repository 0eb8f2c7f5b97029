//! Reads numbers and sums of money. Where a number could be read in two ways, the larger is taken.

use super::tokens::{Kind, Token, written};
use super::vocabulary::{Sense, currency_named, number_named};

/// A sum in a currency that has a name or a sign in the vocabulary.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Money {
    pub value: f64,
    pub currency: &'static str,
}

/// Reads `1,250.50`, `1.250,50` or `15.000`.
pub(super) fn number_in(text: &str) -> Option<f64> {
    if !text.starts_with(|c: char| c.is_ascii_digit())
        || !text.chars().all(|c| c.is_ascii_digit() || c == '.' || c == ',')
    {
        return None;
    }
    let digits = |part: &str| part.replace(['.', ','], "");
    match text.rsplit_once(['.', ',']) {
        Some((whole, fraction)) if fraction.len() != 3 || whole == "0" => {
            format!("{}.{fraction}", digits(whole)).parse().ok()
        }
        _ => digits(text).parse().ok(),
    }
}

/// Makes one token of each number, and of each sum with its currency.
pub(super) fn join_amounts(tokens: Vec<Token>) -> Vec<Token> {
    let mut joined = Vec::with_capacity(tokens.len());
    let mut rest = tokens.as_slice();
    while let Some(first) = rest.first() {
        let (kind, length) = amount_at(rest).unwrap_or((first.kind, 1));
        let (taken, after) = rest.split_at_checked(length).unwrap_or_default();
        let mut token = Token { kind, ..first.clone() };
        if length > 1 {
            (token.written, token.senses) = (written(taken), Default::default());
        }
        joined.push(token);
        rest = after;
    }
    joined
}

/// Returns the amount with which `tokens` begin, and how many of them it takes.
fn amount_at(tokens: &[Token]) -> Option<(Kind, usize)> {
    let currency_at = |at: usize| currency_named(&tokens.get(at).filter(|token| token.is(Sense::Currency))?.base);
    let before = currency_at(0);
    let start = usize::from(before.is_some());
    let (value, length) = number_at(tokens.get(start..)?)?;
    // In `$20 CAD` the code says which dollar is meant.
    let after = currency_at(start + length)
        .filter(|_| !matches!(tokens.get(start + length + 1), Some(Token { kind: Kind::Number(_), .. })));
    let kind = after.or(before).map_or(Kind::Number(value), |currency| Kind::Money(Money { value, currency }));
    Some((kind, start + length + usize::from(after.is_some())))
}

/// Reads `12`, `twenty five`, `5 million` or `two hundred and ten`.
fn number_at(tokens: &[Token]) -> Option<(f64, usize)> {
    let (mut total, mut group, mut length) = (0.0, 0.0, 0);
    for (at, token) in tokens.iter().enumerate() {
        let value = match token.kind {
            Kind::Number(value) if at == 0 => value,
            Kind::Word if token.base == "and" && at > 0 && at == length && total + group >= 100.0 => continue,
            // A letter is a number only after one.
            Kind::Word if at > 0 || token.base.len() > 2 => match number_named(&token.base) {
                Some(value) => value,
                None => break,
            },
            _ => break,
        };
        if token.kind != Kind::Word || value < 100.0 {
            group += value;
        } else if value < 1000.0 {
            group = f64::max(group, 1.0) * value;
        } else {
            total += if at == 0 { value } else { std::mem::take(&mut group) * value };
        }
        length = at + 1;
    }
    (length > 0).then_some((total + group, length))
}
