//! The agent's command line.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, ValueEnum};
use ipnet::IpNet;

use super::table::{SETTINGS, Setting, Shape};
use super::values;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Flags {
    /// A KubeProxyConfiguration, which replaces kube-proxy's other flags
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,

    /// API server URLs, tried in turn; they override the kubeconfig's
    #[arg(long, value_name = "URLS", value_delimiter = ',')]
    pub master: Vec<String>,

    /// Take Services and EndpointSlices from a YAML or JSON file or folder, not from a cluster
    #[arg(long, value_name = "PATH", conflicts_with = "master")]
    pub manifests: Option<PathBuf>,

    /// The cgroup whose sockets are served [default: the node's cgroup2 root]
    #[arg(long, value_name = "DIR", global = true)]
    pub cgroup_root: Option<PathBuf>,

    /// Where maps and programs are pinned
    #[arg(
        long,
        value_name = "DIR",
        default_value = "/sys/fs/bpf/ebpf-proxy",
        global = true
    )]
    pub pin_dir: PathBuf,

    /// Whose TCP connections are translated at connect()
    #[arg(long, value_enum, default_value_t)]
    pub socket_lb: SocketLb,

    /// Whether pods' ClusterIP packets are translated on their own devices
    #[arg(long, value_enum, default_value_t)]
    pub tc_lb: TcLb,

    /// Outbound ports of mesh sidecars, at most 4; a pod that listens on one keeps its Service addresses
    #[arg(long, value_name = "PORTS", default_value = "15001,4140")]
    pub mesh_ports: String,

    /// Source ports for masqueraded connections [default: any]
    #[arg(long, value_name = "FIRST-LAST", value_parser = values::port_range)]
    pub snat_port_range: Option<std::ops::RangeInclusive<u16>>,

    /// Serve only the externalIPs within these CIDRs [default: all]
    #[arg(long, value_name = "CIDRS", value_delimiter = ',', value_parser = values::cidr)]
    pub external_ip_allowlist: Option<Vec<IpNet>>,

    /// random, round-robin, least-connection, maglev or maglev-port [default: random]
    #[arg(long, value_name = "NAME")]
    pub scheduler: Option<String>,

    /// Stop using a dead node's endpoints before Kubernetes notices
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
          default_value = "true", default_missing_value = "true", value_parser = values::boolean)]
    pub node_ejection: bool,

    /// Stop using a backend that keeps failing, for a while
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
          default_value = "true", default_missing_value = "true", value_parser = values::boolean)]
    pub backend_ejection: bool,

    /// Count how each Service's connections end, for the metrics, `top` and `explain`
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
          default_value = "true", default_missing_value = "true", value_parser = values::boolean)]
    pub service_metrics: bool,

    /// Let established Service flows skip the node's routing and firewall, which then see two of their packets a second
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1,
          default_value = "false", default_missing_value = "true", value_parser = values::boolean)]
    pub fast_path: bool,

    /// Forward the packets of Services with direct server return in XDP, on these devices
    #[arg(long, value_name = "DEVICES", value_delimiter = ',')]
    pub xdp: Vec<String>,

    /// Try a failed TCP handshake on up to this many other backends. 0 turns that off
    #[arg(long, value_name = "COUNT", default_value_t = 2, value_parser = values::retries,
          allow_negative_numbers = true)]
    pub connect_retries: u8,

    /// Capacity of the frontend table
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_frontends: Option<u32>,

    /// Capacity of the backend table
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_backends: Option<u32>,

    /// Capacity of the tc path's flow table [default: by the machine's size]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_flows: Option<u32>,

    /// Log the kernel programs' decisions; slow, for debugging
    #[arg(long)]
    pub datapath_log: bool,

    /// Also answer /readyz and /livez on this port of 127.0.0.1, which kube-proxy can't be holding
    #[arg(long, value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub probe_port: Option<u16>,

    /// Change nothing: compare kube-proxy's connections with what this proxy would do
    #[arg(long, conflicts_with = "until_kube_proxy")]
    pub observe: bool,

    /// How far kube-proxy and --observe may be apart in hearing of a change
    #[arg(long, value_name = "DURATION", default_value = "1m", value_parser = values::duration)]
    pub observe_grace: Duration,

    /// The metrics port of --observe, which leaves the usual one to kube-proxy
    #[arg(long, value_name = "PORT", default_value_t = 10269)]
    pub observe_metrics_port: u16,

    /// Serve only until kube-proxy has written its rules, and then exit
    #[arg(long)]
    pub until_kube_proxy: bool,

    /// Remove everything that the agent put in the kernel, and exit
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true,
          default_value = "false", default_missing_value = "true", value_parser = values::boolean,
          hide_default_value = true)]
    pub cleanup: bool,

    /// Apply the conntrack settings, and exit
    #[arg(long, value_name = "BOOL", action = ArgAction::Set, num_args = 0..=1, require_equals = true,
          default_value = "false", default_missing_value = "true", value_parser = values::boolean,
          hide_default_value = true)]
    pub init_only: bool,

    /// Write the effective KubeProxyConfiguration to a file, and exit
    #[arg(long, value_name = "FILE")]
    pub write_config_to: Option<PathBuf>,

    #[command(flatten)]
    pub kube_proxy: KubeProxyFlags,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum SocketLb {
    /// The pods' and the node's
    #[default]
    All,
    /// Only the node's
    Host,
    /// Nobody's: their packets are translated instead
    Off,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum TcLb {
    /// Where only the destination has to change
    #[default]
    On,
    /// Never: conntrack translates them
    Off,
}

/// The flags that stand for KubeProxyConfiguration fields. They stay text here, so that a flag and
/// its field are checked by the same code.
#[derive(Clone, Debug, Default)]
pub struct KubeProxyFlags(Vec<(usize, String)>);

impl KubeProxyFlags {
    pub(super) fn given(&self) -> impl Iterator<Item = (&'static Setting, &str)> {
        self.0
            .iter()
            .map(|(index, value)| (&SETTINGS[*index], value.as_str()))
    }
}

fn argument(setting: &Setting) -> Option<Arg> {
    let flag = setting.flag?;
    let arg = Arg::new(flag)
        .long(flag)
        .action(ArgAction::Append)
        .help_heading("kube-proxy's options")
        .help(setting.help.unwrap_or_default())
        .hide(setting.help.is_none());
    let arg = match setting.shape {
        Shape::Switch => arg
            .value_name("BOOL")
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true"),
        Shape::Value => arg.value_name("VALUE").allow_negative_numbers(true),
        Shape::List => arg.value_name("LIST"),
    };
    Some(match flag {
        "v" => arg.short('v'),
        "logging-format" => arg.visible_alias("log-format"),
        _ => arg,
    })
}

impl Args for KubeProxyFlags {
    fn augment_args(command: Command) -> Command {
        command.args(SETTINGS.iter().filter_map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for KubeProxyFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = SETTINGS.iter().enumerate().filter_map(|(index, setting)| {
            let mut values: Vec<_> = matches
                .get_many::<String>(setting.flag?)?
                .cloned()
                .collect();
            let value = if setting.shape == Shape::List {
                values.join(",")
            } else {
                values.pop()?
            };
            Some((index, value))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}
