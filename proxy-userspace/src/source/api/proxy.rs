//! Which HTTP or SOCKS proxy, if any, leads to an API server.
//!
//! The rules are client-go's. kube's differ: they apply `NO_PROXY` to `proxy-url` too, and stop at
//! an entry that they can't read.

use std::fmt;

use anyhow::{Context, Result, bail, ensure};
use http::Uri;
use percent_encoding::percent_decode_str;

use crate::model::{parse_cidr, parse_ip};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http,
    Https,
    Socks5,
}

#[derive(Clone)]
pub struct Proxy {
    pub protocol: Protocol,
    /// `host:port`.
    pub address: String,
    /// A user and a password.
    pub credentials: Option<(String, String)>,
}

impl Proxy {
    /// `proxy_url` is the kubeconfig's, and `variable` reads the environment.
    pub fn choose(
        server: &Uri,
        proxy_url: Option<&str>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        if let Some(url) = proxy_url.filter(|url| !url.is_empty()) {
            return Self::parse(url).map(Some).context("can't use proxy-url");
        }
        let in_either_case = |name: &str| {
            [name.to_owned(), name.to_lowercase()]
                .into_iter()
                .find_map(|name| Some((variable(&name).filter(|text| !text.is_empty())?, name)))
        };
        let name = match server.scheme_str() {
            Some("http") => "HTTP_PROXY",
            _ => "HTTPS_PROXY",
        };
        let (exceptions, _) = in_either_case("NO_PROXY").unwrap_or_default();
        in_either_case(name)
            .filter(|_| !is_exempt(server, &exceptions))
            .map(|(url, name)| Self::parse(&url).with_context(|| format!("can't use {name}")))
            .transpose()
    }

    /// No error repeats the URL, which may hold a password.
    fn parse(url: &str) -> Result<Self> {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (protocol, default_port) = match scheme.to_lowercase().as_str() {
            "http" => (Protocol::Http, 80),
            "https" => (Protocol::Https, 443),
            "socks5" | "socks5h" => (Protocol::Socks5, 1080),
            _ => bail!("expected the scheme http, https or socks5"),
        };
        let (user_info, address) = rest.rsplit_once('@').unwrap_or(("", rest));
        let expected = "expected a URL, such as http://proxy.example:3128";
        let url: Uri = format!("http://{address}").parse().context(expected)?;
        let host = url.host().unwrap_or_default();
        let port_is_valid = url.port().is_some() || url.authority().is_some_and(|a| a == host);
        ensure!(!host.is_empty() && port_is_valid, expected);

        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let (user, password) = user_info.split_once(':').unwrap_or((user_info, ""));
        Ok(Self {
            protocol,
            address: format!("{host}:{}", url.port_u16().unwrap_or(default_port)),
            credentials: (!user_info.is_empty()).then(|| (decode(user), decode(password))),
        })
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the proxy {}", self.address)
    }
}

/// An IPv6 address comes without its brackets.
pub fn host_and_port(server: &Uri) -> (&str, u16) {
    let default_port = match server.scheme_str() {
        Some("http") => 80,
        _ => 443,
    };
    let host = server.host().unwrap_or_default().trim_matches(['[', ']']);
    (host, server.port_u16().unwrap_or(default_port))
}

