//! Taking the proxy off a node.

use anyhow::{Context, Result};

use super::lifecycle::claim_pins;
use crate::config::Config;
use crate::datapath::{self, Layout1, Maps, attach, fast, handover, iptables, ipvs, nftables};

/// Removes everything that an agent with this pin dir has put in the kernel.
pub fn cleanup(config: &Config) -> Result<()> {
    let pins = claim_pins(config)?;
    let handed_over = match datapath::pinned_version(pins.path()) {
        Ok(None) => Ok(()),
        Ok(Some(1)) => Layout1::open(pins.path()).and_then(|earlier| earlier.hand_over(None)),
        _ => match Maps::open(pins.path()) {
            Ok(maps) => {
                maps.require_node_namespace()
                    .context("run cleanup on the node, or in a pod with `hostNetwork: true`")?;
                fast::release_all(&maps)?;
                handover::leave_node(&maps)
            }
            Err(error) => Err(error),
        },
    };
    // Pins that this build can't read are removed all the same.
    if let Err(error) = handed_over {
        tracing::warn!("open connections may break: {error:#}");
    }
    attach::detach_all(&pins)?;
    nftables::remove_all(&pins)?;
    ipvs::remove_traces()?;
    pins.clear()?;
    iptables::remove_forward_accept()
}
