//! Set-up that the control plane's unit tests share.

use std::process::Command;

use clap::Parser;
use nix::sched::{CloneFlags, unshare};

use crate::config::{Config, Flags};

/// The configuration of node `here` with these flags.
pub fn config(flags: &str) -> anyhow::Result<Config> {
    Config::resolve(&self::flags(flags)?)
}

pub fn flags(flags: &str) -> anyhow::Result<Flags> {
    #[derive(Parser)]
    struct Cli {
        #[command(flatten)]
        flags: Flags,
    }
    let words = ["ebpf-proxy", "--hostname-override=here"]
        .into_iter()
        .chain(flags.split_whitespace());
    Ok(Cli::try_parse_from(words)?.flags)
}

/// Moves this test's thread into a network namespace with only a loopback device.
pub fn private_network() {
    unshare(CloneFlags::CLONE_NEWNET).expect("this test needs root");
    assert!(
        Command::new("ip")
            .args(["link", "set", "lo", "up"])
            .status()
            .unwrap()
            .success()
    );
}
