//! What the conntrack path needs: its modules, its table, and capacity in conntrack.

use std::path::Path;

use anyhow::Result;

use super::finding::Finding;
use crate::agent::host;
use crate::cli::output::some_of;
use crate::config::Conntrack;
use crate::datapath::{Maps, conntrack, nftables};

pub fn modules() -> Finding {
    match &nftables::missing_modules()[..] {
        [] => match nftables::missing_for_retries() {
            None => Finding::ok("the kernel has all that the conntrack path needs"),
            Some(lack) => Finding::warn(
                format!("the kernel lacks {lack}, so failed handshakes can't be retried"),
                "install the kernel's netfilter modules, and restart the agent",
            ),
        },
        missing => Finding::fail(
            format!(
                "the kernel lacks {}, so NodePorts and load balancers can't be served",
                missing.join(", ")
            ),
            format!(
                "install the kernel's netfilter modules, and run `modprobe -a {}`",
                missing.join(" ")
            ),
        ),
    }
}

pub fn table(pin_dir: &Path) -> Result<Finding> {
    let Ok(maps) = Maps::open(pin_dir) else {
        return Ok(Finding::ok("the agent writes it when it first starts"));
    };
    maps.require_node_namespace()?;
    let (table, unserved) = (nftables::TABLE, nftables::unserved_families());
    Ok(if unserved.is_empty() {
        Finding::ok(format!("{table} is in place"))
    } else {
        Finding::fail(
            format!(
                "{table} is missing for {}, so NodePorts and load balancers are not served",
                some_of(unserved)
            ),
            "start the agent, which writes it; if the agent is running, its log says why it can't",
        )
    })
}

pub fn capacity(settings: &Conntrack) -> Finding {
    match conntrack::usage() {
        Some((used, max)) => check_use(used, max.into(), host::conntrack_max(settings)),
        None => Finding::ok("not loaded yet, or without a limit"),
    }
}

fn check_use(used: u64, max: u64, wanted: Option<u64>) -> Finding {
    let detail = format!("{used} of {max} entries in use");
    match wanted {
        Some(wanted) if max < wanted => Finding::warn(
            format!("{detail}, and the settings ask for {wanted}"),
            format!(
                "the agent raises it at start if it may; otherwise run sysctl -w net.netfilter.nf_conntrack_max={wanted}"
            ),
        ),
        _ if used * 10 > max * 9 => Finding::warn(detail, "raise --conntrack-max-per-core"),
        _ => Finding::ok(detail),
    }
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn conntrack_is_checked_against_its_use_and_the_settings() {
        let level = |used, wanted| check_use(used, 1000, wanted).result;
        assert_eq!([level(900, None), level(0, Some(1000))], [Level::Ok; 2]);
        assert_eq!([level(901, None), level(0, Some(1001))], [Level::Warn; 2]);
    }
}
