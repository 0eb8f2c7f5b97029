//! Sentence embeddings, computed in this process by a BERT or MPNet model from sentence-transformers.
//!
//! The general inference libraries would add megabytes to a binary whose size every `aforge run` pays for.

mod bert;
mod download;
mod linear;
mod nearness;
mod pieces;
mod weights;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aforge_core::Digest;
use aforge_engine::{Engine, ProjectContext};

use self::bert::{Bert, Shape};
pub use self::download::download_embedder;
pub(crate) use self::nearness::{cosine, crowding, nearest};
use self::pieces::Vocabulary;
use self::weights::Weights;
use crate::AgentError;

const WEIGHTS_FILE: &str = "model.safetensors";

pub(crate) struct Embedder {
    folder: PathBuf,
    /// Vectors from two models cannot be compared.
    pub id: String,
    vocabulary: Vocabulary,
    bert: Bert,
}

/// A direction, in one byte for each dimension.
pub(crate) type Vector = Vec<i8>;

/// `None` until the default model has been fetched, unless the settings name another.
pub fn embedder_folder(engine: &Engine, context: &ProjectContext) -> Option<PathBuf> {
    let default = || Some(download::folder(engine)).filter(|folder| folder.join(WEIGHTS_FILE).exists());
    context.chat().embedding_model.clone().or_else(default)
}

impl Embedder {
    /// A process loads it once.
    pub(crate) fn shared(folder: &Path) -> Result<Arc<Self>, AgentError> {
        static LOADED: Mutex<Option<Arc<Embedder>>> = Mutex::new(None);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        match loaded.as_ref().filter(|embedder| embedder.folder == folder) {
            Some(embedder) => Ok(embedder.clone()),
            None => Ok(loaded.insert(Arc::new(Self::load(folder).map_err(unusable(folder))?)).clone()),
        }
    }

    fn load(folder: &Path) -> Result<Self, String> {
        let text = |name| std::fs::read_to_string(folder.join(name)).map_err(|error| format!("{name}: {error}"));
        let shape: Shape =
            serde_json::from_str(&text("config.json")?).map_err(|error| format!("config.json: {error}"))?;
        let vocabulary = Vocabulary::new(&text("vocab.txt")?, shape.is_mpnet())?;
        let bert = Bert::new(shape, Weights::open(&folder.join(WEIGHTS_FILE))?)?;
        let id = Digest::of_bytes(bert.fingerprint()).as_str().chars().take(12).collect();
        Ok(Self { folder: folder.to_owned(), id, vocabulary, bert })
    }

    pub(crate) fn embed(&self, texts: &[&str]) -> Result<Vec<Vector>, AgentError> {
        let sentences: Vec<_> = texts.iter().map(|text| self.vocabulary.encode(text, self.bert.longest())).collect();
        let pooled = self.bert.encode(&sentences).map_err(unusable(&self.folder))?;
        let shrunk = |vector: &Vec<f32>| {
            let largest = vector.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
            vector.iter().map(|value| (value / largest * 127.0).round() as i8).collect()
        };
        Ok(pooled.iter().map(shrunk).collect())
    }
}

fn unusable(folder: &Path) -> impl FnOnce(String) -> AgentError {
    move |cause| AgentError::Embedder { folder: folder.to_owned(), cause }
}
