//! namegate, a multi-tenant DNS edge proxy: the sockets, the disk and the commands around
//! [`namegate_core`].
//!
//! This library exists for the binary, the tests and the benchmark. It is not a stable interface.

mod active_rules;
pub mod admin;
pub mod api;
mod budget;
pub mod cli;
pub mod client;
pub mod clock;
pub mod control;
mod egress;
mod error;
mod explain;
mod fleet;
mod fs;
mod health;
mod resolver;
mod server;
pub mod settings;
mod sockets;
pub mod sys;
mod telemetry;
pub mod tls;
mod upgrade;
mod worker;
