//! A CycloneDX bill of materials: what is linked into one binary. It holds no date, so the same
//! binary always gives the same bytes.

use anyhow::Result;
use serde_json::{Value, json};
use toolchain::{BPF_PACKAGE, BPF_TARGET};

use super::binary::{AGENT, Binary};
use super::crates::{Crate, Crates};
use crate::digest::sha256_of_file;
use crate::workspace::Workspace;

pub fn describe(workspace: &Workspace, binary: &Binary) -> Result<Value> {
    let (mut crates, program) = (Crates::default(), binary.program);
    let mut parts: Vec<Value> =
        vec![(crates.add(workspace, program.package, &binary.arch.rust_target())?).into()];
    if program == AGENT {
        parts.push(crates.add(workspace, BPF_PACKAGE, BPF_TARGET)?.into());
    }
    let mut components = Vec::from(runtime_libraries(binary)?);
    parts.extend(components.iter().map(|it| it["bom-ref"].clone()));

    let mut dependencies = vec![json!({"ref": program.name, "dependsOn": parts})];
    for (key, it) in &crates.0 {
        components.push(crate_component(it));
        dependencies.push(json!({"ref": key, "dependsOn": it.dependencies}));
    }

    let (version, licence) = (env!("CARGO_PKG_VERSION"), env!("CARGO_PKG_LICENSE"));
    let mut root = library(program.name, version, licence);
    root["type"] = "application".into();
    root["bom-ref"] = program.name.into();
    root["hashes"] = hashes(&sha256_of_file(&binary.path)?);
    root["properties"] = json!([
        {"name": "cdx:rustc:sbom:target:triple", "value": binary.arch.rust_target()},
    ]);
    Ok(json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": root},
        "components": components,
        "dependencies": dependencies,
    }))
}

/// What the compilers link in by themselves.
fn runtime_libraries(binary: &Binary) -> Result<[Value; 3]> {
    let Binary { arch, glibc, .. } = binary;
    let mut libc = library("glibc", &glibc.version, "LGPL-2.1-or-later");
    if glibc.is_debians {
        let version = escape(&glibc.version);
        libc["purl"] = format!("pkg:deb/debian/libc6@{version}?arch={arch}&upstream=glibc").into();
    }
    let gcc_licence = "GPL-3.0-or-later WITH GCC-exception-3.1";
    Ok([
        libc,
        library("libgcc", &binary.libgcc, gcc_licence),
        library("rust-std", &toolchain::rust_version()?, "MIT OR Apache-2.0"),
    ])
}

fn crate_component(it: &Crate) -> Value {
    let mut component = library(&it.name, &it.version, &it.licence);
    // A package URL for one of ours would name a stranger's crate on crates.io.
    if let Some(checksum) = &it.checksum {
        component["purl"] = format!("pkg:cargo/{}@{}", it.name, escape(&it.version)).into();
        component["hashes"] = hashes(checksum);
    }
    if !it.repository.is_empty() {
        component["externalReferences"] = json!([{"type": "vcs", "url": it.repository}]);
    }
    component
}

fn library(name: &str, version: &str, licence: &str) -> Value {
    let mut component = json!({
        "type": "library",
        "bom-ref": format!("{name}@{version}"),
        "name": name,
        "version": version,
    });
    if !licence.is_empty() {
        component["licenses"] = json!([{"expression": licence}]);
    }
    component
}

fn hashes(sha256: &str) -> Value {
    json!([{"alg": "SHA-256", "content": sha256}])
}

/// A version, as part of a package URL.
fn escape(version: &str) -> String {
    version.replace('+', "%2B")
}
