//! The append-only record of decisions and outcomes, the tickets, and the grants already spent.
//!
//! When [`Vault::record`] returns, the entry survives a crash. Every entry is signed and covers all before it, so an
//! edit, a removal or a reordering shows. A cut-off tail shows only against a checkpoint or a witness elsewhere.

mod actors;
mod canonical;
mod cursors;
mod database;
mod entry;
mod error;
mod head;
mod key_file;
mod ledger;
mod length;
mod model_calls;
mod moving;
mod notes;
mod orders;
mod outbox;
mod pins;
mod plans;
mod proof;
mod refunds;
mod rotation;
mod servers;
mod sessions;
mod store;
mod tasks;
mod team;
mod tickets;
mod tree;
mod trust;
mod upstream;
mod verify;
mod witness;

pub use actors::KnownActor;
pub use database::{Cell, Database, DatabaseUrl, Durability, Row, Unsynced, is_writing, open_database};
pub use error::VaultError;
pub use head::{Head, WitnessKey, ledger_key};
pub use key_file::own_key;
pub use length::known_loss;
pub use notes::Note;
pub use orders::OrderError;
pub use outbox::{Delivery, News, Notice};
pub use plans::Share;
pub use proof::{Proof, Proven, Unproven};
pub use refunds::RefundParty;
pub use servers::ServerReport;
pub use store::{Vault, Writer, new_id};
pub use tasks::StoredTask;
pub use team::{Member, OrderClaim, Query, Team};
pub use tickets::{Answer, Approval, Approver, Ticket, TicketError, TicketStatus};
pub use trust::trusted_authorities;
pub use upstream::{Format, ImportReport, Importer};
pub use verify::{Break, Verified, Verifier};
pub use witness::{Unwitnessed, Witness};
