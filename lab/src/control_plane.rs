//! A real etcd and kube-apiserver, and an administrator's client for them.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use ureq::tls::TlsConfig;

use crate::addresses::{GATEWAY, SERVICE_CIDRS};
use crate::{Host, Process, lock, program, within};

const ADMIN_TOKEN: &str = "lab-admin";
const PROXY_TOKEN: &str = "lab-proxy";

/// Both servers run on [`Cluster::fabric`](crate::Cluster::fabric). RBAC is on, and the proxies
/// have only the rights that Kubernetes gives kube-proxy.
pub struct ControlPlane {
    host: Host,
    dir: PathBuf,
    logs: PathBuf,
    client: ureq::Agent,
    api_server: Mutex<Option<Process>>,
    etcd: Mutex<Option<Process>>,
}

impl ControlPlane {
    /// The API server's port, on the fabric's addresses.
    pub const PORT: u16 = 6443;

    pub(crate) fn start(host: &Host, dir: &Path, logs: &Path) -> Result<Self> {
        #[allow(
            deprecated,
            reason = "the agent uses ring, and the other provider is minutes of C to build"
        )]
        let ring = rustls::crypto::ring::default_provider();
        // The server makes its own certificate, and nothing else can answer in a sealed lab.
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(ring.into())
            .disable_verification(true)
            .build();
        let client = ureq::Agent::config_builder()
            .tls_config(tls)
            .proxy(None)
            .http_status_as_error(false)
            .max_idle_connections(32)
            .max_idle_connections_per_host(32)
            .timeout_recv_response(Some(Duration::from_secs(30)))
            .build();
        let this = Self {
            host: host.clone(),
            dir: dir.into(),
            logs: logs.into(),
            client: client.into(),
            api_server: Mutex::default(),
            etcd: Mutex::default(),
        };
        fs::write(
            dir.join("tokens.csv"),
            format!("{ADMIN_TOKEN},admin,1,system:masters\n{PROXY_TOKEN},system:kube-proxy,2\n"),
        )?;
        for (user, token) in [("admin", ADMIN_TOKEN), ("proxy", PROXY_TOKEN)] {
            fs::write(dir.join(format!("{user}.token")), token)?;
            this.write_kubeconfig(user)?;
        }
        this.start_etcd()?;
        this.start_api_server(&[])?;
        Ok(this)
    }

    pub fn url(&self) -> String {
        format!("https://{}:{}", GATEWAY.v4, Self::PORT)
    }

    /// The proxies' kubeconfig. It is JSON, and reads its token from a file as kubeadm's does.
    pub fn proxy_kubeconfig(&self) -> PathBuf {
        self.dir.join("proxy.kubeconfig")
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.dir.join("admin.kubeconfig")
    }

    /// etcd's data directory.
    pub fn etcd_dir(&self) -> PathBuf {
        self.dir.join("etcd")
    }

    /// The running API server. Take it out to stop or kill it.
    pub fn api_server(&self) -> MutexGuard<'_, Option<Process>> {
        lock(&self.api_server)
    }

    /// The running etcd. Take it out to stop or kill it.
    pub fn etcd(&self) -> MutexGuard<'_, Option<Process>> {
        lock(&self.etcd)
    }

    /// Starts etcd on the data that it had, after killing one that still runs.
    pub fn start_etcd(&self) -> Result<()> {
        let mut etcd = self.etcd();
        *etcd = None;
        let mut command = program("etcd")?;
        command
            .arg("--data-dir")
            .arg(self.etcd_dir())
            .arg("--listen-client-urls=http://127.0.0.1:2379")
            .arg("--advertise-client-urls=http://127.0.0.1:2379")
            .arg("--listen-peer-urls=http://127.0.0.1:2380")
            // A lone member still waits out an election before it serves.
            .args(["--heartbeat-interval=20", "--election-timeout=200"]);
        *etcd = Some(self.host.spawn(&mut command, &self.logs.join("etcd.log"))?);
        Ok(())
    }

    /// Starts the API server with extra `flags`, after killing one that still runs, and waits
    /// until it is ready.
    pub fn start_api_server(&self, flags: &[&str]) -> Result<()> {
        self.start_api_server_from("kube-apiserver", flags)
    }

    /// The same with another program, such as an older version.
    pub fn start_api_server_from(&self, name: &str, flags: &[&str]) -> Result<()> {
        let mut slot = self.api_server();
        *slot = None;
        let dir = self.dir.display();
        let mut command = program(name)?;
        command
            .env("GOGC", "400")
            .arg("--etcd-servers=http://127.0.0.1:2379")
            .arg(format!("--advertise-address={}", GATEWAY.v4))
            .arg(format!("--secure-port={}", Self::PORT))
            .arg(format!("--cert-dir={dir}"))
            .arg(format!("--token-auth-file={dir}/tokens.csv"))
            // It writes its serving key before it reads these, which saves making another.
            .arg(format!("--service-account-key-file={dir}/apiserver.key"))
            .arg(format!(
                "--service-account-signing-key-file={dir}/apiserver.key"
            ))
            .arg("--service-account-issuer=https://kubernetes.default.svc")
            .arg(format!(
                "--service-cluster-ip-range={}",
                SERVICE_CIDRS.join(",")
            ))
            .args(["--authorization-mode=RBAC", "--allow-privileged"])
            .arg("--enable-priority-and-fairness=false")
            .args(flags);
        let log = self.logs.join("kube-apiserver.log");
        let server = slot.insert(self.host.spawn(&mut command, &log)?);
        within(Duration::from_secs(180), || match server.check_running() {
            Ok(()) => self
                .get("/readyz")
                .and(self.get("/api/v1/namespaces/default"))
                .map(Ok),
            exited => Ok(exited.map(|()| Value::Null)),
        })?
        .map(drop)
    }

    fn write_kubeconfig(&self, user: &str) -> Result<()> {
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": user}}],
            "users": [{"name": user, "user": {"tokenFile": self.dir.join(format!("{user}.token"))}}],
            "clusters": [{"name": "lab", "cluster": {
                "server": self.url(),
                "certificate-authority": self.dir.join("apiserver.crt"),
            }}],
        });
        let path = self.dir.join(format!("{user}.kubeconfig"));
        Ok(fs::write(path, config.to_string())?)
    }

    /// Reads a path such as `/api/v1/nodes`, and fails unless the server answers 200.
    pub fn get(&self, path: &str) -> Result<Value> {
        let (status, body) = self.request("GET", path, &Value::Null)?;
        ensure!(status == 200, "GET {path} gave {status}: {body}");
        Ok(body)
    }

    /// Starts to read a list or a watch as the administrator, and returns the status and the body.
    pub fn stream(&self, path: &str) -> Result<(u16, impl std::io::Read + Send + use<>)> {
        let request = (self.client.get(format!("{}{path}", self.url())))
            .header("Authorization", format!("Bearer {ADMIN_TOKEN}"));
        let response = self.host.enter(|| Ok(request.call()?))?;
        let status = response.status().as_u16();
        Ok((status, response.into_body().into_reader()))
    }

    /// Sends any request as the administrator, and returns the status and the body. A `PATCH` is a
    /// JSON merge patch, and a body that isn't JSON comes back as a string.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<(u16, Value)> {
        let content_type = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let request = ureq::http::Request::builder()
            .method(method)
            .uri(format!("{}{path}", self.url()))
            .header("Authorization", format!("Bearer {ADMIN_TOKEN}"))
            .header("Content-Type", content_type)
            .body(if body.is_null() {
                String::new()
            } else {
                body.to_string()
            })?;
        self.host
            .enter(|| {
                let mut response = self.client.run(request)?;
                let text = response
                    .body_mut()
                    .with_config()
                    .limit(1 << 30)
                    .read_to_string()?;
                let body = serde_json::from_str(&text).unwrap_or(Value::String(text));
                Ok((response.status().as_u16(), body))
            })
            .with_context(|| format!("{method} {path}"))
    }
}
