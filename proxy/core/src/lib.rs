//! The logic of namegate, with no sockets, clock, disk or WebAssembly engine.
//!
//! The [`engine`] takes bytes and the time, and says what to send. The [`state`] controller takes rule sets, and says
//! what to serve. Both reach the world through traits, so all of it also runs in a simulation.
#![forbid(unsafe_code)]

pub mod cache;
pub mod client;
pub mod config;
pub mod digest;
pub mod engine;
pub mod limits;
pub mod list;
pub mod name;
pub mod net;
pub mod outcome;
pub mod pipeline;
pub mod plan;
pub mod policy;
pub mod rules;
pub mod state;
pub mod stats;
pub mod time;
pub mod wire;
