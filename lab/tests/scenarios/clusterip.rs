//! Who can reach a ClusterIP, and what the backend sees.

use anyhow::Result;
use lab::suite::Scenario;
use lab::{Cluster, scenario};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(conformance_basic_endpoints),
        scenario!(every_kind_of_client),
    ]
}

fn conformance_basic_endpoints(c: &Cluster) -> Result<()> {
    let client = c.node(0).pod("client")?;
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);

    let mut web = c.service("web", |s| s.backends([&a]))?;
    client.reaches(web.cluster_ip(80), [&a])?;
    web.change(|s| s.backends([&a, &b]))?;
    client.reaches(web.cluster_ip(80), [&a, &b])?;
    web.change(|s| s.backends([&b]))?;
    client.reaches(web.cluster_ip(80), [&b])?;
    web.change(|s| s.backends([]))?;
    client.is_refused(web.cluster_ip(80))
}

fn every_kind_of_client(c: &Cluster) -> Result<()> {
    let (a, b) = (c.node(0).backend("a")?, c.node(1).backend("b")?);
    let web = c.service("web", |s| s.backends([&a, &b]))?;
    let outsider = c.outsider("outsider")?;
    outsider.route(web.cluster_ips.both(), c.node(0))?;

    for client in [&c.node(0).unhooked_pod("sandbox")?, c.node(0), &outsider] {
        client.reaches(web.cluster_ip(80), [&a, &b])?;
    }
    Ok(())
}
