//! Questions about the bare text of a script, for the entrances that take it from an agent or a person.

use std::path::Path;

use super::parser::{SyntaxError, parse};
use super::syntax::{Form, Item, Piece, Redirect, Route, bare};

/// `None` if the script holds anything else: an expansion, a second command, or a redirection other than `2>&1`.
pub fn literal_words(script: &str, home: &Path) -> Option<Vec<String>> {
    let (list, None) = parse(script, 0) else { return None };
    let [Item { chain, background: false }] = list.as_slice() else { return None };
    let [(_, pipeline)] = chain.as_slice() else { return None };
    let [command] = pipeline.as_slice() else { return None };
    let joins_streams = |redirect: &Redirect| matches!(&redirect.route, Route::Duplicate(to) if bare(to) == Some("1"));
    match &command.form {
        Form::Simple(words) if command.redirects.iter().all(joins_streams) => {
            words.iter().map(|word| text_of(word, home.to_str())).collect()
        }
        _ => None,
    }
}

/// Whether a shell would ask for another line. A stray bracket is put after the script, to see what meets it.
pub fn is_unfinished(script: &str) -> bool {
    let continues = (script.len() - script.trim_end_matches('\\').len()) % 2 == 1;
    match parse(&format!("{script}\n)"), 0).1 {
        _ if continues => true,
        Some(SyntaxError::Expected { expected, .. }) if expected.starts_with("a command, not") => false,
        Some(SyntaxError::Expected { line, expected }) => line > script.lines().count() || expected.contains("closing"),
        Some(SyntaxError::TooDeep | SyntaxError::TooLong) => false,
        None => true,
    }
}

/// `home` is given where the text is not in quotes.
fn text_of(word: &[Piece], home: Option<&str>) -> Option<String> {
    let piece_text = |(index, piece): (usize, &Piece)| match piece {
        Piece::Bare(text) if home.is_some() && text.contains(['*', '?', '[', '{']) => None,
        Piece::Bare(text) if index == 0 && text.split('/').next() == Some("~") => {
            Some(text.replacen('~', home.unwrap_or("~"), 1))
        }
        Piece::Bare(text) => Some(text.clone()),
        Piece::Literal(text) => Some(text.clone()),
        Piece::DoubleQuoted(inner) => text_of(inner, None),
        _ => None,
    };
    word.iter().enumerate().map(piece_text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_fixed_words_are_literal() {
        assert_eq!(
            literal_words("a 'b c' \"d\"e\\ f ~/g '~' 2>&1", Path::new("/h")).unwrap(),
            ["a", "b c", "de f", "/h/g", "~"]
        );
        for script in ["a $b", "a \"$(b)\"", "a; b", "a && b", "a | b", "a &", "a > b", "a *", "a 'b", "(a)"] {
            assert_eq!(literal_words(script, Path::new("/h")), None, "{script}");
        }
    }

    #[test]
    fn a_script_is_unfinished_only_if_more_lines_could_finish_it() {
        for script in ["a 'b", "a \"b", "a |", "a &&", "a \\", "if a; then", "(a", "a $(b", "cat <<E\nb", "for a in b"]
        {
            assert!(is_unfinished(script), "{script}");
        }
        for script in ["", "a", "a # it's", "a &", "cat <<E\nb\nE", "a )", "fi", "a | | b"] {
            assert!(!is_unfinished(script), "{script}");
        }
    }
}
