//! Reading a Service's series on the first node.

use std::time::Duration;

use anyhow::{Result, ensure};
use lab::{Cluster, Cni, Config, Source, Spec, within};

pub const RESULTS: [&str; 4] = ["ok", "refused", "timeout", "dropped"];
/// A client that has given up is noticed after 3.5 s.
pub const SETTLING: Duration = Duration::from_secs(30);

pub fn on_each_path(config: &Config) -> bool {
    config.source == Source::Manifests
}

pub fn on_one_path(config: &Config) -> bool {
    on_each_path(config) && config.cni == Cni::Routed
}

/// The sum of the Service's series `ebpf_proxy_service_NAME` that have `label`, if it has any.
pub fn sum(page: &str, name: &str, service: &Spec, label: &str) -> Option<f64> {
    let start = format!("ebpf_proxy_service_{name}{{namespace=\"default\",");
    let own = format!("service=\"{}\"", service.name);
    (page.lines())
        .filter(|line| line.starts_with(&start) && line.contains(&own) && line.contains(label))
        .filter_map(|line| line.rsplit(' ').next()?.parse().ok())
        .reduce(|sum: f64, value| sum + value)
}

/// How many of the Service's connections have ended in each of [`RESULTS`].
pub fn endings(page: &str, service: &Spec) -> [usize; 4] {
    RESULTS.map(|result| {
        let label = format!("result=\"{result}\"");
        sum(page, "connections_total", service, &label).unwrap_or(0.0) as usize
    })
}

/// Waits until each Service's connections have ended as expected, by [`RESULTS`].
pub fn await_endings(c: &Cluster, expected: &[(&Spec, [usize; 4])]) -> Result<()> {
    within(SETTLING, || {
        let page = c.node(0).metrics()?;
        for (service, expected) in expected {
            let found = endings(&page, service);
            let uncounted = page
                .lines()
                .filter(|line| line.starts_with("ebpf_proxy_service_uncounted"));
            let uncounted = Vec::from_iter(uncounted);
            ensure!(
                found == *expected,
                "{} has {found:?}, not {expected:?}; {uncounted:?}",
                service.name
            );
        }
        Ok(())
    })
}
