//! A recursive-descent parser for bash commands. It never backtracks, so its time is linear in the input.
//!
//! Words, quoting and here-documents are in [`super::words`].

use std::cell::Cell;
use std::rc::Rc;

use super::MAX_NESTING;
use super::syntax::{Command, Form, Item, Link, List, Redirect, Route, Word, bare, leading_name};
use super::words::PendingDocument;
use crate::text::excerpt;

/// A word costs the tree some hundreds of bytes, however short it is.
const MAX_WORDS: usize = 100_000;
const CLOSERS: [&str; 8] = ["then", "elif", "else", "fi", "do", "done", "esac", "}"];

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum SyntaxError {
    #[error("has a syntax error on line {line}: expected {expected}")]
    Expected { line: usize, expected: String },
    #[error("nests deeper than the limit of {MAX_NESTING} levels")]
    TooDeep,
    #[error("has more than the limit of {MAX_WORDS} words and commands")]
    TooLong,
}

pub(super) type Parsed<T> = Result<T, SyntaxError>;

pub(super) struct Parser<'a> {
    source: &'a str,
    pub rest: &'a str,
    pub depth: usize,
    pub pending: Vec<PendingDocument>,
    pub in_substitution: bool,
    /// Shared with the parsers of backquotes and here-documents.
    words: Rc<Cell<usize>>,
}

/// Bash runs the commands before a syntax error, so they are returned along with it.
pub(crate) fn parse(source: &str, depth: usize) -> (List, Option<SyntaxError>) {
    let mut parser = Parser::new(source, depth);
    let mut list = Vec::new();
    let error = parser.items(&mut list).and_then(|()| parser.end_of_input()).err();
    (list, error)
}

impl<'a> Parser<'a> {
    fn new(source: &'a str, depth: usize) -> Self {
        Self { source, rest: source, depth, pending: Vec::new(), in_substitution: false, words: Rc::default() }
    }

