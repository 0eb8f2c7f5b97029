//! `agent.db`: memories, conversations, fetched evidence, the scoreboard and typed history.

use aforge_engine::Engine;
use aforge_vault::open_database;
use rusqlite::Connection;

use crate::{AgentError, Masked};

/// Each format's changes to the one before it.
const FORMATS: [&str; 2] = ["
    CREATE TABLE memories (
        seq INTEGER PRIMARY KEY AUTOINCREMENT, owner TEXT NOT NULL, id TEXT NOT NULL, content TEXT NOT NULL,
        tier TEXT NOT NULL, expires INTEGER, particulars TEXT NOT NULL, UNIQUE (owner, id)
    );
    CREATE INDEX memories_by_expiry ON memories (expires) WHERE expires IS NOT NULL;
    CREATE INDEX memories_by_tier ON memories (owner, tier);
    CREATE VIRTUAL TABLE words USING fts5 (id, content, content = memories, content_rowid = seq, tokenize = 'porter unicode61');
    INSERT INTO words (words, rank) VALUES ('secure-delete', 1);
    CREATE TABLE vectors (seq INTEGER PRIMARY KEY, owner TEXT NOT NULL, model TEXT NOT NULL, sent_to TEXT, vector BLOB NOT NULL);
    CREATE INDEX vectors_by_model ON vectors (model);
    CREATE TABLE stale_points (seq INTEGER NOT NULL, sent_to TEXT NOT NULL, PRIMARY KEY (sent_to, seq));
    CREATE TRIGGER remembering AFTER INSERT ON memories BEGIN
        INSERT INTO words (rowid, id, content) VALUES (new.seq, new.id, new.content);
    END;
    CREATE TRIGGER forgetting AFTER DELETE ON memories BEGIN
        INSERT INTO words (words, rowid, id, content) VALUES ('delete', old.seq, old.id, old.content);
        INSERT OR IGNORE INTO stale_points SELECT seq, sent_to FROM vectors WHERE seq = old.seq AND sent_to IS NOT NULL;
        DELETE FROM vectors WHERE seq = old.seq;
    END;
    CREATE TABLE store (id TEXT NOT NULL);
    INSERT INTO store VALUES (lower(hex(randomblob(8))));
    CREATE TABLE conversations (
        name TEXT NOT NULL COLLATE NOCASE, folder TEXT NOT NULL, title TEXT NOT NULL, updated INTEGER NOT NULL,
        is_open INTEGER NOT NULL, body TEXT NOT NULL, PRIMARY KEY (folder, name)
    );
    CREATE TABLE evidence (seq INTEGER PRIMARY KEY, owner TEXT NOT NULL, sha256 TEXT NOT NULL, fetched TEXT NOT NULL, body TEXT NOT NULL);
    CREATE TABLE runs (seq INTEGER PRIMARY KEY, run TEXT NOT NULL);
    CREATE TABLE typed (seq INTEGER PRIMARY KEY, line TEXT NOT NULL);",
    // What the person asked to have remembered no longer expires.
    "UPDATE memories SET expires = NULL, particulars = json_set(particulars, '$.is_pinned', json('true'))
        WHERE owner = 'person' AND tier IN ('working', 'ephemeral') AND particulars ->> 'lives_until' IS NULL"];

pub struct Records {
    pub(crate) connection: Connection,
}

impl Records {
    pub const HISTORY_LENGTH: u16 = 500;

    /// A write survives a crash of the process at once. A power cut may lose the last few, and never the file.
    pub fn open(engine: &Engine) -> Result<Self, AgentError> {
        engine.folders.create()?;
        let connection = open_database(&engine.folders.state.join("agent.db"), &FORMATS)?;
        connection.execute_batch("PRAGMA synchronous = NORMAL; PRAGMA secure_delete = ON")?;
        Ok(Self { connection })
    }

    /// What was deleted is still in the write-ahead log until this.
    pub(crate) fn leave_no_trace(&self) -> Result<(), AgentError> {
        Ok(self.connection.execute_batch("PRAGMA wal_checkpoint(TRUNCATE)")?)
    }

    /// Oldest first.
    pub fn history(&self) -> Result<Vec<String>, AgentError> {
        let mut query = self.connection.prepare("SELECT line FROM typed ORDER BY seq")?;
        Ok(query.query_map([], |row| row.get(0))?.collect::<Result<_, _>>()?)
    }

    pub fn add_to_history(&self, line: &Masked) -> Result<(), AgentError> {
        self.connection.execute("INSERT INTO typed (line) VALUES (?1)", [&**line])?;
        let newest = self.connection.last_insert_rowid();
        Ok(self
            .connection
            .execute("DELETE FROM typed WHERE seq <= ?1 - ?2", (newest, Self::HISTORY_LENGTH))
            .map(drop)?)
    }
}
