//! Reads data from the broker, checking every chunk against its name.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use hashbrown::HashSet;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::rules::MAX_RULES_BYTES;
use serde::de::DeserializeOwned;

use super::broker::{Bucket, CONCURRENCY, chunk_key};
use super::chunks::{Blob, Chunks, MAX_CHUNK_BYTES, names_in};
use super::head::{Manifest, Release};
use crate::error::FixableError;

/// A replica may be a moment behind the head, so a chunk that it lacks is asked for again.
const WAITS_FOR_REPLICA: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];

pub enum FetchError {
    /// The broker has answered, but not with the data.
    Damaged(String),
    Broker(anyhow::Error),
}

impl FetchError {
    pub fn diagnostic(&self, subject: &str) -> Diagnostic {
        match self {
            Self::Damaged(cause) => Diagnostic::new(subject, 0, cause, "publish the rules again"),
            Self::Broker(error) => match error.downcast_ref::<FixableError>() {
                Some(error) => Diagnostic::new(subject, 0, &error.cause, &error.fix),
                None => Diagnostic::new(subject, 0, error.to_string(), "check the broker"),
            },
        }
    }
}

/// Fetches no chunk twice, even if a read fails or is cancelled.
pub struct Fetcher<'b> {
    bucket: &'b Bucket,
    pub known: Chunks,
}

impl<'b> Fetcher<'b> {
    pub fn new(bucket: &'b Bucket) -> Self {
        Self {
            bucket,
            known: Chunks::default(),
        }
    }

    pub async fn read(&mut self, blob: Blob, limit: usize) -> Result<Vec<u8>, FetchError> {
        let names = self.descend(blob, &mut HashSet::new()).await?;
        self.join(&names, limit).await
    }

    pub async fn read_json<T: DeserializeOwned>(&mut self, blob: Blob) -> Result<T, FetchError> {
        let bytes = self.read(blob, MAX_RULES_BYTES).await?;
        serde_json::from_slice(&bytes).map_err(|error| FetchError::Damaged(error.to_string()))
    }

    /// A release's manifest, and its rules as canonical JSON.
    pub async fn read_rules(
        &mut self,
        release: &Release,
    ) -> Result<(Manifest, String), FetchError> {
        let manifest: Manifest = self.read_json(release.manifest).await?;
        let json = self.read(manifest.rules, MAX_RULES_BYTES).await?;
        let is_named = Digest::of(&json) == release.digest;
        match String::from_utf8(json) {
            Ok(json) if is_named => Ok((manifest, json)),
            _ => Err(FetchError::Damaged(
                "these are not the rules that the head names".into(),
            )),
        }
    }

    /// Adds the names of all of a release's chunks, and fetches only those that list others.
    pub async fn list_release(
        &mut self,
        release: &Release,
        all: &mut HashSet<Digest>,
    ) -> Result<(), FetchError> {
        let manifest: Manifest = self.read_json(release.manifest).await?;
        let files = manifest.files.into_values();
        for blob in files.chain([manifest.rules, release.manifest]) {
            self.descend(blob, all).await?;
        }
        Ok(())
    }

    /// Gives the names of the data's own chunks. `all` also gets those of the lists above them.
    pub async fn descend(
        &mut self,
        blob: Blob,
        all: &mut HashSet<Digest>,
    ) -> Result<Vec<Digest>, FetchError> {
        let mut names = vec![blob.root];
        all.insert(blob.root);
        for _ in 0..blob.depth {
            names = names_in(&self.join(&names, MAX_RULES_BYTES).await?);
            all.extend(&names);
        }
        Ok(names)
    }

    async fn join(&mut self, names: &[Digest], limit: usize) -> Result<Vec<u8>, FetchError> {
        let too_large = || FetchError::Damaged(format!("it is over {} MiB", limit >> 20));
        let mut wanted: HashSet<Digest> = names.iter().copied().collect();
        wanted.retain(|name| !self.known.0.contains_key(name));
        let bucket = self.bucket;
        let mut fetches = stream::iter(wanted)
            .map(async |name| (name, fetch_chunk(bucket, name).await))
            .buffer_unordered(CONCURRENCY);
        let mut fetched_bytes = 0;
        while let Some((name, chunk)) = fetches.next().await {
            let chunk = chunk?;
            fetched_bytes += chunk.len();
            if fetched_bytes > limit {
                return Err(too_large());
            }
            self.known.0.insert(name, chunk);
        }
        self.known.join(names, limit).ok_or_else(too_large)
    }
}

async fn fetch_chunk(bucket: &Bucket, name: Digest) -> Result<Bytes, FetchError> {
    let key = chunk_key(&name);
    let mut waits = WAITS_FOR_REPLICA.into_iter();
    loop {
        let fault = match bucket.get(&key).await.map_err(FetchError::Broker)? {
            None => "is missing",
            Some(chunk) if chunk.len() > MAX_CHUNK_BYTES => "is over 256 KiB",
            Some(chunk) if Digest::of(&chunk) != name => "has been altered",
            Some(chunk) => return Ok(chunk),
        };
        match waits.next() {
            Some(wait) => tokio::time::sleep(wait).await,
            None => return Err(FetchError::Damaged(format!("the broker's {key} {fault}"))),
        }
    }
}
