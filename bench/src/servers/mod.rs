//! The servers that the benchmark brings along: its backend, and the two ceilings.

pub mod backend;
pub mod quic_echo;
pub mod relay;
