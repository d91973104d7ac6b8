//! `explain`: what becomes of one client's next connection.

mod client;
mod diagnosis;
mod endpoints;
mod handicaps;
mod origin;
mod path;

use std::collections::HashSet;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use proxy_common::node::{Settings, Source};
use proxy_common::policy;
use proxy_common::report::Outcome;
use proxy_common::service::{Feature, Frontend, FrontendKey, RangeKey, ServicePortId, Set};
use serde::Serialize;

use self::client::{Client, Place};
use self::diagnosis::{Diagnosis, Patient};
use self::endpoints::Endpoint;
use self::handicaps::Handicaps;
pub use self::origin::Origin;
use self::path::{Attempt, Paths, Skipped};
use super::access::open_maps;
use super::catalog::{self, Port};
use super::output::{Report, or_dash};
use super::pods::Pods;
use super::selector::{Label, Selector};
use crate::admin::{self, Question, ServiceAnswer};
use crate::datapath::Maps;
use crate::model::Family;

#[derive(Default, Serialize)]
pub struct Explanation {
    frontends: Vec<Case>,
    notes: Vec<String>,
}

/// One client connecting to one address.
#[derive(Default, Serialize)]
struct Case {
    service: Option<Label>,
    protocol: Option<&'static str>,
    kind: Option<&'static str>,
    address: String,
    policy: Option<&'static str>,
    client: Option<String>,
    /// As `trace` names it, or `untouched`.
    outcome: &'static str,
    verdict: String,
    /// `None` if it is untouched.
    path: Option<&'static str>,
    /// The paths before that one.
    skipped: Vec<Skipped>,
    masquerade: bool,
    /// The backend's node gets the client's own packets, and answers it directly.
    direct_return: bool,
    /// How many other backends a failed handshake is tried on.
    connect_retries: u8,
    endpoints: Vec<Endpoint>,
    /// `None` if nothing seems to be wrong.
    diagnosis: Option<Diagnosis>,
}

const UNTOUCHED: &str = "untouched";

struct Explainer<'a> {
    maps: &'a Maps,
    paths: Paths<'a>,
    settings: Settings,
    /// The client's addresses, if one is named.
    from: &'a [IpAddr],
    pods: Pods,
}

pub fn read(pin_dir: &Path, selector: &Selector, from: &[IpAddr]) -> Result<Explanation> {
    let maps = open_maps(pin_dir)?;
    let mut ports = catalog::ports(&maps, Some(selector))?;
    let explainer = Explainer {
        maps: &maps,
        paths: Paths::read(&maps, pin_dir)?,
        settings: maps.settings()?,
        from,
        pods: Pods::of(pin_dir, ports.iter().map(|port| &port.label)),
    };
    if ports.is_empty() {
        return match selector {
            Selector::Named(label) => bail!(
                "no Service in the kernel matches {label}{}",
                why_absent(pin_dir, label)
            ),
            Selector::Address(ip, _) => Ok(Explanation {
                frontends: vec![explainer.unserved(selector, *ip)?],
                notes: Vec::new(),
            }),
        };
    }
    if let Some(from) = from.first() {
        ports.retain(|port| explainer.client_of(port.frontends[0].0).is_some());
        ensure!(
            !ports.is_empty(),
            "{selector} has no address in the family of {from}"
        );
    }

    let mut explanation = Explanation::default();
    let mut is_agent_silent = false;
    for ports in ports
        .chunk_by(|a, b| (&a.label.namespace, &a.label.name) == (&b.label.namespace, &b.label.name))
    {
        let mut answer = None;
        if !is_agent_silent {
            match ask(pin_dir, &ports[0].label) {
                Ok(given) => {
                    answer = Some(given.service.unwrap_or(ServiceAnswer {
                        notices: Vec::new(),
                        ports: Vec::new(),
                    }))
                }
                Err(error) => {
                    is_agent_silent = true;
                    explanation.notes.push(format!("only the kernel's backends are shown, not the endpoints left out: {error:#}"));
                }
            }
        }
        for port in ports {
            let planned = answer.as_ref().map(|answer| {
                let found = answer.ports.iter().find(|(id, _)| *id == port.id.id);
                found.map_or(&[][..], |(_, endpoints)| endpoints)
            });
            for frontend in &port.frontends {
                let case = explainer.case(port, frontend, planned, &mut explanation.notes)?;
                explanation.frontends.push(case);
            }
        }
        explanation
            .notes
            .extend(answer.into_iter().flat_map(|answer| answer.notices));
    }
    if !explainer.paths.is_on_node {
        explanation.notes.push("this is not the agent's network namespace, so the pods' devices and the nftables table were not looked at".into());
    }
    let mut seen = HashSet::new();
    explanation.notes.retain(|note| seen.insert(note.clone()));
    Ok(explanation)
}

fn ask(pin_dir: &Path, label: &Label) -> Result<admin::Answer> {
    let namespace = if label.namespace.is_empty() {
        "default"
    } else {
        &label.namespace
    };
    let answer = admin::ask(
        pin_dir,
        &Question {
            service: Some((namespace.into(), label.name.clone())),
            ..Question::default()
        },
    )?;
    ensure!(
        answer.awaited.is_empty(),
        "the agent is still waiting to list {}",
        answer.awaited.join(", ")
    );
    Ok(answer)
}

