//! The text in a call's arguments: masked for the server, and cut short for the record.

use aforge_core::{mask_certain_secrets, mask_known_values};
use serde::Serialize;
use serde_json::Value;

pub(crate) const MASK: &str = "[masked]";
/// Under these names stands what is to be stored or shown, and never what is to be run.
const CONTENT_KEYS: [&str; 10] =
    ["content", "contents", "text", "body", "data", "blob", "oldtext", "newtext", "old_string", "new_string"];
const MAX_CONTENT_SHOWN_LEN: usize = 4000;
/// Whatever stands under a name that ends in one of these is a secret.
const SECRET_KEYS: [&str; 9] = [
    "password",
    "passwd",
    "passphrase",
    "apikey",
    "privatekey",
    "secretkey",
    "clientsecret",
    "accesstoken",
    "authorization",
];

pub(crate) fn masked(text: &str, is_file: bool) -> String {
    mask_certain_secrets(&mask_known_values(text), is_file)
}

/// Returns the names of the arguments in which something was masked.
pub(crate) fn mask(arguments: &mut Value) -> Vec<String> {
    let names_file = |key: &String| ["path", "file"].iter().any(|word| key.to_ascii_lowercase().contains(word));
    let (has_file, mut names) = (arguments.as_object().is_some_and(|fields| fields.keys().any(names_file)), Vec::new());
    each_text("", arguments, &mut |key, text| {
        let plain = key.to_ascii_lowercase().replace(['_', '-'], "");
        let is_secret = (!text.is_empty() && SECRET_KEYS.iter().any(|ending| plain.ends_with(ending)))
            || (text.len() < 4096 && mask_certain_secrets(&format!("{key}={text}"), false) == format!("{key}={MASK}"));
        let new = if is_secret { MASK.to_owned() } else { masked(text, has_file) };
        if std::mem::replace(text, new) != *text {
            names.push(key.chars().take(64).collect());
        }
    });
    names.dedup();
    names
}

/// SQL and commands are kept whole, since they are judged, and a person must see them.
pub(crate) fn abridge(arguments: &mut Value) {
    each_text("", arguments, &mut |key, text| {
        if text.len() > MAX_CONTENT_SHOWN_LEN && CONTENT_KEYS.contains(&key.to_ascii_lowercase().as_str()) {
            let length = text.len();
            text.truncate(text.floor_char_boundary(MAX_CONTENT_SHOWN_LEN));
            text.push_str(&format!("… ({length} bytes in all)"));
        }
    });
}

/// Whether its JSON has no more than this many bytes.
pub(crate) fn is_within(value: &impl Serialize, bytes: usize) -> bool {
    serde_json::to_writer(vec![0; bytes].as_mut_slice(), value).is_ok()
}

pub(crate) fn each_text(key: &str, value: &mut Value, visit: &mut impl FnMut(&str, &mut String)) {
    match value {
        Value::String(text) => visit(key, text),
        Value::Array(items) => items.iter_mut().for_each(|item| each_text(key, item, visit)),
        Value::Object(fields) => fields.iter_mut().for_each(|(key, field)| each_text(key, field, visit)),
        _ => {}
    }
}

/// All that a model could read in a value, without the bytes of pictures and sounds.
pub(crate) fn into_texts(value: Value) -> String {
    fn collect(value: Value, all: &mut Vec<String>) {
        match value {
            Value::String(text) => all.push(text),
            Value::Array(items) => items.into_iter().for_each(|item| collect(item, all)),
            Value::Object(fields) => {
                for (key, field) in fields {
                    let is_bytes = matches!(key.as_str(), "data" | "blob")
                        && field.as_str().is_some_and(|text| !text.contains(' '));
                    all.extend(key.contains(' ').then_some(key));
                    if !is_bytes {
                        collect(field, all);
                    }
                }
            }
            _ => {}
        }
    }
    let mut all = Vec::new();
    collect(value, &mut all);
    all.join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secrets_are_masked_at_any_depth_and_other_tokens_are_kept() {
        let token = format!("ghp_{}", "a1".repeat(18));
        let mut arguments = json!({"rows": [{"note": format!("use {token}")}], "password": "Tr0ub4dor&3", "pageToken": "abc12345", "key": "row-12345"});
        assert_eq!(mask(&mut arguments).len(), 2);
        assert_eq!(
            arguments,
            json!({"rows": [{"note": "use ghp_[masked]"}], "password": MASK, "pageToken": "abc12345", "key": "row-12345"})
        );
    }
}
