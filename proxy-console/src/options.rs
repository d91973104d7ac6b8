//! The options that `ebpf-proxy` and the kubectl plugin share.

use std::time::Duration;

pub const SELECTOR_HELP: &str = "[NAMESPACE/]NAME[:PORT], or IP[:PORT]";

#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Order {
    #[default]
    Rate,
    Failures,
    Handshake,
}

#[derive(Clone, Copy, clap::Args)]
pub struct Top {
    /// Seconds between samples, from 0.1 to 60
    #[arg(long, value_name = "SECONDS", default_value = "2", value_parser = interval)]
    pub interval: Duration,
    /// Print this many samples, and stop
    #[arg(long, short, value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
    /// What comes first
    #[arg(long, value_enum, default_value_t)]
    pub sort: Order,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.strip_suffix('s').unwrap_or(text).parse().ok();
    (seconds.filter(|seconds| (0.1..=60.0).contains(seconds)))
        .map(Duration::from_secs_f64)
        .ok_or("expected a number of seconds from 0.1 to 60")
}

#[derive(Clone, Copy, clap::Args)]
pub struct Trace {
    /// Print only what was dropped or refused
    #[arg(long)]
    pub drops: bool,
    /// Stop after this many lines
    #[arg(long, short, value_parser = clap::value_parser!(u64).range(1..))]
    pub count: Option<u64>,
}