fn why_absent(pin_dir: &Path, label: &Label) -> String {
    match ask(pin_dir, label) {
        Err(error) => format!(", and {error:#}"),
        Ok(answer) if answer.is_foreign => {
            ": its service.kubernetes.io/service-proxy-name label gives it to another proxy".into()
        }
        Ok(answer) => match answer.service {
            None => ": it doesn't exist, or is headless or an ExternalName".into(),
            Some(service) if !service.notices.is_empty() => {
                format!(": {}", service.notices.join("; "))
            }
            Some(_) if !label.port.is_empty() => ": the Service has no such port".into(),
            Some(_) => ": the agent knows it, and its log says why it is not programmed".into(),
        },
    }
}

impl Explainer<'_> {
    fn client_of(&self, frontend: SocketAddr) -> Option<IpAddr> {
        (self.from.iter().copied()).find(|ip| ip.is_ipv4() == frontend.is_ipv4())
    }

    fn case(
        &self,
        port: &Port,
        (address, frontend): &(SocketAddr, Frontend),
        planned: Option<&[admin::Endpoint]>,
        notes: &mut Vec<String>,
    ) -> Result<Case> {
        let maps = self.maps;
        let client = Client::locate(maps, &self.settings, self.client_of(*address), address.ip())?;
        let masquerade_all = self.settings.masquerade_all != 0;
        let route = policy::route(frontend, client.for_policy(), masquerade_all);
        let set = catalog::set_in_force(maps, frontend, route.set)?;
        let is_admitted = match client.ip.filter(|_| frontend.restricted != 0) {
            Some(ip) => self.is_in_ranges(port.id, ip)?,
            None => true,
        };
        let mut endpoints = Vec::new();
        if is_admitted {
            let backends = catalog::backends(maps, frontend, set)?;
            let is_seen_as_node = route.masquerade || client.place == Place::Node;
            let handicaps = Handicaps::read(maps, frontend, &backends, client.ip, is_seen_as_node)?;
            let mut fit = backends.clone();
            fit.retain(|backend, _| !handicaps.excludes(backend));
            let tie = client.ip.map(|ip| endpoints::tie(maps, frontend, &fit, ip));
            endpoints = endpoints::compare(&backends, set, planned, tie.transpose()?.flatten());
            handicaps.add_to(&mut endpoints);
        }
        let used = endpoints.iter().filter(|endpoint| endpoint.used);
        let backends: Vec<_> = used.map(|endpoint| endpoint.address).collect();
        let attempt = Attempt {
            client: &client,
            key: FrontendKey::new(port.protocol, (address.ip().into(), address.port())),
            frontend,
            backends: &backends,
        };
        let choice = self.paths.choose(&attempt)?;
        notes.extend(choice.notes);

        let direct_return = frontend.has(Feature::DirectReturn)
            && client.place == Place::Elsewhere
            && client.source != Source::Pod;
        if frontend.has(Feature::DirectReturn) {
            notes.push("outside clients get direct server return at the external addresses, unless this node has IPsec policies or no Ethernet route to the backend's node".into());
        }
        let masquerade = choice.path == policy::Path::Conntrack
            && !direct_return
            && !backends.is_empty()
            && (route.masquerade || attempt.always_reaches_itself());
        let patient = Patient {
            port,
            frontend,
            set: route.set,
            client: client.ip,
            is_admitted,
            listed: planned.map(<[_]>::len),
        };
        let case = Case {
            diagnosis: patient.diagnose(maps, &self.pods)?,
            service: Some(port.label.clone()),
            protocol: Some(catalog::protocol_name(port.protocol)),
            kind: Some(frontend.kind().name()),
            address: address.to_string(),
            policy: Some(catalog::policy_name(frontend)),
            client: Some(client.describe()),
            path: Some(choice.path.name()),
            skipped: choice.skipped,
            masquerade,
            direct_return,
            connect_retries: frontend.retries(),
            endpoints,
            ..Case::default()
        };
        let case = if !is_admitted {
            let verdict = "dropped: the client is outside loadBalancerSourceRanges";
            case.ending(Outcome::SourceRange.name(), verdict)
        } else if backends.is_empty() {
            let (outcome, verdict) = without_backend(frontend, set);
            case.ending(outcome.name(), verdict)
        } else {
            case.translated(&attempt, choice.path, set)
        };
        Ok(self.unless_conntrack_is_down(case, address.ip()))
    }

    /// An address that is no frontend.
    fn unserved(&self, selector: &Selector, ip: IpAddr) -> Result<Case> {
        let is_the_nodes = self.maps.node_addrs.get(&ip.into())?.is_some();
        let (outcome, verdict) = match self.maps.cluster_ips.get(&ip.into())? {
            _ if is_the_nodes => (
                UNTOUCHED,
                "untouched: this node's own address, with no such NodePort served on it",
            ),
            Some(entry) if entry.foreign != 0 => (
                UNTOUCHED,
                "untouched: the ClusterIP of another proxy's Service",
            ),
            Some(_) => (
                Outcome::UndefinedPort.name(),
                "refused: the ClusterIP has no such port",
            ),
            None if self.is_in_ranges(ServicePortId::NONE, ip)? => (
                Outcome::UnallocatedAddress.name(),
                "dropped: the address is in a ServiceCIDR, and no Service has it",
            ),
            None => (UNTOUCHED, "untouched: not a Service's address on this node"),
        };
        let case = Case {
            address: selector.to_string(),
            path: (outcome != UNTOUCHED).then_some(policy::Path::Conntrack.name()),
            ..Case::default()
        };
        Ok(self.unless_conntrack_is_down(case.ending(outcome, verdict), ip))
    }

    fn unless_conntrack_is_down(&self, case: Case, destination: IpAddr) -> Case {
        if case.path != Some(policy::Path::Conntrack.name())
            || !self.paths.conntrack_is_down(Family::of(destination))
        {
            return case;
        }
        let verdict = "untouched: it needs the conntrack path, whose nftables table is missing";
        Case {
            path: None,
            masquerade: false,
            ..case
        }
        .ending(UNTOUCHED, verdict)
    }

    fn is_in_ranges(&self, owner: ServicePortId, ip: IpAddr) -> io::Result<bool> {
        Ok(self
            .maps
            .ranges
            .get(&RangeKey::new(owner, ip.into(), 128))?
            .is_some())
    }
}

