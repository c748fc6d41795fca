//! The logic of namegate, with no sockets, clock, disk or WebAssembly engine.
//!
//! The [`engine`] takes bytes and the time, and says what to send. The [`state`] controller takes
//! rule sets, and says what to serve. Both reach the world through traits, so all of it also runs
//! in a simulation.
#![forbid(unsafe_code)]

pub mod alias;
pub mod annotations;
pub mod blocks;
pub mod cache;
pub mod client;
pub mod diagnostic;
pub mod digest;
pub mod document;
pub mod engine;
pub mod follow_up;
pub mod history;
pub mod ids;
pub mod keyword;
pub mod limits;
pub mod list;
pub mod name;
pub mod net;
pub mod outcome;
pub mod outliers;
pub mod pipeline;
pub mod policy;
pub mod readiness;
pub mod reconcile;
pub mod rules;
pub mod shares;
pub mod snapshot;
pub mod state;
pub mod stats;
pub mod time;
pub mod upstream;
pub mod verdict;
pub mod wire;
