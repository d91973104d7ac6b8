//! Log lines on standard error, as text or JSON.

use std::io::{IsTerminal, stderr};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Logging {
    pub format: LogFormat,
    /// kube-proxy's `-v`. Clusters commonly run with 2, so debugging starts at 4, as it does there.
    pub verbosity: u32,
}

impl Logging {
    /// Installs the process's logger, which also takes what libraries and the kernel programs write
    /// through the `log` crate. A second call changes nothing.
    pub fn init(self) {
        let (ours, libraries) = match self.verbosity {
            0..4 => (LevelFilter::INFO, LevelFilter::WARN),
            4..6 => (LevelFilter::DEBUG, LevelFilter::WARN),
            6.. => (LevelFilter::TRACE, LevelFilter::DEBUG),
        };
        let filter = Targets::new()
            .with_default(libraries)
            .with_targets([("proxy_userspace", ours), ("ebpf_proxy", ours)])
            // The kernel programs write only under --datapath-log.
            .with_target("proxy_ebpf", LevelFilter::TRACE)
            // It logs every failed request. The watches report an outage once, with its cause.
            .with_target(
                "kube_client::client::builder",
                if self.verbosity < 6 {
                    LevelFilter::OFF
                } else {
                    libraries
                },
            );
        let lines = tracing_subscriber::fmt::layer()
            .with_writer(stderr)
            .with_target(false);
        let lines = match self.format {
            LogFormat::Text => lines.with_ansi(stderr().is_terminal()).boxed(),
            LogFormat::Json => lines.json().flatten_event(true).boxed(),
        };
        let _ = tracing_subscriber::registry()
            .with(lines)
            .with(filter)
            .try_init();
    }
}
