//! Hands the sockets, the state lock and the gates from a running process to a new one.
//!
//! ```text
//! old: stops applying    -> the offer, then its descriptors
//! new: restores, checks that it can serve as much, binds
//!                        -> R   (until here either may give up, and the old one goes on)
//! old:                   -> G
//! new: starts to serve   -> S   (if it dies first, the old one goes on)
//! old: drains, exits     -> end of stream, after which the new one may apply
//! ```
//!
//! This exchange is between two releases, so it may only gain fields.

mod service;
pub mod standby;

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use namegate_core::state::GateTable;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

pub use self::service::Service;
use crate::active_rules::ActiveRules;
use crate::control::ControlHandle;
use crate::settings::Settings;
use crate::sockets::{self, Inheritance, Sockets};
use crate::sys;
use crate::tls::Certificates;

pub const LOCK: &str = "lock";
/// The old process is gone within five seconds: it drains for this long at most.
pub const DRAIN_LIMIT: Duration = Duration::from_secs(4);
const EXIT_LIMIT: Duration = Duration::from_secs(5);
/// How long no apply is taken while a new process starts.
const START_LIMIT: Duration = Duration::from_secs(60);

const READY: u8 = b'R';
const GO: u8 = b'G';
const SERVING: u8 = b'S';

#[derive(Deserialize, Serialize)]
struct Offer {
    /// As in the gates file.
    #[serde(rename = "ledger")]
    gates: String,
    /// What each of the descriptors that follow is for.
    purposes: Vec<String>,
    #[serde(default)]
    service: Service,
}

fn expect(stream: &mut UnixStream, wanted: u8) -> io::Result<()> {
    let mut byte = [0];
    stream.read_exact(&mut byte)?;
    if byte == [wanted] {
        Ok(())
    } else {
        Err(io::Error::other("an unexpected message"))
    }
}

/// What the running process hands over.
pub struct Handover {
    pub sockets: Arc<Sockets>,
    pub lock: OwnedFd,
    pub control: ControlHandle,
    pub rules: ActiveRules,
    pub certificates: Option<Arc<Certificates>>,
    /// Whether the admin socket takes connections.
    pub admin_open: watch::Sender<bool>,
}

impl Handover {
    /// Waits until a new process serves. The stream that it gives must stay open until this one
    /// ends.
    pub async fn wait_for_new_process(&self) -> io::Result<UnixStream> {
        let listener = tokio::net::UnixListener::from_std(self.sockets.takeover.try_clone()?)?;
        loop {
            let Ok(stream) = listener
                .accept()
                .await
                .and_then(|(stream, _)| stream.into_std())
            else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            match self.offer(stream).await {
                Ok(stream) => return Ok(stream),
                Err(error) => {
                    let error = format!("{error:#}");
                    tracing::error!(%error, "the takeover failed; this process goes on");
                }
            }
            self.control.resume().await;
            self.admin_open.send_replace(true);
        }
    }

    async fn offer(&self, mut stream: UnixStream) -> anyhow::Result<UnixStream> {
        stream.set_nonblocking(false)?;
        self.admin_open.send_replace(false);
        let gates = String::from_utf8(self.control.pause().await.to_lines())?;
        let service = Service::new(&self.rules.load(), self.certificates.as_deref());
        let mut descriptors = self.sockets.for_new_process()?;
        descriptors.push((LOCK.into(), self.lock.try_clone()?));
        tracing::info!("a successor is taking over");
        tokio::task::spawn_blocking(move || {
            stream.set_write_timeout(Some(START_LIMIT))?;
            let offer = serde_json::to_vec(&Offer {
                gates,
                purposes: descriptors
                    .iter()
                    .map(|(purpose, _)| purpose.clone())
                    .collect(),
                service,
            })?;
            stream.write_all(&[&(offer.len() as u32).to_be_bytes(), &offer[..]].concat())?;
            for (_, descriptor) in &descriptors {
                send_descriptor(&stream, descriptor)?;
            }
            stream.set_read_timeout(Some(START_LIMIT))?;
            expect(&mut stream, READY).context("the successor did not get ready")?;
            // From here the new process may be serving, so only its death lets this one apply
            // again.
            stream.set_read_timeout(None)?;
            stream.write_all(&[GO])?;
            expect(&mut stream, SERVING).context("the successor did not start to serve")?;
            Ok(stream)
        })
        .await?
    }
}

