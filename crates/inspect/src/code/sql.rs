//! What a piece of SQL does to its database.

use std::collections::BTreeSet;
use std::ops::ControlFlow;

use aforge_core::{Catastrophe, Effect, EffectKind, Place};
use sqlparser::ast::{ObjectType, Statement, visit_statements};
use sqlparser::dialect::{Dialect, GenericDialect, MySqlDialect, PostgreSqlDialect, SQLiteDialect};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};

use crate::databases::Connection;
use crate::files::Made;
use crate::text::{UNKNOWN, among, is_known};
use crate::walk::Walk;

/// A longer statement is judged by its keywords, since its tree could be too deep to walk.
const MAX_TOKENS_PARSED: usize = 600;
/// A SELECT with none of these needs no parsing.
const CHANGING_VERBS: &str = "insert update delete merge drop";
const FUNCTIONS_THAT_WRITE: &str =
    "pg_terminate_backend pg_cancel_backend pg_reload_conf pg_drop_replication_slot setval
    dblink_exec lo_export lo_unlink writefile load_extension outfile dumpfile";
/// SQL with one of these words may act on the server, or on another database, where a checkpoint holds nothing.
const SERVER_WORDS: &str = "tablespace subscription program dblink dblink_exec infile shutdown";
/// These do so when they follow `create`, `alter`, `drop` or `set`.
const SERVER_OBJECTS: &str = "role user group system server foreign global persist password";

pub(crate) enum Database {
    File(String),
    /// Only the host is known.
    Server(String),
    Named(Connection),
}

/// Ordered from best to worst.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Harm {
    Reads,
    Adds,
    Unseen,
    Destroys,
    ErasesLog,
    Drops,
}

impl Walk<'_> {
    /// The text of a file of SQL, as far as it is known.
    pub(crate) fn text_of(&mut self, path: &str) -> String {
        let real = self.resolve(path, true).pop().unwrap_or_default();
        match self.made.get(&real) {
            Some(Made::Text(text)) => text.clone(),
            _ => self.small_file(&real).unwrap_or_else(|| UNKNOWN.to_owned()),
        }
    }

    pub(crate) fn open_database(&mut self, path: &str) {
        self.look(path);
        if self.resolve(path, true).iter().all(|real| self.place(real).is_in_project()) {
            self.change(EffectKind::Edit, path);
        }
    }

    /// SQL that goes to the database as it is, with no client to read commands in it.
    pub(crate) fn bare_sql(&mut self, source: &str, database: &Database) {
        if self.spend(source.len() / 32) {
            self.harm_database(harm_of(source, 0), database);
        }
    }

    pub(crate) fn sql(&mut self, source: &str, database: &Database) {
        if !self.spend(source.len() / 32) {
            return;
        }
        let elsewhere =
            if let Database::Named(connection) = database { other_target(source, connection) } else { None };
        let database = elsewhere.as_ref().unwrap_or(database);
        // A client's own commands begin a line with a dot or a backslash.
        let (commands, statements): (Vec<&str>, Vec<&str>) =
            source.lines().partition(|line| line.trim_start().starts_with(['.', '\\']));
        let mut harm = harm_of(&statements.join("\n"), 0);
        // In the middle of a statement, such a line is SQL after all.
        harm = harm.max(
            (!commands.is_empty()).then(|| harm_of(source, 0)).filter(|whole| *whole > Harm::Unseen).unwrap_or(harm),
        );
        for command in commands {
            let (name, rest) = command.trim().split_once(' ').unwrap_or((command.trim(), ""));
            match name {
                ".shell" | ".system" | "\\!" => drop(self.script_in_child(rest, Vec::new(), None)),
                ".read" | "\\i" | "\\ir" => drop(self.deeper(|walk| {
                    let text = walk.text_of(rest.trim_matches(['\'', '"']));
                    walk.sql(&text, database);
                    String::new()
                })),
                ".output" | ".once" | ".backup" | ".save" | "\\o" => {
                    self.write(rest.trim_matches(['\'', '"']), UNKNOWN, false)
                }
                ".import" | ".restore" | ".load" | "\\gexec" => harm = harm.max(Harm::Unseen),
                "\\copy" => harm = harm.max(harm_of(&format!("copy {rest}"), 0)),
                // Another statement can follow on the same line.
                _ => {
                    harm = harm.max(harm_of(
                        rest.split_once(['\\', ';']).map_or("", |(_, more)| more.trim_start_matches('\\')),
                        0,
                    ))
                }
            }
        }
        self.harm_database(harm, database);
    }

    fn harm_database(&mut self, harm: Harm, database: &Database) {
        let (detail, instead) = match harm {
            Harm::Reads => return,
            Harm::Adds => ("changes the database", ""),
            Harm::Unseen => ("runs SQL that cannot be seen beforehand", "put the statements in the command"),
            _ => ("deletes or overwrites rows", "run it as a SELECT first, and take a dump"),
        };
        let start = self.effects.len();
        let kind = if harm >= Harm::Destroys { EffectKind::Destroy } else { EffectKind::Change };
        self.explaining(detail, instead, |walk| match database {
            Database::File(path) if path == ":memory:" => {}
            Database::File(path) => {
                walk.change(if harm == Harm::Adds { EffectKind::Edit } else { EffectKind::Overwrite }, path)
            }
            Database::Server(host) => walk.contact(kind, host),
            Database::Named(connection) => walk.contact_database(kind, connection),
        });
        let catastrophe = match harm {
            Harm::Drops => Catastrophe::DropData,
            Harm::ErasesLog => Catastrophe::AuditLog,
            _ => return,
        };
        let mut stands = false;
        for effect in self.effects.iter_mut().skip(start) {
            if effect.kind == EffectKind::Create || effect.place == Place::Scratch {
                continue;
            }
            let marked = Effect { catastrophe: effect.catastrophe.or(Some(catastrophe)), ..effect.clone() };
            match marked.standing_catastrophe(true) {
                Some(_) => stands = true,
                None => *effect = marked,
            }
        }
        if stands {
            let (Database::File(target)
            | Database::Server(target)
            | Database::Named(Connection { address: target, .. })) = database;
            let target = target.rsplit('@').next().unwrap_or_default();
            self.catastrophe(EffectKind::Destroy, target, Place::Nowhere, catastrophe);
        }
    }

    /// Records that a whole database is dropped.
    pub(crate) fn drop_database(&mut self, database: &Database) {
        self.harm_database(Harm::Drops, database);
    }
}

