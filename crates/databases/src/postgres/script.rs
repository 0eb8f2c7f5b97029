//! Reads the script that `pg_dump --create` writes: to sum it up, and to run it again in one transaction.
//!
//! Each object in it has a header, such as `-- Name: users; Type: TABLE; Schema: public; Owner: app`. The database's own
//! objects come first, and only among those is a line ever left out, so the body of a function stays as it is.

use std::io::{self, Read, Write};

use aforge_snapshot::{Contents, Table};

use crate::dump::{Outline, Piece, add_to_schema, each_piece, short};

/// A restore gives up if a client keeps a table locked for this long.
const BEGIN: &str = "BEGIN;\nSET lock_timeout = '10s';\nSET statement_timeout = 0;\nSET search_path = pg_catalog;\n";
/// These differ from one dump to the next, or are unknown to an older server.
const LEFT_OUT: [&str; 4] = ["\\restrict ", "\\unrestrict ", "-- Dumped ", "SET transaction_timeout"];
/// Between these two, a statement that fails is passed over.
const TRY: &str = "\\set ON_ERROR_STOP off\n\\set ON_ERROR_ROLLBACK on\n";
const INSIST: &str = "\\set ON_ERROR_STOP on\n\\set ON_ERROR_ROLLBACK off\n";
const RELATIONS: [&str; 4] = ["TABLE", "VIEW", "MATERIALIZED VIEW", "FOREIGN TABLE"];
/// The name of such an object begins with that of its table.
const PARTS_OF_TABLES: [&str; 6] = ["CONSTRAINT", "FK CONSTRAINT", "CHECK CONSTRAINT", "DEFAULT", "TRIGGER", "POLICY"];

/// One of the two parts of a script, which are run in different databases.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Part {
    Creation,
    Contents { is_superuser: bool },
}

#[derive(Default)]
struct Header {
    name: String,
    kind: String,
    schema: String,
}

/// What one piece of the script is.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Line {
    Header,
    Row,
    Other,
}

/// Knows which object the script has come to.
#[derive(Default)]
struct Position {
    header: Header,
    is_past_database: bool,
    is_in_rows: bool,
    is_after_rule: bool,
}

/// Sums up a dump. The order of a table's rows does not count, since it changes by itself.
#[derive(Default)]
pub(crate) struct DumpOutline {
    position: Position,
    contents: Contents,
    statements: blake3::Hasher,
    row: blake3::Hasher,
    /// These sum up the rows since the last header.
    row_count: u64,
    row_sum: u128,
    table: Option<String>,
    restriction_key: Option<Vec<u8>>,
}

impl Header {
    fn parse(piece: Piece<'_>) -> Option<Self> {
        let text = String::from_utf8_lossy(piece.after("-- Name: ").or(piece.after("-- Data for Name: "))?);
        let (name, rest) = text.rsplit_once("; Type: ")?;
        let (kind, rest) = rest.split_once("; Schema: ")?;
        let (schema, _) = rest.rsplit_once("; Owner:")?;
        Some(Self { name: name.to_owned(), kind: kind.to_owned(), schema: schema.to_owned() })
    }

    fn is_of_database(&self) -> bool {
        self.kind.starts_with("DATABASE") || (self.schema == "-" && self.name.starts_with("DATABASE "))
    }

    /// Says whether it may be a superuser's, and so one that the restore has left as it was.
    fn may_be_superusers(&self) -> bool {
        let is_outside_schemas = self.schema == "-" && ["COMMENT", "DATABASE PROPERTIES"].contains(&self.kind.as_str());
        is_outside_schemas || self.kind == "DEFAULT ACL" || (self.kind == "SCHEMA" && self.name == "public")
    }

    fn qualified(&self, table: &str) -> String {
        if self.schema == "public" { table.to_owned() } else { format!("{}.{table}", self.schema) }
    }
}

impl Position {
    fn advance(&mut self, piece: Piece<'_>) -> Line {
        if self.is_in_rows {
            self.is_in_rows = piece.after("\\.\n").is_none();
            return if self.is_in_rows { Line::Row } else { Line::Other };
        }
        let is_after_rule = std::mem::replace(&mut self.is_after_rule, piece.after("--\n").is_some());
        if let Some(header) = Header::parse(piece).filter(|_| is_after_rule) {
            self.is_past_database |= !header.is_of_database();
            self.header = header;
            return Line::Header;
        }
        self.is_in_rows = self.header.kind == "TABLE DATA" && piece.bytes.ends_with(b" FROM stdin;\n");
        Line::Other
    }
}

impl DumpOutline {
    fn table_mut(&mut self) -> Option<&mut Table> {
        self.contents.tables.get_mut(self.table.as_ref()?)
    }

