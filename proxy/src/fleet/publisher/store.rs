//! Uploads chunks, moves the head, and sweeps the chunks that it no longer leads to.
//!
//! Publishers need no lock for this. A publisher relies on a chunk only if the head that it replaces
//! leads to it, and writes all others anew. A sweep leaves what its own head leads to, and all that
//! was written after that head. So it never takes a chunk that a later head needs.

use futures_util::{StreamExt, TryStreamExt, stream};
use hashbrown::HashSet;
use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;

use super::super::broker::{CONCURRENCY, HEAD, chunk_key, chunk_name};
use super::super::fetch::{FetchError, Fetcher};
use super::super::head::Verified;
use super::super::keys::SigningKey;
use super::super::log::Log;
use super::Publisher;
use super::draft::Draft;
use super::survey::Base;

/// A head that this publisher has written.
pub(super) struct Placed {
    pub head: Verified,
    pub log: Log,
    revision: u64,
    /// After a head that could not be verified, the chunks may be another key's, and all stay.
    may_sweep: bool,
}

impl Publisher {
    /// Gives nothing if another publisher has moved the head since `base` was read.
    pub(super) async fn place(
        &self,
        base: &mut Base<'_>,
        draft: &Draft,
        key: &SigningKey,
    ) -> anyhow::Result<Option<Placed>> {
        let bucket = &self.broker.rules;
        let mut present = HashSet::new();
        if base.survey.is_intact && !base.is_damaged {
            let in_service = base.chunks_in_service().await;
            let in_service = base.unless_damaged(in_service, "list of chunks")?;
            present = self.stored_chunks().await?;
            present.retain(|name| in_service.as_ref().is_some_and(|it| it.contains(name)));
        }
        let new = draft
            .chunks
            .0
            .iter()
            .filter(|(name, _)| !present.contains(*name));
        stream::iter(new)
            .map(async |(name, chunk)| bucket.put(&chunk_key(name), chunk.clone()).await.map(drop))
            .buffer_unordered(CONCURRENCY)
            .try_collect::<()>()
            .await?;

        let head = draft.head.clone().sign(key);
        let value = head.signed.to_bytes().into();
        let revision = bucket.replace(HEAD, value, base.survey.revision).await?;
        Ok(revision.map(|revision| Placed {
            head,
            log: draft.log.clone(),
            revision,
            may_sweep: base.survey.is_intact,
        }))
    }

    pub(super) async fn sweep(&self, placed: &Placed) -> Result<(), Diagnostic> {
        if !placed.may_sweep {
            return Ok(());
        }
        let swept = self.remove_unused(placed).await;
        swept.map_err(|error| error.diagnostic("sweep"))
    }

    async fn remove_unused(&self, placed: &Placed) -> Result<(), FetchError> {
        let bucket = &self.broker.rules;
        let head = &placed.head.head;
        // A later publisher sweeps for itself, and revisions start again if the store is lost.
        let latest = bucket.get(HEAD).await.map_err(FetchError::Broker)?;
        if latest.is_none_or(|value| Digest::of(&value) != placed.head.id) {
            return Ok(());
        }
        let mut fetcher = Fetcher::new(bucket);
        let mut used = HashSet::new();
        fetcher.descend(head.log, &mut used).await?;
        for release in [&head.stable, head.newest_release()] {
            fetcher.list_release(release, &mut used).await?;
        }
        for release in placed.log.kept() {
            match fetcher.list_release(release, &mut used).await {
                // No rollback can go to it any more.
                Ok(()) | Err(FetchError::Damaged(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let stored = self.stored_chunks().await.map_err(FetchError::Broker)?;
        stream::iter(stored.difference(&used))
            .map(async |name| bucket.remove(&chunk_key(name), Some(placed.revision)).await)
            .buffer_unordered(CONCURRENCY)
            .try_collect()
            .await
            .map_err(FetchError::Broker)
    }

    async fn stored_chunks(&self) -> anyhow::Result<HashSet<Digest>> {
        let keys = self.broker.rules.list().await?.keys;
        Ok(keys.iter().filter_map(|key| chunk_name(key)).collect())
    }
}
