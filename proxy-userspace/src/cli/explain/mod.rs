//! `explain`: what becomes of one client's next connection.

mod client;
mod endpoints;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use anyhow::{Result, bail, ensure};
use proxy_common::node::Settings;
use proxy_common::policy;
use proxy_common::report::Outcome;
use proxy_common::service::{Frontend, FrontendKind, RangeKey, ServicePortId};
use serde::Serialize;

use self::client::{Client, Place};
use self::endpoints::Endpoint;
use super::attachments;
use super::catalog::{self, Port};
use super::output::{Report, cell};
use super::selector::{Label, Selector};
use crate::admin::{self, Question, ServiceAnswer};
use crate::datapath::attach::Hook;
use crate::datapath::{Maps, Program};

#[derive(Default, Serialize)]
pub struct Explanation {
    frontends: Vec<Case>,
    notes: Vec<String>,
}

/// One client dialling one address.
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
    masquerade: bool,
    endpoints: Vec<Endpoint>,
}

const UNTOUCHED: &str = "untouched";

struct Explainer<'a> {
    pin_dir: &'a Path,
    maps: Maps,
    settings: Settings,
    from: Option<IpAddr>,
}

pub fn read(pin_dir: &Path, selector: &Selector, from: Option<IpAddr>) -> Result<Explanation> {
    let maps = super::open_maps(pin_dir)?;
    let mut ports = catalog::ports(&maps, Some(selector))?;
    let from = from.map(|ip| ip.to_canonical());
    let explainer = Explainer {
        pin_dir,
        settings: catalog::settings(&maps)?,
        maps,
        from,
    };
    if ports.is_empty() {
        return match selector {
            Selector::Named(label) => bail!(
                "no Service in the kernel matches {label}{}",
                why_absent(pin_dir, label)
            ),
            Selector::Address(ip, _) => Ok(Explanation {
                frontends: vec![explainer.stray(selector, *ip)?],
                notes: Vec::new(),
            }),
        };
    }
    if let Some(from) = from {
        ports.retain(|port| port.frontends[0].0.is_ipv4() == from.is_ipv4());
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
                explanation
                    .frontends
                    .push(explainer.case(port, frontend, planned)?);
            }
        }
        explanation
            .notes
            .extend(answer.into_iter().flat_map(|answer| answer.notices));
    }
    if explanation
        .frontends
        .iter()
        .any(|case| case.outcome == Outcome::SocketTranslated.name())
    {
        explanation.notes.push(
            "the packet path takes over from the shortcut for a bound socket, a sandboxed pod, a pod with a mesh sidecar, and a pod that may be its own backend".into(),
        );
    }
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
    fn case(
        &self,
        port: &Port,
        dialled @ (address, frontend): &(SocketAddr, Frontend),
        planned: Option<&[admin::Endpoint]>,
    ) -> Result<Case> {
        let maps = &self.maps;
        let client = Client::locate(maps, &self.settings, self.from, address.ip())?;
        let mut case = Case {
            service: Some(port.label.clone()),
            protocol: Some(catalog::protocol_name(port.protocol)),
            kind: Some(frontend.kind().name()),
            address: address.to_string(),
            policy: Some(catalog::policy_name(frontend)),
            client: Some(client.describe()),
            ..Case::default()
        };
        let bound = maps.node_addrs.get(&address.ip().into())?;
        if frontend.kind() == FrontendKind::ClusterIp
            && bound.is_some_and(|bound| bound.overrides_cluster_ip != 0)
        {
            return Ok(case.ending(
                UNTOUCHED,
                "untouched: the address is bound on this node, and whatever listens there answers",
            ));
        }
        if let Some(ip) = client.ip.filter(|_| frontend.restricted != 0)
            && !self.is_in_ranges(port.id, ip)?
        {
            return Ok(case.ending(
                Outcome::SourceRange.name(),
                "dropped: the client is outside loadBalancerSourceRanges",
            ));
        }

        let route = policy::route(
            frontend,
            client.for_policy(),
            self.settings.masquerade_all != 0,
        );
        let set = catalog::set_in_force(maps, frontend, route.set)?;
        let backends: BTreeMap<_, _> = catalog::backends(maps, frontend, set)?;
        let tie = client
            .ip
            .map(|ip| endpoints::tie(maps, frontend, &backends, ip))
            .transpose()?;
        case.endpoints = endpoints::compare(&backends, set, planned, tie.flatten());
        if backends.is_empty() {
            let (outcome, verdict) = match (frontend.slots(set), frontend.has_endpoints) {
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
            };
            return Ok(case.ending(outcome.name(), verdict));
        }

        let hook = Hook::Socket(if address.is_ipv4() {
            Program::Connect4
        } else {
            Program::Connect6
        });
        let is_hooked = attachments::our_link(self.pin_dir, hook).is_some();
        let is_own_backend = client.place == Place::LocalPod
            && backends
                .keys()
                .any(|backend| Some(backend.ip()) == client.ip);
        let obstacle = client
            .shortcut_obstacle(&self.settings, is_hooked, port.protocol, dialled)
            .or(is_own_backend
                .then_some("the client may reach itself, and is masqueraded when it does"));
        let choice = format!(
            "{} over the {} set",
            frontend.scheduler().name(),
            set.name()
        );
        let Some(obstacle) = obstacle else {
            let source = if client.place == Place::Node {
                "from the node's address on the way to the backend"
            } else {
                "source kept"
            };
            return Ok(case.ending(
                Outcome::SocketTranslated.name(),
                &format!("socket shortcut, at connect(); {choice}; {source}"),
            ));
        };
        case.masquerade = route.masquerade;
        let source = if route.masquerade {
            "masqueraded"
        } else {
            "source kept"
        };
        let is_unjudged = frontend.restricted != 0 && client.ip.is_none();
        let proviso = if is_unjudged {
            "; only for clients in loadBalancerSourceRanges"
        } else {
            ""
        };
        Ok(case.ending(
            Outcome::Translated.name(),
            &format!("packet path ({obstacle}); {choice}; {source}{proviso}"),
        ))
    }

    /// An address that is no frontend.
    fn stray(&self, selector: &Selector, ip: IpAddr) -> Result<Case> {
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
        Ok(Case {
            address: selector.to_string(),
            ..Case::default()
        }
        .ending(outcome, verdict))
    }

    fn is_in_ranges(&self, owner: ServicePortId, ip: IpAddr) -> io::Result<bool> {
        Ok(self
            .maps
            .ranges
            .get(&RangeKey::new(owner, ip.into(), 128))?
            .is_some())
    }
}

impl Case {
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
                        [case.kind, case.protocol, case.policy].map(|text| cell(&text));
                    writeln!(
                        out,
                        "{gap}{service}: {kind} {} {protocol}, {policy} policy",
                        case.address
                    )?;
                    writeln!(out, "  Client:  {}", cell(&case.client))?;
                }
                None => writeln!(out, "{gap}{}", case.address)?,
            }
            writeln!(out, "  Verdict: {}", case.verdict)?;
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
                    cell(reason)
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
