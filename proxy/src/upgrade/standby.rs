//! Waits, after a takeover, in case the successor ends.
//!
//! A supervisor that restarts whatever exits, as the kubelet does, would otherwise have the old
//! process take the sockets back.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;
use std::{env, io};

use tokio::signal::unix::{SignalKind, signal};

use crate::control::StateDir;
use crate::settings::Settings;

/// Tells the program that [`enter`] started it.
const VARIABLE: &str = "NAMEGATE_STANDING_BY";
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Eq, PartialEq)]
pub enum Wake {
    Serve,
    Stop,
}

/// Starts this program anew in this process. That ends every thread and closes every socket, as an
/// exit would, so nothing of the old rules can serve. It returns only if it fails.
pub fn enter() -> anyhow::Error {
    let mut arguments = env::args_os();
    let program = arguments.next().unwrap_or_default();
    let error = Command::new(program)
        .args(arguments)
        .env(VARIABLE, "1")
        .exec();
    anyhow::Error::from(error).context("cannot stand by")
}

pub fn is_entered() -> bool {
    env::var_os(VARIABLE).is_some()
}

/// Waits until no process holds the state directory, or for a signal to stop.
pub async fn wait(settings: &Settings) -> io::Result<Wake> {
    let _ignored = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let state_dir = StateDir::new(settings.state_dir.clone());
    tracing::info!("standing by");
    loop {
        tokio::select! {
            _ = terminate.recv() => return Ok(Wake::Stop),
            _ = interrupt.recv() => return Ok(Wake::Stop),
            () = tokio::time::sleep(CHECK_INTERVAL) => {}
        }
        if state_dir.lock().is_ok() {
            tracing::warn!("the successor has ended; this process serves again");
            return Ok(Wake::Serve);
        }
    }
}
