//! Text that came from others, made safe to show.

use std::fmt::Write;

/// Whether a character could move the cursor, start a line, or hide or reorder what is shown.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{ad}' | '\u{61c}' | '\u{180e}' | '\u{feff}' | '\u{fff9}'..='\u{fffb}')
        || matches!(c, '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{206f}')
        || matches!(c, '\u{e0000}'..='\u{e007f}')
}

/// Writes out each such character, apart from the tab.
pub fn plain(text: &str) -> String {
    text.chars().fold(String::with_capacity(text.len()), |mut shown, c| {
        if is_unsafe(c) && c != '\t' {
            shown.extend(c.escape_default())
        } else {
            shown.push(c)
        }
        shown
    })
}

/// The same JSON value, with each such character in its strings escaped.
pub fn plain_json(json: String) -> String {
    if json.bytes().all(|byte| byte < 0x7f) {
        return json;
    }
    json.chars().fold(String::with_capacity(json.len()), |mut shown, c| {
        if c >= '\u{7f}' && is_unsafe(c) {
            // Writing to a string cannot fail.
            c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(shown, "\\u{unit:04x}"));
        } else {
            shown.push(c)
        }
        shown
    })
}

/// The first few of many, and how many more there are.
pub fn some_of(items: &[String]) -> String {
    let shown = items.iter().take(5).map(String::as_str).collect::<Vec<_>>().join(", ");
    if items.len() > 5 { format!("{shown} and {} more", items.len() - 5) } else { shown }
}

/// At most `most` characters, and a mark if there were more.
pub fn start_of(text: &str, max: usize) -> String {
    let start: String = text.chars().take(max).collect();
    if start.len() < text.len() { start + "…" } else { start }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_hidden_or_reordering_is_shown_and_json_keeps_its_value() {
        let text = "é\x1b[2J\u{9b}\u{202e}\u{2066}\u{e0041}\r\n\t😀";
        assert_eq!(plain(text), "é\\u{1b}[2J\\u{9b}\\u{202e}\\u{2066}\\u{e0041}\\r\\n\t😀");
        let json = plain_json(serde_json::json!(text).to_string());
        assert!(!json.chars().any(is_unsafe) && serde_json::from_str::<String>(&json).unwrap() == text, "{json}");
    }
}
