//! What it takes to reach a server: from a kubeconfig, or from the pod's service account.

use std::path::Path;

use anyhow::{Context, Result};
use http::Uri;
use kube::Config;
use kube::config::{KubeConfigOptions, Kubeconfig, NamedCluster, NamedContext};

use super::proxy::Proxy;

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// `server` takes the place of the one that the kubeconfig or the pod's environment names.
pub async fn load(
    kubeconfig: Option<&Path>,
    server: Option<&Uri>,
) -> Result<(Config, Option<Proxy>)> {
    let (config, proxy_url) = match (kubeconfig, server) {
        (Some(path), _) => read(path, server)
            .await
            .with_context(|| format!("can't use kubeconfig {}", path.display()))?,
        (None, Some(server)) => (service_account(server), None),
        (None, None) => {
            let config = Config::incluster()
                .context("no cluster to follow: pass --kubeconfig, --master or --manifests")?;
            (config, None)
        }
    };
    let variable = |name: &str| std::env::var(name).ok();
    let proxy = Proxy::choose(&config.cluster_url, proxy_url.as_deref(), variable)?;
    Ok((config, proxy))
}

/// Also returns the cluster's `proxy-url`, which kube mixes up with the environment's.
async fn read(path: &Path, server: Option<&Uri>) -> Result<(Config, Option<String>)> {
    let mut file = Kubeconfig::read_from(path)?;
    let cluster = current_cluster(&mut file)?;
    if let Some(server) = server {
        cluster.server = Some(server.to_string());
    }
    (cluster.server.as_ref().filter(|server| !server.is_empty()))
        .context("it names no server for its current context: add one, or pass --master")?;
    let proxy_url = cluster.proxy_url.clone();
    let config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
    Ok((config, proxy_url))
}

/// As for client-go, a file may leave out the cluster, or the current context, and gets blank ones.
fn current_cluster(file: &mut Kubeconfig) -> Result<&mut kube::config::Cluster> {
    let current = file.current_context.get_or_insert_default();
    if current.is_empty() {
        file.contexts.push(NamedContext::default());
    }
    let context = (file.contexts.iter_mut())
        .find(|context| context.name == *current)
        .with_context(|| format!("it has no context {current:?}"))?;
    let name = &context.context.get_or_insert_default().cluster;
    let known = file.clusters.iter().position(|found| found.name == *name);
    let index = known.unwrap_or_else(|| {
        file.clusters.push(NamedCluster {
            name: name.clone(),
            ..NamedCluster::default()
        });
        file.clusters.len() - 1
    });
    Ok(file.clusters[index].cluster.get_or_insert_default())
}

/// The pod's credentials, if there are any, with a real address. The one in the pod's environment
/// is a ClusterIP, which nothing serves until this proxy runs.
fn service_account(server: &Uri) -> Config {
    let mut config = Config::new(server.clone());
    let (token, authority) = (
        format!("{SERVICE_ACCOUNT}/token"),
        format!("{SERVICE_ACCOUNT}/ca.crt"),
    );
    if server.scheme_str() == Some("https") && Path::new(&token).exists() {
        config.auth_info.token_file = Some(token);
        config.root_cert_file = Some(authority.into());
        // Without this, kube looks for the system's certificates, and the image has none.
        config.root_cert = Some(Vec::new());
    }
    config
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn master_stands_in_for_a_missing_server() {
        let context = "current-context: c\ncontexts: [{name: c, context: {cluster: k, user: u}}]\n\
                       users: [{name: u, user: {username: someone}}]\n";
        let with_cluster = |fields| format!("{context}clusters: [{{name: k, cluster: {fields}}}]");
        let master = Uri::from_static("https://127.0.0.1:6443");
        for (text, user) in [
            (
                with_cluster("{insecure-skip-tls-verify: true}"),
                Some("someone"),
            ),
            (with_cluster("{server: ''}"), Some("someone")),
            (context.into(), Some("someone")),
            ("kind: Config".into(), None),
        ] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &text).unwrap();
            let (config, _) = load(Some(file.path()), Some(&master)).await.unwrap();
            assert_eq!(config.cluster_url, master);
            assert_eq!(config.auth_info.username.as_deref(), user);
            assert_eq!(config.accept_invalid_certs, text.contains("insecure"));

            let error = load(Some(file.path()), None).await.err().unwrap();
            assert!(format!("{error:#}").ends_with("pass --master"), "{error:#}");
        }
    }
}
