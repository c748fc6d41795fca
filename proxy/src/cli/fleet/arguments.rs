//! The flags of `namegate fleet`.

use std::path::PathBuf;

use clap::{Args, Subcommand, value_parser};
use namegate_core::digest::Digest;

use super::super::arguments::ChangeArguments;
use crate::fleet::MAX_CANARIES;

const DAY_SECONDS: u64 = 86_400;

#[derive(Subcommand)]
pub enum FleetCommand {
    /// Make the buckets and the signing key; it is safe to repeat
    #[command(after_help = "Example:\n  namegate fleet init --key publisher.key --replicas 3")]
    Init {
        /// The private key. It and FILE.pub are made if they are absent
        #[arg(long, value_name = "FILE")]
        key: PathBuf,
        /// How many of the broker's servers keep a copy [default: 1, or as it is]
        #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..=5))]
        replicas: Option<u8>,
    },
    /// Check and sign a rule set, and send it to every node
    #[command(after_help = "\
Examples:
  namegate fleet publish rules.toml --key publisher.key --wait 30
  namegate fleet publish rules.toml --key publisher.key --canary 2 --select zone=a")]
    Publish {
        rules: PathBuf,
        #[command(flatten)]
        common: PublishArguments,
    },
    /// Show what each node serves
    Status,
    /// Publish an earlier rule set, under a new version
    Rollback {
        /// One that `namegate fleet history` shows as kept
        #[arg(value_parser = parse_digest)]
        digest: Digest,
        /// Go ahead even if it gives back access that was withdrawn since
        #[arg(long)]
        regrant: bool,
        #[command(flatten)]
        common: PublishArguments,
    },
    /// Show who published what, newest first
    History {
        /// Only the changes that name this tenant
        #[arg(long)]
        tenant: Option<String>,
        /// At most this many changes
        #[arg(long, short = 'n', value_name = "N")]
        limit: Option<usize>,
    },
    /// Drop a retired node from the roster
    Forget { node: String },
}

#[derive(Args)]
pub struct PublishArguments {
    /// The private key to sign with
    #[arg(long, value_name = "FILE")]
    pub key: PathBuf,
    /// Wait up to this long for every node to serve it, and exit 6 if one does not
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(..=DAY_SECONDS))]
    pub wait: Option<u64>,
    /// After the broker has lost its roster, give up on the nodes that have not reported since
    #[arg(long)]
    pub forget_missing: bool,
    /// Send it to this many nodes first, and to the others only if those stay well
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..=MAX_CANARIES as u64))]
    pub canary: Option<u64>,
    /// Choose canaries among the nodes with this label; may be repeated
    #[arg(long, value_name = "K=V", requires = "canary", value_parser = parse_label)]
    pub select: Vec<(String, String)>,
    /// How long the canaries are watched
    #[arg(
        long,
        value_name = "SECONDS",
        default_value_t = 10,
        requires = "canary",
        value_parser = value_parser!(u64).range(..=DAY_SECONDS)
    )]
    pub canary_seconds: u64,
    #[command(flatten)]
    pub change: ChangeArguments,
}

/// The table of `fleet status` shows only the start of each node's digest.
fn parse_digest(text: &str) -> Result<Digest, &'static str> {
    text.parse()
        .map_err(|_| "give all 64 hex digits, which `namegate fleet history` shows")
}

fn parse_label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it like zone=a")?;
    Ok((key.into(), value.into()))
}
