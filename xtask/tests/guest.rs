//! What takes a whole machine: its root cgroup and the usual pin folder.
//!
//! So only `cargo xtask vm` and `cargo xtask test --full` run these, in a guest.

use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::{Child, Command};
use std::time::Duration;
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use lab::{program, within};
use tempfile::TempDir;

/// An emulated processor verifies the programs.
const PATIENCE: Duration = Duration::from_secs(240);
const CONTAINER: &str = "/sys/fs/cgroup/container";
const MANIFEST: &str = "
apiVersion: v1
kind: Service
metadata: {name: web}
spec: {clusterIP: 10.96.0.10, ports: [{port: 80}]}
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: web, labels: {kubernetes.io/service-name: web}}
addressType: IPv4
ports: [{port: 8080}]
endpoints: [{addresses: [127.0.0.2]}]
";

#[test]
#[ignore = "needs a guest"]
fn in_guest_a_container_that_sees_only_its_own_cgroup_is_never_ready() -> Result<()> {
    let agent = Contained::start("umount /sys/fs/cgroup; mount -t cgroup2 none /sys/fs/cgroup")?;
    agent.await_log("serving")?;
    agent.await_log("only this container's own cgroup is mounted")?;
    for _ in 0..8 {
        ensure!(readiness()? == "503");
        thread::sleep(Duration::from_millis(250));
    }
    Ok(())
}

#[test]
#[ignore = "needs a guest"]
fn in_guest_hooks_from_a_private_cgroup_namespace_outlive_its_cgroup() -> Result<()> {
    let mut agent = Contained::start("true")?;
    within(PATIENCE, || {
        ensure!(readiness()? == "200", "{}", agent.log());
        Ok(())
    })?;
    agent.stop()?;

    // The guest has no route, so only the socket hook can take this anywhere.
    let backend = TcpListener::bind("127.0.0.2:8080")?;
    let client = TcpStream::connect("10.96.0.10:80")?;
    ensure!(backend.accept()?.1 == client.local_addr()?);
    Ok(())
}

fn require_guest() -> Result<()> {
    ensure!(
        Path::new("/run/guest/job").exists(),
        "this test changes the whole machine: run it with `cargo xtask vm`"
    );
    Ok(())
}

fn agent_binary() -> Result<String> {
    env::var("EBPF_PROXY_BIN").context("EBPF_PROXY_BIN")
}

fn readiness() -> Result<String> {
    let output = program("curl")?
        .args([
            "--silent",
            "--output",
            "/dev/null",
            "--write-out",
            "%{http_code}",
        ])
        .arg("http://127.0.0.1:10256/readyz")
        .output()?;
    Ok(String::from_utf8(output.stdout)?)
}

/// An agent with a cgroup, a cgroup namespace and mounts of its own.
struct Contained {
    process: Child,
    folder: TempDir,
}

impl Contained {
    /// `mounts` runs in the container, before the agent.
    fn start(mounts: &str) -> Result<Self> {
        require_guest()?;
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("web.yaml"), MANIFEST)?;
        fs::create_dir(CONTAINER)?;
        let contained =
            format!("{mounts}; exec $EBPF_PROXY_BIN --manifests . --hostname-override guest");
        let outside = format!(
            "echo $$ >{CONTAINER}/cgroup.procs; exec unshare --cgroup --mount sh -ec '{contained}'"
        );
        let process = Command::new("sh")
            .args(["-ec", &outside])
            .current_dir(&folder)
            .stderr(fs::File::create(folder.path().join("log"))?)
            .spawn()?;
        Ok(Self { process, folder })
    }

    fn log(&self) -> String {
        fs::read_to_string(self.folder.path().join("log")).unwrap_or_default()
    }

    fn await_log(&self, text: &str) -> Result<()> {
        within(PATIENCE, || {
            ensure!(self.log().contains(text), "no {text:?} in:\n{}", self.log());
            Ok(())
        })
    }

    /// Ends it and deletes its cgroup, as a container runtime would.
    fn stop(&mut self) -> Result<()> {
        self.process.kill()?;
        self.process.wait()?;
        Ok(fs::remove_dir(CONTAINER)?)
    }
}

impl Drop for Contained {
    fn drop(&mut self) {
        let _ = self.stop();
        let _ = agent_binary().map(|binary| Command::new(binary).arg("cleanup").output());
    }
}
