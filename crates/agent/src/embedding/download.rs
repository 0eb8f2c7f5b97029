//! Fetches the default embedding model when the person asks for it. Each file must have the hash that is pinned here.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aforge_federation::{http_client, root_cause};
use aforge_forge::Forge;
use reqwest::Url;
use sha2::{Digest, Sha256};

use crate::{AgentError, variable};

const REVISION: &str = "sentence-transformers/all-MiniLM-L6-v2/resolve/1110a243fdf4706b3f48f1d95db1a4f5529b4d41";
/// The weights come last, since their being there says that the model is.
const FILES: [(&str, &str); 3] = [
    ("config.json", "953f9c0d463486b10a6871cc2fd59f223b2c70184f49815e7efbcab5d8908b41"),
    ("vocab.txt", "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3"),
    (super::WEIGHTS_FILE, "53aa51172d142c89d9012cce15ae4d6cc0ca6895895114379cacb4fab128d9db"),
];
const LARGEST_FILE: usize = 100 << 20;
const PATIENCE: Duration = Duration::from_secs(300);

pub(super) fn folder(forge: &Forge) -> PathBuf {
    forge.folders.state.join("all-MiniLM-L6-v2")
}

pub async fn download_embedder(forge: &Forge) -> Result<(), AgentError> {
    forge.folders.create()?;
    let (hub, folder) = (variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".to_owned()), folder(forge));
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
    let client = http_client(&url).redirect(reqwest::redirect::Policy::default()).read_timeout(PATIENCE).build();
    let response = client.map_err(root_cause)?.get(url).send().await;
    let mut response = response.and_then(reqwest::Response::error_for_status).map_err(root_cause)?;
    let file = std::fs::create_dir_all(folder).and_then(|()| tempfile::NamedTempFile::new_in(folder));
    let (mut file, mut hash, mut length) = (file.map_err(|error| error.to_string())?, Sha256::new(), 0);
    while let Some(chunk) = response.chunk().await.map_err(root_cause)?.filter(|_| length < LARGEST_FILE) {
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
