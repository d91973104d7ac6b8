//! Steady traffic, from outside the node and from pods on it. One failure fails the test.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use lab::{BACKEND_PORT, Backend, Connection, Host, Targets, meanwhile, program, within};
use serde_json::json;

use crate::rig::{NODE_IP, PATIENCE, POD_CIDR, Rig};

/// An emulated node may stall, and TCP may have to send again.
const ANSWER_PATIENCE: Duration = Duration::from_secs(20);
const ECHO_NODE_PORT: u16 = 30081;

pub struct Load<'a> {
    rig: &'a Rig,
    outsider: Host,
    /// Serves the connections that stay open.
    echo: Backend,
    open: Mutex<Vec<Connection>>,
    pods: Mutex<Vec<&'static str>>,
}

impl<'a> Load<'a> {
    /// Returns once some proxy serves the NodePorts.
    pub fn prepare(rig: &'a Rig) -> Result<Self> {
        let echo = rig.cluster.outsider("echo")?.serve("echo", BACKEND_PORT)?;
        echo.ip(&format!("route add {POD_CIDR} via {NODE_IP}"))?;
        let ports = ["TCP", "UDP"].map(|protocol| {
            let name = protocol.to_lowercase();
            (
                json!({"name": name, "protocol": protocol, "port": 80, "nodePort": ECHO_NODE_PORT}),
                json!({"name": name, "protocol": protocol, "port": BACKEND_PORT}),
            )
        });
        rig.cluster.apply(&json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"namespace": "default", "name": "echo"},
            "spec": {"type": "NodePort", "clusterIP": "10.96.0.81", "ports": [ports[0].0, ports[1].0]},
        }))?;
        rig.cluster.apply(&json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {"namespace": "default", "name": "echo", "labels": {"kubernetes.io/service-name": "echo"}},
            "addressType": "IPv4",
            "ports": [ports[0].1, ports[1].1],
            "endpoints": [{"addresses": [echo.ips().v4]}],
        }))?;
        rig.shell("kubectl apply -f $TESTS/workloads.yaml; kubectl rollout status --timeout=300s deployment/web")?;
        let load = Self {
            rig,
            outsider: rig.cluster.outsider("outsider")?,
            echo,
            open: Mutex::default(),
            pods: Mutex::default(),
        };
        within(PATIENCE, || load.ask_web())?;
        Ok(load)
    }

    /// Adds a client pod, and connections from it and from outside that stay open to the end.
    pub fn add_clients(&self, pod: &'static str) -> Result<()> {
        for target in Targets::new([NODE_IP.into()], ECHO_NODE_PORT) {
            let socket = self.outsider.socket(target)?;
            let connection = Connection::open(socket, target, ANSWER_PATIENCE)?;
            locked(&self.open)?.push(connection);
        }
        let create = format!("sed s/NAME/{pod}/ $TESTS/client.yaml | kubectl apply -f -");
        self.rig.shell(&create)?;
        locked(&self.pods)?.push(pod);
        self.await_web_pods(pod, 1)
    }

    /// Keeps asking from outside until `work` is done. Returns how many rounds that was.
    pub fn during(&self, work: impl FnOnce() -> Result<()>) -> Result<usize> {
        let round = || {
            for connection in locked(&self.open)?.iter_mut() {
                connection.ask(ANSWER_PATIENCE).answer()?;
            }
            self.ask_web()
        };
        let rounds = meanwhile(Duration::from_millis(200), round, work)?;
        Ok(rounds.into_iter().collect::<Result<Vec<()>>>()?.len())
    }

    /// Checks that the pods' clients are still at work and have never failed, and counts their requests.
    pub fn count_from_pods(&self) -> Result<usize> {
        let pods = locked(&self.pods)?.clone();
        let counts = pods.into_iter().map(|pod| {
            let counts = || {
                let log = self.rig.shell(&format!("kubectl logs {pod}"))?;
                let count = |start| log.lines().filter(|line| line.starts_with(start)).count();
                anyhow::Ok([count("web-"), count(self.echo.name()), count("FAILED")])
            };
            // A request that hangs is logged only when it gives up.
            let before = counts()?;
            let [new, on_open, failed] = within(PATIENCE, || {
                let now = counts()?;
                ensure!(
                    now[2] > 0 || (now[0] > before[0] && now[1] > before[1]),
                    "{pod} has stopped"
                );
                Ok(now)
            })?;
            ensure!(failed == 0, "{failed} requests failed in the pod {pod}");
            Ok(new + on_open)
        });
        counts.sum()
    }

    pub fn await_web_pods(&self, client: &str, count: usize) -> Result<()> {
        within(PATIENCE, || {
            thread::sleep(Duration::from_secs(2));
            let log = self.rig.shell(&format!("kubectl logs {client}"))?;
            let pods = BTreeSet::from_iter(log.lines().filter(|line| line.starts_with("web-")));
            ensure!(pods.len() >= count, "{client} reached only {pods:?}");
            Ok(())
        })
    }

    fn ask_web(&self) -> Result<()> {
        let answer = self.outsider.run(
            program("curl")?
                .args(["--silent", "--show-error", "--noproxy", "*", "--max-time"])
                .arg(ANSWER_PATIENCE.as_secs().to_string())
                .arg(format!("http://{NODE_IP}:30080/hostname")),
        )?;
        ensure!(
            answer.starts_with("web-"),
            "the NodePort answered {answer:?}"
        );
        Ok(())
    }
}

fn locked<T>(mutex: &Mutex<T>) -> Result<std::sync::MutexGuard<'_, T>> {
    mutex.lock().map_err(|_| anyhow!("a client panicked"))
}
