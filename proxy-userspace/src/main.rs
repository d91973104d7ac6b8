//! The `ebpf-proxy` command.

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use proxy_userspace::agent;
use proxy_userspace::config::{Action, Config, Flags};

/// A Kubernetes service proxy on eBPF. With no command, it runs the agent.
#[derive(Parser)]
#[command(name = "ebpf-proxy", version, args_override_self = true)]
struct Cli {
    #[command(flatten)]
    flags: Flags,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Remove everything that the agent put in the kernel
    Cleanup,
}

fn main() -> ExitCode {
    match run(&Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(cli: &Cli) -> Result<()> {
    let config = Config::resolve(&cli.flags)?;
    config.init_logging();
    match (&cli.command, &config.action) {
        (Some(Command::Cleanup), _) | (None, Action::Cleanup) => agent::cleanup(&config),
        (None, Action::WriteConfig(path)) => config.write_effective(path),
        (None, Action::InitOnly) => {
            agent::init_only(&config);
            Ok(())
        }
        (None, Action::Run) => {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            let result = runtime.block_on(agent::run(config));
            // A blocked name lookup must not hold up a restart.
            runtime.shutdown_background();
            result
        }
    }
}