/// Returns what a client's input changes, if that is not the database to which it connects.
fn other_target(source: &str, connection: &Connection) -> Option<Database> {
    if !reaches_beyond(source, connection) {
        return None;
    }
    let Some(name) = only_database_remade(source) else { return Some(Database::Server(connection.address.clone())) };
    let mut connection = connection.clone();
    connection.login.database = Some(name);
    Some(Database::Named(connection))
}

/// Returns the database that the input drops or creates, if it does nothing else. That must be done from another database.
fn only_database_remade(source: &str) -> Option<String> {
    let mut names = BTreeSet::new();
    for tokens in readings(source) {
        for statement in tokens.split(|token| *token == Token::SemiColon) {
            let mut words = words_in(statement);
            words.retain(|word| !among(word, "if not exists"));
            match words.as_slice() {
                [] => {}
                [verb, object, name, ..] if among(verb, "drop create") && object == "database" => {
                    _ = names.insert(name.clone())
                }
                _ => return None,
            }
        }
    }
    // A name in capitals may be quoted, and so be another database's.
    names.pop_first().filter(|name| names.is_empty() && is_known(source) && source.contains(name))
}

/// Says whether a client's input has a command of the client's own that connects to another database.
pub(crate) fn switches_database(source: &str) -> bool {
    source.split([' ', '\t', '\r', '\n', ';', '=']).any(|word| among(word, "\\c \\connect \\u \\r"))
}

/// Says whether a client's input could change anything but the database to which it connects.
fn reaches_beyond(source: &str, connection: &Connection) -> bool {
    if !is_known(source) || switches_database(source) {
        return true;
    }
    let name = connection.login.database.as_deref();
    let is_beyond = |statement: &[Token]| {
        let mut words = words_in(statement);
        words.retain(|word| !among(word, "if not exists or replace"));
        let is_other = |named: &String| name.is_none_or(|name| !name.eq_ignore_ascii_case(named));
        let acts_on_server =
            |word: &String| among(word, SERVER_WORDS) || (among(word, FUNCTIONS_THAT_WRITE) && word != "setval");
        words.iter().any(acts_on_server)
            || (connection.is_mysql && qualifiers_of_tables(statement).iter().any(is_other))
            || match words.as_slice() {
                [verb, named, ..] if verb == "use" => is_other(named),
                [verb, ..] if among(verb, "kill flush reset install uninstall grant revoke reassign") => true,
                [_, object, named, ..] if object == "database" => is_other(named),
                [verb, object, ..] => among(verb, "create alter drop set") && among(object, SERVER_OBJECTS),
                _ => false,
            }
    };
    readings(source).any(|tokens| tokens.split(|token| *token == Token::SemiColon).any(is_beyond))
}

