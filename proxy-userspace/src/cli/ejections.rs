//! The backends that are ejected, as the commands show them.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};

use proxy_common::outlier::{Ejection, Scope};
use proxy_common::service::MemberKey;
use serde::Serialize;

use super::catalog;
use super::selector::Label;
use crate::datapath::{self, Maps};

#[derive(Serialize)]
pub struct EjectedBackend {
    pub service: Option<Label>,
    pub address: SocketAddr,
    #[serde(flatten)]
    pub terms: Terms,
}

#[derive(Serialize)]
pub struct Terms {
    /// `client`, `node` or `everyone`.
    scope: &'static str,
    client: Option<IpAddr>,
    seconds_left: u32,
}

impl Terms {
    pub fn of(ejection: &Ejection) -> Self {
        let (now, scope) = (datapath::now(), Scope::from_code(ejection.scope));
        Self {
            scope: scope.name(),
            client: (scope == Scope::Client).then(|| ejection.client.into()),
            seconds_left: ejection.until.since(now).div_ceil(1000),
        }
    }
}

impl fmt::Display for Terms {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.client {
            Some(client) => write!(f, "for {client}")?,
            None if self.scope == Scope::Node.name() => f.write_str("for this node")?,
            None => f.write_str("for every client")?,
        }
        write!(f, ", {} s left", self.seconds_left)
    }
}

pub fn all(maps: &Maps) -> io::Result<Vec<EjectedBackend>> {
    let describe = |(key, ejection): (MemberKey, Ejection)| {
        Ok(EjectedBackend {
            service: maps.names.get(&key.service_port)?.map(Label::from),
            address: catalog::address(key.endpoint()),
            terms: Terms::of(&ejection),
        })
    };
    let mut backends: Vec<_> =
        (maps.ejected_backends()?.into_iter().map(describe)).collect::<io::Result<_>>()?;
    backends.sort_by_cached_key(|backend| (backend.service.clone(), backend.address));
    Ok(backends)
}
