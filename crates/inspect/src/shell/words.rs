//! Parses words: quotes, expansions and here-documents.

use std::cell::OnceCell;
use std::rc::Rc;

use super::parser::{Parsed, Parser, ends_word};
use super::syntax::{Parameter, Piece, Word, leading_name};
use crate::text::unescape;

const OPERATORS: [&str; 23] = [
    ":-", ":=", ":?", ":+", "-", "=", "?", "+", "##", "#", "%%", "%", "//", "/#", "/%", "/", "^^", "^", ",,", ",", "@",
    ":", "*",
];

pub(super) struct PendingDocument {
    delimiter: String,
    quoted: bool,
    strips_tabs: bool,
    body: Rc<OnceCell<Word>>,
}

/// Where text stands, which decides what ends it and what is special in it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Context {
    Word,
    Braces,
    BracesInQuotes,
    DoubleQuotes,
    Document,
}

impl Context {
    fn ends_at(self, c: char) -> bool {
        match self {
            Self::Word => ends_word(c),
            Self::Braces | Self::BracesInQuotes => c == '}',
            Self::DoubleQuotes => c == '"',
            Self::Document => false,
        }
    }

    fn is_quoted(self) -> bool {
        !matches!(self, Self::Word | Self::Braces)
    }
}

impl Parser<'_> {
    pub(super) fn word(&mut self) -> Parsed<Option<Word>> {
        let mut word = Vec::new();
        loop {
            self.pieces(Context::Word, &mut word)?;
            if self.eat("<(") || self.eat(">(") {
                word.push(Piece::Process(self.substitution()?));
            } else if is_assignment_start(&word) && self.eat("(") {
                word.push(self.nested(Self::array)?);
            } else if matches!(word.last(), Some(Piece::Bare(text)) if text.ends_with(['?', '*', '+', '@', '!']))
                && self.rest.starts_with('(')
            {
                self.extended_pattern(&mut word)?;
            } else {
                return if word.is_empty() { Ok(None) } else { self.count_word().map(|()| Some(word)) };
            }
        }
    }

    fn array(&mut self) -> Parsed<Piece> {
        let mut items = Vec::new();
        self.skip_lines()?;
        while let Some(item) = self.word()? {
            items.push(item);
            self.skip_lines()?;
        }
        self.require(")").map(|()| Piece::Array(items))
    }

    /// `!(a|b)` and its kin are taken as `*`, which matches at least as much.
    fn extended_pattern(&mut self, word: &mut Word) -> Parsed<()> {
        self.eat("(");
        self.take_while(|c| !"()$`'\"\\\n".contains(c));
        if let Some(Piece::Bare(text)) = word.last_mut() {
            text.pop();
            text.push('*');
        }
        self.require(")")
    }

    fn pieces(&mut self, context: Context, word: &mut Word) -> Parsed<()> {
        let single_quotes = matches!(context, Context::Word | Context::Braces | Context::BracesInQuotes);
        while let Some(c) = self.rest.chars().next().filter(|&c| !context.ends_at(c)) {
            match c {
                '\\' => self.escape(context, word),
                '$' => self.dollar(context, word)?,
                '`' => word.push(self.backquotes(context)?),
                '\'' if single_quotes => word.push(self.single_quotes(context)?),
                '"' if context != Context::Document => word.push(self.double_quotes()?),
                _ => {
                    let special = |next: char| {
                        matches!(next, '\\' | '$' | '`')
                            || (next == '\'' && single_quotes)
                            || (next == '"' && context != Context::Document)
                    };
                    let text = self.take_while(|next| !special(next) && !context.ends_at(next));
                    push_text(word, text, context.is_quoted());
                }
            }
        }
        Ok(())
    }

    fn next_char(&mut self) -> Option<char> {
        let mut chars = self.rest.chars();
        let next = chars.next();
        self.rest = chars.as_str();
        next
    }

    fn escape(&mut self, context: Context, word: &mut Word) {
        self.eat("\\");
        match self.next_char() {
            Some('\n') => {}
            Some(c) if !context.is_quoted() || matches!(c, '$' | '`' | '\\') || context.ends_at(c) => {
                push_text(word, c.encode_utf8(&mut [0; 4]), true);
            }
            Some(c) => push_text(word, &format!("\\{c}"), true),
            None => push_text(word, "\\", true),
        }
    }

    fn single_quotes(&mut self, context: Context) -> Parsed<Piece> {
        self.eat("'");
        let text = self.take_while(|c| c != '\'');
        self.require("'")?;
        // In "${x:-'$(a)'}" the quotes hide a brace from the parser, but `a` still runs.
        if context == Context::BracesInQuotes {
            return Ok(Piece::DoubleQuoted(self.quoted_text(&format!("'{text}'"))?));
        }
        Ok(Piece::Literal(text.to_owned()))
    }

    fn double_quotes(&mut self) -> Parsed<Piece> {
        self.eat("\"");
        let mut inner = Vec::new();
        self.pieces(Context::DoubleQuotes, &mut inner)?;
        self.require("\"").map(|()| Piece::DoubleQuoted(inner))
    }

    /// The raw text up to an unescaped `closer`, which is consumed.
    fn until_unescaped(&mut self, closer: char) -> Parsed<String> {
        let start = self.rest;
        loop {
            self.take_while(|c| c != closer && c != '\\');
            let text = self.since(start);
            match self.next_char() {
                Some('\\') => self.next_char(),
                Some(_) => return Ok(text.to_owned()),
                None => return self.expected(&format!("a closing {closer}")),
            };
        }
    }

    fn backquotes(&mut self, context: Context) -> Parsed<Piece> {
        self.eat("`");
        let raw = self.until_unescaped('`')?;
        let (mut script, mut chars) = (String::new(), raw.chars().peekable());
        while let Some(c) = chars.next() {
            let escapable =
                |next: &char| matches!(next, '$' | '`' | '\\') || (*next == '"' && context == Context::DoubleQuotes);
            script.push(if c == '\\' { chars.next_if(escapable).unwrap_or(c) } else { c });
        }
        let mut inner = self.for_inner(&script);
        let list = inner.nested(Parser::list)?;
        inner.end_of_input().map(|()| Piece::Substitution(list))
    }

    fn dollar(&mut self, context: Context, word: &mut Word) -> Parsed<()> {
        self.eat("$");
        while self.eat("\\\n") {}
        let piece = if let Some(expression) = self.arithmetic("((")? {
            expression
        } else if self.eat("(") {
            Piece::Substitution(self.substitution()?)
        } else if self.eat("{") {
            self.nested(|parser| parser.braced_parameter(context))?
        } else if !context.is_quoted() && self.eat("'") {
            let text = unescape(&self.until_unescaped('\'')?);
            Piece::Literal(text.split('\0').next().unwrap_or_default().to_owned())
        } else if !context.is_quoted() && self.rest.starts_with('"') {
            self.double_quotes()?
        } else if let Some(name) = self.parameter_name(false) {
            Piece::Parameter(Box::new(Parameter {
                name,
                prefix: None,
                index: None,
                operator: "",
                argument: Vec::new(),
            }))
        } else {
            Piece::Literal("$".to_owned())
        };
        word.push(piece);
        Ok(())
    }

    fn parameter_name(&mut self, braced: bool) -> Option<String> {
        let name = leading_name(self.rest);
        match self.rest.chars().next()? {
            _ if !name.is_empty() => self.eat(name).then(|| name.to_owned()),
            '0'..='9' if braced => Some(self.take_while(|c| c.is_ascii_digit()).to_owned()),
            '0'..='9' | '@' | '*' | '#' | '?' | '-' | '$' | '!' => self.next_char().map(String::from),
            _ => None,
        }
    }

    fn braced_parameter(&mut self, context: Context) -> Parsed<Piece> {
        let alone = self.rest.get(1..2) == Some("}");
        let prefix = ['#', '!'].into_iter().find(|prefix| !alone && self.eat(prefix.encode_utf8(&mut [0; 4])));
        let Some(name) = self.parameter_name(true) else { return self.expected("a variable's name") };
        let index = match self.rest.strip_prefix('[').and_then(|inside| matching(inside, '[', ']')) {
            Some((inside, after)) => {
                self.rest = after;
                Some(self.quoted_text(inside)?)
            }
            None => None,
        };
        let operator = OPERATORS.into_iter().find(|operator| self.eat(operator)).unwrap_or_default();
        let is_pattern = operator.starts_with(['#', '%', '/']);
        let inner = if context.is_quoted() && !is_pattern { Context::BracesInQuotes } else { Context::Braces };
        let mut argument = Vec::new();
        self.pieces(inner, &mut argument)?;
        self.require("}").map(|()| Piece::Parameter(Box::new(Parameter { name, prefix, index, operator, argument })))
    }

    fn substitution(&mut self) -> Parsed<super::syntax::List> {
        let outer = (std::mem::take(&mut self.pending), std::mem::replace(&mut self.in_substitution, true));
        let list = self.nested(Self::list)?;
        let unread = std::mem::take(&mut self.pending);
        (self.pending, self.in_substitution) = outer;
        if !unread.is_empty() {
            return self.expected("the here-document before `)`");
        }
        self.require(")").map(|()| list)
    }

    /// As in bash, `((` begins arithmetic only if it is closed by `))`; otherwise it is two parentheses.
    pub(super) fn arithmetic(&mut self, opener: &str) -> Parsed<Option<Piece>> {
        let closed = self.rest.strip_prefix(opener).and_then(|inside| matching(inside, '(', ')'));
        let Some((inside, after)) = closed.and_then(|(inside, after)| Some((inside, after.strip_prefix(')')?))) else {
            return Ok(None);
        };
        self.rest = after;
        self.quoted_text(inside).map(|word| Some(Piece::Arithmetic(word)))
    }

    /// Parses text in which only `$`, backquotes and backslashes are special.
    fn quoted_text(&mut self, text: &str) -> Parsed<Word> {
        let mut word = Vec::new();
        self.for_inner(text).nested(|inner| inner.pieces(Context::Document, &mut word)).map(|()| word)
    }

    pub(super) fn announce_document(&mut self, strips_tabs: bool) -> Parsed<Rc<OnceCell<Word>>> {
        let start = self.rest;
        let mut delimiter = String::new();
        // A delimiter is unquoted but never expanded.
        while let Some(c) = self.rest.chars().next().filter(|&c| !ends_word(c)) {
            self.next_char();
            match c {
                '\'' | '"' => {
                    delimiter.push_str(self.take_while(|next| next != c && (c == '\'' || next != '\\')));
                    self.require(c.encode_utf8(&mut [0; 4]))?;
                }
                '\\' if !self.rest.starts_with('\n') => delimiter.extend(self.next_char()),
                '\\' | '$' | '`' => return self.expected("a plain word to end the here-document"),
                _ => delimiter.push(c),
            }
        }
        let typed = self.since(start);
        if typed.is_empty() {
            return self.expected("a word to end the here-document");
        }
        let body = Rc::new(OnceCell::new());
        self.pending.push(PendingDocument {
            quoted: typed != delimiter,
            delimiter,
            strips_tabs,
            body: Rc::clone(&body),
        });
        Ok(body)
    }

    pub(super) fn read_documents(&mut self) -> Parsed<()> {
        for document in std::mem::take(&mut self.pending) {
            let text = self.document_text(&document);
            let word = if document.quoted { vec![Piece::Literal(text)] } else { self.quoted_text(&text)? };
            document.body.get_or_init(|| word);
        }
        Ok(())
    }

    fn document_text(&mut self, document: &PendingDocument) -> String {
        let mut text = String::new();
        while !self.rest.is_empty() {
            if document.strips_tabs {
                self.take_while(|c| c == '\t');
            }
            // Bash also ends a document at `EOF)`, where that closes the substitution around it.
            let after = self.rest.strip_prefix(document.delimiter.as_str()).filter(|_| self.in_substitution);
            if let Some(after) = after.filter(|after| after.lines().next().is_some_and(|line| line.contains(')'))) {
                self.rest = after;
                break;
            }
            let mut line = self.take_while(|c| c != '\n').to_owned();
            while self.eat("\n") && !document.quoted && (line.len() - line.trim_end_matches('\\').len()) % 2 == 1 {
                line.pop();
                line.push_str(self.take_while(|c| c != '\n'));
            }
            if line == document.delimiter {
                break;
            }
            text.extend([line.as_str(), "\n"]);
        }
        text
    }
}

fn push_text(word: &mut Word, text: &str, quoted: bool) {
    match (word.last_mut(), quoted) {
        (Some(Piece::Literal(last)), true) | (Some(Piece::Bare(last)), false) => last.push_str(text),
        (_, true) => word.push(Piece::Literal(text.to_owned())),
        (_, false) => word.push(Piece::Bare(text.to_owned())),
    }
}

fn is_assignment_start(word: &[Piece]) -> bool {
    super::syntax::bare(word).is_some_and(|text| {
        let name = leading_name(text);
        !name.is_empty() && matches!(text.strip_prefix(name), Some("=" | "+="))
    })
}

/// Splits the text after an opening bracket into what the bracket encloses and what follows.
fn matching(text: &str, open: char, close: char) -> Option<(&str, &str)> {
    let mut depth = 0_usize;
    for (at, c) in text.char_indices() {
        if c == close && depth == 0 {
            return text.get(..at).zip(text.get(at + 1..));
        }
        depth = depth + usize::from(c == open) - usize::from(c == close);
    }
    None
}