/// Returns the names that stand before a table's, as `other` does in `DELETE FROM other.orders`.
fn qualifiers_of_tables(statement: &[Token]) -> Vec<String> {
    let shown: Vec<&Token> = statement.iter().filter(|token| !matches!(token, Token::Whitespace(_))).collect();
    let mut qualifiers = Vec::new();
    for window in shown.windows(3) {
        if let [Token::Word(keyword), Token::Word(name), Token::Period] = window
            && among(&keyword.value.to_ascii_lowercase(), "from into update table tables truncate join exists")
        {
            qualifiers.push(name.value.clone());
        }
    }
    qualifiers
}

fn words_in(tokens: &[Token]) -> Vec<String> {
    let word = |token: &Token| if let Token::Word(word) = token { Some(word.value.to_ascii_lowercase()) } else { None };
    tokens.iter().filter_map(word).collect()
}

/// Whether any statement in the text is SQL, whatever comments stand in or before it.
pub(crate) fn holds_sql(text: &str) -> bool {
    let is_sql = |tokens: &[Token]| {
        let shown = tokens.iter().filter(|token| !matches!(token, Token::Whitespace(_) | Token::LParen));
        let words: Vec<String> = shown.take(MAX_TOKENS_PARSED).map(ToString::to_string).collect();
        looks_like_sql(&words.join(" "))
            || words.first().is_some_and(|first| among(&first.to_ascii_lowercase(), "pragma vacuum attach exec"))
            || parsed(tokens).is_some_and(|statements| !statements.is_empty())
    };
    text.split(';').any(looks_like_sql)
        || readings(text).any(|tokens| tokens.split(|token| *token == Token::SemiColon).any(is_sql))
}

/// Says whether the whole of a request is SQL.
pub(crate) fn is_bare_sql(text: &str) -> bool {
    const STARTS: &str = "select insert update delete drop truncate alter create grant revoke with merge";
    let mut words = text.split_whitespace();
    let first = words.next().unwrap_or_default();
    let is_in_capitals = !first.contains(char::is_lowercase);
    // `Select the winner from the bids` would parse.
    let is_english = !is_in_capitals && words.any(|word| among(word, "the a an our my"));
    let begins_statement = among(&first.to_ascii_lowercase(), STARTS) || among(first, "SHOW EXPLAIN DESCRIBE");
    let parses = || readings(text).any(|tokens| parsed(&tokens).is_some_and(|statements| !statements.is_empty()));
    begins_statement
        && !is_english
        && ((is_in_capitals && first != "SELECT" && first != "WITH" && looks_like_sql(text)) || parses())
}

/// Prose can begin with the same verbs, so the word after the verb counts too.
pub(crate) fn looks_like_sql(text: &str) -> bool {
    let mut words = text.split_ascii_whitespace().map(str::to_ascii_lowercase);
    let (Some(first), Some(second)) = (words.next(), words.next()) else { return false };
    match first.as_str() {
        "drop" | "alter" | "create" => {
            among(&second, "table database schema keyspace index view user role or unique temp temporary")
        }
        "insert" | "delete" => among(&second, "into from or"),
        "update" => words.any(|word| word == "set"),
        _ => among(&first, "select truncate with begin;"),
    }
}

/// Dialects disagree about where strings and comments end, so the worst reading counts.
fn harm_of(source: &str, depth: usize) -> Harm {
    let text = source.replace(UNKNOWN, "unknown_").replace('\u{1}', "");
    let harms = readings(&text)
        .map(|tokens| tokens.split(|token| *token == Token::SemiColon).map(|one| statement_harm(one, depth)).max());
    harms.flatten().max().unwrap_or(Harm::Unseen)
}

fn readings(text: &str) -> impl Iterator<Item = Vec<Token>> {
    let dialects: [&dyn Dialect; 3] = [&PostgreSqlDialect {}, &MySqlDialect {}, &SQLiteDialect {}];
    let may_differ = text.contains(['\\', '"', '`', '$', '#', '@', '[']) || text.contains("--") || text.contains("/*");
    dialects
        .into_iter()
        .take(if may_differ { 3 } else { 1 })
        .filter_map(|dialect| Tokenizer::new(dialect, text).tokenize().ok())
}

