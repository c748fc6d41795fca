//! `namegate run`.

use super::Outcome;
use super::output::{Exit, Failure};
use crate::server::{Server, StartError, StartMode};
use crate::settings::Settings;
use crate::telemetry;

pub async fn run(settings: Settings, mode: StartMode) -> Outcome {
    if settings.listen.is_empty() {
        let cause = "these are a publisher's settings, with nothing to listen on";
        return Err(Failure::bad_input(
            cause,
            "add a [[listen]] table with an address",
        ));
    }
    let _logs = telemetry::start_logs(&settings.log);
    start(settings, mode).await?.serve().await?;
    Ok(Exit::Done)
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
