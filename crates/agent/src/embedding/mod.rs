//! Sentence embeddings, computed in this process from an ONNX model by the `rten` library.

mod download;
mod nearness;

use std::error::Error;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use aforge_core::{Digest, start_of};
use aforge_engine::{Engine, ProjectContext};
use rten::{Model, ModelOptions, OpRegistry, op_registry};
use rten_tensor::NdTensor;
use rten_tensor::prelude::*;
use rten_text::tokenizer::{EncodeOptions, Tokenizer};

pub use self::download::{EMBEDDER_IN_WORDS, download_embedder, was_embedder_wanted};
pub(crate) use self::nearness::{cosine, crowding, nearest};
use crate::AgentError;

const MODEL_FILE: &str = "onnx/model.onnx";
const TOKENIZER_FILE: &str = "tokenizer.json";
/// The length that sentence-transformers cuts its small models' input to.
const MAX_TOKENS: usize = 256;
/// The tokenizer reads all that it is given, so a longer text is cut first.
const MAX_CHARACTERS: usize = 4000;
const SAMPLE_BYTES: u64 = 1 << 20;

pub(crate) struct Embedder {
    folder: PathBuf,
    /// Vectors from two models cannot be compared.
    pub id: String,
    model: Model,
}

/// Embeds texts on one thread, since a tokenizer cannot be shared between threads.
pub(crate) struct Encoder<'a> {
    embedder: &'a Embedder,
    tokenizer: Tokenizer,
}

/// A direction, in one byte for each dimension.
pub(crate) type Vector = Vec<i8>;

/// `None` until the default model has been fetched, unless the settings name another.
pub fn embedder_folder(engine: &Engine, context: &ProjectContext) -> Option<PathBuf> {
    let default = || Some(download::folder(engine)).filter(|folder| folder.join(MODEL_FILE).exists());
    context.chat().embedding_model.clone().or_else(default)
}

/// The operators of exported text encoders. The rest are left out, since every start pays for the binary's size.
fn operators() -> OpRegistry {
    op_registry!(
        Abs,
        Add,
        And,
        Cast,
        Concat,
        ConstantOfShape,
        CumSum,
        Div,
        Equal,
        Erf,
        Expand,
        Flatten,
        Gather,
        Gelu,
        Identity,
        LayerNormalization,
        Less,
        Log,
        MatMul,
        Min,
        Mul,
        Neg,
        Not,
        Pow,
        Range,
        ReduceMean,
        Reshape,
        Shape,
        Slice,
        Softmax,
        Sqrt,
        Squeeze,
        Sub,
        Tanh,
        Transpose,
        Unsqueeze,
        Where
    )
}

impl Embedder {
    /// A process loads it once.
    pub(crate) fn shared(folder: &Path) -> Result<Arc<Self>, AgentError> {
        static LOADED: Mutex<Option<Arc<Embedder>>> = Mutex::new(None);
        let mut loaded = LOADED.lock().unwrap_or_else(PoisonError::into_inner);
        match loaded.as_ref().filter(|embedder| embedder.folder == folder) {
            Some(embedder) => Ok(embedder.clone()),
            None => Ok(loaded.insert(Arc::new(Self::load(folder).map_err(unusable(folder, MODEL_FILE))?)).clone()),
        }
    }

    fn load(folder: &Path) -> Result<Self, Box<dyn Error>> {
        let path = folder.join(MODEL_FILE);
        // The middle of the file holds weights, which training changes. Hashing all of it would delay each recall.
        let (mut file, mut sample) = (File::open(&path)?, Vec::new());
        let middle = file.metadata()?.len() / 2 / SAMPLE_BYTES * SAMPLE_BYTES;
        file.seek(SeekFrom::Start(middle))?;
        file.take(SAMPLE_BYTES).read_to_end(&mut sample)?;
        let id = Digest::of_bytes(&sample).as_str().chars().take(12).collect();
        Ok(Self { folder: folder.to_owned(), id, model: ModelOptions::with_ops(operators()).load_file(path)? })
    }

    pub(crate) fn encoder(&self) -> Result<Encoder<'_>, AgentError> {
        let loaded = Tokenizer::from_file(self.folder.join(TOKENIZER_FILE)).map_err(Box::from);
        Ok(Encoder { embedder: self, tokenizer: loaded.map_err(unusable(&self.folder, TOKENIZER_FILE))? })
    }
}

impl Encoder<'_> {
    pub(crate) fn embed(&self, text: &str) -> Result<Vector, AgentError> {
        let sum = self.sum_of_tokens(text).map_err(unusable(&self.embedder.folder, MODEL_FILE))?;
        let largest = sum.iter().fold(f32::MIN_POSITIVE, |largest, value| largest.max(value.abs()));
        Ok(sum.iter().map(|value| (value / largest * 127.0).round() as i8).collect())
    }

    /// Adds up the last layer's vector for each token. That has the direction of their mean.
    fn sum_of_tokens(&self, text: &str) -> Result<Vec<f32>, Box<dyn Error>> {
        let (model, text) = (&self.embedder.model, start_of(text, MAX_CHARACTERS));
        let options = EncodeOptions { max_chunk_len: Some(MAX_TOKENS), overlap: 0 };
        let encoded = self.tokenizer.encode(text.as_str(), Some(options))?;
        let ids: Vec<i32> = encoded.token_ids().iter().map(|id| id.cast_signed()).collect();
        let shape = [1, ids.len()];
        let mut inputs = vec![
            (model.node_id("input_ids")?, NdTensor::from_data(shape, ids).into()),
            (model.node_id("attention_mask")?, NdTensor::full(shape, 1i32).into()),
        ];
        inputs.extend(model.find_node("token_type_ids").map(|node| (node, NdTensor::full(shape, 0i32).into())));
        let [states] = model.run_n(inputs, [*model.output_ids().first().ok_or("it has no output")?], None)?;
        let states: NdTensor<f32, 3> = states.try_into()?;
        Ok(states.lanes(1).map(|dimension| dimension.sum()).collect())
    }
}

fn unusable(folder: &Path, file: &str) -> impl FnOnce(Box<dyn Error>) -> AgentError {
    move |cause| AgentError::Embedder { folder: folder.to_owned(), cause: format!("{file}: {cause}") }
}
