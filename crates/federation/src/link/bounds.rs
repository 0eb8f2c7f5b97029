//! The limits on what an organ may send. They are checked before a message is parsed, which takes many times its size.

use serde::de::DeserializeOwned;

pub(super) const MAX_MESSAGE_BYTES: usize = 8 << 20;
pub(super) const TOO_LARGE: &str = "it sent a message over the limit of 8 MiB";
/// With no result among them.
pub(super) const MAX_MESSAGES: usize = 20_000;
pub(super) const ENDLESS: &str = "it sent over 20,000 messages with no result among them";
const MAX_VALUES: usize = 200_000;
const DEEPEST: usize = 64;

pub(super) fn parsed<T: DeserializeOwned>(message: &[u8]) -> Result<T, String> {
    let (mut values, mut depth, mut in_text, mut is_escaped) = (0, 0_usize, false, false);
    for byte in message {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => in_text = !in_text,
            _ if in_text => {}
            b'[' | b'{' => (values, depth) = (values + 1, depth + 1),
            b']' | b'}' => depth = depth.saturating_sub(1),
            b',' | b':' => values += 1,
            _ => {}
        }
        if depth > DEEPEST {
            return Err(format!("it sent a message nested deeper than the limit of {DEEPEST} levels"));
        } else if values > MAX_VALUES {
            return Err("it sent a message with more than the limit of 200,000 values".to_owned());
        }
    }
    serde_json::from_slice(message).map_err(|error| match error.classify() {
        serde_json::error::Category::Data => "it sent JSON that is not a message of its protocol".to_owned(),
        _ => format!("it sent a message that is not valid JSON ({error})"),
    })
}
