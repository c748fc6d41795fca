//! `namegate run`.

use std::fs;
use std::path::Path;

use super::Outcome;
use super::arguments::RunArguments;
use super::output::{Exit, Failure};
use crate::server::{End, Server, StartError, StartMode};
use crate::settings::Settings;
use crate::telemetry;
use crate::upgrade::standby;

pub async fn run(settings: Settings, arguments: RunArguments) -> Outcome {
    if settings.listen.is_empty() {
        let cause = "these are a publisher's settings, with nothing to listen on";
        return Err(Failure::bad_input(
            cause,
            "add a [[listen]] table with an address",
        ));
    }
    let logs = telemetry::start_logs(&settings.log);
    let ready_file = arguments.ready_file.as_deref();
    if let Some(path) = ready_file {
        clear_ready_file(path)?;
    }
    if standby::is_entered() && standby::wait(&settings).await? == standby::Wake::Stop {
        return Ok(Exit::Done);
    }

    let mode = if arguments.takeover {
        StartMode::Takeover
    } else {
        StartMode::Fresh
    };
    let server = start(settings, mode).await?;
    if let Some(path) = ready_file
        && let Err(error) = fs::write(path, "")
    {
        tracing::error!(file = %path.display(), %error, "cannot write the ready file");
    }
    let end = server.serve().await;
    if let Some(path) = ready_file {
        let _ = fs::remove_file(path);
    }

    if end? == End::Replaced && arguments.standby {
        // Nothing is dropped after an exec, so the last lines are written now.
        drop(logs);
        return Err(standby::enter().into());
    }
    Ok(Exit::Done)
}

/// Removes what an earlier run left. A bad path is found here, while a takeover can still be called
/// off.
fn clear_ready_file(path: &Path) -> Result<(), Failure> {
    let refuse = |cause: &dyn std::fmt::Display| {
        Failure::bad_input(
            format!("cannot use {} as the ready file: {cause}", path.display()),
            "give --ready-file a new name in a directory that the proxy can write",
        )
    };
    if fs::symlink_metadata(path).is_ok_and(|it| !it.is_file() || it.len() > 0) {
        return Err(refuse(&"something other than an empty file is there"));
    }
    let _ = fs::remove_file(path);
    // Under another name, since a probe must not see the file yet.
    let trial = path.with_added_extension("trial");
    fs::write(&trial, "")
        .and_then(|()| fs::remove_file(&trial))
        .map_err(|error| refuse(&error))
}

pub async fn start(settings: Settings, mode: StartMode) -> Result<Server, Failure> {
    let state_dir = settings.state_dir.clone();
    match Server::start(settings, mode).await {
        Ok(server) => Ok(server),
        Err(StartError::Corrupt(state)) => Err(Failure::new(
            Exit::Incomplete,
            format!("{} {}", state_dir.join(state.file).display(), state.cause),
            "restore the state directory from a copy, run the namegate that wrote it, or move the \
             damaged files aside with `namegate state reset` and apply the rules again",
        )),
        Err(StartError::BadRules(diagnostics)) => Err(Failure::Diagnostics(diagnostics)),
        Err(StartError::BadTrust(diagnostic)) => Err(Failure::Diagnostics(vec![diagnostic])),
        Err(StartError::BadCertificate(error)) => Err(Failure::bad_input(
            format!("{error:#}"),
            "correct the files under [tls] in the settings",
        )),
        Err(StartError::Other(error)) => Err(error.into()),
    }
}
