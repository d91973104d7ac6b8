//! Backends that get less than their share: those that keep failing, and those that are new.

use crate::net::Ip;
use crate::service::{MemberKey, ServicePortId};
use crate::time::{Moment, SECOND};

/// The length of `ejections`.
pub const MOST_OUTLIERS: usize = 4096;
pub const LONGEST_EJECTION: u32 = 300 * SECOND;
/// The length of `ramps`.
pub const MOST_RAMPS: usize = 8192;
pub const LONGEST_RAMP: u32 = 3600 * SECOND;
/// The weight of a backend that has its whole share.
pub const FULL_WEIGHT: u32 = 1024;

stored! { 56,
    /// A record of the `failures` ring buffer: a backend has not taken a connection.
    pub struct Failure {
        /// For UDP, its port is [`ServicePortId::NONE`], since an ICMP error doesn't tell.
        pub backend: MemberKey,
        /// [`Ip::default`] stands for this node.
        pub client: Ip,
        /// When the client sent what failed.
        pub begun: Moment,
        /// The backend itself said no, which shows that the network works.
        pub is_refusal: u8,
        pub _pad: [u8; 3],
    }
}

coded! {
    /// The clients that an ejection is for.
    pub enum Scope {
        /// The backend is only watched.
        Nobody = 0 as "nobody",
        /// One client, which a policy may be blocking.
        Client = 1 as "client",
        /// The node, and the clients that are masqueraded as the node.
        Node = 2 as "node",
        Everyone = 3 as "everyone",
    }
}

stored! { 32,
    /// Value of `ejections`, for a backend that has failed lately.
    pub struct Ejection {
        /// For [`Scope::Client`].
        pub client: Ip,
        /// So an ejection ends by itself if the agent dies.
        pub until: Moment,
        /// When it last accepted a connection, or zero. The programs write this.
        pub accepted: Moment,
        /// A [`Scope`].
        pub scope: u8,
        /// How often it has been ejected in a row.
        pub times: u8,
        pub _pad: [u8; 6],
    }
}

impl Ejection {
    /// The entry whose `accepted` is that of any backend of a port.
    #[inline(always)]
    pub fn any_backend(service_port: ServicePortId) -> MemberKey {
        MemberKey::new(service_port, (Ip::default(), 0))
    }

    #[inline(always)]
    pub const fn scope_at(&self, now: Moment) -> Scope {
        if now.is_before(self.until, LONGEST_EJECTION + SECOND) {
            Scope::from_code(self.scope)
        } else {
            Scope::Nobody
        }
    }

    /// `is_seen_as_node`: the backend would see the node's address as the client's.
    #[inline(always)]
    pub fn applies_to(&self, client: Ip, is_seen_as_node: bool, now: Moment) -> bool {
        match self.scope_at(now) {
            Scope::Nobody => false,
            Scope::Client => self.client == client,
            Scope::Node => is_seen_as_node,
            Scope::Everyone => true,
        }
    }
}

stored! { 8,
    /// Value of `ramps`, for a new backend of a Service that has a slow start.
    pub struct Ramp {
        pub since: Moment,
        pub millis: u32,
    }
}

impl Ramp {
    /// It rises evenly to [`FULL_WEIGHT`], and is never under a twentieth of that.
    #[inline(always)]
    pub fn weight(&self, now: Moment) -> u32 {
        let (elapsed, full) = (u64::from(now.since(self.since)), u64::from(FULL_WEIGHT));
        let weight = (elapsed * full).checked_div(self.millis.into());
        weight.unwrap_or(full).clamp(full / 20, full) as u32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ramp_rises_evenly_from_a_trickle() {
        let since = Moment { millis: u32::MAX };
        let ramp = Ramp {
            since,
            millis: 8000,
        };
        let weights = [0, 2000, 4000, 8000, 1 << 30].map(|ms| ramp.weight(since.plus(ms)));
        assert_eq!(weights, [51, 256, 512, 1024, 1024]);
    }

    #[test]
    fn an_ejection_is_for_its_own_clients_and_ends_by_itself() {
        let (now, [one, other]) = (Moment::default(), [1, 2].map(Ip::from_v4));
        for (scope, expected) in [
            (Scope::Nobody, [false, false, false]),
            (Scope::Client, [true, false, false]),
            (Scope::Node, [false, false, true]),
            (Scope::Everyone, [true, true, true]),
        ] {
            let ejection = Ejection {
                client: one,
                until: now.plus(SECOND),
                scope: scope as u8,
                ..Ejection::default()
            };
            let clients = [(one, false), (other, false), (other, true)];
            let at = |now| clients.map(|(ip, as_node)| ejection.applies_to(ip, as_node, now));
            assert_eq!((at(now), at(now.plus(SECOND))), (expected, [false; 3]));
        }
    }
}
