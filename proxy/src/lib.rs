//! namegate, a multi-tenant DNS edge proxy: the sockets, the sandbox, the disk and the commands around
//! [`namegate_core`].
//!
//! This library exists for the binary, the tests and the benchmark. It is not a stable interface.

pub mod admin;
pub mod cli;
pub mod client;
pub mod clock;
pub mod control;
mod explain;
mod health;
mod node;
pub mod settings;
mod sockets;
pub mod sys;
mod takeover;
mod telemetry;
pub mod tls;
mod worker;
