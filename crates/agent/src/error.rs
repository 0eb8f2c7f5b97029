//! Why the agent or its memory could not do what was asked.

use std::path::PathBuf;

use aforge_core::EncodeError;
use aforge_engine::EngineError;
use aforge_vault::VaultError;

#[derive(Debug, thiserror::Error)]
pub enum AgentError {
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    Unavailable(String),
    #[error("cannot use the embedding model in {}: {cause}; name a folder with tokenizer.json and onnx/model.onnx in `chat.embedding_model`, or unset that and run `aforge memory index`", folder.display())]
    Embedder { folder: PathBuf, cause: String },
    #[error("agent.db cannot be read or written: {0}; check that it is writable and that the disk has room")]
    Store(#[from] rusqlite::Error),
    #[error("agent.db holds a record that cannot be read: {0}; restore it from a backup, or upgrade aforge")]
    Unreadable(#[from] serde_json::Error),
    #[error("the system gave no random bytes for an id: {0}")]
    Random(#[from] getrandom::Error),
    #[error(transparent)]
    Encode(#[from] EncodeError),
    #[error(transparent)]
    Vault(#[from] VaultError),
    #[error(transparent)]
    Engine(#[from] EngineError),
}