/// The new process's connection to the process that it replaces.
pub struct OldProcess {
    stream: UnixStream,
    /// Of the process that made the offer, as the kernel gave it.
    pid: Option<Pid>,
    gates: GateTable,
    service: Service,
}

impl OldProcess {
    /// Gives nothing if no proxy is running.
    pub fn find(settings: &Settings) -> anyhow::Result<Option<(Self, Inheritance)>> {
        let connected = sockets::connect_takeover(settings);
        let Some(mut stream) = connected.context("the running proxy cannot be reached")? else {
            return Ok(None);
        };
        stream.set_read_timeout(Some(START_LIMIT))?;
        let mut length = [0; 4];
        let pid = sys::first_sender(&stream)
            .and_then(|pid| stream.read_exact(&mut length).map(|()| pid))
            .context("the running proxy made no offer")?;
        let offer = Read::take(&stream, u32::from_be_bytes(length).into());
        let offer: Offer = serde_json::from_reader(io::BufReader::new(offer))?;
        let (gates, is_whole) = GateTable::from_lines(offer.gates.as_bytes());
        ensure!(
            is_whole,
            "the running proxy has gates that this version cannot read"
        );
        let mut inherited = Inheritance::new();
        for purpose in offer.purposes {
            inherited.push((purpose, receive_descriptor(&stream)?));
        }
        Ok(Some((
            Self {
                stream,
                pid,
                gates,
                service: offer.service,
            },
            inherited,
        )))
    }

    pub fn gates(&self) -> &GateTable {
        &self.gates
    }

    /// Fails unless `service` covers all that the old process serves.
    pub fn check_replacement(&self, service: &Service) -> anyhow::Result<()> {
        Ok(service.check_covers(&self.service)?)
    }

    pub fn ask_to_serve(&mut self) -> anyhow::Result<()> {
        self.stream
            .write_all(&[READY])
            .and_then(|()| expect(&mut self.stream, GO))
            .context("the running proxy called the takeover off")
    }

    /// Says that this process serves, and waits for the other to end. One that hangs is killed:
    /// while it lives, it could serve what this one withdraws.
    pub async fn wait_for_exit(mut self) -> anyhow::Result<()> {
        let _ = self.stream.write_all(&[SERVING]);
        self.stream.set_nonblocking(true)?;
        let mut stream = tokio::net::UnixStream::from_std(self.stream)?;
        let mut sink = tokio::io::sink();
        let mut ended = std::pin::pin!(tokio::io::copy(&mut stream, &mut sink));
        if tokio::time::timeout(EXIT_LIMIT, &mut ended).await.is_err() {
            // Its end of the stream is still open, so it lives, and the PID is still its own.
            match self.pid.map(|pid| kill_process(pid, Signal::KILL)) {
                Some(Ok(())) => {
                    tracing::error!("the old process did not end in time, and is killed")
                }
                _ => tracing::error!(
                    "the old process did not end in time, and cannot be killed from here; kill it, since no change is taken until then"
                ),
            }
            let _ = ended.await;
        }
        Ok(())
    }
}

fn send_descriptor(stream: &UnixStream, descriptor: &OwnedFd) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let descriptors = [descriptor.as_fd()];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    rustix::net::sendmsg(
        stream,
        &[IoSlice::new(&[0])],
        &mut control,
        SendFlags::empty(),
    )?;
    Ok(())
}

fn receive_descriptor(stream: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::net::recvmsg(
        stream,
        &mut [IoSliceMut::new(&mut [0])],
        &mut control,
        RecvFlags::empty(),
    )?;
    let received = control.drain().find_map(|message| {
        if let RecvAncillaryMessage::ScmRights(mut all) = message {
            all.next()
        } else {
            None
        }
    });
    let descriptor = received.ok_or_else(|| io::Error::other("a socket did not arrive"))?;
    // The compiler's child processes must not hold it.
    rustix::io::fcntl_setfd(&descriptor, rustix::io::FdFlags::CLOEXEC)?;
    Ok(descriptor)
}
