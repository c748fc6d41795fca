//! Commands, flags and their help.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum};
use namegate_core::client::Transport;
use namegate_core::digest::Digest;
use namegate_core::name::Name;
use namegate_core::net::Prefix;
use namegate_core::outcome::{Outcome, Reason};

use super::blocks::BlocksCommand;
use super::fleet::FleetCommand;
use super::policy::PolicyCommand;
use crate::api::{Rcode, Span};
use crate::explain::parse_type;

/// A multi-tenant DNS edge proxy with WebAssembly routing policies
#[derive(Parser)]
#[command(
    name = "namegate",
    version,
    after_help = "\
Examples:
  namegate demo                          see it work, with nothing to set up
  namegate init && namegate run          start from commented files
  namegate apply rules.toml --dry-run    see what a change would do

Exit status:
  0 done or unchanged     2 bad input, rejected or conflict    4 gated
  1 failed, unreachable   3 incomplete retained state          5 stale
  6 not every node of the fleet serves it"
)]
pub struct Arguments {
    /// The settings [default: namegate.toml]
    #[arg(
        long,
        short,
        global = true,
        value_name = "FILE",
        env = "NAMEGATE_CONFIG"
    )]
    pub config: Option<PathBuf>,
    /// Talk to the proxy at this admin socket, and read no settings
    #[arg(long, global = true, value_name = "PATH")]
    pub socket: Option<PathBuf>,
    /// Print the result as JSON, whatever the outcome
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run with a built-in backend and two tenants, and show their answers
    Demo {
        /// Stop after showing the answers
        #[arg(long)]
        once: bool,
    },
    /// Write commented starter files
    Init {
        #[arg(default_value = ".", value_name = "DIR")]
        directory: PathBuf,
    },
    /// Serve
    #[command(after_help = "\
SIGHUP rereads `rules`, keys and certificates, and reopens query logs that were moved.
SIGTERM drains, and exits 0.

Examples:
  namegate run --config /etc/namegate/namegate.toml
  namegate run --takeover    upgrade, or change settings, without losing a query")]
    Run(RunArguments),
    /// Check a rule set offline, with the proxy's own loader
    #[command(after_help = "Example:\n  namegate check rules.toml")]
    Check {
        /// Default: check the settings, and the rule set that they name
        rules: Option<PathBuf>,
    },
    /// Send a rule set to the running proxy, and wait until it serves it
    #[command(after_help = "\
Examples:
  namegate apply rules.toml --dry-run
  namegate apply rules.toml --if-version 7 --json")]
    Apply(Apply),
    /// Show who changed what, newest first
    #[command(after_help = "Example:\n  namegate history --tenant acme -n 5")]
    History {
        /// Only the changes that name this tenant
        #[arg(long)]
        tenant: Option<String>,
        /// At most this many changes
        #[arg(long, short = 'n', value_name = "N")]
        limit: Option<u64>,
    },
    /// Go back to an earlier rule set, under a new version
    Rollback(Rollback),
    /// Show what the running proxy serves, and whether it is ready
    Status,
    /// Stop one tenant until `ungate`, across restarts
    Gate {
        tenant: String,
        #[command(flatten)]
        why: Why,
    },
    /// Lift all of one tenant's gates
    Ungate {
        tenant: String,
        /// Lift only those that failed changes to single tenants left
        #[arg(long)]
        failed_only: bool,
        #[command(flatten)]
        why: Why,
    },
    /// Show what would happen to a query, without sending it
    #[command(after_help = "\
Examples:
  namegate explain db.acme.internal --tenant acme
  namegate explain example.com AAAA --to fd53::1 --rules rules.toml")]
    Explain(Explain),
    /// List and lift the blocks that policies have put on clients
    #[command(subcommand)]
    Blocks(BlocksCommand),
    /// Work on the cache
    #[command(subcommand)]
    Cache(CacheCommand),
    /// Work on the state directory
    #[command(subcommand)]
    State(StateCommand),
    /// Show queries as they end
    #[command(after_help = "\
Examples:
  namegate tail --tenant acme --rcode servfail
  namegate tail --pool private --slower-than 100ms")]
    Tail(Tail),
    /// Show the busiest tenants, names, clients and failures, and how each backend does
    Top(Top),
    /// Publish rules to many nodes, and see what each serves
    #[command(subcommand)]
    Fleet(FleetCommand),
    /// Write, build and test policies
    #[command(subcommand)]
    Policy(PolicyCommand),
    /// Print a schema, the man page or shell completions
    Generate { what: Generated },
    #[command(hide = true, name = namegate_sandbox::compile::COMMAND)]
    CompileModule {
        cpu_seconds: u64,
        memory_bytes: usize,
    },
}

#[derive(Args)]
pub struct Apply {
    pub rules: PathBuf,
    #[command(flatten)]
    pub change: ChangeArguments,
    /// Take the rule set's version even if it is lower than the active one
    #[arg(long, requires = "if_version")]
    pub reset_version: bool,
}

