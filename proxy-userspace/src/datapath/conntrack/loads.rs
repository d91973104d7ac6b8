//! Counting each backend's open connections, for the least-connection scheduler.
//!
//! The programs count a connection as it opens. They never see the end of one that
//! conntrack has, or of one that expires, so the agent counts them all again.

use std::collections::HashMap;
use std::io;

use proxy_common::flow::Form;
use proxy_common::service::{Load, MemberKey};

use super::frontends::Frontends;
use super::netlink::Conntrack;
use crate::datapath::Maps;

/// Returns whether any Service uses the scheduler.
pub fn recount(conntrack: &mut Conntrack, maps: &Maps) -> io::Result<bool> {
    // Each backend's stored count at the start, and what is found.
    let mut counts = HashMap::new();
    maps.loads.scan(|key, load| {
        counts.extend(key.is_backend().then_some((key, (load.connections, 0))));
    })?;
    if counts.is_empty() {
        return Ok(false);
    }
    let addresses: std::collections::HashSet<_> = counts.keys().map(|key| key.address).collect();
    let mut count = |key| {
        counts.entry(key).and_modify(|(_, found)| *found += 1_u32);
    };
    maps.scan_flows(|flow| {
        if flow.counted != 0 {
            count(MemberKey::new(
                flow.service_port,
                flow.request(Form::Translated).to(),
            ));
        }
    })?;
    let mut frontends = Frontends::new(maps)?;
    conntrack.scan(None, |entry| {
        let backend = entry.flow.translated.to();
        if entry.is_open()
            && entry.flow.changes_destination()
            && addresses.contains(&backend.0)
            && let Some(frontend) = frontends.of(&entry)?
        {
            count(MemberKey::new(frontend.service_port, backend));
        }
        Ok(())
    })?;

    for (key, (before, found)) in counts
        .into_iter()
        .filter(|(_, (before, found))| before != found)
    {
        if let Some(now) = maps.loads.get(&key)?
            && let connections = corrected(before, found, now.connections)
            && connections != now.connections
        {
            maps.loads.replace(&key, &Load { connections })?;
        }
    }
    Ok(true)
}

/// The programs went on counting during the scan, from `before` to `now`, and the scan may have
/// seen any part of that. So `now` moves only as far as it must to agree with `found`.
fn corrected(before: u32, found: u32, now: u32) -> u32 {
    let if_unseen = now.saturating_add(found).saturating_sub(before);
    now.clamp(found.min(if_unseen), found.max(if_unseen))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_connection_that_opens_or_closes_during_the_scan_counts_once() {
        for (before, found, now, expected) in [
            (5, 6, 6, 6),
            (5, 6, 7, 7),
            (5, 4, 4, 4),
            (5, 4, 3, 3),
            // Three had ended unnoticed.
            (5, 2, 5, 2),
            (5, 2, 6, 3),
            (0, 4, 0, 4),
            (5, 0, 4, 0),
        ] {
            assert_eq!(corrected(before, found, now), expected);
        }
    }
}
