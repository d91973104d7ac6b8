//! The parts of a Service that are not carried out, and why.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use super::Scheduler;
use crate::model::{InvalidValue, Name};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Notice {
    Invalid(InvalidValue),
    NotAllowed(IpAddr),
    SpecialAddress(IpAddr),
    CapturesApiServer(SocketAddr),
    UnknownScheduler { name: Name, fallback: Scheduler },
    UnknownDatapath(Name),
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
            Self::UnknownDatapath(name) => write!(
                f,
                "ebpf-proxy/datapath {name:?} is ignored: the only value is conntrack"
            ),
        }
    }
}
