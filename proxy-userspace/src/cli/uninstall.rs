//! The chart's pre-delete hook. It puts the DaemonSet in `remove` mode and waits for every node,
//! since deleting the pods alone would leave the kernel serving stale Services.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::output::remark;
use crate::config::{Config, SourceConfig};
use crate::source::Requests;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long)]
    namespace: String,
    /// The DaemonSet's spec in `remove` mode
    #[arg(long, value_name = "JSON", value_parser = |text: &str| text.parse::<Value>())]
    spec: Value,
    /// Give up once no further node has become clean for this long
    #[arg(long, value_name = "SECONDS")]
    patience: u32,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Rollout {
    observed_generation: u64,
    desired_number_scheduled: u64,
    updated_number_scheduled: u64,
    number_ready: u64,
}

impl Rollout {
    /// A pod in `remove` mode is Ready once its node is clean. The status doesn't say which pods
    /// are Ready, so this is the least that can be.
    fn clean_nodes(&self) -> u64 {
        (self.updated_number_scheduled + self.number_ready)
            .saturating_sub(self.desired_number_scheduled)
    }
}

pub async fn run(config: &Config, options: Options) -> Result<()> {
    let SourceConfig::Api(api) = &config.source else {
        bail!("there is no DaemonSet to remove without a cluster");
    };
    let mut api = Requests::new(api).await?;
    let namespace = &options.namespace;
    let path = format!("/apis/apps/v1/namespaces/{namespace}/daemonsets/ebpf-proxy");
    let put = |path, value| json!([{"op": "add", "path": path, "value": value}]);

    let before = api.get(&path).await.context(
        "the nodes are not cleaned. If the DaemonSet is gone, `helm rollback` brings it back; then uninstall again",
    )?;
    let patched = api.patch(&path, &put("/spec", &options.spec)).await?;
    let generation = patched["metadata"]["generation"].as_u64();
    let patience = Duration::from_secs(options.patience.into());
    let Err(cause) = await_rollout(&mut api, &path, generation, patience).await else {
        return Ok(());
    };

    // The fields go back to their owners too, or Helm's next upgrade would meet conflicts.
    api.patch(&path, &put("/spec", &before["spec"])).await?;
    let owners = &before["metadata"]["managedFields"];
    api.patch(&path, &put("/metadata/managedFields", owners))
        .await?;
    bail!(
        "ebpf-proxy is not uninstalled, and its DaemonSet is as it was: {cause:#}.\n\
         A node is cleaned only once kube-proxy serves it. Start kube-proxy on every node, and run `helm uninstall` again.\n\
         To keep ebpf-proxy, or to change its values first, run `helm rollback` with the present revision.\n\
         `helm uninstall --no-hooks` skips the cleaning: each node then serves stale Services until `ebpf-proxy cleanup` or a reboot."
    )
}

async fn await_rollout(
    api: &mut Requests,
    path: &str,
    generation: Option<u64>,
    patience: Duration,
) -> Result<()> {
    let (mut most_clean, mut deadline) = (0, Instant::now() + patience);
    loop {
        let rollout = Rollout::deserialize(&api.get(path).await?["status"])?;
        let nodes = rollout.desired_number_scheduled;
        if Some(rollout.observed_generation) >= generation {
            if rollout.clean_nodes() > most_clean {
                (most_clean, deadline) = (rollout.clean_nodes(), Instant::now() + patience);
                remark(&format!("{most_clean} of {nodes} nodes are clean"));
            }
            if rollout.clean_nodes() == nodes {
                return Ok(());
            }
        }
        if Instant::now() >= deadline {
            bail!("{most_clean} of {nodes} nodes became clean, and no other within {patience:?}");
        }
        sleep(Duration::from_secs(1)).await;
    }
}