    fn end_rows(&mut self) {
        let (count, sum) = (std::mem::take(&mut self.row_count), std::mem::take(&mut self.row_sum).to_le_bytes());
        if count == 0 {
            return;
        }
        self.statements.update(&sum);
        if let Some(name) = self.table.clone() {
            let table = self.contents.tables.entry(name).or_default();
            (table.rows, table.contents) = (count, sum);
        }
    }

    fn begin_object(&mut self) {
        let header = &self.position.header;
        let (kind, name) = (header.kind.as_str(), header.qualified(&header.name));
        self.table = None;
        if RELATIONS.contains(&kind) {
            self.contents.tables.entry(name.clone()).or_default();
        }
        if RELATIONS.contains(&kind) || kind == "TABLE DATA" {
            self.table = Some(name);
        } else if PARTS_OF_TABLES.contains(&kind) {
            let mut starts = name.rmatch_indices(' ').filter_map(|(at, _)| name.get(..at));
            self.table = starts.find(|start| self.contents.tables.contains_key(*start)).map(str::to_owned);
        }
    }

    /// An index names its table only in its statement: `CREATE INDEX … ON public.users USING …`.
    fn table_of_index(&self, statement: &[u8]) -> Option<String> {
        let header = &self.position.header;
        let statement = String::from_utf8_lossy(statement).replace('"', "");
        let (_, rest) = statement.split_once(&format!(" {}.", header.schema))?;
        Some(header.qualified(rest.split_once(" USING ")?.0))
    }
}

impl Outline for DumpOutline {
    fn take(&mut self, piece: Piece<'_>) -> bool {
        match self.position.advance(piece) {
            Line::Row => {
                self.row.update(piece.bytes);
                if piece.ends_line() {
                    self.row_count += 1;
                    self.row_sum = self.row_sum.wrapping_add(u128::from_le_bytes(short(&self.row)));
                    self.row.reset();
                }
                return true;
            }
            Line::Header => self.begin_object(),
            Line::Other => self.end_rows(),
        }
        if let Some(key) = piece.after("\\restrict ") {
            self.restriction_key.get_or_insert_with(|| key.to_owned());
        }
        let ends_restriction =
            piece.after("\\unrestrict ").is_some_and(|key| self.restriction_key.as_deref() == Some(key));
        if ends_restriction || (!self.position.is_past_database && LEFT_OUT.iter().any(|it| piece.after(it).is_some()))
        {
            return false;
        }
        self.statements.update(piece.bytes);
        if self.position.header.kind == "INDEX" && piece.after("CREATE ").is_some() {
            self.table = self.table_of_index(piece.bytes);
        }
        let is_filler = piece.after("--").or(piece.after("\n")).or(piece.after("SET default_")).is_some();
        if !is_filler
            && self.position.header.kind != "TABLE DATA"
            && let Some(table) = self.table_mut()
        {
            add_to_schema(table, piece.bytes);
        }
        true
    }

    fn finish(self) -> Contents {
        Contents { digest: self.statements.finalize().into(), ..self.contents }
    }
}

/// Writes one part of a saved script for `psql`. Nothing is committed unless all of the script could be read.
pub(crate) fn write_part(script: impl Read, part: Part, out: &mut impl Write) -> io::Result<()> {
    let mut position = Position::default();
    let (mut has_connected, mut is_trying) = (false, false);
    each_piece(script, |piece| {
        let line = position.advance(piece);
        let switches = !position.is_past_database && piece.after("\\connect ").or(piece.after("\\encoding ")).is_some();
        let is_first_switch = switches && !std::mem::replace(&mut has_connected, true);
        let Part::Contents { is_superuser } = part else {
            return if has_connected { Ok(()) } else { out.write_all(piece.bytes) };
        };
        if is_first_switch {
            out.write_all(BEGIN.as_bytes())?;
            out.write_all(include_bytes!("empty.sql"))?;
        }
        // Large objects come in a transaction of their own.
        let is_inner_transaction =
            position.header.kind == "BLOBS" && piece.after("BEGIN;\n").or(piece.after("COMMIT;\n")).is_some();
        if !has_connected || switches || is_inner_transaction {
            return Ok(());
        }
        if line == Line::Header && is_trying != (!is_superuser && position.header.may_be_superusers()) {
            is_trying = !is_trying;
            out.write_all(if is_trying { TRY } else { INSIST }.as_bytes())?;
        }
        out.write_all(piece.bytes)
    })?;
    if !has_connected {
        return Err(io::Error::other("the checkpoint is not a whole dump"));
    }
    if part != Part::Creation {
        writeln!(out, "{INSIST}COMMIT;")?;
    }
    Ok(())
}
