//! What reads any text: the masker, the screen for injection, host patterns, code mode's scan and canonical JSON.
#![no_main]

use aforge_core::{Language, canonical_json, host_matches, is_loopback, mask_certain_secrets, mask_secrets, plain};
use aforge_inspect::{forbidden_in, injection_signs};

libfuzzer_sys::fuzz_target!(|text: &str| {
    mask_secrets(text);
    mask_certain_secrets(text, true);
    injection_signs(text);
    is_loopback(text);
    text.split_once(' ').map(|(pattern, host)| host_matches(pattern, host));
    forbidden_in(Language::Python, text);
    forbidden_in(Language::JavaScript, text);
    assert!(!plain(text).contains(['\x1b', '\u{202e}']));
    if let Ok(value) = serde_json::from_str::<serde_json::Value>(text) {
        assert_eq!(canonical_json(&value).unwrap(), serde_json_canonicalizer::to_string(&value).unwrap());
    }
});