/// The outcome and verdict for a client whose `set` has no backend.
fn without_backend(frontend: &Frontend, set: Set) -> (Outcome, &'static str) {
    match (frontend.slots(set), frontend.has_endpoints) {
        (0, 0) => (
            Outcome::NoEndpoints,
            "refused: the Service has no usable endpoint",
        ),
        (0, _) => (
            Outcome::NoLocalEndpoints,
            "dropped: the policy is Local, and this node has no endpoint",
        ),
        _ => (
            Outcome::MissingBackend,
            "dropped: its backends are missing from the map",
        ),
    }
}

impl Case {
    fn translated(self, attempt: &Attempt, path: policy::Path, set: Set) -> Self {
        let Attempt {
            client, frontend, ..
        } = attempt;
        let (outcome, source) = match path {
            policy::Path::Socket if client.place == Place::Node => (
                Outcome::SocketTranslated,
                "from the node's address on the way to the backend",
            ),
            policy::Path::Socket => (Outcome::SocketTranslated, "source kept"),
            _ if self.direct_return => {
                (Outcome::Translated, "source kept, by direct server return")
            }
            _ if self.masquerade => (Outcome::Translated, "masqueraded"),
            _ => (Outcome::Translated, "source kept"),
        };
        let mut verdict = format!("{} over the {set} set; {source}", frontend.scheduler());
        if frontend.restricted != 0 && client.ip.is_none() {
            verdict += "; only for clients in loadBalancerSourceRanges";
        }
        self.ending(outcome.name(), &verdict)
    }

    fn ending(self, outcome: &'static str, verdict: &str) -> Self {
        Self {
            outcome,
            verdict: verdict.into(),
            ..self
        }
    }
}

impl Report for Explanation {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        for (index, case) in self.frontends.iter().enumerate() {
            let gap = if index == 0 { "" } else { "\n" };
            match &case.service {
                Some(service) => {
                    let [kind, protocol, policy] =
                        [case.kind, case.protocol, case.policy].map(|text| or_dash(&text));
                    writeln!(
                        out,
                        "{gap}{service}: {kind} {} {protocol}, {policy} policy",
                        case.address
                    )?;
                    writeln!(out, "  Client:  {}", or_dash(&case.client))?;
                }
                None => writeln!(out, "{gap}{}", case.address)?,
            }
            if let Some(path) = case.path {
                writeln!(out, "  Path:    {path}")?;
            }
            for alike in case.skipped.chunk_by(|a, b| a.reason == b.reason) {
                let paths: Vec<_> = alike.iter().map(|skipped| skipped.path).collect();
                writeln!(
                    out,
                    "           not {}: {}",
                    paths.join(" or "),
                    alike[0].reason
                )?;
            }
            writeln!(out, "  Verdict: {}", case.verdict)?;
            if let Some(diagnosis) = &case.diagnosis {
                writeln!(out, "  Problem: {}", diagnosis.text)?;
            }
            if case.connect_retries != 0 && case.endpoints.len() > 1 {
                writeln!(
                    out,
                    "  Retries: up to {}, each on another backend",
                    case.connect_retries
                )?;
            }
            if !case.endpoints.is_empty() {
                writeln!(out, "  ENDPOINT\tNODE\tUSED\tWHY")?;
            }
            for Endpoint {
                address,
                node,
                used,
                reason,
            } in &case.endpoints
            {
                writeln!(
                    out,
                    "  {address}\t{node}\t{}\t{}",
                    if *used { "yes" } else { "no" },
                    or_dash(reason)
                )?;
            }
        }
        if !self.notes.is_empty() {
            writeln!(out)?;
        }
        self.notes
            .iter()
            .try_for_each(|note| writeln!(out, "Note: {note}"))
    }
}
