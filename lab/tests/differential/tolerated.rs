//! The differences that are allowed. Each is named by its heading in `docs/differences.md`.

use std::net::IpAddr;

use lab::{Host, Launch, Protocol, Proxy, SocketLb, Spec, Target};

use crate::sample::{Sight, Sights};

/// netfilter fails the `send` of a node's own datagram that it drops or rejects. What follows the
/// error, a refusal or silence, is compared as usual.
pub const NO_EPERM: &str = "No EPERM";

pub struct Circumstances<'a> {
    pub client: &'a Host,
    pub target: Target,
    pub service: &'a Spec,
    /// How the client's node runs its proxy.
    pub launch: &'a Launch,
}

/// Why the two sides may differ, if they differ only in source addresses, for a listed reason.
pub fn excuse(at: &Circumstances, ours: &Sights, theirs: &Sights) -> Option<&'static str> {
    if ours.len() != theirs.len() {
        return None;
    }
    let excuses = ours
        .iter()
        .zip(theirs)
        .filter(|(ours, theirs)| ours != theirs);
    let excuses = excuses.map(|pair| match pair {
        (
            Sight::Answered { backend, source },
            Sight::Answered {
                backend: same,
                source: their_source,
            },
        ) if backend == same => at.excuse_source(backend, *source, *their_source),
        _ => None,
    });
    excuses.collect::<Option<Vec<_>>>()?.pop()
}

impl Circumstances<'_> {
    fn excuse_source(&self, backend: &str, ours: IpAddr, _theirs: IpAddr) -> Option<&'static str> {
        let calls_itself = backend == self.client.name() && self.client.ips().contains(ours);
        (calls_itself && self.may_take_shortcut()).then_some("A pod that calls itself")
    }

    fn may_take_shortcut(&self) -> bool {
        self.launch.proxy == Proxy::Ours(SocketLb::All)
            && self.target.protocol == Protocol::Tcp
            && self.service.cluster_ips.contains(self.target.address.ip())
    }
}