    pub(super) fn for_inner<'b>(&self, source: &'b str) -> Parser<'b> {
        Parser { words: Rc::clone(&self.words), ..Parser::new(source, self.depth) }
    }

    pub(super) fn count_word(&self) -> Parsed<()> {
        self.words.set(self.words.get() + 1);
        if self.words.get() > MAX_WORDS { Err(SyntaxError::TooLong) } else { Ok(()) }
    }

    pub(super) fn expected<T>(&self, expected: &str) -> Parsed<T> {
        let line = self.since(self.source).matches('\n').count() + 1;
        Err(SyntaxError::Expected { line, expected: expected.to_owned() })
    }

    pub(super) fn end_of_input(&self) -> Parsed<()> {
        if self.rest.is_empty() {
            Ok(())
        } else {
            self.expected(&format!("a command, not `{}`", excerpt(self.rest, 12)))
        }
    }

    /// What was consumed since `self.rest` was `start`.
    pub(super) fn since(&self, start: &'a str) -> &'a str {
        start.get(..start.len().saturating_sub(self.rest.len())).unwrap_or_default()
    }

    pub(super) fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    pub(super) fn require(&mut self, text: &str) -> Parsed<()> {
        if self.eat(text) { Ok(()) } else { self.expected(&format!("`{text}`")) }
    }

    pub(super) fn take_while(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let start = self.rest;
        self.rest = start.trim_start_matches(wanted);
        self.since(start)
    }

    pub(super) fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Parsed<T>) -> Parsed<T> {
        if self.depth >= MAX_NESTING {
            return Err(SyntaxError::TooDeep);
        }
        self.depth += 1;
        let result = parse(self);
        self.depth -= 1;
        result
    }

    fn skip_blanks(&mut self) {
        while !self.take_while(|c| c == ' ' || c == '\t').is_empty() || self.eat("\\\n") {}
        if self.rest.starts_with('#') {
            self.take_while(|c| c != '\n');
        }
    }

    pub(super) fn skip_lines(&mut self) -> Parsed<()> {
        self.skip_blanks();
        while self.eat("\n") {
            self.read_documents()?;
            self.skip_blanks();
        }
        Ok(())
    }

    fn at_keyword(&self, keyword: &str) -> bool {
        self.rest.strip_prefix(keyword).is_some_and(|after| after.chars().next().is_none_or(ends_word))
    }

    fn eat_keyword(&mut self, keyword: &str) -> bool {
        self.skip_blanks();
        self.at_keyword(keyword) && self.eat(keyword)
    }

    fn require_keyword(&mut self, keyword: &str) -> Parsed<()> {
        self.skip_lines()?;
        if self.eat_keyword(keyword) { Ok(()) } else { self.expected(&format!("`{keyword}`")) }
    }

    pub(super) fn list(&mut self) -> Parsed<List> {
        let mut list = Vec::new();
        self.items(&mut list).map(|()| list)
    }

    fn at_list_end(&self) -> bool {
        self.rest.is_empty()
            || [")", ";;", ";&"].iter().any(|closer| self.rest.starts_with(closer))
            || CLOSERS.iter().any(|closer| self.at_keyword(closer))
    }

    fn items(&mut self, list: &mut List) -> Parsed<()> {
        loop {
            self.skip_lines()?;
            if self.at_list_end() {
                return Ok(());
            }
            let chain = self.chain()?;
            let background = self.eat("&");
            list.push(Item { chain, background });
            if !(background || self.at_list_end() || self.eat(";") || self.rest.starts_with('\n')) {
                return self.expected("`;` or a new line");
            }
        }
    }

    fn chain(&mut self) -> Parsed<Vec<(Link, Vec<Command>)>> {
        let mut chain = vec![(Link::And, self.pipeline()?)];
        while let Some(link) = self.eat("&&").then_some(Link::And).or_else(|| self.eat("||").then_some(Link::Or)) {
            self.skip_lines()?;
            chain.push((link, self.pipeline()?));
        }
        Ok(chain)
    }

    fn pipeline(&mut self) -> Parsed<Vec<Command>> {
        while self.eat_keyword("!") || self.eat_keyword("coproc") || self.eat_time() {}
        let mut commands = vec![self.command()?];
        while !self.rest.starts_with("||") && (self.eat("|&") || self.eat("|")) {
            self.skip_lines()?;
            commands.push(self.command()?);
        }
        Ok(commands)
    }

    fn eat_time(&mut self) -> bool {
        let found = self.eat_keyword("time");
        while found && (self.eat_keyword("-p") || self.eat_keyword("--")) {}
        found
    }

    fn command(&mut self) -> Parsed<Command> {
        self.count_word()?;
        self.skip_blanks();
        let start = self.rest;
        let mut redirects = Vec::new();
        let form = match self.compound()? {
            Some(form) => {
                while self.redirect(&mut redirects)? {}
                form
            }
            None => self.simple(&mut redirects)?,
        };
        Ok(Command { form, redirects, text: excerpt(self.since(start), 200) })
    }

    fn compound(&mut self) -> Parsed<Option<Form>> {
        if let Some(expression) = self.arithmetic("((")? {
            return Ok(Some(Form::Test(vec![vec![expression]])));
        }
        let parse: fn(&mut Self) -> Parsed<Form> = if self.eat("(") {
            |parser| parser.list().and_then(|list| parser.require(")").map(|()| Form::Subshell(list)))
        } else if self.eat_keyword("{") {
            |parser| parser.list_until("}").map(Form::Group)
        } else if self.eat_keyword("if") {
            Self::if_clause
        } else if self.eat_keyword("while") || self.eat_keyword("until") {
            |parser| Ok(Form::While { condition: parser.list()?, body: parser.loop_body()? })
        } else if self.eat_keyword("for") || self.eat_keyword("select") {
            Self::for_clause
        } else if self.eat_keyword("case") {
            Self::case_clause
        } else if self.eat_keyword("[[") {
            Self::test_clause
        } else if self.eat_keyword("function") {
            |parser| parser.required_word().and_then(|name| parser.function(&name))
        } else {
            return Ok(None);
        };
        self.nested(parse).map(Some)
    }

    fn list_until(&mut self, keyword: &str) -> Parsed<List> {
        let list = self.list()?;
        self.require_keyword(keyword).map(|()| list)
    }

    fn loop_body(&mut self) -> Parsed<List> {
        self.skip_lines()?;
        if self.eat_keyword("{") {
            return self.list_until("}");
        }
        self.require_keyword("do")?;
        self.list_until("done")
    }

    fn if_clause(&mut self) -> Parsed<Form> {
        let mut arms = vec![(self.list_until("then")?, self.list()?)];
        while self.eat_keyword("elif") {
            arms.push((self.list_until("then")?, self.list()?));
        }
        let complete = self.eat_keyword("else");
        if complete {
            arms.push((Vec::new(), self.list()?));
        }
        self.require_keyword("fi").map(|()| Form::Branches { words: Vec::new(), arms, complete })
    }

    fn for_clause(&mut self) -> Parsed<Form> {
        self.skip_blanks();
        if let Some(expression) = self.arithmetic("((")? {
            self.skip_blanks();
            self.eat(";");
            let test = Command { form: Form::Test(vec![vec![expression]]), redirects: Vec::new(), text: String::new() };
            let condition = vec![Item { chain: vec![(Link::And, vec![test])], background: false }];
            return Ok(Form::While { condition, body: self.loop_body()? });
        }
        let name = bare(&self.required_word()?).unwrap_or_default().to_owned();
        self.skip_lines()?;
        let words = self.eat_keyword("in").then(|| self.words()).transpose()?;
        self.eat(";");
        Ok(Form::For { name, words, body: self.loop_body()? })
    }

    fn case_clause(&mut self) -> Parsed<Form> {
        let (mut words, mut arms) = (vec![self.required_word()?], Vec::new());
        self.require_keyword("in")?;
        loop {
            self.skip_lines()?;
            if self.eat_keyword("esac") {
                return Ok(Form::Branches { words, arms, complete: false });
            }
            self.eat("(");
            words.push(self.required_word()?);
            while self.eat("|") {
                words.push(self.required_word()?);
            }
            self.require(")")?;
            arms.push((Vec::new(), self.list()?));
            if !(self.eat(";;&") || self.eat(";;") || self.eat(";&") || self.at_keyword("esac")) {
                return self.expected("`;;` or `esac`");
            }
        }
    }

    fn test_clause(&mut self) -> Parsed<Form> {
        let mut words = Vec::new();
        loop {
            if self.at_keyword("]]") {
                return self.require("]]").map(|()| Form::Test(words));
            }
            match self.word()? {
                Some(word) => words.push(word),
                None if self.rest.is_empty() || self.rest.starts_with(';') => return self.expected("`]]`"),
                None => self.rest = self.rest.get(1..).unwrap_or_default(),
            }
            while self.eat("\\\n") {}
        }
    }

    fn function(&mut self, name: &Word) -> Parsed<Form> {
        if self.rest.strip_prefix('(').is_some_and(|after| after.trim_start_matches([' ', '\t']).starts_with(')')) {
            self.take_while(|c| c != ')');
            self.eat(")");
        }
        self.skip_lines()?;
        let body = self.nested(Self::command)?;
        match (bare(name), &body.form) {
            (None, _) | (_, Form::Simple(_)) => self.expected("a function's name and a body in braces"),
            (Some(name), _) => Ok(Form::Function { name: name.to_owned(), body: Rc::new(body) }),
        }
    }

    fn simple(&mut self, redirects: &mut Vec<Redirect>) -> Parsed<Form> {
        if self.at_list_end() {
            return self.expected("a command");
        }
        let mut words = Vec::new();
        loop {
            if self.redirect(redirects)? {
                continue;
            }
            match self.word()? {
                Some(word) => words.push(word),
                None => break,
            }
        }
        match words.as_slice() {
            [] if redirects.is_empty() => self.expected("a command"),
            [name] if self.rest.starts_with('(') => self.function(name),
            _ => Ok(Form::Simple(words)),
        }
    }

    fn words(&mut self) -> Parsed<Vec<Word>> {
        let mut words = Vec::new();
        self.skip_blanks();
        while let Some(word) = self.word()? {
            words.push(word);
            self.skip_blanks();
        }
        Ok(words)
    }

    fn required_word(&mut self) -> Parsed<Word> {
        self.skip_blanks();
        let word = self.word()?;
        self.skip_blanks();
        word.map_or_else(|| self.expected("a word"), Ok)
    }

    /// Parses one redirection if one comes next, and says whether it did.
    fn redirect(&mut self, redirects: &mut Vec<Redirect>) -> Parsed<bool> {
        self.skip_blanks();
        let start = self.rest;
        let descriptor = match self.rest.strip_prefix('{').map(leading_name) {
            Some(name) if !name.is_empty() && self.eat(&format!("{{{name}}}")) => Some(u32::MAX),
            _ => self.take_while(|c| c.is_ascii_digit()).parse().ok(),
        };
        let operators = ["<<<", "<<-", "<<", "<>", "<&", "<(", "<", ">>", ">|", ">&", ">(", ">", "&>>", "&>"];
        let Some(operator) = operators
            .into_iter()
            .find(|operator| self.eat(operator))
            .filter(|found| !found.ends_with('(') && (descriptor.is_none() || !found.starts_with('&')))
        else {
            self.rest = start;
            return Ok(false);
        };
        let route = match operator {
            "<<" | "<<-" => {
                self.skip_blanks();
                Route::HereDocument(self.announce_document(operator == "<<-")?)
            }
            "<<<" => Route::HereString(self.required_word()?),
            "<" => Route::Read(self.required_word()?),
            "<&" | ">&" => Route::Duplicate(self.required_word()?),
            ">>" | "&>>" | "<>" => Route::Append(self.required_word()?),
            _ => Route::Write(self.required_word()?),
        };
        redirects.push(Redirect { descriptor, route });
        Ok(true)
    }
}

pub(super) fn ends_word(c: char) -> bool {
    matches!(c, ' ' | '\t' | '\n' | ';' | '&' | '|' | '(' | ')' | '<' | '>')
}
