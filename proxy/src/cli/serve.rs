//! `namegate run`.

use super::Outcome;
use super::output::{Exit, Failure};
use crate::server::{Server, StartError, StartMode};
use crate::settings::Settings;
use crate::telemetry;

pub async fn run(settings: Settings, mode: StartMode) -> Outcome {
    let _logs = telemetry::start_logs(&settings.log);
    start(settings, mode).await?.serve().await?;
    Ok(Exit::Done)
}

pub async fn start(settings: Settings, mode: StartMode) -> Result<Server, Failure> {
    let state_dir = settings.state_dir.clone();
    Server::start(settings, mode).await.map_err(|error| match error {
        StartError::Corrupt(damage) => {
            let fix = "restore the state directory from a copy, run the namegate that wrote it, or move the damaged files \
                       aside with `namegate state reset` and apply the rules again";
            Failure::Other(Exit::Incomplete, format!("{} {}\n  fix: {fix}", state_dir.join(damage.file).display(), damage.cause))
        }
        StartError::BadRules(diagnostics) => Failure::Diagnostics(diagnostics),
        StartError::BadCertificate(error) => Failure::bad_input(format!("{error:#}"), "correct the files under [tls] in the settings"),
        StartError::Other(error) => error.into(),
    })
}
