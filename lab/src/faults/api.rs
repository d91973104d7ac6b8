//! The control plane fails. Clients must not notice, and the proxy must catch up unaided.

use std::cell::Cell;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result};
use serde_json::Value;

use super::relay::Relay;
use super::testbed::{RECOVERY, Testbed, Times, check_sides};
use super::{Finding, Setup};
use crate::{Backend, Process, Spec, program};

const OUTAGE: Duration = Duration::from_secs(4);
const HALF_LIST: Duration = Duration::from_secs(30);
/// An address on the nodes' network that no machine has.
const DEAD_SERVER: &str = "https://192.168.0.9:6443";

/// A loaded Service that never changes, and another that shows whether a proxy is up to date.
struct Stage<'a> {
    testbed: &'a Testbed,
    web: Spec,
    canary: Spec,
    moves: Cell<usize>,
}

impl<'a> Stage<'a> {
    fn new(testbed: &'a Testbed) -> Result<Self> {
        let endpoints =
            (testbed.backends.iter()).map(|backend| backend.endpoint().in_slice(backend.name()));
        let canary = testbed
            .cluster
            .service_nowait("canary", |s| s.backends([&testbed.backends[0]]))?;
        let web = testbed.cluster.service("web", |s| s.endpoints(endpoints))?;
        Ok(Self {
            testbed,
            web: web.keep(),
            canary: canary.keep(),
            moves: Cell::new(0),
        })
    }

    fn move_canary(&self) -> Result<&'a Backend> {
        self.moves.set(self.moves.get() + 1);
        let backend = &self.testbed.backends[self.moves.get() % self.testbed.backends.len()];
        self.testbed.point(&self.canary, backend)?;
        Ok(backend)
    }

    /// Until the canary leads to `backend`, and `deleted` leads nowhere.
    fn time_to_follow(
        &self,
        limit: Duration,
        backend: &Backend,
        deleted: Option<&Spec>,
    ) -> Result<Times> {
        let canary = &self.canary;
        self.testbed.time(limit, |side, _| {
            side.gets_answers(canary, Some(backend))?;
            deleted.map_or(Ok(()), |deleted| side.has_lost(deleted))
        })
    }

    fn time_a_change(&self) -> Result<Times> {
        self.time_to_follow(RECOVERY, self.move_canary()?, None)
    }

    fn case(
        &self,
        name: &str,
        seconds: u64,
        story: impl FnOnce() -> Result<Times>,
    ) -> Result<Vec<Finding>> {
        let results = self
            .testbed
            .under_load(name, &self.web.cluster_ip(80), story)?;
        Ok(check_sides(results, |finding, took| {
            finding.require_no_failure();
            finding.deadline("up to date", took, seconds);
        }))
    }

    fn doomed(&self) -> Result<Spec> {
        Ok(self.testbed.web()?.keep())
    }

    fn delete(&self, spec: &Spec) -> Result<()> {
        // The API server deletes nothing along with a Service.
        spec.objects()
            .iter()
            .rev()
            .try_for_each(|object| self.testbed.cluster.delete(object))
    }

    /// The watches miss a deletion and a change, and can't be resumed from where they were.
    fn miss_changes(&self, relay: &Relay, doomed: &Spec) -> Result<&'a Backend> {
        relay.mute_watches();
        self.delete(doomed)?;
        self.testbed.cluster.service_nowait("newest", |s| s)?.keep();
        let backend = self.move_canary()?;
        relay.compact()?;
        Ok(backend)
    }
}

