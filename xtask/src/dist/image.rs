//! An OCI image archive, with one layer for each architecture. The same binaries always give
//! the same bytes.

use std::borrow::Borrow;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::arch::Arch;
use crate::archive::{EXECUTABLE, Files, READABLE, gzip, tar};
use crate::digest::sha256;

/// Under `localhost`, so that a node without the image never pulls a stranger's.
pub const NAME: &str = concat!("localhost/ebpf-proxy:", env!("CARGO_PKG_VERSION"));

pub struct Image {
    pub name: &'static str,
    /// Its one program, and where the image keeps it.
    pub program: (PathBuf, &'static str),
    pub default_arguments: &'static [&'static str],
    /// Other files, each with its place in the image.
    pub files: Vec<(PathBuf, &'static str)>,
    /// The same for programs and libraries that its program uses.
    pub helpers: Vec<(PathBuf, String)>,
}

impl Image {
    pub fn of_agent(binary: &Path, workspace: &Path) -> Self {
        Self {
            name: NAME,
            program: (binary.to_owned(), "usr/local/bin/ebpf-proxy"),
            default_arguments: &[],
            files: [
                ("deploy/image/nsswitch.conf", "etc/nsswitch.conf"),
                ("LICENSE-APACHE", "licenses/LICENSE-APACHE"),
                ("LICENSE-MIT", "licenses/LICENSE-MIT"),
            ]
            .map(|(source, place)| (workspace.join(source), place))
            .into(),
            helpers: Vec::new(),
        }
    }
}

/// Writes an image for this machine's architecture alone.
pub fn write(image: &Image, archive: &Path) -> Result<()> {
    write_variants(&[(Arch::native()?, image)], archive)
}

/// Writes one image, from which each node takes the variant for its architecture.
pub fn write_variants(variants: &[(Arch, impl Borrow<Image>)], archive: &Path) -> Result<()> {
    let (_, first) = variants.first().context("an image needs a variant")?;
    let name = first.borrow().name;
    let mut layout = Files::new();
    let (mut manifests, mut for_docker) = (Vec::new(), None);
    for (arch, image) in variants {
        let layer = layer(image.borrow())?;
        let config = config(image.borrow(), *arch, &layer);
        let layer = add_blob(&mut layout, "layer.v1.tar+gzip", gzip(&layer)?);
        let config = add_blob(&mut layout, "config.v1+json", config.to_string().into());
        // Docker's classic store reads this in place of the index, and holds one architecture.
        if arch.is_native() || for_docker.is_none() {
            for_docker = Some(json!({
                "RepoTags": [name],
                "Config": blob_path(&config),
                "Layers": [blob_path(&layer)],
            }));
        }
        let manifest = json!({"config": config, "layers": [layer]});
        let mut manifest = add_document(&mut layout, "manifest.v1+json", manifest);
        manifest["platform"] = json!({"os": "linux", "architecture": arch.name()});
        manifests.push(manifest);
    }

    let mut index = add_document(
        &mut layout,
        "index.v1+json",
        json!({"manifests": manifests}),
    );
    index["annotations"] = json!({
        "io.containerd.image.name": name,
        "org.opencontainers.image.ref.name": name,
    });
    for (name, document) in [
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [index]}),
        ),
        ("manifest.json", json!([for_docker])),
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
    ] {
        layout.insert(name.into(), (READABLE, document.to_string().into()));
    }
    fs::write(archive, tar(&layout)?).with_context(|| format!("cannot write {}", archive.display()))
}

fn layer(image: &Image) -> Result<Vec<u8>> {
    let mut files = Files::new();
    let others = (image.files.iter()).map(|(source, place)| (source, *place, READABLE));
    let helpers = (image.helpers.iter()).map(|(source, place)| (source, &**place, EXECUTABLE));
    let program = (&image.program.0, image.program.1, EXECUTABLE);
    for (source, place, mode) in others.chain(helpers).chain([program]) {
        let contents =
            fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
        files.insert(place.into(), (mode, contents));
    }
    tar(&files)
}

fn config(image: &Image, arch: Arch, layer: &[u8]) -> Value {
    json!({
        "os": "linux",
        "architecture": arch.name(),
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(layer))]},
        "config": {
            "Entrypoint": [format!("/{}", image.program.1)],
            "Cmd": image.default_arguments,
            "Env": ["PATH=/usr/local/bin"],
        },
    })
}

/// Adds a manifest or an index, and returns its descriptor.
fn add_document(layout: &mut Files, kind: &str, mut document: Value) -> Value {
    document["schemaVersion"] = 2.into();
    document["mediaType"] = media_type(kind).into();
    add_blob(layout, kind, document.to_string().into())
}

/// Returns the blob's descriptor.
fn add_blob(layout: &mut Files, kind: &str, blob: Vec<u8>) -> Value {
    let descriptor = json!({
        "mediaType": media_type(kind),
        "digest": format!("sha256:{}", sha256(&blob)),
        "size": blob.len(),
    });
    layout.insert(blob_path(&descriptor).into(), (READABLE, blob));
    descriptor
}

fn media_type(kind: &str) -> String {
    format!("application/vnd.oci.image.{kind}")
}

fn blob_path(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap_or_default();
    format!("blobs/{}", digest.replace(':', "/"))
}
