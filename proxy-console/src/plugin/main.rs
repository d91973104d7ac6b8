//! `kubectl ebpf-proxy`: the node's commands, run through `kubectl exec`.

mod fanout;
mod kubectl;
mod print;

use std::io::{self, Write};
use std::net::IpAddr;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use proxy_console::options::{self, Format, SELECTOR_HELP};
use proxy_console::sample::Sample;
use proxy_console::top::{self, Update};

use crate::kubectl::Kubectl;

/// Ask ebpf-proxy on one node, on a pod's node, or on every node
#[derive(Parser)]
#[command(name = "kubectl-ebpf_proxy", bin_name = "kubectl ebpf-proxy", version)]
struct Cli {
    /// Ask only these nodes [default: all]
    #[arg(long, global = true, value_name = "NAMES", value_delimiter = ',')]
    node: Vec<String>,
    /// Ask the node of this pod
    #[arg(
        long,
        global = true,
        value_name = "[NAMESPACE/]NAME",
        conflicts_with = "node"
    )]
    pod: Option<String>,
    /// How to print the result
    #[arg(short, long, global = true, value_enum, default_value_t)]
    output: Format,
    #[command(flatten)]
    kubectl: Kubectl,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the agent, the three paths, table use, drops and ejections
    Status,
    /// Say what is wrong with a Service, and which path and backends a client gets
    Explain {
        #[arg(help = SELECTOR_HELP)]
        service: String,
        /// The client: an address, or a pod, whose node is then asked [default: --pod]
        #[arg(long, value_name = "IP|[NAMESPACE/]POD")]
        from: Option<String>,
    },
    /// Watch the Services by rate, failures and handshake time
    Top {
        #[arg(help = SELECTOR_HELP)]
        service: Option<String>,
        #[command(flatten)]
        options: options::Top,
    },
    /// Print each new connection's path and backend, and each drop, as they happen
    Trace {
        #[arg(help = SELECTOR_HELP)]
        service: Option<String>,
        #[command(flatten)]
        options: options::Trace,
    },
}

fn main() -> ExitCode {
    match Cli::parse().run() {
        Err(error) if !is_broken_pipe(&error) => {
            let _ = writeln!(io::stderr(), "error: {error:#}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe)
}

impl Cli {
    fn run(self) -> Result<()> {
        let (kubectl, format) = (&self.kubectl, self.output);
        let pod = self
            .pod
            .as_deref()
            .map(|name| kubectl.pod(name))
            .transpose()?;
        let mut nodes = pod
            .as_ref()
            .map_or(self.node.clone(), |pod| vec![pod.node.clone()]);
        match &self.command {
            Command::Status => {
                let (agents, arguments) = (
                    kubectl.agents(&nodes)?,
                    self.line("status", format, [], None),
                );
                print::answers(fanout::ask(kubectl, &agents, &arguments), format)
            }
            Command::Explain { service, from } => {
                let ips = match from
                    .as_deref()
                    .map(|from| from.parse::<IpAddr>().or(Err(from)))
                {
                    None => pod.map(|pod| pod.ips),
                    Some(Ok(ip)) => Some(vec![ip]),
                    Some(Err(name)) => {
                        let client = kubectl.pod(name)?;
                        if nodes.is_empty() {
                            nodes.push(client.node);
                        }
                        Some(client.ips)
                    }
                };
                let ips =
                    ips.map(|ips| Vec::from_iter(ips.iter().map(IpAddr::to_string)).join(","));
                let from = ips.map(|ips| format!("--from={ips}"));
                let arguments = self.line("explain", format, from, Some(service));
                print::answers(
                    fanout::ask(kubectl, &kubectl.agents(&nodes)?, &arguments),
                    format,
                )
            }
            Command::Top { service, options } => {
                let interval = format!("--interval={}", options.interval.as_secs_f64());
                let count = options.count.map(|count| format!("--count={count}"));
                let flags = count.into_iter().chain([interval]);
                let arguments = self.line("top", Format::Json, flags, service.as_ref());
                let updates =
                    fanout::stream(kubectl, &kubectl.agents(&nodes)?, &arguments, update)?;
                top::show(&updates, *options, format, service.is_some())
            }
            Command::Trace { service, options } => {
                let drops = options.drops.then(|| "--drops".into());
                let arguments = self.line("trace", format, drops, service.as_ref());
                let agents = kubectl.agents(&nodes)?;
                let named = |node: &str, line| (node.to_owned(), line);
                let lines = fanout::stream(kubectl, &agents, &arguments, named)?;
                let width = agents
                    .iter()
                    .map(|agent| agent.node.len())
                    .fold(4, usize::max);
                print::trace(lines, format, width, options.count)
            }
        }
    }

    /// The arguments for `ebpf-proxy`.
    fn line(
        &self,
        command: &str,
        format: Format,
        flags: impl IntoIterator<Item = String>,
        service: Option<&String>,
    ) -> Vec<String> {
        let mut line = vec![command.to_owned()];
        line.extend((format == Format::Json).then(|| "--output=json".into()));
        line.extend(flags);
        if let Some(service) = service {
            let is_bare = !service.contains(['/', '.', '[']) && service.parse::<IpAddr>().is_err();
            line.push("--".into());
            line.push(match &self.kubectl.namespace {
                Some(namespace) if is_bare => format!("{namespace}/{service}"),
                _ => service.clone(),
            });
        }
        line
    }
}

fn update(node: &str, line: Result<String>) -> Update {
    match line.and_then(|line| Ok(serde_json::from_str(&line)?)) {
        Ok(sample) => Update::Sample(Sample {
            node: Some(node.into()),
            ..sample
        }),
        Err(error) => Update::Failed {
            node: Some(node.into()),
            problem: format!("{node}: {error:#}"),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_namespace_goes_only_before_a_bare_name() {
        let cli = Cli::parse_from(["x", "status", "-n", "shop"]);
        let last = |given: &str| {
            cli.line("top", Format::Table, [], Some(&given.into()))
                .pop()
                .unwrap()
        };
        assert_eq!(last("web:80"), "shop/web:80");
        for whole in ["other/web", "10.96.0.1:80", "fd00::1", "[fd00::1]:80"] {
            assert_eq!(last(whole), whole);
        }
    }
}
