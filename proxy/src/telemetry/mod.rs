//! What the proxy tells of itself: its log, logs of queries, and live views.

mod query_log;
mod tail;
mod tap;
mod top;
mod traffic;

use std::io::IsTerminal;

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use self::query_log::{QueryLogs, WorkerLogs, dnstap};
pub use self::tail::{Tail, TailFilter};
pub use self::tap::{Observer, Subscription, Tap};
pub use self::top::Top;
pub use self::traffic::Traffic;
use crate::settings::{Log, LogFormat, LogLevel};

/// Logs go to standard error from a thread of their own, so a reader that stalls costs lines, never
/// queries. Dropping
/// the guard writes out the last of them.
pub fn start_logs(settings: &Log) -> WorkerGuard {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(4096)
        .thread_name("logs")
        .finish(std::io::stderr());
    let level = match settings.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let layer = tracing_subscriber::fmt::layer()
        .with_writer(writer)
        .with_target(false);
    let is_text = settings.format == LogFormat::Text
        || (settings.format == LogFormat::Auto && std::io::stderr().is_terminal());
    let layer = if is_text {
        layer.boxed()
    } else {
        layer.json().flatten_event(true).boxed()
    };
    tracing_subscriber::registry()
        .with(layer.with_filter(Targets::new().with_target("namegate", level)))
        .init();
    guard
}
