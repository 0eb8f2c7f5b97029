//! The append-only record of decisions and outcomes, the tickets, and the grants already spent.
//!
//! When [`Vault::record`] returns, the entry survives a crash. Every entry is signed and covers all before it, so an
//! edit, a removal or a reordering shows. A cut-off tail shows only against a checkpoint kept somewhere else.

mod entry;
mod ledger;
mod notes;
mod pins;
mod sessions;
mod store;
mod strict_json;
mod tasks;
mod tickets;
mod verify;

pub use entry::LedgerKey;
pub use notes::Note;
pub use store::{Durability, Vault, VaultError, Writer, open_database};
pub use tasks::StoredTask;
pub use tickets::{Answer, Ticket, TicketError, TicketStatus};
pub use verify::{Break, Verified, Verifier};