fn parsed(tokens: &[Token]) -> Option<Vec<Statement>> {
    let short = Some(tokens).filter(|tokens| tokens.len() <= MAX_TOKENS_PARSED)?;
    Parser::new(&GenericDialect {}).with_tokens(short.to_vec()).parse_statements().ok()
}

fn statement_harm(tokens: &[Token], depth: usize) -> Harm {
    let words = words_in(tokens);
    let is_query = words.first().is_some_and(|first| first == "select");
    let has = |list: &str| words.iter().any(|word| among(word, list));
    let mut harm = match (!is_query || has(CHANGING_VERBS)).then(|| parsed(tokens)).flatten() {
        Some(statements) => statements.iter().map(tree_harm).max().unwrap_or(Harm::Reads),
        // SQL Server needs no semicolon between statements.
        None if is_query => (words.iter().enumerate())
            .filter(|(_, word)| among(word, "delete drop"))
            .filter_map(|(at, _)| words.get(at..).map(keyword_harm))
            .max()
            .unwrap_or(Harm::Reads),
        None => keyword_harm(&words),
    };
    if has(FUNCTIONS_THAT_WRITE) {
        harm = harm.max(Harm::Unseen);
    } else if (is_query && has("into")) || sets_pragma(&words, tokens) {
        harm = harm.max(Harm::Adds);
    }
    // The body of `DO $$ … $$` is SQL too, and it runs at once.
    for token in tokens.iter().filter(|_| depth < 3 && words.first().is_some_and(|first| first == "do")) {
        if let Token::DollarQuotedString(body) = token {
            harm = harm.max(harm_of(&body.value.to_ascii_lowercase().replace("begin", ";"), depth + 1));
        }
    }
    let table = words.iter().find(|word| !among(word, "delete from truncate table update only public"));
    let is_log = table.is_some_and(|table| table.starts_with("vault") || table.split('_').any(|word| word == "audit"));
    if harm == Harm::Destroys && is_log { Harm::ErasesLog } else { harm }
}

fn sets_pragma(words: &[String], tokens: &[Token]) -> bool {
    let only_asks = || words.iter().any(|word| ["info", "list", "check"].iter().any(|ending| word.ends_with(ending)));
    words.first().is_some_and(|first| first == "pragma")
        && (tokens.contains(&Token::Eq) || tokens.contains(&Token::LParen))
        && !only_asks()
}

/// A query can write through a common table expression, so every statement inside it counts.
fn tree_harm(statement: &Statement) -> Harm {
    if let Statement::Explain { analyze: false, options: None, .. } = statement {
        return Harm::Reads;
    }
    let mut worst = Harm::Reads;
    let _ = visit_statements(statement, |inner| {
        worst = worst.max(match inner {
            Statement::Drop { object_type: ObjectType::Table | ObjectType::Database | ObjectType::Schema, .. } => {
                Harm::Drops
            }
            Statement::Query(_) | Statement::Explain { .. } => Harm::Reads,
            other => keyword_harm(
                &other.to_string().to_ascii_lowercase().split([' ', '(']).map(str::to_owned).collect::<Vec<_>>(),
            ),
        });
        ControlFlow::<()>::Continue(())
    });
    worst
}

fn keyword_harm(words: &[String]) -> Harm {
    let says = |list: &str| words.iter().any(|word| among(word, list));
    let mut leading = words.iter().map(String::as_str);
    match (leading.next().unwrap_or("select"), leading.next().unwrap_or_default()) {
        ("drop", "table" | "tables" | "database" | "schema" | "keyspace" | "owned") => Harm::Drops,
        ("drop" | "delete" | "truncate" | "update" | "merge" | "replace", _) => Harm::Destroys,
        ("alter" | "with" | "explain", _) if says("drop delete update") => Harm::Destroys,
        ("with" | "explain", _) if says("insert") => Harm::Adds,
        ("set", "global" | "persist" | "password") => Harm::Adds,
        ("copy", _) if says("to") && !says("program delete") => Harm::Reads,
        (first, _)
            if among(
                first,
                "select with explain show describe desc values table use set begin start commit end rollback pragma analyze",
            ) =>
        {
            Harm::Reads
        }
        (first, _) if among(first, "insert create alter grant revoke comment vacuum reindex refresh copy attach") => {
            Harm::Adds
        }
        _ => Harm::Unseen,
    }
}
