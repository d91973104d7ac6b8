//! The Services that would be served otherwise than by kube-proxy, on any node.

use super::cluster::Cluster;
use super::finding::Finding;
use crate::cli::catalog;
use crate::config::Config;
use crate::datapath::writer::Forecast;
use crate::plan::Notice;

fn notices(
    cluster: &Cluster,
    remedy: fn(&Notice) -> Option<&'static str>,
) -> impl Iterator<Item = (String, &'static str)> {
    cluster.plans.iter().flat_map(move |(key, plan)| {
        let notices = plan.notices.iter();
        notices.filter_map(move |notice| Some((format!("{key}: {notice}"), remedy(notice)?)))
    })
}

fn address_remedy(notice: &Notice) -> Option<&'static str> {
    match notice {
        Notice::Invalid(_) => Some("correct the value that is not valid"),
        Notice::NotAllowed(_) => Some("add the externalIP to --external-ip-allowlist"),
        Notice::SpecialAddress(_) => Some("give the Service an ordinary address"),
        Notice::CapturesApiServer(_) => Some(
            "take the API server's address from the Service, or give the agent another with --master",
        ),
        Notice::UnknownScheduler { .. }
        | Notice::UnknownDatapath(_)
        | Notice::BadAnnotation(_)
        | Notice::NoSlowStart(_)
        | Notice::NoSplitTarget(_)
        | Notice::NoDirectReturn(_)
        | Notice::NoSplitPort { .. } => None,
    }
}

pub fn addresses(cluster: &Cluster) -> Finding {
    Finding::about(
        notices(cluster, address_remedy),
        "every externalIP and load balancer address is served",
        "these would be left out",
    )
}

pub fn annotations(cluster: &Cluster) -> Finding {
    let remedy = |notice: &Notice| {
        address_remedy(notice)
            .is_none()
            .then_some("correct or remove the annotation")
    };
    Finding::about(
        notices(cluster, remedy),
        "no ebpf-proxy/ annotation has a wrong value",
        "these would have no effect",
    )
}

pub fn labels(cluster: &Cluster) -> Finding {
    let labelled = (cluster.plans.iter().map(|(key, _)| key)).filter(|key| {
        (cluster.model.get(key)).is_some_and(|(service, _)| service.is_labelled_headless)
    });
    let remedy = "remove the label. To keep a Service from every node's proxy, label it service.kubernetes.io/service-proxy-name";
    Finding::about(
        labelled.map(|key| (key.to_string(), remedy)),
        "no Service with a ClusterIP is labelled as headless",
        "these would be served, though kube-proxy 1.34 ignores them for their label service.kubernetes.io/headless",
    )
}

pub fn conflicts(forecast: &Forecast) -> Finding {
    let items = forecast.conflicts.iter().map(|conflict| {
        let frontend = conflict.frontend;
        let text = format!(
            "{} loses {} {} to {}",
            conflict.loser,
            catalog::protocol_name(frontend.protocol),
            catalog::address((frontend.address, frontend.port)),
            conflict.winner
        );
        (text, "give each Service an address or port of its own")
    });
    Finding::about(
        items,
        "no two Services share an address and port",
        "only one Service can have an address and port, and kube-proxy may pick another",
    )
}

pub fn capacity(forecast: &Forecast, config: &Config) -> Finding {
    let (frontends, backends) = (forecast.frontends, forecast.backends);
    let tables = [
        ("--max-frontends", config.max_frontends, frontends),
        ("--max-backends", config.max_backends, backends),
    ];
    let items = tables.into_iter().filter_map(|(flag, limit, needed)| {
        let limit = limit.filter(|limit| (*limit as usize) < needed)?;
        Some((
            format!("{flag} is {limit}, and the Services need {needed}"),
            "raise the limit, or remove the flag so that the table grows",
        ))
    });
    Finding::about(
        items,
        &format!("frontends: {frontends}, backends: {backends}"),
        "some Services would not be served",
    )
}
