//! Reads the broker's head, and keeps the newest good one across restarts.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt};
use namegate_core::diagnostic::Diagnostic;
use namegate_core::digest::Digest;
use namegate_core::state::Disk;

use super::super::broker::{Broker, HEAD, retry_delay};
use super::super::head::{SignedHead, Verified};
use super::super::keys::Trust;
use super::{Member, broker_problem};

/// In the state directory: the head that is served, and the newest.
const HEADS: &str = "fleet.heads";
const NEXT_HEADS: &str = "fleet.heads.next";
/// A replica may be behind, so the head is read again after each of these waits, in milliseconds.
const WAITS_FOR_REPLICA: [u64; 9] = [10, 25, 50, 100, 200, 400, 800, 1600, 3200];
/// An old head counts as a replay only once it has been read again so often.
const READS_BEFORE_REFUSAL: usize = 5;
/// In heartbeats: how often the head is read when there is no word of a change.
const READ_EVERY: std::ops::Range<f64> = 2.0..4.0;

enum Read {
    Current,
    MayBeBehind,
}

impl Member {
    /// Without them, the version of the retained rules still keeps older heads out.
    pub(super) fn restore_heads(&self) {
        let bytes = self.context.state_dir.read(HEADS).ok().flatten();
        let stored = serde_json::from_slice::<Vec<SignedHead>>(&bytes.unwrap_or_default());
        let settings = &self.context.settings;
        for signed in stored.unwrap_or_default() {
            let Ok(verified) = signed.verify(&self.trust.lock(), &settings.name) else {
                continue;
            };
            if verified.head.release_for(&settings.node).is(self.active()) {
                self.progress.lock().served = Some(verified.clone());
            }
            self.newest.send_replace(Some(verified));
        }
    }

    pub(super) async fn follow_head(&self, broker: &Broker) {
        let mut writes = loop {
            match broker.rules.subscribe(HEAD).await {
                Ok(subscriber) => break subscriber,
                Err(_) => tokio::time::sleep(retry_delay()).await,
            }
        };
        // What a publisher has just tried to write. It may have lost its compare-and-swap, so only
        // what the broker has stored counts.
        let mut hint: Option<Bytes> = None;
        let mut rereads = 0;
        loop {
            let result = self.read_head(broker, hint.as_ref(), rereads).await;
            let wait = match (&result, WAITS_FOR_REPLICA.get(rereads)) {
                (Err(_), _) => retry_delay(),
                (Ok(Read::MayBeBehind), Some(millis)) => {
                    rereads += 1;
                    Duration::from_millis(*millis)
                }
                (Ok(_), _) => {
                    hint = None;
                    rereads = 0;
                    let spread = fastrand::f64() * (READ_EVERY.end - READ_EVERY.start);
                    self.heartbeat().mul_f64(READ_EVERY.start + spread)
                }
            };
            self.progress.lock().read_error = result.err().map(broker_problem);
            let mut write = tokio::select! {
                Some(write) = writes.next() => Some(write),
                () = self.read_now.notified() => None,
                () = tokio::time::sleep(wait) => None,
            };
            while let Some(message) = write {
                hint = Some(message.payload);
                rereads = 0;
                write = writes.next().now_or_never().flatten();
            }
        }
    }

    async fn read_head(
        &self,
        broker: &Broker,
        hint: Option<&Bytes>,
        rereads: usize,
    ) -> anyhow::Result<Read> {
        let stored = broker.rules.get(HEAD).await?;
        let is_hinted = hint.is_some() && stored.as_ref() == hint;
        let refusal = stored.and_then(|bytes| {
            let why = self.consider(&bytes).err()?;
            Some((Digest::of(&bytes), why))
        });
        let mut progress = self.progress.lock();
        if progress.refusal != refusal {
            if let Some((_, why)) = &refusal {
                if !is_hinted && rereads < READS_BEFORE_REFUSAL {
                    return Ok(Read::MayBeBehind);
                }
                tracing::error!(cause = %why.cause, fix = %why.fix, "the fleet's head is refused");
            }
            progress.refusal = refusal;
            self.changed.notify_one();
        }
        if hint.is_some() && !is_hinted {
            return Ok(Read::MayBeBehind);
        }
        Ok(Read::Current)
    }

    /// Takes the head if it is new and good.
    fn consider(&self, bytes: &[u8]) -> Result<(), Diagnostic> {
        let signed = SignedHead::parse(bytes)?;
        let held = self.newest.borrow().clone();
        if held.as_ref().is_some_and(|held| held.signed == signed) {
            return Ok(());
        }
        let settings = &self.context.settings;
        // Read each time, so that a key can be replaced without a restart.
        match Trust::load(&settings.trust) {
            Ok(trust) => *self.trust.lock() = trust,
            Err(why) => tracing::error!(
                file = %why.file, cause = %why.cause, fix = %why.fix,
                "a file in `trust` is unusable, so all the earlier keys are still trusted"
            ),
        }
        let verified = signed.verify(&self.trust.lock(), &settings.name)?;
        let held = held.as_ref().map(|held| &held.head);
        (verified.head).check_order(&settings.node, held, self.active())?;
        // A full disk must not keep a withdrawal from gating.
        if let Err(error) = self.save_heads(&verified) {
            tracing::warn!(%error, "the fleet's head could not be saved");
        }
        self.newest.send_replace(Some(verified));
        Ok(())
    }

    fn save_heads(&self, newest: &Verified) -> std::io::Result<()> {
        let served = self.progress.lock().served.clone();
        let heads: Vec<_> = served.iter().chain([newest]).map(|it| &it.signed).collect();
        let mut disk = self.context.state_dir.clone();
        disk.write(NEXT_HEADS, &serde_json::to_vec(&heads)?)?;
        disk.sync(NEXT_HEADS)?;
        disk.swap(NEXT_HEADS, HEADS)?;
        disk.sync(".")
    }
}