#[derive(Args)]
pub struct Rollback {
    /// One that `namegate history` shows as kept
    pub digest: Digest,
    /// Go ahead even if it gives back access that was withdrawn since, or lifts a gate
    #[arg(long)]
    pub regrant: bool,
    #[command(flatten)]
    pub change: ChangeArguments,
}

/// What every change to the whole rule set takes.
#[derive(Args)]
pub struct ChangeArguments {
    /// Show what would change, and change nothing
    #[arg(long)]
    pub dry_run: bool,
    /// Go ahead only if this is the active version
    #[arg(long, value_name = "N")]
    pub if_version: Option<u64>,
    /// Reject it if it withdraws from more tenants [default: limits.withdrawals]
    #[arg(long, value_name = "N")]
    pub max_withdrawals: Option<u64>,
    #[command(flatten)]
    pub why: Why,
}

#[derive(Args)]
pub struct Why {
    /// Kept with the change in `namegate history`
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

/// A query, as several commands take it.
#[derive(Args)]
pub struct QueryArguments {
    pub name: Name,
    #[arg(default_value = "A", value_name = "TYPE", value_parser = parse_type)]
    pub qtype: u16,
    /// The client's address [default: one that the tenant admits]
    #[arg(long, value_name = "ADDRESS", visible_alias = "client")]
    pub from: Option<IpAddr>,
    /// udp, tcp, doq, dot or doh
    #[arg(long, default_value = "udp")]
    pub transport: Transport,
}

#[derive(Args)]
#[command(group(ArgGroup::new("asked").args(["to", "tenant"]).required(true).multiple(true)))]
pub struct Explain {
    #[command(flatten)]
    pub query: QueryArguments,
    /// The address asked, which chooses the tenant
    #[arg(long, value_name = "ADDRESS")]
    pub to: Option<IpAddr>,
    /// Ask as this tenant, at its first address unless --to names another of them
    #[arg(long)]
    pub tenant: Option<String>,
    /// Use this rule set, not the running proxy's
    #[arg(long, value_name = "FILE")]
    pub rules: Option<PathBuf>,
    #[command(flatten)]
    pub reply: SupposedReply,
}

#[derive(Args)]
pub struct SupposedReply {
    /// Show the response hooks a reply with this record, like 'a.example A 192.0.2.1'; may be
    /// repeated
    #[arg(long, value_name = "RECORD")]
    reply: Vec<String>,
    /// That reply's code, or `timeout` for none at all [default: NOERROR]
    #[arg(long, value_name = "CODE")]
    pub reply_rcode: Option<String>,
}

impl SupposedReply {
    /// One on each line.
    pub fn records(&self) -> Option<String> {
        (!self.reply.is_empty()).then(|| self.reply.join("\n"))
    }
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Forget cached and stale answers
    Flush {
        #[arg(long)]
        tenant: Option<String>,
        /// Only names in this zone
        #[arg(long, value_name = "ZONE")]
        suffix: Option<Name>,
    },
}

#[derive(Subcommand)]
pub enum StateCommand {
    /// Move damaged files aside, keeping the gates that can be read
    Reset,
}

#[derive(Args)]
pub struct Tail {
    #[arg(long)]
    pub tenant: Option<String>,
    /// Only this name and those below it
    #[arg(long, value_name = "ZONE", visible_alias = "suffix")]
    pub name: Option<Name>,
    /// answered, truncated, refused, failed or dropped
    #[arg(long)]
    pub outcome: Option<Outcome>,
    /// As in namegate_queries_total, such as timeout
    #[arg(long)]
    pub reason: Option<Reason>,
    /// Only replies with this code, such as SERVFAIL
    #[arg(long, value_name = "CODE")]
    pub rcode: Option<Rcode>,
    /// Only clients at this address, or in this prefix
    #[arg(long, value_name = "PREFIX")]
    pub client: Option<Prefix>,
    /// Only queries that went to this pool
    #[arg(long)]
    pub pool: Option<String>,
    /// Only queries that this backend answered, or was last waited for
    #[arg(long, value_name = "ADDRESS:PORT")]
    pub backend: Option<SocketAddr>,
    /// Only queries that took longer, such as 100ms or 2s
    #[arg(long, value_name = "TIME")]
    pub slower_than: Option<Span>,
    /// Stop after this many queries
    #[arg(long, short = 'n', value_name = "N")]
    pub count: Option<std::num::NonZeroU64>,
}

#[derive(Args)]
pub struct Top {
    /// How many seconds each view covers
    #[arg(long, default_value_t = 1.0, value_name = "SECONDS")]
    pub interval: f64,
    /// Show one view and stop, as it does when the output is no terminal
    #[arg(long)]
    pub once: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Generated {
    RulesSchema,
    SettingsSchema,
    Openapi,
    Man,
    Bash,
    Zsh,
    Fish,
}

#[derive(Args)]
pub struct RunArguments {
    /// Take the sockets and state of the running proxy, which drains and exits
    #[arg(long)]
    pub takeover: bool,
    /// Once replaced, wait instead of exiting, and serve again if the successor ends
    #[arg(long)]
    pub standby: bool,
    /// Keep this file while this process serves, and has no older one beside it
    #[arg(long, value_name = "FILE")]
    pub ready_file: Option<PathBuf>,
}