pub fn server_faults(setup: &Setup) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_api_server(setup)?;
    let api = testbed.cluster.control_plane()?;
    testbed.launch(&[&format!("--master={DEAD_SERVER},{}", api.url())], &[])?;
    let stage = Stage::new(&testbed)?;
    let with_etcd =
        |act: fn(&mut Process) -> Result<()>| act(api.etcd().as_mut().context("no etcd")?);

    let mut findings = stage.case("the API server is down", 5, || {
        // A proxy that reached the server through its Service would now have no way back.
        let slice = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices/kubernetes";
        api.request("DELETE", slice, &Value::Null)?;
        *api.api_server() = None;
        thread::sleep(OUTAGE);
        api.start_api_server(&[])?;
        stage.time_a_change()
    })?;
    findings.extend(stage.case("etcd stops answering", 5, || {
        with_etcd(Process::pause)?;
        thread::sleep(OUTAGE);
        with_etcd(Process::resume)?;
        stage.time_a_change()
    })?);
    findings.extend(stage.case("the token is rotated", 5, || {
        let [tokens, token] =
            ["tokens.csv", "proxy.token"].map(|name| api.proxy_kubeconfig().with_file_name(name));
        let old = fs::read_to_string(&token)?;
        fs::write(
            &tokens,
            fs::read_to_string(&tokens)?.replace(&old, "rotated"),
        )?;
        api.start_api_server(&[])?;
        fs::write(token, "rotated")?;
        stage.time_a_change()
    })?);
    // Last, because kube-proxy may never get over it.
    findings.extend(stage.case("etcd is restored to an older state", 5, || {
        let snapshot = testbed.cluster.scratch_dir()?.join("etcd");
        with_etcd(Process::pause)?;
        testbed.cluster.fabric().run(
            program("cp")?
                .arg("-a")
                .args([api.etcd_dir(), snapshot.clone()]),
        )?;
        with_etcd(Process::resume)?;
        // The proxies get far ahead of any version that the restored server will soon reach.
        let forgotten = stage.doomed()?;
        (0..40).try_for_each(|_| stage.move_canary().map(drop))?;
        testbed.cluster.settle()?;
        (*api.api_server(), *api.etcd()) = (None, None);
        fs::remove_dir_all(api.etcd_dir())?;
        fs::rename(snapshot, api.etcd_dir())?;
        api.start_etcd()?;
        api.start_api_server(&[])?;
        stage.time_to_follow(RECOVERY, stage.move_canary()?, Some(&forgotten))
    })?);
    Ok(findings)
}

fn behind_relay(
    setup: &Setup,
    story: impl FnOnce(&Stage, &Relay) -> Result<Vec<Finding>>,
) -> Result<Vec<Finding>> {
    let testbed = Testbed::with_api_server(setup)?;
    let (relay, master) = (Relay::new(&testbed.cluster)?, Relay::flag());
    relay.serve(|| {
        testbed.launch(
            &[&master],
            &[&master, "--kube-api-content-type=application/json"],
        )?;
        story(&Stage::new(&testbed)?, &relay)
    })
}

pub fn hung_watch(setup: &Setup) -> Result<Vec<Finding>> {
    behind_relay(setup, |stage, relay| {
        let doomed = stage.doomed()?;
        stage.case("the watches hang", 60, || {
            let backend = stage.miss_changes(relay, &doomed)?;
            stage.time_to_follow(Duration::from_secs(75), backend, Some(&doomed))
        })
    })
}

pub fn bad_answers(setup: &Setup) -> Result<Vec<Finding>> {
    behind_relay(setup, |stage, relay| {
        let mut findings = stage.case("429 Too Many Requests", 5, || {
            relay.throttle(true);
            relay.cut_watches();
            thread::sleep(OUTAGE);
            relay.throttle(false);
            relay.check_misbehaved()?;
            stage.time_a_change()
        })?;
        let doomed = stage.doomed()?;
        findings.extend(stage.case("410 Gone", 5, || {
            let backend = stage.miss_changes(relay, &doomed)?;
            relay.cut_watches();
            let times = stage.time_to_follow(RECOVERY, backend, Some(&doomed))?;
            relay.check_misbehaved().map(|()| times)
        })?);
        findings.extend(restart_on_half_a_list(stage, relay)?);
        Ok(findings)
    })
}

fn restart_on_half_a_list(stage: &Stage, relay: &Relay) -> Result<Vec<Finding>> {
    let (testbed, doomed) = (stage.testbed, stage.doomed()?);
    let results = testbed.under_load(
        "a restart, and half a list for 30 s",
        &stage.web.cluster_ip(80),
        || {
            testbed
                .cluster
                .nodes()
                .iter()
                .for_each(|node| node.kill_proxy());
            stage.delete(&doomed)?;
            relay.hold_slices(true);
            testbed.each(|_, node| node.restart_proxy())?;
            thread::sleep(HALF_LIST);
            relay.check_misbehaved()?;
            let kept = testbed.each(|side, _| {
                Ok(side
                    .client
                    .reaches(doomed.cluster_ip(80), &testbed.backends))
            })?;
            relay.hold_slices(false);
            let times = stage.time_to_follow(RECOVERY, stage.move_canary()?, Some(&doomed))?;
            Ok(kept.into_iter().zip(times).collect())
        },
    )?;
    Ok(check_sides(results, |finding, (kept, took)| {
        finding.require_no_failure();
        finding.require(
            kept.map(drop)
                .context("a Service was pruned from a partial view"),
        );
        finding.deadline("up to date", took, 5);
    }))
}
