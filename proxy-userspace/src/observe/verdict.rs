//! Whether this proxy could have done with a connection what kube-proxy did. Pure.

use std::time::Instant;

use proxy_common::node::Settings;
use proxy_common::policy;
use proxy_common::service::{FrontendKey, FrontendKind, Set};

use super::connection::{Connection, Masquerading};
use super::history::{Claimant, History};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reason {
    /// The backend is not in this set.
    Backend(Set),
    Masqueraded,
    NotMasqueraded,
    SocketPath,
    SourceRange,
    Refused,
    NodePortAddress,
    Conflict,
    NotTranslated,
    UnknownService,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Self::Backend(_) => "backend",
            Self::Masqueraded => "masqueraded",
            Self::NotMasqueraded | Self::SocketPath => "not_masqueraded",
            Self::SourceRange => "source_range",
            Self::Refused | Self::NodePortAddress | Self::UnknownService => "not_served",
            Self::Conflict => "conflict",
            Self::NotTranslated => "not_translated",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Same,
    /// The same, though something other than kube-proxy masqueraded it, as it would under us.
    MasqueradedByOthers,
    Different(Reason),
    /// The operator's rules come first on an annotated ClusterIP, and may have made the difference.
    Annotated,
}

/// The NodePort that `destination` is, if its address is the node's.
pub fn node_port_key(destination: FrontendKey) -> FrontendKey {
    let anywhere = destination.address.any_of_family();
    FrontendKey::new(destination.protocol, (anywhere, destination.port))
}

/// Every plan from `start` on counts. `None` if the connection is not for a Service.
pub fn compare_with_plans<'a>(
    connection: &Connection,
    history: &'a History,
    settings: &Settings,
    start: Instant,
) -> Option<(Verdict, Claimant<'a>)> {
    let node_ports = (history.claimants(node_port_key(connection.destination), start))
        .filter(|_| connection.destination_is_local);
    let mut claimants: Vec<_> = (history.claimants(connection.destination, start))
        .chain(node_ports)
        .collect();
    // Among one port's claims, the present one is the one to report.
    claimants.sort_by_key(|claimant| (precedence(claimant), !claimant.span.covers(start)));
    let steady = claimants
        .iter()
        .find(|claimant| claimant.span.covers(start));
    let may_have_won = |claimant: &Claimant| {
        steady.is_none_or(|winner| precedence(claimant) <= precedence(winner))
    };

    if connection.backend.is_none() {
        let winner = *claimants.first().filter(|first| first.span.covers(start))?;
        let set = connection
            .route(&winner.claim.frontend, connection.ours)
            .set;
        let would_translate = obstacle(connection, &winner).is_none()
            && !winner.claim.is_annotated()
            && winner.has_steady_backend(set, start);
        return would_translate.then_some((Verdict::Different(Reason::NotTranslated), winner));
    }

    let verdicts = claimants.iter().map(|claimant| {
        let verdict = match compare(connection, claimant, settings, start) {
            Verdict::Different(_) if claimant.claim.is_annotated() => Verdict::Annotated,
            Verdict::Same | Verdict::MasqueradedByOthers if !may_have_won(claimant) => {
                Verdict::Different(Reason::Conflict)
            }
            verdict => verdict,
        };
        (verdict, *claimant)
    });
    verdicts.min_by_key(|(verdict, _)| match verdict {
        Verdict::Same => 0,
        Verdict::MasqueradedByOthers => 1,
        Verdict::Annotated => 2,
        Verdict::Different(Reason::Conflict) => 3,
        Verdict::Different(_) => 4,
    })
}

/// The programs look for a NodePort last. Among the rest, this is the writer's order.
fn precedence(claimant: &Claimant) -> impl Ord + use<> {
    let frontend = claimant.claim.frontend;
    (
        claimant.claim.is_refused,
        frontend.kind() == FrontendKind::NodePort,
        frontend.kind,
        frontend.service_port,
    )
}

/// Why the client would get no backend at all.
fn obstacle(connection: &Connection, claimant: &Claimant) -> Option<Reason> {
    let claim = claimant.claim;
    let is_outside = |ranges: &Vec<ipnet::IpNet>| {
        !ranges
            .iter()
            .any(|range| range.contains(&connection.client))
    };
    if claim.is_refused {
        Some(Reason::Refused)
    } else if claim.frontend.kind() == FrontendKind::NodePort && !connection.serves_node_ports {
        Some(Reason::NodePortAddress)
    } else {
        (claim.source_ranges.as_ref().is_some_and(is_outside)).then_some(Reason::SourceRange)
    }
}

fn compare(
    connection: &Connection,
    claimant: &Claimant,
    settings: &Settings,
    start: Instant,
) -> Verdict {
    if let Some(reason) = obstacle(connection, claimant) {
        return Verdict::Different(reason);
    }
    let frontend = &claimant.claim.frontend;
    let route = connection.route(frontend, connection.ours);
    let Some(backend) =
        (connection.backend).filter(|backend| claimant.has_had(route.set, *backend, start))
    else {
        return Verdict::Different(Reason::Backend(route.set));
    };
    // The node's connections come from one of its addresses either way. Other connections to the
    // node itself never reach the hook that masquerades.
    if connection.is_from_host || connection.backend_is_local {
        return Verdict::Same;
    }

    let is_hairpin = backend.ip() == connection.client;
    let takes_socket_path = connection.is_from_hooked_pod
        && policy::socket_obstacle(&claimant.claim.key, frontend, settings).is_none();
    let would_masquerade = is_hairpin || (route.masquerade && !takes_socket_path);
    let asks_for_it = |theirs: Masquerading| connection.route(frontend, theirs).masquerade;
    match (would_masquerade, connection.source != connection.client) {
        (true, true) | (false, false) => Verdict::Same,
        (true, false) => Verdict::Different(Reason::Masqueraded),
        // Conntrack doesn't say whose rule it was, so kube-proxy's settings have to.
        _ if !connection.theirs.is_none_or(asks_for_it) => Verdict::MasqueradedByOthers,
        _ if route.masquerade => Verdict::Different(Reason::SocketPath),
        _ => Verdict::Different(Reason::NotMasqueraded),
    }
}
