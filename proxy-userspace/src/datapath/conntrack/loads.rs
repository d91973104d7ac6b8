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
        let is_backend = key != MemberKey::turns(key.service_port);
        counts.extend(is_backend.then_some((key, (load.connections, 0))));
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
        // The programs have gone on counting meanwhile.
        if let Some(now) = maps.loads.get(&key)? {
            let connections = (now.connections.saturating_add(found)).saturating_sub(before);
            maps.loads.replace(&key, &Load { connections })?;
        }
    }
    Ok(true)
}
