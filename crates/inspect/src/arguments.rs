//! What can be found in the JSON arguments of a tool call.

use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::text::among;
use crate::words::words_of;

/// JSON keeps whole numbers exact only up to here.
const ANY_AMOUNT: u64 = (1 << 53) - 1;

/// A text, with the name that it stands under, in lower case and with no `_` or `-`.
pub(crate) type Text<'a> = (String, &'a str);

fn plain(key: &str) -> String {
    key.to_ascii_lowercase().replace(['_', '-'], "")
}

pub(crate) fn collect_texts<'a>(key: &str, value: &'a Value, texts: &mut Vec<Text<'a>>) {
    match value {
        Value::String(text) => texts.push((plain(key), text)),
        Value::Array(items) => items.iter().for_each(|item| collect_texts(key, item, texts)),
        Value::Object(fields) => fields.iter().for_each(|(key, field)| collect_texts(key, field, texts)),
        _ => {}
    }
}

/// The largest, rounded up. One that cannot be read could be any.
pub(crate) fn amount_in(key: &str, value: &Value) -> Option<u64> {
    let (is_amount, whole) =
        (plain(key).ends_with("amount"), |number: f64| (number.abs().ceil() as u64).min(ANY_AMOUNT));
    match value {
        Value::Number(number) if is_amount => number.as_f64().map(whole),
        Value::String(text) if is_amount => {
            let number = text.trim_matches(|c: char| !c.is_ascii_digit() && c != '.').replace([',', '_', ' '], "");
            Some(number.parse().map_or(ANY_AMOUNT, whole))
        }
        Value::Array(items) => items.iter().filter_map(|item| amount_in(key, item)).max(),
        Value::Object(fields) => {
            let named = |(own, field): (&String, &Value)| {
                amount_in(if is_amount && among(own, "value total units") { key } else { own }, field)
            };
            fields.iter().filter_map(named).max()
        }
        _ => None,
    }
}

/// The path in a `file:` address.
pub(crate) fn path_in_address(text: &str) -> Option<String> {
    let rest = text.split_at_checked(5).filter(|(scheme, _)| scheme.eq_ignore_ascii_case("file:"))?.1;
    let path = rest.strip_prefix("//").map_or(rest, |rest| rest.strip_prefix("localhost").unwrap_or(rest));
    Some(percent_decode_str(path.split(['?', '#']).next()?).decode_utf8_lossy().replace('\0', ""))
}

/// A GraphQL mutation, or a Cypher statement that writes.
pub(crate) fn changes_a_graph(query: &str) -> bool {
    let words: Vec<String> = words_of(query).into_iter().filter(|word| !word.is_empty()).collect();
    let is_cypher =
        query.contains('(') && words.first().is_some_and(|first| among(first, "match optional merge create unwind"));
    (query.contains('{') && query.split(|c: char| !c.is_alphanumeric() && c != '_').any(|word| word == "mutation"))
        || (is_cypher && words.iter().any(|word| among(word, "create merge set delete remove")))
}
