//! Fetches the default embedding model when the person asks for it. Each file must have the hash that is pinned here.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_engine::Engine;
use aforge_federation::{http_client, root_cause};
use reqwest::Url;
use sha2::{Digest, Sha256};

use crate::{AgentError, variable};

/// Names the default model to a person.
pub const EMBEDDER_IN_WORDS: &str = "all-MiniLM-L6-v2 (91 MB, from huggingface.co)";
const REVISION: &str = "Xenova/all-MiniLM-L6-v2/resolve/751bff37182d3f1213fa05d7196b954e230abad9";
/// The weights come last, since their being there says that the model is.
const FILES: [(&str, &str); 2] = [
    (super::TOKENIZER_FILE, "da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0"),
    (super::MODEL_FILE, "759c3cd2b7fe7e93933ad23c4c9181b7396442a2ed746ec7c1d46192c469c46e"),
];
/// Where an earlier release put its model.
const EARLIER_FOLDER: &str = "all-mpnet-base-v2";
const MAX_FILE_BYTES: usize = 100 << 20;
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) fn folder(engine: &Engine) -> PathBuf {
    engine.folders.state.join("all-MiniLM-L6-v2")
}

/// Whether the person turned on recall by meaning under an earlier release, whose model is yet to be replaced.
pub fn was_embedder_wanted(engine: &Engine) -> bool {
    engine.folders.state.join(EARLIER_FOLDER).exists()
}

pub async fn download_embedder(engine: &Engine) -> Result<(), AgentError> {
    engine.folders.create()?;
    let (hub, folder) = (variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned()), folder(engine));
    for (name, sha256) in FILES {
        fetch(&format!("{}/{REVISION}/{name}", hub.trim_end_matches('/')), sha256, &folder, name).await.map_err(
            |cause| {
                let next = "set HF_ENDPOINT to a mirror, or name a folder as `embedding_model` under [chat]";
                AgentError::Unavailable(format!("could not fetch {name} of the embedding model: {cause}; {next}"))
            },
        )?;
    }
    // There is none unless an earlier release fetched one.
    let _ = std::fs::remove_dir_all(engine.folders.state.join(EARLIER_FOLDER));
    Ok(())
}

async fn fetch(url: &str, sha256: &str, folder: &Path, name: &str) -> Result<(), String> {
    let url = Url::parse(url).map_err(|error| error.to_string())?;
    let client = http_client(&url).redirect(reqwest::redirect::Policy::default()).read_timeout(TIMEOUT).build();
    let response = client.map_err(root_cause)?.get(url).send().await;
    let mut response = response.and_then(reqwest::Response::error_for_status).map_err(root_cause)?;
    let file = std::fs::create_dir_all(folder.join("onnx")).and_then(|()| tempfile::NamedTempFile::new_in(folder));
    let (mut file, mut hash, mut length) = (file.map_err(|error| error.to_string())?, Sha256::new(), 0);
    while let Some(chunk) = response.chunk().await.map_err(root_cause)?.filter(|_| length < MAX_FILE_BYTES) {
        file.write_all(&chunk).map_err(|error| error.to_string())?;
        hash.update(&chunk);
        length += chunk.len();
    }
    if format!("{:x}", hash.finalize()) != sha256 {
        return Err("it does not have the hash that was expected".to_owned());
    }
    file.as_file()
        .sync_all()
        .and_then(|()| Ok(file.persist(folder.join(name))?))
        .map(drop)
        .map_err(|error| error.to_string())
}
