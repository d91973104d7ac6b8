//! Removing the entries that would keep a client from a Service's backends.

use std::collections::HashSet;
use std::io;

use proxy_common::net::{Ip, TCP, UDP};
use proxy_common::service::{FrontendKey, MemberKey};

use super::frontends::Frontends;
use super::netlink::{Conntrack, Entry};
use crate::datapath::Maps;

/// Removes the UDP entries that don't lead to a serving backend of their frontend, and
/// those of frontends that have gone. `changed` limits it to some frontends.
pub fn remove_udp(
    conntrack: &mut Conntrack,
    maps: &Maps,
    changed: Option<&HashSet<FrontendKey>>,
) -> io::Result<()> {
    let mut frontends = Frontends::new(maps)?;
    conntrack.remove_where(UDP, |entry| {
        let has_changed = changed.map(|keys| frontends.keys(entry).any(|key| keys.contains(&key)));
        if has_changed == Some(false) {
            return Ok(false);
        }
        let Some(frontend) = frontends.of(entry)? else {
            return Ok(has_changed.is_some() && entry.flow.changes_destination());
        };
        let backend = MemberKey::new(frontend.service_port, entry.flow.translated.to());
        Ok((maps.members.get(&backend)?).is_none_or(|member| member.serving == 0))
    })
}

/// Removes the entries of unanswered SYNs that were never translated, or that went to an
/// ejected node. The SYN is then decided afresh when it is sent again.
pub fn remove_doomed_handshakes(conntrack: &mut Conntrack, maps: &Maps) -> io::Result<()> {
    let ejected: HashSet<_> = maps
        .ejected
        .entries()?
        .into_iter()
        .map(|(node, _)| node)
        .collect();
    let mut unreachable = HashSet::<Ip>::new();
    if !ejected.is_empty() {
        maps.backends.scan(|_, backend| {
            unreachable.extend(ejected.contains(&backend.node).then_some(backend.address))
        })?;
    }
    let mut frontends = Frontends::new(maps)?;
    conntrack.remove_where(TCP, |entry: &Entry| {
        let is_doomed = !entry.flow.changes_destination()
            || unreachable.contains(&entry.flow.translated.destination);
        Ok(!entry.is_answered && is_doomed && frontends.of(entry)?.is_some())
    })
}
