//! Reading the cluster once, as the agent would, and what is wrong with it as a whole.

use std::env;
use std::net::IpAddr;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use super::finding::Finding;
use crate::config::{ApiConfig, Config, Flags, SourceConfig};
use crate::model::{Model, ServiceKey};
use crate::plan::{self, ServicePlan};
use crate::source;

const OLDEST_KUBERNETES: (u32, u32) = (1, 28);
/// For the first lists. A server that doesn't answer at all is given up sooner.
const PATIENCE: Duration = Duration::from_secs(30);

pub struct Cluster {
    pub model: Model,
    /// In order of name.
    pub plans: Vec<(ServiceKey, ServicePlan)>,
}

pub struct Reading {
    /// The API server's, such as `v1.34.3`. It may be why the lists fail.
    pub version: Option<String>,
    /// `None` if there are no credentials: no flag for any, and no pod's service account.
    pub cluster: Result<Option<Cluster>>,
}

pub fn read(flags: &Flags, config: &Config) -> Result<Reading> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let mut version = None;
    let cluster = runtime.block_on(async {
        let is_unset = config.source == SourceConfig::Api(ApiConfig::default());
        if is_unset && kube::Config::incluster().is_err() {
            return Ok(None);
        }
        let config = named(flags)?;
        version = source::server_version(&config).await?;
        let model = source::snapshot(&config, PATIENCE).await?;
        Ok(Some(Cluster::new(model)))
    });
    // A blocked name lookup must not hold up the answer.
    runtime.shutdown_background();
    Ok(Reading { version, cluster })
}

impl Cluster {
    pub fn new(model: Model) -> Self {
        let planned = |key: &ServiceKey| Some((key.clone(), plan::plan_of(&model, key)?));
        let mut plans: Vec<_> = model.keys().filter_map(planned).collect();
        plans.sort_by(|(a, _), (b, _)| a.cmp(b));
        Self { model, plans }
    }

    pub fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        (self.plans.iter()).flat_map(|(_, plan)| plan.cluster_ips.iter().copied())
    }
}

/// The DaemonSet gives the agent the node's name by a flag, which `kubectl exec` doesn't pass on.
/// It does pass on the variable that the flag is made from.
fn named(flags: &Flags) -> Result<Config> {
    let mut config = Config::resolve(flags)?;
    let host_name = nix::unistd::gethostname()?;
    if host_name.eq_ignore_ascii_case(&config.node_name)
        && let Ok(name) = env::var("NODE_NAME")
    {
        config.node_name = name;
    }
    Ok(config)
}

pub fn access(read: &Result<Option<Cluster>>) -> Finding {
    match read {
        Ok(Some(cluster)) => Finding::ok(format!("Services read: {}", cluster.plans.len())),
        Ok(None) => {
            Finding::ok("not read, since none of --kubeconfig, --master and --manifests is given")
        }
        Err(error) => Finding::warn(
            format!("not read, so no Service is checked: {error:#}"),
            "give the agent's own credentials or manifests; if these are the agent's, it can't start serving either",
        ),
    }
}

pub fn version(version: &str) -> Finding {
    let mut numbers = version
        .trim_start_matches('v')
        .split(|c: char| !c.is_ascii_digit())
        .map(str::parse);
    let (major, minor) = OLDEST_KUBERNETES;
    match (numbers.next(), numbers.next()) {
        (Some(Ok(first)), Some(Ok(second))) if (first, second) >= OLDEST_KUBERNETES => {
            Finding::ok(version)
        }
        _ => Finding::warn(
            format!("the API server is {version}, and {major}.{minor} is the oldest supported"),
            format!("upgrade the cluster to {major}.{minor} or later first"),
        ),
    }
}

pub fn node(model: &Model) -> Finding {
    let name = &model.facts().name;
    match model.node() {
        Some(_) => Finding::ok(name.as_str()),
        None => Finding::warn(
            format!(
                "no Node is named {name}, so no endpoint would count as local, and zone hints would be ignored"
            ),
            "give the agent and this command the Node's name with --hostname-override",
        ),
    }
}

pub fn manifests(path: &Path) -> Finding {
    let warnings = source::manifest_warnings(path).into_iter();
    Finding::about(
        warnings.map(|warning| (warning, "correct the files")),
        "every field and value is one that Kubernetes takes",
        "these parts may not do what they say",
    )
}

#[cfg(test)]
mod tests {
    use super::super::Level;
    use super::*;

    #[test]
    fn versions_compare_as_numbers_whatever_a_vendor_appends() {
        for text in ["v1.28.0", "v1.30.4-eks-a737599", "v1.100.1+k3s1", "v2.0.0"] {
            assert_eq!(version(text).result, Level::Ok, "{text}");
        }
        for text in ["v1.27.16-gke.1", "v1.9.0", "v1", ""] {
            assert_eq!(version(text).result, Level::Warn, "{text}");
        }
    }
}
