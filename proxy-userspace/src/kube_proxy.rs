//! Asking the kube-proxy on this node, at its metrics address, for its settings and its progress.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::client::legacy::Client;
use hyper_util::rt::TokioExecutor;
use serde_json::Value;

use crate::config::{Config, DetectLocal};
use crate::model::parse_cidr;

const PATIENCE: Duration = Duration::from_secs(5);
const LONGEST_PAGE: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct KubeProxy(SocketAddr);

impl KubeProxy {
    pub fn at(mut address: SocketAddr) -> Self {
        match address {
            _ if !address.ip().is_unspecified() => {}
            SocketAddr::V4(_) => address.set_ip(Ipv4Addr::LOCALHOST.into()),
            SocketAddr::V6(_) => address.set_ip(Ipv6Addr::LOCALHOST.into()),
        }
        Self(address)
    }

    /// `ours`, but with kube-proxy's settings for what is masqueraded.
    pub async fn masquerade_settings(self, ours: &Config) -> Result<Config> {
        let page = self.get("/configz").await?;
        with_settings_of(&serde_json::from_slice(&page)?, ours)
    }

    /// Resolves once kube-proxy has written its rules in each family.
    pub async fn await_sync(self) {
        let mut logged = String::new();
        loop {
            let cause = match self.get("/metrics").await {
                Ok(page) if has_synced(&String::from_utf8_lossy(&page)) => {
                    return tracing::info!("kube-proxy has written its rules");
                }
                Ok(_) => "it has not written its rules yet".to_owned(),
                Err(error) => format!("{error:#}"),
            };
            if cause != logged {
                tracing::warn!("serving until kube-proxy runs on this node: {cause}");
                logged = cause;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn get(self, path: &str) -> Result<Bytes> {
        let url = format!("http://{}{path}", self.0);
        let fetch = async {
            let client = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>();
            let (head, body) = client.get(url.parse()?).await?.into_parts();
            ensure!(head.status.is_success(), "{}", head.status);
            let body = Limited::new(body, LONGEST_PAGE).collect().await;
            Ok(body.map_err(anyhow::Error::from_boxed)?.to_bytes())
        };
        (tokio::time::timeout(PATIENCE, fetch).await)
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .with_context(|| format!("can't get {url}"))
    }
}

/// Each family's "last queued" series exists from the start. Its "last synced" is missing or zero
/// until its first sync.
fn has_synced(metrics: &str) -> bool {
    let count_set = |name| {
        let samples = metrics.lines().filter(|line| line.starts_with(name));
        let values = samples.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        values.filter(|time| *time > 0.0).count()
    };
    let families = count_set("kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds");
    count_set("kubeproxy_sync_proxy_rules_last_timestamp_seconds") >= families.max(1)
}

/// `/configz` is kube-proxy's internal type in some versions and the file's in others. Fields
/// differ in their capitals, and have moved between sections.
fn with_settings_of(configz: &Value, ours: &Config) -> Result<Config> {
    let field = |path: &str| {
        let root = &configz["kubeproxy.config.k8s.io"];
        path.split('.').try_fold(root, |parent, name| {
            let mut fields = parent.as_object()?.iter();
            Some(fields.find(|(key, _)| key.eq_ignore_ascii_case(name))?.1)
        })
    };
    let text = |path| field(path).and_then(Value::as_str).unwrap_or_default();
    let in_section = match text("mode") {
        "nftables" => "nftables.masqueradeAll",
        _ => "iptables.masqueradeAll",
    };
    let masquerade_all = (field("linux.masqueradeAll").or_else(|| field(in_section)))
        .and_then(Value::as_bool)
        .context("kube-proxy's /configz has no masqueradeAll")?;
    let listed = field("detectLocal.clusterCIDRs").and_then(Value::as_array);
    let cidrs = (listed.into_iter().flatten().filter_map(Value::as_str))
        .chain(text("clusterCIDR").split(','));

    let mut theirs = ours.clone();
    theirs.masquerade_all = masquerade_all;
    theirs.cluster_cidrs = cidrs.filter_map(|cidr| parse_cidr(cidr.trim())).collect();
    theirs.detect_local = match text("detectLocalMode") {
        "" | "ClusterCIDR" => DetectLocal::ClusterCidr,
        "NodeCIDR" => DetectLocal::NodeCidr,
        "BridgeInterface" => {
            DetectLocal::BridgeInterface(text("detectLocal.bridgeInterface").into())
        }
        "InterfaceNamePrefix" => {
            DetectLocal::InterfaceNamePrefix(text("detectLocal.interfaceNamePrefix").into())
        }
        other => bail!("kube-proxy's detectLocalMode {other:?} is unknown"),
    };
    Ok(theirs)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn kube_proxy_has_synced_once_every_family_has() {
        let page = |queued: &[&str], synced: &[&str]| {
            let lines = |name, samples: &[&str]| -> String {
                let line = |rest| format!("kubeproxy_sync_proxy_rules_{name}_seconds{rest}\n");
                samples.iter().map(line).collect()
            };
            lines("last_queued_timestamp", queued) + &lines("last_timestamp", synced)
        };
        let both = [
            r#"{ip_family="IPv4"} 1.7e+09"#,
            r#"{ip_family="IPv6"} 1.7e+09"#,
        ];
        assert!(!has_synced(""));
        assert!(!has_synced(&page(&both, &both[..1])));
        assert!(has_synced(&page(&both, &both)));
        assert!(!has_synced(&page(&[" 1.7e+09"], &[" 0"])));
        assert!(has_synced(&page(&[" 1.7e+09"], &[" 1.7e+09"])));
    }

    #[test]
    fn settings_are_read_from_each_shape_of_configz() {
        let ours = crate::testing::config("").unwrap();
        let read =
            |settings| with_settings_of(&json!({"kubeproxy.config.k8s.io": settings}), &ours);
        for settings in [
            json!({"Mode": "", "IPTables": {"MasqueradeAll": true}, "ClusterCIDR": "10.0.0.0/8,fd00::/8"}),
            json!({"Linux": {"MasqueradeAll": true}, "DetectLocal": {"ClusterCIDRs": ["10.0.0.0/8", "fd00::/8"]}}),
            json!({"mode": "nftables", "iptables": {"masqueradeAll": false}, "nftables": {"masqueradeAll": true},
                   "clusterCIDR": "10.0.0.0/8,fd00::/8"}),
        ] {
            let theirs = read(settings).unwrap();
            assert!(theirs.masquerade_all);
            assert_eq!(
                *theirs.cluster_cidrs,
                *crate::model::samples::list("10.0.0.0/8 fd00::/8")
            );
        }
        assert!(read(json!({})).is_err());
    }
}
