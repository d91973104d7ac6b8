//! `--from`: the client's addresses, as they are given or by its pod's name.

use std::net::IpAddr;
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};

use crate::admin::{self, Question};
use crate::agent;
use crate::cli::selector::Selector;
use crate::config::{Config, Flags, SourceConfig};
use crate::source::Requests;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// One in each family at most is used.
    Addresses(Vec<IpAddr>),
    Pod {
        namespace: Option<String>,
        name: String,
    },
}

impl FromStr for Origin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let canonical = |text: &str| text.parse().map(|ip: IpAddr| ip.to_canonical());
        if let Ok(ips) = text.split(',').map(canonical).collect() {
            return Ok(Self::Addresses(ips));
        }
        let (namespace, name) = text
            .split_once('/')
            .map_or((None, text), |(namespace, name)| (Some(namespace), name));
        let is_name = |text: &str| {
            let is_allowed =
                |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c);
            text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_allowed)
        };
        let is_bad_address = text.chars().all(|c| c.is_ascii_digit() || "./".contains(c));
        if is_bad_address || !is_name(name) || !namespace.is_none_or(is_name) {
            return Err("expected an IP address, or a pod's [NAMESPACE/]NAME");
        }
        Ok(Self::Pod {
            namespace: namespace.map(Into::into),
            name: name.into(),
        })
    }
}

impl Origin {
    /// A pod that is named alone is looked for in the namespace that `service` names, if any.
    pub fn addresses(self, flags: &Flags, service: &Selector) -> Result<Vec<IpAddr>> {
        let (namespace, name) = match (self, service) {
            (Self::Addresses(ips), _) => return Ok(ips),
            (
                Self::Pod {
                    namespace: Some(namespace),
                    name,
                },
                _,
            ) => (namespace, name),
            (Self::Pod { name, .. }, Selector::Named(label)) => (label.namespace.clone(), name),
            (Self::Pod { name, .. }, _) => (String::new(), name),
        };
        let question = Question {
            pod: Some((namespace.clone(), name.clone())),
            ..Question::default()
        };
        let known = admin::ask(&flags.pin_dir, &question)
            .map(|answer| answer.pod_ips)
            .unwrap_or_default();
        ensure!(
            known.len() < 2,
            "several namespaces have a pod {name}: give it as NAMESPACE/NAME"
        );
        if let Some(ips) = known.into_values().next() {
            return Ok(ips.into_iter().collect());
        }
        let namespace = if namespace.is_empty() {
            "default"
        } else {
            &namespace
        };
        ask_api_server(flags, namespace, &name).with_context(|| {
            format!("can't find the pod {namespace}/{name}, which is no Service's endpoint. Give its address, or use `kubectl ebpf-proxy explain`")
        })
    }
}

/// The agent's own account may not read pods, but the person's kubeconfig may.
fn ask_api_server(flags: &Flags, namespace: &str, name: &str) -> Result<Vec<IpAddr>> {
    let SourceConfig::Api(api) = Config::resolve_nameless(flags)?.source else {
        bail!("manifests have no pods");
    };
    let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
    let pod = agent::block_on(async { Requests::new(&api).await?.get(&path).await })?;
    let ips = pod["status"]["podIPs"].as_array().into_iter().flatten();
    let ips = Vec::from_iter(ips.filter_map(|entry| entry["ip"].as_str()?.parse().ok()));
    ensure!(!ips.is_empty(), "it has no address yet");
    Ok(ips)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_address_is_not_taken_for_a_pod() {
        for text in [
            "",
            "10.0.0",
            "10.0.0.0/8",
            "fd00::1::2",
            "shop/",
            "a/b/c",
            "../x",
            "Web",
        ] {
            assert!(text.parse::<Origin>().is_err(), "{text}");
        }
        assert!(matches!("shop/web-0".parse(), Ok(Origin::Pod { .. })));
        assert!(matches!(
            "10.0.0.1,fd00::1".parse(),
            Ok(Origin::Addresses(_))
        ));
    }
}
