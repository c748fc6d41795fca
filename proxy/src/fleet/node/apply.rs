//! Fetches the newest head's rules and files, and applies them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use namegate_core::digest::Digest;
use namegate_core::reconcile::{
    Author, Change, Contents, MAX_FILE_BYTES, Paused, Precondition, Request, WrittenRules,
};
use namegate_core::rules::{self, ParsedRules, Unparsed};
use namegate_core::state::{Disk, MODULES, Options};
use namegate_core::time::back_off;

use super::super::broker::{Broker, retry_delay};
use super::super::chunks::Blob;
use super::super::fetch::{FetchError, Fetcher};
use super::super::head::{Head, Release};
use super::Member;

/// How long fetching modules and lists may keep a withdrawal waiting.
const FILES_LIMIT: Duration = Duration::from_secs(1);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(10);

impl Member {
    /// A newer head cuts the work on an older one short.
    pub(super) async fn apply_heads(&self, broker: &Broker) {
        let mut heads = self.newest.subscribe();
        loop {
            let newest = heads.borrow_and_update().clone();
            let work = async {
                if let Some(newest) = &newest {
                    self.carry_out(broker, &newest.head).await;
                }
                std::future::pending::<()>().await;
            };
            tokio::select! {
                () = work => {}
                _ = heads.changed() => {}
            }
        }
    }

    /// Ends once the control thread has the rules with all their files. If they fail there for a
    /// reason that may pass, it retries them itself.
    async fn carry_out(&self, broker: &Broker, head: &Head) {
        let release = head.release_for(&self.context.settings.node);
        self.set_fetch_error(release, None);
        // The apply of the head before may still be under way.
        self.context.control.wait_for_earlier_commands().await;
        if release.is(self.active()) {
            return self.finish(head).await;
        }
        let mut fetcher = Fetcher::new(&broker.rules);
        let in_service = self.context.rules.load().rules.clone();
        fetcher.known.add(in_service.canonical_json().into());
        let mut failures = 0;
        let (manifest, json) = loop {
            match fetcher.read_rules(release).await {
                Ok(read) => break read,
                Err(error) => self.set_fetch_error(release, Some(&error)),
            }
            self.finish(head).await;
            wait_to_retry(&mut failures).await;
        };

        let mut wanted = manifest.files.clone();
        let held = in_service.files();
        wanted.retain(|digest, _| !held.contains(digest));
        if !wanted.is_empty() {
            // A list that has changed shares most of its chunks with the one that it replaces.
            for digest in held.iter().filter(|it| !manifest.files.contains_key(it)) {
                let name = format!("{MODULES}/{}", digest.hex());
                if let Ok(Some(bytes)) = self.context.state_dir.read(&name) {
                    fetcher.known.add(bytes.into());
                }
            }
        }
        let mut files = Contents::new();
        let mut has_applied = false;
        loop {
            let result = {
                let mut fetching = std::pin::pin!(fetch_files(&mut fetcher, &wanted, &mut files));
                match tokio::time::timeout(FILES_LIMIT, &mut fetching).await {
                    Ok(result) => result,
                    Err(_) => {
                        if !has_applied && self.withdraws(&json) {
                            self.apply(head, &json, &Contents::new()).await;
                            has_applied = true;
                        }
                        fetching.await
                    }
                }
            };
            let Err(error) = result else {
                self.set_fetch_error(release, None);
                return self.apply(head, &json, &files).await;
            };
            self.set_fetch_error(release, Some(&error));
            if !has_applied {
                // Without its files the set fails, and so gates what it withdraws.
                self.apply(head, &json, &files).await;
                has_applied = true;
            }
            wait_to_retry(&mut failures).await;
        }
    }

    fn withdraws(&self, json: &str) -> bool {
        let active = self.context.rules.load().rules.clone();
        ParsedRules::read_retained("", json).is_ok_and(|it| {
            !rules::withdrawals(&active, &it.rules, &Unparsed::default()).is_empty()
        })
    }

    async fn apply(&self, head: &Head, json: &str, files: &Contents) {
        let node = &self.context.settings.node;
        let version = head.release_for(node).version;
        let members = json.strip_prefix('{').unwrap_or(json);
        let request = Request {
            change: Change::Pushed(WrittenRules {
                name: self.source_name(version),
                text: format!("{{\"version\":{version},{members}"),
                files: BTreeMap::new(),
            }),
            options: Options::default(),
            precondition: Precondition::default(),
            author: Author {
                actor: head.actor.clone(),
                reason: head.reason.clone(),
            },
        };
        for (digest, bytes) in files {
            // If there is no room, the apply's report names the file.
            self.context.uploads.add(*digest, bytes.clone());
        }
        self.mark_traffic();
        self.progress.lock().is_applying = true;
        while let Err(Paused) = self.context.control.apply(request.clone()).await {
            tokio::time::sleep(retry_delay()).await;
        }
        self.finish(head).await;
    }

    /// From here the node's reports speak of `head`.
    async fn finish(&self, head: &Head) {
        self.context.health.first_probes_done().await;
        let mut progress = self.progress.lock();
        progress.handled = head.signed_at;
        progress.is_applying = false;
        self.changed.notify_one();
    }

    fn set_fetch_error(&self, release: &Release, error: Option<&FetchError>) {
        let why = error.map(|error| error.diagnostic(&self.source_name(release.version)));
        let mut progress = self.progress.lock();
        if let Some(why) = &why
            && progress.fetch_error.is_none()
        {
            tracing::error!(cause = %why.cause, fix = %why.fix, "the fleet's rules cannot be fetched");
        }
        progress.fetch_error = why;
        progress.lacks_chunks = matches!(error, Some(FetchError::Damaged(_)));
    }
}

async fn fetch_files(
    fetcher: &mut Fetcher<'_>,
    wanted: &BTreeMap<Digest, Blob>,
    files: &mut Contents,
) -> Result<(), FetchError> {
    for (digest, blob) in wanted {
        if !files.contains_key(digest) {
            let bytes = fetcher.read(*blob, MAX_FILE_BYTES).await?;
            // Filed under its true digest, so other content cannot stand in for it.
            files.insert(Digest::of(&bytes), Arc::from(bytes));
        }
    }
    Ok(())
}

async fn wait_to_retry(failures: &mut u32) {
    tokio::time::sleep(back_off(retry_delay(), *failures, LONGEST_RETRY_DELAY)).await;
    *failures += 1;
}
