//! The `ebpf-proxy` command.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use proxy_userspace::agent;
use proxy_userspace::cli::{self, Cli};
use proxy_userspace::config::{Action, Config, Flags};

fn main() -> ExitCode {
    let Cli {
        flags,
        until_input_ends,
        command,
    } = Cli::parse();
    if until_input_ends {
        cli::end_with_input();
    }
    let result = match command {
        Some(command) => command.run(&flags),
        None => run_agent(&flags),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // `eprintln!` panics on a closed pipe.
            let _ = writeln!(std::io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run_agent(flags: &Flags) -> Result<()> {
    let config = Config::resolve(flags)?;
    config.init_logging();
    match &config.action {
        Action::Cleanup => agent::cleanup(&config),
        Action::WriteConfig(path) => config.write_effective(path),
        Action::InitOnly => {
            agent::init_only(&config);
            Ok(())
        }
        Action::Run => agent::block_on(agent::run(config)),
        Action::RunUntilKubeProxy => agent::block_on(agent::run_until_kube_proxy(config)),
        &Action::Observe(options) => agent::block_on(agent::observe(config, options)),
    }
}
