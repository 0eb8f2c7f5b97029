//! Sums up the script that `mysqldump` writes.

use aforge_snapshot::Contents;

use crate::dump::{Outline, Piece, add_to_schema, short};

/// The statement that the script has come to.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
enum Statement {
    #[default]
    Other,
    CreateTable,
    Insert,
}

#[derive(Default)]
pub(crate) struct DumpOutline {
    contents: Contents,
    whole: blake3::Hasher,
    statement: Statement,
    table: String,
    /// This is the digest of the table's rows so far.
    rows: blake3::Hasher,
    /// The body of a trigger or a routine, which may hold any statement, stands between two `DELIMITER` lines.
    is_in_body: bool,
    is_quoted: bool,
    is_escaped: bool,
}

impl DumpOutline {
    /// Counts the rows in part of a list of values. Outside quotes, only a row begins with a bracket.
    fn count_rows(&mut self, values: &[u8]) -> u64 {
        let mut rows = 0;
        for byte in values {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = true,
                b'\'' => self.is_quoted = !self.is_quoted,
                b'(' if !self.is_quoted => rows += 1,
                _ => {}
            }
        }
        rows
    }
}

impl Outline for DumpOutline {
    fn take(&mut self, piece: Piece<'_>) -> bool {
        self.whole.update(piece.bytes);
        let mut rest = piece.bytes;
        if let Some(delimiter) = piece.after("DELIMITER ").filter(|_| self.statement == Statement::Other) {
            self.is_in_body = delimiter != b";\n";
        }
        if self.statement == Statement::Other && !self.is_in_body {
            if let Some(named) = piece.after("CREATE TABLE `") {
                let named = String::from_utf8_lossy(named);
                self.table = named.rsplit_once('`').map_or("", |(name, _)| name).replace("``", "`");
                self.statement = Statement::CreateTable;
                self.rows.reset();
            } else if piece.after("INSERT INTO `").is_some() {
                let values = rest.windows(b" VALUES".len()).position(|word| word == b" VALUES");
                rest = values.and_then(|at| rest.get(at..)).unwrap_or_default();
                self.statement = Statement::Insert;
            }
        }
        let ends = piece.bytes.ends_with(b";\n");
        match self.statement {
            Statement::Other => {}
            // The last line has the table's next id, which is no part of its schema.
            Statement::CreateTable if ends => {}
            Statement::CreateTable => add_to_schema(self.contents.tables.entry(self.table.clone()).or_default(), rest),
            Statement::Insert => {
                let rows = self.count_rows(rest);
                self.rows.update(rest);
                if let Some(table) = self.contents.tables.get_mut(&self.table) {
                    table.rows += rows;
                    table.contents = if ends { short(&self.rows) } else { table.contents };
                }
            }
        }
        if ends {
            self.statement = Statement::Other;
        }
        true
    }

    fn finish(self) -> Contents {
        Contents { digest: self.whole.finalize().into(), ..self.contents }
    }
}
