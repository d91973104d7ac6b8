//! Which endpoints of a Service port take new connections.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use crate::model::{Endpoint, Family, Name, NodeFacts, NodeName, Protocol, Slice, SplitTarget};

/// A port's name and protocol, by which slices list it.
pub(super) type NamedPort<'a> = (&'a Name, Protocol);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backend {
    pub address: SocketAddr,
    pub node: Option<NodeName>,
    pub local: bool,
    /// New connections may come here under the Cluster policy.
    pub in_cluster_set: bool,
    /// New connections may come here under the Local policy.
    pub in_local_set: bool,
    /// UDP flows that are here may stay.
    pub serving: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointExplanation {
    pub address: SocketAddr,
    pub node: Option<NodeName>,
    /// The target of the split that it belongs to, unless it is the Service's own.
    pub target: Option<SplitTarget>,
    pub cluster_set: Verdict,
    pub local_set: Verdict,
}

/// Why an endpoint is in a set, or is not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Ready,
    /// Terminating but serving, and there is nothing ready.
    LastResort,
    NotReady,
    Terminating,
    OtherNode,
    HintedForOtherNode,
    HintedForOtherZone,
    Ejected,
}

impl Verdict {
    pub fn is_in(self) -> bool {
        matches!(self, Self::Ready | Self::LastResort)
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Ready => "ready",
            Self::LastResort => "terminating, but serving and nothing is ready",
            Self::NotReady => "not ready",
            Self::Terminating => "terminating, and others are ready",
            Self::OtherNode => "not on this node",
            Self::HintedForOtherNode => "hinted for another node",
            Self::HintedForOtherZone => "hinted for another zone",
            Self::Ejected => "its node does not answer",
        })
    }
}

/// An endpoint as one Service port sees it.
struct Candidate<'a> {
    /// The IP as a number, which sorts several times faster than an `IpAddr`.
    order: u128,
    port: u16,
    endpoint: &'a Endpoint,
    local: bool,
    on_dead_node: bool,
}

impl Candidate<'_> {
    fn address(&self) -> SocketAddr {
        SocketAddr::new(self.endpoint.ip, self.port)
    }

    fn is_draining(&self) -> bool {
        self.endpoint.serving && self.endpoint.terminating
    }

    fn is_usable(&self) -> bool {
        self.endpoint.ready || self.is_draining()
    }

    fn zone_hints(&self) -> &[Name] {
        self.endpoint
            .hints
            .as_ref()
            .map_or(&[], |hints| &hints.zones)
    }

    fn node_hints(&self) -> &[Name] {
        self.endpoint
            .hints
            .as_ref()
            .map_or(&[], |hints| &hints.nodes)
    }

    /// Among copies of one address the highest wins. Kubernetes fixes only the first criterion.
    fn rank(&self) -> impl Ord + use<> {
        (
            !self.endpoint.terminating,
            self.endpoint.ready,
            self.endpoint.serving,
            self.local,
        )
    }
}

/// The endpoints that a set is made of.
#[derive(Clone, Copy)]
enum Tier<'a> {
    ReadyForNode(&'a Name),
    ReadyForZone(&'a Name),
    Ready,
    Draining,
}

impl Tier<'_> {
    fn verdict_on(self, candidate: &Candidate) -> Verdict {
        match self {
            _ if !candidate.is_usable() => Verdict::NotReady,
            Self::Draining => Verdict::LastResort,
            _ if !candidate.endpoint.ready => Verdict::Terminating,
            Self::ReadyForNode(node) if !candidate.node_hints().contains(node) => {
                Verdict::HintedForOtherNode
            }
            Self::ReadyForZone(zone) if !candidate.zone_hints().contains(zone) => {
                Verdict::HintedForOtherZone
            }
            _ => Verdict::Ready,
        }
    }
}

pub(super) struct Selection<'a> {
    candidates: Vec<Candidate<'a>>,
    cluster_tier: Tier<'a>,
    local_tier: Tier<'a>,
    /// False when every usable endpoint is on a dead node: trying one beats refusing.
    ejects: bool,
}

impl<'a> Selection<'a> {
    pub fn new(port: NamedPort, family: Family, slices: &'a [Slice], facts: &'a NodeFacts) -> Self {
        let candidates = candidates(port, family, slices, facts);
        let ejects = candidates.iter().any(|c| c.is_usable() && !c.on_dead_node);
        let local_ready = candidates.iter().any(|c| c.local && c.endpoint.ready);
        Self {
            cluster_tier: cluster_tier(&candidates, facts, ejects),
            local_tier: if local_ready {
                Tier::Ready
            } else {
                Tier::Draining
            },
            candidates,
            ejects,
        }
    }

