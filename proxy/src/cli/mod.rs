//! The command line.

mod arguments;
mod blocks;
mod demo;
mod files;
mod fleet;
mod history;
mod live;
mod output;
mod policy;
mod remote;
mod serve;
mod status;

use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use namegate_core::reconcile::GateAction;

use self::arguments::{Arguments, CacheCommand, Command, Generated, StateCommand};
use self::output::{Exit, Failure, Output};
use crate::admin::{openapi, schemas};

type Outcome = Result<Exit, Failure>;

pub fn main() -> ExitCode {
    crate::sys::merge_free_memory_at_once();
    // A thread that has panicked may have left half a change behind, and the retained state is the
    // safe way back.
    let report_panic = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report_panic(panic);
        std::process::abort();
    }));
    let Arguments {
        config,
        socket,
        json,
        command,
    } = Arguments::try_parse().unwrap_or_else(|error| {
        if error.use_stderr() && std::env::args_os().any(|argument| argument == "--json") {
            output::print(
                &serde_json::json!({ "error": error.to_string().trim(), "fix": "see --help" })
                    .to_string(),
            );
        }
        error.exit()
    });
    let output = Output { json };
    let outcome = run(command, &files::Config(config), socket.as_deref(), output);
    ExitCode::from(outcome.unwrap_or_else(|failure| output.fail(failure)) as u8)
}

fn run(
    command: Command,
    config: &files::Config,
    socket: Option<&std::path::Path>,
    output: Output,
) -> Outcome {
    let proxy = || remote::Proxy::new(config, socket, output);
    match command {
        Command::Demo { once } => block_on(demo::run(once, output)),
        Command::Init { directory } => files::init(&directory, output),
        Command::Run(arguments) => block_on(serve::run(config.load()?, arguments)),
        Command::Check { rules } => files::check(rules, config, output),
        Command::Apply(arguments) => {
            block_on(proxy()?.because(&arguments.change.why).apply(arguments))
        }
        Command::History { tenant, limit } => block_on(proxy()?.history(tenant, limit)),
        Command::Rollback(arguments) => {
            block_on(proxy()?.because(&arguments.change.why).rollback(arguments))
        }
        Command::Status => block_on(proxy()?.status()),
        Command::Gate { tenant, why } => {
            block_on(proxy()?.because(&why).set_gate(&tenant, GateAction::Gate))
        }
        Command::Ungate {
            tenant,
            failed_only,
            why,
        } => {
            let action = if failed_only {
                GateAction::UngateFailed
            } else {
                GateAction::Ungate
            };
            block_on(proxy()?.because(&why).set_gate(&tenant, action))
        }
        Command::Explain(arguments) if arguments.rules.is_some() => {
            files::explain(arguments, config, output)
        }
        Command::Explain(arguments) => block_on(proxy()?.explain(arguments)),
        Command::Blocks(command) => block_on(blocks::run(&proxy()?, command)),
        Command::Cache(CacheCommand::Flush { tenant, suffix }) => {
            block_on(proxy()?.flush(tenant, suffix))
        }
        Command::State(StateCommand::Reset) => files::reset_state(&config.load()?, output),
        Command::Tail(arguments) => block_on(live::tail(&proxy()?, arguments)),
        Command::Top(arguments) => block_on(live::top(&proxy()?, arguments)),
        Command::Fleet(command) => fleet::run(command, config, output),
        Command::Policy(command) => policy::run(command, config, output),
        Command::Generate { what } => generate(what),
        Command::CompileModule {
            cpu_seconds,
            memory_bytes,
        } => {
            namegate_sandbox::compile::serve_parent(cpu_seconds, memory_bytes)?;
            Ok(Exit::Done)
        }
    }
}

fn block_on(work: impl Future<Output = Outcome>) -> Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(8)
        .build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

fn generate(what: Generated) -> Outcome {
    use clap_complete::Shell;
    let mut text = Vec::new();
    let mut completions = |shell| {
        clap_complete::generate::<Shell, _>(shell, &mut Arguments::command(), "namegate", &mut text)
    };
    match what {
        Generated::Bash => completions(Shell::Bash),
        Generated::Zsh => completions(Shell::Zsh),
        Generated::Fish => completions(Shell::Fish),
        Generated::Man => manual(&mut text)?,
        Generated::Openapi => serde_json::to_writer_pretty(&mut text, &openapi::document())?,
        Generated::RulesSchema => {
            serde_json::to_writer_pretty(&mut text, &schemas::rules_schema())?
        }
        Generated::SettingsSchema => {
            serde_json::to_writer_pretty(&mut text, &schemas::settings_schema())?
        }
    }
    output::print(String::from_utf8_lossy(&text).trim_end());
    Ok(Exit::Done)
}

/// One page for all commands.
fn manual(out: &mut Vec<u8>) -> std::io::Result<()> {
    let mut root = Arguments::command().disable_help_subcommand(true);
    root.build();
    let page = clap_mangen::Man::new(root.clone());
    page.render_title(out)?;
    page.render_name_section(out)?;
    page.render_synopsis_section(out)?;
    page.render_options_section(out)?;
    manual_sections(out, "namegate", &root)
}

/// A section for `command`, and then those for its subcommands.
fn manual_sections(out: &mut Vec<u8>, name: &str, command: &clap::Command) -> std::io::Result<()> {
    let mut named = command.clone().bin_name(name).term_width(76);
    writeln!(out, ".SH \"{}\"\n.nf", name.to_uppercase())?;
    for line in named.render_long_help().to_string().lines() {
        writeln!(out, "\\&{}", line.replace('\\', "\\e").replace('-', "\\-"))?;
    }
    writeln!(out, ".fi")?;
    for child in command.get_subcommands() {
        if !child.is_hide_set() && child.get_name() != "help" {
            manual_sections(out, &format!("{name} {}", child.get_name()), child)?;
        }
    }
    Ok(())
}
