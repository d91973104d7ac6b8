//! The operator's commands. They read the kernel's own state, so they need neither the API server
//! nor the agent.

mod access;
mod attachments;
mod catalog;
mod check;
mod connections;
mod devices;
mod ejections;
mod explain;
mod flows;
mod leave_ipvs;
mod observation;
mod output;
mod pods;
mod report;
mod selector;
mod services;
mod status;
mod top;
mod trace;
mod uninstall;

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use nix::sys::signal::{SigSet, Signal, kill};
use proxy_console::options::{self, SELECTOR_HELP};

use self::access::require_root;
use self::output::Output;
use self::selector::Selector;
use crate::config::{Config, Flags};
use crate::{admin, agent};

/// A Kubernetes service proxy on eBPF. With no command, it runs the agent.
#[derive(Parser)]
#[command(name = "ebpf-proxy", version, args_override_self = true)]
pub struct Cli {
    #[command(flatten)]
    pub flags: Flags,
    /// For the kubectl plugin: a command outlives the `kubectl exec` that started it
    #[arg(long, hide = true)]
    pub until_input_ends: bool,
    #[command(subcommand)]
    pub command: Option<Command>,
}

/// Has the process end as by SIGTERM, once standard input does.
pub fn end_with_input() {
    std::thread::spawn(|| {
        let _ = SigSet::all().thread_block();
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        kill(nix::unistd::getpid(), Signal::SIGTERM)
    });
}

#[derive(Subcommand)]
pub enum Command {
    /// Show the agent, the three paths, table use, drops and ejected nodes; or what --observe has found
    Status {
        #[command(flatten)]
        output: Output,
    },
    /// List the Services in the kernel, with their backends and connections
    Services {
        #[arg(help = SELECTOR_HELP)]
        service: Option<Selector>,
        #[command(flatten)]
        output: Output,
    },
    /// List the connections on all three paths
    Flows {
        #[arg(help = SELECTOR_HELP)]
        service: Option<Selector>,
        /// Include closed connections, and direct ones whose source port the tc path changed
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Say what is wrong with a Service, and which path and backends a client gets
    Explain {
        #[arg(help = SELECTOR_HELP)]
        service: Selector,
        /// The client's address, or its pod [default: a pod on this node]
        #[arg(long, value_name = "IP|[NAMESPACE/]POD")]
        from: Option<explain::Origin>,
        #[command(flatten)]
        output: Output,
    },
    /// Watch the Services by rate, failures and handshake time
    Top {
        #[arg(help = SELECTOR_HELP)]
        service: Option<Selector>,
        #[command(flatten)]
        options: options::Top,
        #[command(flatten)]
        output: Output,
    },
    /// Print each new connection's path and backend, and each drop, as they happen
    Trace {
        #[arg(help = SELECTOR_HELP)]
        service: Option<Selector>,
        #[command(flatten)]
        options: options::Trace,
        #[command(flatten)]
        output: Output,
    },
    /// Look for what would fail on this node, or differ from kube-proxy, and change nothing
    Check {
        #[command(flatten)]
        later: check::LaterFlags,
        #[command(flatten)]
        output: Output,
    },
    /// Write one archive for a bug report. It holds no credential
    Report {
        #[command(flatten)]
        later: check::LaterFlags,
        /// A new file, or - for standard output
        #[arg(long, value_name = "PATH", default_value = "ebpf-proxy-report.tar.gz")]
        file: PathBuf,
    },
    /// Take over the connections of kube-proxy's IPVS mode, empty IPVS and remove kube-ipvs0
    LeaveIpvs,
    /// Remove everything that the agent put in the kernel
    Cleanup,
    /// Have the chart's DaemonSet clean every node. `helm uninstall` runs this first
    #[command(hide = true)]
    Uninstall(uninstall::Options),
    /// Wait for a signal. It keeps a pod alive once the pod's node is clean
    #[command(hide = true)]
    Pause,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    pub fn run(self, flags: &Flags) -> Result<()> {
        let pin_dir = &flags.pin_dir;
        match self {
            Self::Status { output } => match status::read(pin_dir) {
                Ok(status) => output.show(&status),
                // An observer pins nothing.
                Err(error) => output.show(&admin::ask_observer().or(Err(error))?),
            },
            Self::Uninstall(options) => {
                agent::block_on(uninstall::run(&Config::resolve_nameless(flags)?, options))
            }
            Self::Pause => agent::block_on(agent::pause()),
            Self::Services { service, output } => {
                output.show(&services::read(pin_dir, service.as_ref())?)
            }
            Self::Flows {
                service,
                all,
                output,
            } => output.show(&flows::read(pin_dir, service.as_ref(), all)?),
            Self::Explain {
                service,
                from,
                output,
            } => {
                let from = from
                    .map(|origin| origin.addresses(flags, &service))
                    .transpose()?;
                output.show(&explain::read(
                    pin_dir,
                    &service,
                    &from.unwrap_or_default(),
                )?)
            }
            Self::Top {
                service,
                options,
                output,
            } => top::run(pin_dir, service, options, output),
            Self::Report { file, later } => report::run(&later.over(flags)?, &file),
            Self::Trace {
                service,
                options,
                output,
            } => trace::run(pin_dir, service.as_ref(), &options, output),
            Self::Check { later, output } => {
                require_root()?;
                let findings = check::run(&later.over(flags)?)?;
                output.show(&findings)?;
                findings.verdict()
            }
            Self::LeaveIpvs => {
                Config::resolve_nameless(flags)?.init_logging();
                leave_ipvs::run(pin_dir)
            }
            Self::Cleanup => {
                let config = Config::resolve_nameless(flags)?;
                config.init_logging();
                agent::cleanup(&config)
            }
            Self::Completions { shell } => {
                // The generator panics if a write fails.
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "ebpf-proxy", &mut script);
                output::print(|out| out.write_all(&script)).map(drop)
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_and_cleanup_need_no_node_name() {
        let flags = Cli::parse_from(["ebpf-proxy", "--hostname-override=(none)"]).flags;
        assert!(Config::resolve(&flags).is_err());
        assert!(Config::resolve_nameless(&flags).is_ok());
        let flags = Flags {
            cleanup: true,
            ..flags
        };
        assert!(Config::resolve(&flags).is_ok());
    }

    #[test]
    fn check_takes_the_agents_flags_on_either_side() {
        let config = |line: &str| {
            let cli = Cli::parse_from(line.split_whitespace());
            let Some(Command::Check { later, .. }) = cli.command else {
                panic!("{line}");
            };
            Config::resolve_nameless(&later.over(&cli.flags).unwrap()).unwrap()
        };
        let flags = "--pin-dir=/p --socket-lb=host --mesh-ports=1 --node-ejection=false \
            --backend-ejection=false --connect-retries=0 \
                     --master=a,b --external-ip-allowlist=10.0.0.0/8 --proxy-mode=ipvs";
        let agent = Cli::parse_from(format!("x {flags}").split_whitespace()).flags;
        let expected = Config::resolve_nameless(&agent).unwrap();
        for line in [
            format!("x {flags} check"),
            format!("x check {flags} -o json"),
            format!("x --pin-dir=/q --socket-lb=off --proxy-mode=nftables check {flags}"),
        ] {
            assert_eq!(config(&line), expected, "{line}");
        }
    }

    #[test]
    fn the_commands_and_the_agents_flags_do_not_clash() {
        Cli::command().debug_assert();
    }
}