/// Names are never resolved for this: a CIDR only matches a server that is given by its address.
fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let (host, port) = host_and_port(server);
    let (host, port) = (host.to_lowercase(), port.to_string());
    let ip = parse_ip(&host);
    let matches = |entry: &str| {
        if let Some(cidr) = parse_cidr(entry) {
            return ip.is_some_and(|ip| cidr.contains(&ip));
        }
        let (name, only_port) = match entry.rsplit_once(':') {
            Some((name, port)) if parse_ip(entry).is_none() => {
                (name.trim_matches(['[', ']']), port)
            }
            _ => (entry, ""),
        };
        let is_named = match (ip, name.strip_prefix("*.").or(name.strip_prefix('.'))) {
            (Some(_), _) => parse_ip(name) == ip,
            (None, Some(parent)) => host.ends_with(&format!(".{parent}")),
            (None, None) => host == name || host.ends_with(&format!(".{name}")),
        };
        entry == "*" || (is_named && !name.is_empty() && ["", &port].contains(&only_port))
    };
    host == "localhost"
        || ip.is_some_and(|ip| ip.is_loopback())
        || (no_proxy.to_lowercase().split(',')).any(|entry| matches(entry.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `environment` is `NAME=value` pairs, with `;` between them.
    fn choose(server: &str, proxy_url: Option<&str>, environment: &str) -> Result<Option<Proxy>> {
        Proxy::choose(&server.parse().unwrap(), proxy_url, |name| {
            let mut pairs = environment.split(';');
            pairs.find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        })
    }

    #[test]
    fn the_kubeconfig_comes_first_and_then_the_variable_of_the_scheme() {
        for (server, proxy_url, environment, expected) in [
            ("https://a", None, "", None),
            ("https://a", None, "HTTP_PROXY=p;ALL_PROXY=p", None),
            ("http://a", None, "HTTPS_PROXY=p;http_proxy=q", Some("q:80")),
            (
                "https://a",
                None,
                "https_proxy=q;HTTPS_PROXY=p:1",
                Some("p:1"),
            ),
            (
                "https://a",
                Some(""),
                "HTTPS_PROXY=;https_proxy=q",
                Some("q:80"),
            ),
            ("https://a", None, "HTTPS_PROXY=p;no_proxy=a", None),
            (
                "https://a",
                None,
                "HTTPS_PROXY=p;no_proxy=a;NO_PROXY=b",
                Some("p:80"),
            ),
            ("https://a", None, "HTTPS_PROXY=ftp://p;NO_PROXY=a", None),
            (
                "https://[::1]",
                Some("https://k"),
                "HTTPS_PROXY=p;NO_PROXY=*",
                Some("k:443"),
            ),
            (
                "https://a",
                Some("socks5://[fd00::1]/"),
                "",
                Some("[fd00::1]:1080"),
            ),
        ] {
            let proxy = choose(server, proxy_url, environment).unwrap();
            let address = proxy.map(|proxy| proxy.address);
            assert_eq!(address.as_deref(), expected, "{server} with {environment}");
        }
    }

    #[test]
    fn no_proxy_takes_names_addresses_cidrs_and_ports() {
        for (server, exempting, others) in [
            (
                "https://API.k8s.example:6443",
                "* api.k8s.example EXAMPLE .k8s.example *.example example:6443",
                "8s.example .api.k8s.example example:443 *example 0.0.0.0/0 :6443 . ,",
            ),
            (
                "https://10.1.2.3",
                "10.1.2.3 10.1.2.3:443 10.9.9.9/8 ::ffff:10.1.2.3",
                "10.1.2.30 10.1.2.3:6443 10.2.0.0/16 2.3 10.* ::/0 10.1.2.3/33",
            ),
            (
                "https://[fd00::1]:6443",
                "fd00:0::1 [fd00::1]:6443 fd00::/8",
                "fd00::1:6443 [fd00::1]:443 0.0.0.0/0",
            ),
            ("https://localhost", "other", ""),
            ("https://127.1.2.3", "other", ""),
            ("https://[::1]", "other", ""),
        ] {
            let server = server.parse().unwrap();
            for (entries, expected) in [(exempting, true), (others, false)] {
                for entry in entries.split_whitespace() {
                    let list = format!("not/valid,, {entry} ,");
                    assert_eq!(is_exempt(&server, &list), expected, "{server} by {entry}");
                }
            }
        }
    }

    #[test]
    fn credentials_are_decoded_and_stay_out_of_errors() {
        let proxy = Proxy::parse("us%65r:p%40s:s@w@proxy:3128").unwrap();
        assert_eq!(proxy.credentials, Some(("user".into(), "p@s:s@w".into())));
        assert_eq!(proxy.to_string(), "the proxy proxy:3128");

        for url in [
            "socks4://u:secret@p",
            "u:secret@p:port",
            "u:secret@",
            "u:secret@a b",
        ] {
            let error = choose("https://a", None, &format!("https_proxy={url}"));
            let error = format!("{:#}", error.err().unwrap());
            assert!(
                error.starts_with("can't use https_proxy: expected"),
                "{error}"
            );
            assert!(!error.contains("secret"), "{error}");
        }
    }
}
