//! The API source against a real kube-apiserver and etcd, with kube-proxy's rights: older servers,
//! proxies on the way, and each fault of the control plane.

mod faults;
mod follower;
mod objects;
mod proxies;
mod versions;

use anyhow::Result;
use lab::faults::is_full_run;
use lab::{Cluster, Cni, Config, ControlPlane, Proxy};
use libtest_mimic::{Arguments, Completion, Trial};

type Scenario = fn(&Cluster, &ControlPlane) -> Result<()>;

const USUAL: &[(&str, Scenario)] = &[
    ("objects_are_followed", versions::the_current_server),
    ("kubernetes_1_29", versions::kubernetes_1_29),
    (
        "the_route_is_that_of_client_go",
        proxies::the_route_is_that_of_client_go,
    ),
    (
        "a_restored_etcd_and_a_rotated_token",
        faults::a_restored_etcd_and_a_rotated_token,
    ),
    (
        "waiting::a_hung_server_is_noticed_within_a_minute",
        faults::a_hung_server_is_noticed_within_a_minute,
    ),
    (
        "waiting::an_outage_needs_no_list_unless_it_hides_a_restore",
        faults::an_outage_needs_no_list_unless_it_hides_a_restore,
    ),
];

const FULL: &[(&str, Scenario)] = &[
    ("kubernetes_1_21", versions::kubernetes_1_21),
    (
        "kubernetes_1_32_with_beta_service_cidrs",
        versions::kubernetes_1_32_with_beta_service_cidrs,
    ),
];

fn main() {
    lab::seal();
    let trials = (USUAL.iter().map(|scenario| trial(*scenario, true)))
        .chain(FULL.iter().map(|scenario| trial(*scenario, is_full_run())));
    libtest_mimic::run(&Arguments::from_args(), trials.collect()).exit();
}

fn trial((name, scenario): (&str, Scenario), is_wanted: bool) -> Trial {
    Trial::ignorable_test(name, move || {
        if !is_wanted {
            return Ok(Completion::ignored_with("it needs --full"));
        }
        let cluster = Cluster::start(Config::new(Cni::Routed, Proxy::None));
        let outcome = cluster.and_then(|cluster| scenario(&cluster, cluster.control_plane()?));
        outcome.map_err(|error| format!("{error:#}"))?;
        Ok(Completion::Completed)
    })
}