    /// For the target of a split. It has no last resorts, since it can give its share back.
    pub fn of_target(
        port: NamedPort,
        family: Family,
        slices: &'a [Slice],
        facts: &'a NodeFacts,
    ) -> Self {
        let candidates = candidates(port, family, slices, facts);
        Self {
            cluster_tier: match cluster_tier(&candidates, facts, true) {
                Tier::Draining => Tier::Ready,
                tier => tier,
            },
            local_tier: Tier::Ready,
            candidates,
            ejects: true,
        }
    }

    /// So that every node has the same set.
    pub fn without_hints(mut self) -> Self {
        if let Tier::ReadyForNode(_) | Tier::ReadyForZone(_) = self.cluster_tier {
            self.cluster_tier = Tier::Ready;
        }
        self
    }

    pub fn has_endpoints(&self) -> bool {
        self.candidates.iter().any(Candidate::is_usable)
    }

    pub fn backends(&self) -> Vec<Backend> {
        let mut backends = Vec::with_capacity(self.candidates.len());
        for candidate in &self.candidates {
            let in_cluster_set = self.cluster_verdict(candidate).is_in();
            let in_local_set = self.local_verdict(candidate).is_in();
            let serving = candidate.endpoint.serving && !self.is_ejected(candidate);
            if in_cluster_set || in_local_set || serving {
                backends.push(Backend {
                    address: candidate.address(),
                    node: candidate.endpoint.node.clone(),
                    local: candidate.local,
                    in_cluster_set,
                    in_local_set,
                    serving,
                });
            }
        }
        backends
    }

    pub fn explain(&self) -> Vec<EndpointExplanation> {
        let explain = |candidate: &Candidate| EndpointExplanation {
            address: candidate.address(),
            node: candidate.endpoint.node.clone(),
            target: None,
            cluster_set: self.cluster_verdict(candidate),
            local_set: self.local_verdict(candidate),
        };
        self.candidates.iter().map(explain).collect()
    }

    fn is_ejected(&self, candidate: &Candidate) -> bool {
        self.ejects && candidate.on_dead_node
    }

    fn cluster_verdict(&self, candidate: &Candidate) -> Verdict {
        if self.is_ejected(candidate) {
            Verdict::Ejected
        } else {
            self.cluster_tier.verdict_on(candidate)
        }
    }

    fn local_verdict(&self, candidate: &Candidate) -> Verdict {
        if candidate.local {
            self.local_tier.verdict_on(candidate)
        } else {
            Verdict::OtherNode
        }
    }
}

/// The port's endpoints from all slices, sorted, with one copy of each address.
fn candidates<'a>(
    port: NamedPort,
    family: Family,
    slices: &'a [Slice],
    facts: &NodeFacts,
) -> Vec<Candidate<'a>> {
    let slices = slices.iter().filter(|slice| slice.family == family);
    let mut candidates =
        Vec::with_capacity(slices.clone().map(|slice| slice.endpoints.len()).sum());
    for slice in slices {
        for target in slice.ports.iter().filter(|p| (&p.name, p.protocol) == port) {
            candidates.extend(slice.endpoints.iter().map(|endpoint| {
                let node = endpoint.node.as_ref();
                let local = node == Some(&facts.name);
                Candidate {
                    order: match endpoint.ip {
                        IpAddr::V4(ip) => ip.to_bits().into(),
                        IpAddr::V6(ip) => ip.to_bits(),
                    },
                    port: target.port,
                    endpoint,
                    local,
                    on_dead_node: !local && node.is_some_and(|node| facts.ejected.contains(node)),
                }
            }));
        }
    }
    // The stable sort merges the slices' sorted runs.
    candidates.sort_by_key(|candidate| (candidate.order, candidate.port));
    candidates.dedup_by(|later, kept| {
        let same = (later.order, later.port) == (kept.order, kept.port);
        if same && later.rank() > kept.rank() {
            std::mem::swap(later, kept);
        }
        same
    });
    candidates
}

/// Hints count only if every ready endpoint has them and they leave us something that is alive.
fn cluster_tier<'a>(candidates: &[Candidate], facts: &'a NodeFacts, ejects: bool) -> Tier<'a> {
    let ready = || candidates.iter().filter(|c| c.endpoint.ready);
    let alive = || ready().filter(|c| !(ejects && c.on_dead_node));

    if ready().all(|c| !c.node_hints().is_empty())
        && alive().any(|c| c.node_hints().contains(&facts.name))
    {
        Tier::ReadyForNode(&facts.name)
    } else if let Some(zone) = &facts.zone
        && ready().all(|c| !c.zone_hints().is_empty())
        && alive().any(|c| c.zone_hints().contains(zone))
    {
        Tier::ReadyForZone(zone)
    } else if alive().next().is_some() {
        Tier::Ready
    } else {
        Tier::Draining
    }
}
