//! Services of one backend, written as the administrator.

use anyhow::{Result, ensure};
use lab::ControlPlane;
use serde_json::{Value, json};

pub const SERVICES: &str = "/api/v1/namespaces/default/services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";

pub fn write(api: &ControlPlane, method: &str, path: &str, body: Value) -> Result<()> {
    let (status, answer) = api.request(method, path, &body)?;
    ensure!(status < 300, "{method} {path}: {answer}");
    Ok(())
}

pub fn create(api: &ControlPlane, name: &str, backend: &str) -> Result<()> {
    write(
        api,
        "POST",
        SERVICES,
        json!({"metadata": {"name": name}, "spec": {"ports": [{"port": 80}]}}),
    )?;
    let slice = json!({
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": name}},
        "addressType": "IPv4",
        "ports": [{"port": 8080}],
        "endpoints": [{"addresses": [backend]}],
    });
    write(api, "POST", SLICES, slice)
}

pub fn move_to(api: &ControlPlane, name: &str, backend: &str) -> Result<()> {
    write(
        api,
        "PATCH",
        &format!("{SLICES}/{name}"),
        json!({"endpoints": [{"addresses": [backend]}]}),
    )
}
