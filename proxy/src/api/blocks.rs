//! What `namegate blocks` shows.

use namegate_core::rules::ConfigName;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct BlockList {
    /// By tenant, policy and key.
    pub blocks: Vec<BlockStatus>,
    /// How many more there are, beyond the limit.
    pub more: usize,
}

/// Something that a policy has blocked for a while.
#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct BlockStatus {
    pub tenant: ConfigName,
    pub policy: ConfigName,
    /// For `builtin:rate-limit`, the client's address or prefix.
    pub key: String,
    pub reason: String,
    pub seconds_left: u64,
    /// The policy is a shadow, so the block stops nothing.
    pub shadow: bool,
}

#[derive(Debug, Deserialize, JsonSchema, Serialize)]
pub struct Lifted {
    /// How many blocks were lifted.
    pub lifted: usize,
}
