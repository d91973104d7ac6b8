//! The parts of a Service that are not carried out, and why.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::Scheduler;
use crate::model::{BadAnnotation, InvalidValue, Name, Protocol};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Invalid(InvalidValue),
    NotAllowed(IpAddr),
    SpecialAddress(IpAddr),
    CapturesApiServer(SocketAddr),
    UnknownScheduler {
        name: Name,
        fallback: Scheduler,
    },
    UnknownDatapath(Name),
    BadAnnotation(BadAnnotation),
    NoSlowStart(Scheduler),
    NoDirectReturn(&'static str),
    NoSplitTarget(Name),
    NoSplitPort {
        target: Name,
        port: Name,
        protocol: Protocol,
    },
}

impl Notice {
    /// As a Kubernetes Event gives it.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Invalid(_) => "InvalidValue",
            Self::NotAllowed(_) | Self::SpecialAddress(_) | Self::CapturesApiServer(_) => {
                "AddressRefused"
            }
            _ => "BadAnnotation",
        }
    }
}

impl fmt::Display for Notice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Invalid(InvalidValue { field, value }) => {
                write!(f, "{field} {value:?} is skipped: it is not valid")
            }
            Self::NotAllowed(ip) => {
                write!(
                    f,
                    "externalIP {ip} is refused: it is outside --external-ip-allowlist"
                )
            }
            Self::SpecialAddress(ip) => {
                write!(
                    f,
                    "{ip} is refused: it is unspecified, loopback, link-local or multicast"
                )
            }
            Self::CapturesApiServer(address) => {
                write!(f, "{address} is refused: it is the API server's address")
            }
            Self::UnknownScheduler { name, fallback } => write!(
                f,
                "scheduler {name:?} is not one of random, round-robin, least-connection, maglev \
                 and maglev-port: using {fallback}"
            ),
            Self::BadAnnotation(BadAnnotation {
                key,
                value,
                problem,
            }) => {
                write!(f, "{key} {value:?} is ignored: {problem}")
            }
            Self::NoSlowStart(scheduler) => write!(
                f,
                "ebpf-proxy/slow-start is ignored: {scheduler} keeps each client on one backend"
            ),
            Self::NoDirectReturn(reason) => write!(f, "ebpf-proxy/forwarding is ignored: {reason}"),
            Self::NoSplitTarget(target) => write!(
                f,
                "ebpf-proxy/split gives {target} nothing: there is no such Service, or it is headless"
            ),
            Self::NoSplitPort {
                target,
                port,
                protocol,
            } => write!(
                f,
                "ebpf-proxy/split gives {target} nothing of the {protocol} port {port:?}: it has no port of that name"
            ),
            Self::UnknownDatapath(name) => write!(
                f,
                "ebpf-proxy/datapath {name:?} is ignored: the only value is conntrack"
            ),
        }
    }
}
