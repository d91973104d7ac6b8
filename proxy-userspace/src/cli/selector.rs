//! How the commands name a Service.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use proxy_common::service::PortName;
use serde::{Serialize, Serializer};

use crate::model::Printable;

/// The names of a Service port. It displays and serializes as printable text.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label {
    pub namespace: String,
    pub name: String,
    pub port: String,
}

impl From<&str> for Label {
    fn from(text: &str) -> Self {
        let (namespace, rest) = text.split_once('/').unwrap_or(("", text));
        let (name, port) = rest.split_once(':').unwrap_or((rest, ""));
        Self {
            namespace: namespace.into(),
            name: name.into(),
            port: port.into(),
        }
    }
}

impl From<PortName> for Label {
    fn from(stored: PortName) -> Self {
        let [namespace, name, port] = stored.parts().map(String::from);
        Self {
            namespace,
            name,
            port,
        }
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.namespace.is_empty() {
            write!(f, "{}/", Printable(&self.namespace))?;
        }
        Printable(&self.name).fmt(f)?;
        if !self.port.is_empty() {
            write!(f, ":{}", Printable(&self.port))?;
        }
        Ok(())
    }
}

impl Serialize for Label {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Selector {
    /// An empty namespace or port matches any. A port is a name or a number.
    Named(Label),
    Address(IpAddr, Option<u16>),
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self::Address(
                address.ip().to_canonical(),
                Some(address.port()),
            ));
        }
        if let Ok(ip) = text.parse::<IpAddr>() {
            return Ok(Self::Address(ip.to_canonical(), None));
        }
        let label = Label::from(text);
        let is_bad_address = label.namespace.is_empty() && label.name.contains(['.', '[']);
        if label.name.is_empty() || label.port.contains(':') || is_bad_address {
            return Err("expected [NAMESPACE/]NAME[:PORT], IP, IP:PORT or [IPV6]:PORT");
        }
        Ok(Self::Named(label))
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(label) => label.fmt(f),
            Self::Address(ip, None) => ip.fmt(f),
            Self::Address(ip, Some(port)) => SocketAddr::new(*ip, *port).fmt(f),
        }
    }
}

impl Selector {
    /// Whether it names the port `label`, or is one of `addresses`, of which the frontend is first.
    pub fn matches(&self, label: Option<&Label>, addresses: &[SocketAddr]) -> bool {
        match self {
            Self::Named(wanted) => label.is_some_and(|label| {
                let number = addresses.first().map(SocketAddr::port);
                wanted.name == label.name
                    && (wanted.namespace.is_empty() || wanted.namespace == label.namespace)
                    && (wanted.port.is_empty()
                        || wanted.port == label.port
                        || wanted.port.parse().is_ok_and(|port| number == Some(port)))
            }),
            Self::Address(ip, port) => addresses.iter().any(|address| {
                address.ip() == *ip && port.is_none_or(|port| port == address.port())
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_found_by_its_names_and_addresses() {
        let label = Label::from("shop/web:http");
        let addresses = ["10.96.0.1:80", "[fd00::1]:8080"].map(|text| text.parse().unwrap());
        let matches = |text: &str| {
            text.parse::<Selector>()
                .unwrap()
                .matches(Some(&label), &addresses)
        };
        for text in [
            "web",
            "shop/web",
            "web:http",
            "shop/web:80",
            "10.96.0.1",
            "::ffff:10.96.0.1",
            "[fd00::1]:8080",
        ] {
            assert!(matches(text), "{text}");
        }
        for text in [
            "we",
            "default/web",
            "web:https",
            "web:8080",
            "10.96.0.1:81",
            "fd00::2",
        ] {
            assert!(!matches(text), "{text}");
        }
    }

    #[test]
    fn a_mistyped_address_is_not_taken_for_a_name() {
        for text in [
            "",
            "shop/",
            "10.96.0.1:99999",
            "10.96.0",
            "[fd00::1]",
            "fd00::1::2",
        ] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_label_is_printable_in_both_formats() {
        let label = Label::from("a\t/b\u{1b}[2J:\u{9b}");
        assert_eq!(label.to_string(), r"a\t/b\u{1b}[2J:\u{9b}");
        assert_eq!(serde_json::to_value(&label).unwrap(), label.to_string());
    }
}
