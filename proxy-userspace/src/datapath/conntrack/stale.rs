//! Removing the entries that would keep a client from a Service's backends.

use std::collections::{HashMap, HashSet};
use std::io;

use proxy_common::net::{TCP, UDP};
use proxy_common::service::{FrontendKey, MemberKey};

use super::frontends::Frontends;
use super::netlink::{Conntrack, Entry};
use crate::datapath::{self, Maps};

/// Removes the UDP entries that don't lead to a backend of their frontend, or lead to an ejected
/// one, and those of frontends that have gone. `changed` limits it to some frontends.
///
/// Under `publishNotReadyAddresses`, a backend gets new flows though it isn't serving. Its flows
/// choose again, as under kube-proxy, but only if their frontend has `just_changed`.
pub fn remove_udp(
    conntrack: &mut Conntrack,
    maps: &Maps,
    changed: Option<&HashSet<FrontendKey>>,
    just_changed: &HashSet<FrontendKey>,
) -> io::Result<()> {
    let mut frontends = Frontends::new(maps)?;
    let ejected = HashMap::<_, _>::from_iter(maps.ejected_backends()?);
    conntrack.remove_where(UDP, |entry| {
        let has_changed = changed.map(|keys| frontends.keys(entry).any(|key| keys.contains(&key)));
        if has_changed == Some(false) {
            return Ok(false);
        }
        let Some(frontend) = frontends.of(entry)? else {
            return Ok(has_changed.is_some() && entry.flow.changes_destination());
        };
        let backend = MemberKey::new(frontend.service_port, entry.flow.translated.to());
        if let Some(ejection) = ejected.get(&backend) {
            let is_seen_as_node = maps
                .node_addrs
                .get(&entry.flow.translated.source)?
                .is_some();
            if ejection.applies_to(entry.flow.original.source, is_seen_as_node, datapath::now()) {
                return Ok(true);
            }
        }
        let has_just_changed = || frontends.keys(entry).any(|key| just_changed.contains(&key));
        let member = maps.members.get(&backend)?;
        Ok(member.is_none_or(|member| member.serving == 0 && has_just_changed()))
    })
}

/// Removes the entries of unanswered SYNs that were never translated. The SYN is then decided
/// afresh when it is sent again.
pub fn remove_doomed_handshakes(conntrack: &mut Conntrack, maps: &Maps) -> io::Result<()> {
    let mut frontends = Frontends::new(maps)?;
    conntrack.remove_where(TCP, |entry: &Entry| {
        let is_doomed = !entry.is_answered && !entry.flow.changes_destination();
        Ok(is_doomed && frontends.of(entry)?.is_some())
    })
}
