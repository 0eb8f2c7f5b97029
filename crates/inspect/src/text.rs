//! Text that is only partly known.
//!
//! No shell word can hold a NUL, so a NUL stands for "whatever turns up here at run time". Words, variables and the
//! output of commands are all plain strings that may contain it.

pub(crate) const UNKNOWN: &str = "\0";
/// Unknown text that came from the network.
pub(crate) const DOWNLOADED: &str = "\0\u{1}";
/// Unknown, but not a path that leads elsewhere: a date, a count, a branch.
pub(crate) const SOME_NAME: &str = "_\0";
/// Unknown lines that each name something under the current folder.
pub(crate) const SOME_FILES: &str = "./\0\n";

pub(crate) fn is_known(text: &str) -> bool {
    !text.contains(UNKNOWN)
}

pub(crate) fn known_prefix(text: &str) -> &str {
    text.split(UNKNOWN).next().unwrap_or_default()
}

/// Output computed from `input` in a way that is not followed. It stays marked as downloaded if the input was.
pub(crate) fn derived_from(input: Option<&str>) -> String {
    if input.is_some_and(|text| text.contains(DOWNLOADED)) { DOWNLOADED } else { UNKNOWN }.to_owned()
}

pub(crate) fn shown(text: &str) -> String {
    text.replace(DOWNLOADED, "…").replace(SOME_NAME, "…").replace(UNKNOWN, "…")
}

/// The start of `text`, on one line.
pub(crate) fn excerpt(text: &str, max: usize) -> String {
    let text = text.trim();
    let start: String = text.chars().take(max).take_while(|&c| c != '\n').collect();
    if start.len() < text.len() { format!("{start}…") } else { start }
}

/// Backslash escapes, as `$'…'`, `printf` and `echo -e` read them.
pub(crate) fn unescape(text: &str) -> String {
    let (mut plain, mut chars) = (String::new(), text.chars().peekable());
    while let Some(c) = chars.next() {
        let Some(escape) = chars.peek().copied().filter(|_| c == '\\') else {
            plain.push(c);
            continue;
        };
        if !escape.is_digit(8) {
            chars.next();
        }
        let mut number = |radix, max| {
            let digits: String =
                std::iter::from_fn(|| chars.next_if(|digit| digit.is_digit(radix))).take(max).collect();
            u32::from_str_radix(&digits, radix).ok().and_then(char::from_u32)
        };
        match escape {
            'n' => plain.push('\n'),
            't' => plain.push('\t'),
            'r' => plain.push('\r'),
            'x' => plain.extend(number(16, 2)),
            'u' => plain.extend(number(16, 4)),
            'U' => plain.extend(number(16, 8)),
            '0'..='7' => plain.extend(number(8, 3)),
            '\\' | '\'' | '"' => plain.push(escape),
            _ => plain.extend(['\\', escape]),
        }
    }
    plain
}

/// Whether `word` is one of the space-separated words of `list`.
pub(crate) fn among(word: &str, list: &str) -> bool {
    // Most words are in no list, and a search shows that much sooner than splitting does.
    list.contains(word) && list.split_ascii_whitespace().any(|listed| listed == word)
}

pub(crate) fn base_name(path: &str) -> &str {
    path.trim_end_matches('/').rsplit('/').next().unwrap_or_default()
}
