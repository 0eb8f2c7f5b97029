//! Fetches the default embedding model when the person asks for it. Each file must have the hash that is pinned here.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_engine::Engine;
use aforge_federation::{http_client, root_cause};
use reqwest::Url;
use sha2::{Digest, Sha256};

use crate::{AgentError, variable};

const REVISION: &str = "sentence-transformers/all-mpnet-base-v2/resolve/e8c3b32edf5434bc2275fc9bab85f82640a19130";
/// The weights come last, since their being there says that the model is.
const FILES: [(&str, &str); 3] = [
    ("config.json", "d46a3e04ded82bba22528424480697d394eeda6a27484e08c5bb2bdf5906cfa0"),
    ("vocab.txt", "dbd90cb94e2247bd4d4ccaecbf616d2290e66691d7d5e5bb81f063c2d0649ada"),
    (super::WEIGHTS_FILE, "78c0197b6159d92658e319bc1d72e4c73a9a03dd03815e70e555c5ef05615658"),
];
const MAX_FILE_BYTES: usize = 500 << 20;
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) fn folder(engine: &Engine) -> PathBuf {
    engine.folders.state.join("all-mpnet-base-v2")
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
    Ok(())
}

async fn fetch(url: &str, sha256: &str, folder: &Path, name: &str) -> Result<(), String> {
    let url = Url::parse(url).map_err(|error| error.to_string())?;
    let client = http_client(&url).redirect(reqwest::redirect::Policy::default()).read_timeout(TIMEOUT).build();
    let response = client.map_err(root_cause)?.get(url).send().await;
    let mut response = response.and_then(reqwest::Response::error_for_status).map_err(root_cause)?;
    let file = std::fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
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
