//! A fleet: a publisher signs rule sets, NATS JetStream carries them, and nodes acknowledge them.
//!
//! The broker may lose, delay or repeat anything. What a node serves rests on signatures, versions
//! and its own state directory.
//!
//! | module | job | I/O |
//! |---|---|---|
//! | `head` | the signed statement of what to serve, and which may follow which | no |
//! | `chunks` | cuts data into pieces that are named by their content | no |
//! | `ack` | a node's report, and the state that it stands for | no |
//! | `canary` | which nodes go first, and the verdict on them | no |
//! | `versions` | the version of the next rule set | no |
//! | `log` | the history, and the rule sets that are kept | no |
//! | `keys`, `broker`, `fetch` | key files, the two buckets, and reading chunks | yes |
//! | `node`, `publisher` | the two ends | yes |

mod ack;
mod broker;
mod canary;
mod chunks;
mod fetch;
mod head;
mod keys;
mod log;
mod node;
mod publisher;
mod versions;

pub use self::ack::{NodeState, NodeStatus};
pub use self::broker::Broker;
pub use self::canary::{CanaryPlan, MAX_CANARIES};
pub use self::keys::{SigningKey, Trust, create_key_pair};
pub use self::node::{Node, NodeContext, NodeHandle};
pub use self::publisher::{Change, FleetStatus, Options, Package, Published, Publisher};
