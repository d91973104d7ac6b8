//! Thousands of Services that get no traffic, and only fill the proxy's tables.

use std::net::Ipv4Addr;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::inspect::cpu_time;
use crate::{BACKEND_PORT, Cluster, ControlPlane, Endpoint, Family, Ips, Source, Spec};
use crate::{eventually, store, tcp};

const ENDPOINTS_EACH: u32 = 4;
/// The pod addresses of nodes that no lab cluster is large enough to have in use.
const FIRST_FAR_POD: Ipv4Addr = Ipv4Addr::new(10, 250, 0, 1);
const FAR_NODES: u32 = 500;
const SERVICES_PER_FILE: usize = 2000;
/// etcd's default limit.
const WRITES_PER_TRANSACTION: usize = 128;

impl Cluster {
    /// Adds `count` IPv4 Services, each with one port and four endpoints that nobody connects to.
    pub fn add_filler(&self, count: usize) -> Result<()> {
        self.add_in_bulk(&Vec::from_iter((0..count).map(|_| self.filler_service())))
    }

    /// Adds Services faster than the API server would, and for good.
    pub fn add_in_bulk(&self, specs: &[Spec]) -> Result<()> {
        match self.config().source {
            Source::Manifests => {
                (specs.chunks(SERVICES_PER_FILE)).try_for_each(|specs| self.write_manifest(specs))
            }
            Source::Kubernetes => self.write_to_etcd(specs),
        }
    }

    /// A ready endpoint on a node that doesn't exist. Each `number` has its own address.
    pub fn far_endpoint(&self, number: u32) -> Endpoint {
        let v4 = Ipv4Addr::from_bits(FIRST_FAR_POD.to_bits() + number);
        Endpoint {
            ips: Ips {
                v4,
                v6: v4.to_ipv6_mapped(),
            },
            node: Some(format!("far-{}", number % FAR_NODES)),
            pod: format!("far-workload-7d9f8b6c5d-{number:05x}"),
            ..Endpoint::at(self.fabric(), BACKEND_PORT)
        }
    }

    pub fn filler_service(&self) -> Spec {
        let mut spec = self.spec("filler");
        let first = (spec.cluster_ips.v4.to_bits() & 0xffff) * ENDPOINTS_EACH;
        spec.families(&[Family::V4])
            .ports([tcp(80)])
            .endpoints((first..first + ENDPOINTS_EACH).map(|number| self.far_endpoint(number)));
        spec
    }

    fn write_manifest(&self, specs: &[Spec]) -> Result<()> {
        let items: Vec<_> = specs.iter().flat_map(Spec::objects).collect();
        let list = json!({"apiVersion": "v1", "kind": "List", "items": items});
        let draft = self.scratch_dir()?.join("list");
        fs::write(&draft, list.to_string())?;
        let file = self.manifests()?.join(format!("{}.json", specs[0].name));
        Ok(fs::rename(draft, file)?)
    }

    /// Stores the objects where the API server would, which is many times faster than asking it
    /// to. It learns of them from its own watch on etcd, and serves them like any others.
    fn write_to_etcd(&self, specs: &[Spec]) -> Result<()> {
        let Some(last) = specs.last() else {
            return Ok(());
        };
        let api = self.control_plane()?;
        // These are much of a list's bytes, and alike for objects of one shape.
        let managed_fields = (last.objects().iter())
            .map(|object| managed_fields(api, object))
            .collect::<Result<Vec<_>>>()?;
        let etcd: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        self.fabric().enter(|| {
            // The allocations go first, or the API server would find Services without them.
            let allocations = specs
                .iter()
                .map(|spec| etcd_write("ipaddresses", spec, allocation(spec)));
            let objects = specs.iter().flat_map(|spec| {
                let folders = ["services/specs/default", "endpointslices/default"];
                let objects = spec.objects().into_iter().zip(&managed_fields);
                (folders.into_iter().zip(objects)).map(|(folder, (mut object, fields))| {
                    object["metadata"]["managedFields"] = fields.clone();
                    etcd_write(folder, spec, object)
                })
            });
            let mut pending = allocations.chain(objects).peekable();
            while pending.peek().is_some() {
                let writes: Vec<_> = pending.by_ref().take(WRITES_PER_TRANSACTION).collect();
                etcd.post("http://127.0.0.1:2379/v3/kv/txn")
                    .send(json!({"success": writes}).to_string())?
                    .body_mut()
                    .read_to_vec()?;
            }
            Ok(())
        })?;
        wait_until_cached(api, last)?;
        wait_until_idle(api)
    }
}

/// What the API server would add to `object`, were it asked to store it.
fn managed_fields(api: &ControlPlane, object: &Value) -> Result<Value> {
    let path = format!("{}?dryRun=All", store::collection(object)?);
    let (status, mut stored) = api.request("POST", &path, object)?;
    ensure!(status == 201, "{path} gave {status}: {stored}");
    Ok(stored["metadata"]["managedFields"].take())
}

/// The API server's record that a ClusterIP is taken.
fn allocation(spec: &Spec) -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "IPAddress",
        "metadata": {"name": spec.cluster_ips.v4, "labels": {
            "ipaddress.kubernetes.io/ip-family": "IPv4",
            "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
        }},
        "spec": {"parentRef": {
            "group": "", "resource": "services", "namespace": spec.namespace, "name": spec.name,
        }},
    })
}

fn etcd_write(folder: &str, spec: &Spec, mut object: Value) -> Value {
    let name = object["metadata"]["name"].as_str().unwrap_or_default();
    let key = format!("/registry/{folder}/{name}");
    let (kind, number) = (folder.len(), spec.cluster_ips.v4.to_bits());
    object["metadata"]["uid"] = format!("{number:08x}-0000-4000-8000-{kind:012x}").into();
    // An allocation that is a minute old and has no Service yet would be deleted as leaked.
    object["metadata"]["creationTimestamp"] = "2200-01-01T00:00:00Z".into();
    let [key, value] = [key, object.to_string()].map(|text| BASE64_STANDARD.encode(text));
    json!({"request_put": {"key": key, "value": value}})
}

/// The API server's own controllers go through the new objects, which would disturb a measurement.
fn wait_until_idle(api: &ControlPlane) -> Result<()> {
    const WINDOW: Duration = Duration::from_millis(500);
    let pid = api.api_server().as_ref().context("no API server")?.pid();
    eventually(|| {
        let before = cpu_time(pid)?;
        thread::sleep(WINDOW);
        ensure!(
            cpu_time(pid)? - before < WINDOW / 10,
            "the API server stays busy"
        );
        Ok(())
    })
}

fn wait_until_cached(api: &ControlPlane, last: &Spec) -> Result<()> {
    let collections = [
        "/api/v1/namespaces/default/services",
        "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices",
    ];
    for (collection, object) in collections.iter().zip(last.objects()) {
        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        eventually(|| {
            let cached = api.get(&format!("{collection}/{name}?resourceVersion=0"))?;
            ensure!(
                cached["kind"] == object["kind"],
                "the API server gave {cached}"
            );
            Ok(())
        })?;
    }
    Ok(())
}
