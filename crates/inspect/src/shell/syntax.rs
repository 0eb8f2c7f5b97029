//! The tree of a parsed script. It keeps what bears on effects, and drops the rest.

use std::cell::OnceCell;
use std::rc::Rc;

pub(crate) type List = Vec<Item>;
pub(crate) type Word = Vec<Piece>;

/// Pipelines joined by `&&` and `||`.
#[derive(Debug)]
pub(crate) struct Item {
    pub chain: Vec<(Link, Vec<Command>)>,
    pub background: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Link {
    And,
    Or,
}

#[derive(Debug)]
pub(crate) struct Command {
    pub form: Form,
    pub redirects: Vec<Redirect>,
    /// The start of the command as it was typed.
    pub text: String,
}

#[derive(Debug)]
pub(crate) enum Form {
    Simple(Vec<Word>),
    Subshell(List),
    Group(List),
    /// `if` and `case`. `complete` says that one arm always runs.
    Branches {
        words: Vec<Word>,
        arms: Vec<(List, List)>,
        complete: bool,
    },
    For {
        name: String,
        words: Option<Vec<Word>>,
        body: List,
    },
    While {
        condition: List,
        body: List,
    },
    Function {
        name: String,
        body: Rc<Command>,
    },
    /// `[[ ]]` and `(( ))`: words that are expanded but never run.
    Test(Vec<Word>),
}

#[derive(Debug)]
pub(crate) struct Redirect {
    pub descriptor: Option<u32>,
    pub route: Route,
}

#[derive(Debug)]
pub(crate) enum Route {
    Read(Word),
    Write(Word),
    Append(Word),
    /// `>&` and `<&`: a descriptor, or else a file to write.
    Duplicate(Word),
    HereString(Word),
    /// Filled in when the parser reaches the end of the line.
    HereDocument(Rc<OnceCell<Word>>),
}

#[derive(Debug)]
pub(crate) enum Piece {
    /// Unquoted text, in which braces, tildes and wildcards are live.
    Bare(String),
    Literal(String),
    DoubleQuoted(Word),
    Parameter(Box<Parameter>),
    Substitution(List),
    /// `<( )` and `>( )`.
    Process(List),
    Arithmetic(Word),
    Array(Vec<Word>),
}

#[derive(Debug)]
pub(crate) struct Parameter {
    pub name: String,
    /// `#` for a length, `!` for an indirection.
    pub prefix: Option<char>,
    pub index: Option<Word>,
    pub operator: &'static str,
    pub argument: Word,
}

/// The name at the start of `text`, which may be empty.
pub(crate) fn leading_name(text: &str) -> &str {
    let end = text.find(|c: char| !c.is_ascii_alphanumeric() && c != '_').unwrap_or(text.len());
    text.get(..end).filter(|name| !name.starts_with(|c: char| c.is_ascii_digit())).unwrap_or_default()
}

/// The text of a word that has no quotes or expansions.
pub(crate) fn bare(word: &[Piece]) -> Option<&str> {
    match word {
        [Piece::Bare(text)] => Some(text),
        _ => None,
    }
}

/// The variable that a word such as `a=1`, `a+=1` or `a[i]=1` assigns.
pub(crate) fn assigned_name(word: &[Piece]) -> Option<&str> {
    let Some(Piece::Bare(text)) = word.first() else { return None };
    let name = leading_name(text);
    let after = text.strip_prefix(name).filter(|_| !name.is_empty())?;
    let indexed =
        after.starts_with('[') && word.iter().any(|piece| matches!(piece, Piece::Bare(text) if text.contains("]=")));
    (after.starts_with('=') || after.starts_with("+=") || indexed).then_some(name)
}
