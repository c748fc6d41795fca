//! `namegate blocks`.

use bytes::Bytes;
use clap::Subcommand;
use hyper::Method;
use namegate_core::diagnostic::printable;

use super::Outcome;
use super::output::{Exit, counted};
use super::remote::Proxy;
use crate::admin::client::with_query;
use crate::api::{BlockList, Lifted};

const PATH: &str = "/v1/blocks";

#[derive(Subcommand)]
pub enum BlocksCommand {
    /// Show who is blocked, by which policy, why and for how long
    List {
        /// Only this key, or the blocks that overlap this address or prefix
        key: Option<String>,
        #[arg(long)]
        tenant: Option<String>,
        #[arg(long)]
        policy: Option<String>,
        /// At most this many [default: 1000]
        #[arg(long, short = 'n', value_name = "N")]
        limit: Option<u64>,
    },
    /// End a block now
    #[command(after_help = "Example:\n  namegate blocks lift 10.1.2.3 --tenant acme")]
    Lift {
        /// As `list` shows it, or an address or prefix: every block that overlaps it is lifted
        #[arg(required_unless_present = "all")]
        key: Option<String>,
        #[arg(long)]
        tenant: String,
        #[arg(long)]
        policy: Option<String>,
        /// Lift all of the tenant's blocks
        #[arg(long, conflicts_with = "key")]
        all: bool,
    },
}

pub async fn run(proxy: &Proxy, command: BlocksCommand) -> Outcome {
    match command {
        BlocksCommand::List {
            key,
            tenant,
            policy,
            limit,
        } => {
            let parameters = [
                ("tenant", tenant),
                ("policy", policy),
                ("key", key),
                ("limit", limit.map(|it| it.to_string())),
            ];
            let list: BlockList = proxy.get(&with_query(PATH, &parameters)).await?;
            proxy.output.show(&list, || list_lines(&list));
        }
        BlocksCommand::Lift {
            key,
            tenant,
            policy,
            all: _,
        } => {
            let parameters = [("tenant", Some(tenant)), ("policy", policy), ("key", key)];
            let path = with_query(PATH, &parameters);
            let result: Lifted = proxy.ask(Method::DELETE, &path, Bytes::new()).await?;
            proxy.output.show(&result, || {
                vec![format!("lifted {}", counted(result.lifted, "block"))]
            });
        }
    }
    Ok(Exit::Done)
}

fn list_lines(list: &BlockList) -> Vec<String> {
    if list.blocks.is_empty() && list.more == 0 {
        return vec!["nothing is blocked".into()];
    }
    let line = |tenant: &str, policy: &str, key: &str, left: &str, reason: &str| {
        format!("{tenant:<16} {policy:<16} {key:<24} {left:>8}  {reason}")
    };
    let mut lines = vec![line("TENANT", "POLICY", "BLOCKED", "LEFT", "WHY")];
    for block in &list.blocks {
        let mut reason = printable(&block.reason);
        if block.shadow {
            reason += " (shadow: not obeyed)";
        }
        let left = format!("{} s", block.seconds_left);
        let key = printable(&block.key);
        lines.push(line(&block.tenant, &block.policy, &key, &left, &reason));
    }
    if list.more > 0 {
        lines.push(format!("and {} more; see --limit", list.more));
    }
    lines
}
