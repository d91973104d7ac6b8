//! An OCI image archive of one layer. The same binary always gives the same bytes.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::archive::{EXECUTABLE, Files, READABLE, gzip, tar};
use crate::digest::sha256;
use crate::host;

/// Under `localhost`, so that a node without the image never pulls a stranger's.
pub const NAME: &str = concat!("localhost/ebpf-proxy:", env!("CARGO_PKG_VERSION"));

pub struct Image {
    pub name: &'static str,
    /// Its one program, and where the image keeps it.
    pub program: (PathBuf, &'static str),
    pub default_arguments: &'static [&'static str],
    /// Other files, each with its place in the image.
    pub files: Vec<(PathBuf, &'static str)>,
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
        }
    }
}

pub fn write(image: &Image, archive: &Path) -> Result<()> {
    let mut files = Files::new();
    let others = image.files.iter().map(|file| (file, READABLE));
    for ((source, place), mode) in others.chain([(&image.program, EXECUTABLE)]) {
        let contents =
            fs::read(source).with_context(|| format!("cannot read {}", source.display()))?;
        files.insert(place.into(), (mode, contents));
    }
    let layer = tar(&files)?;
    let config = config(image, &format!("sha256:{}", sha256(&layer)))?;

    let mut layout = Files::new();
    let layer = add_blob(&mut layout, "layer.v1.tar+gzip", gzip(&layer)?);
    let config = add_blob(&mut layout, "config.v1+json", config.to_string().into());
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type("manifest.v1+json"),
        "config": config,
        "layers": [layer],
    });
    let mut manifest = add_blob(&mut layout, "manifest.v1+json", manifest.to_string().into());
    manifest["annotations"] = json!({
        "io.containerd.image.name": image.name,
        "org.opencontainers.image.ref.name": image.name,
    });

    // Docker reads this one in place of the index.
    let docker_index = json!([{
        "RepoTags": [image.name],
        "Config": blob_path(&config),
        "Layers": [blob_path(&layer)],
    }]);
    for (name, document) in [
        (
            "index.json",
            json!({"schemaVersion": 2, "manifests": [manifest]}),
        ),
        ("manifest.json", docker_index),
        ("oci-layout", json!({"imageLayoutVersion": "1.0.0"})),
    ] {
        layout.insert(name.into(), (READABLE, document.to_string().into()));
    }
    fs::write(archive, tar(&layout)?).with_context(|| format!("cannot write {}", archive.display()))
}

fn config(image: &Image, diff_id: &str) -> Result<Value> {
    Ok(json!({
        "os": "linux",
        "architecture": host::go_architecture()?,
        "rootfs": {"type": "layers", "diff_ids": [diff_id]},
        "config": {
            "Entrypoint": [format!("/{}", image.program.1)],
            "Cmd": image.default_arguments,
            "Env": ["PATH=/usr/local/bin"],
        },
    }))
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

#[cfg(test)]
mod tests {
    use std::process::Command;

    use toolchain::process::capture;

    use super::*;
    use crate::digest::sha256_of_file;

    fn pack(dir: &Path, name: &str) -> Result<PathBuf> {
        let (binary, archive) = (dir.join("binary"), dir.join(name));
        fs::write(&binary, "#!/bin/sh\necho unpacked\n")?;
        let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
        write(&Image::of_agent(&binary, &workspace), &archive)?;
        Ok(archive)
    }

    fn read_json(file: &Path) -> Result<Value> {
        Ok(serde_json::from_slice(&fs::read(file)?)?)
    }

    #[test]
    fn the_index_leads_through_true_digests_to_the_entrypoint() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let dir = dir.path();
        let unpack =
            |file: &Path| capture(Command::new("tar").arg("xf").arg(file).current_dir(dir));
        let follow = |descriptor: &Value| {
            let blob = dir.join(blob_path(descriptor));
            assert_eq!(
                descriptor["digest"],
                format!("sha256:{}", sha256_of_file(&blob)?)
            );
            assert_eq!(descriptor["size"], blob.metadata()?.len());
            anyhow::Ok(blob)
        };

        unpack(&pack(dir, "image.tar")?)?;
        let manifest = read_json(&follow(
            &read_json(&dir.join("index.json"))?["manifests"][0],
        )?)?;
        let config = read_json(&follow(&manifest["config"])?)?;
        fs::copy(follow(&manifest["layers"][0])?, dir.join("layer.gz"))?;
        capture(Command::new("gunzip").arg(dir.join("layer.gz")))?;
        let diff_id = format!("sha256:{}", sha256_of_file(&dir.join("layer"))?);
        assert_eq!(config["rootfs"]["diff_ids"], json!([diff_id]));

        unpack(&dir.join("layer"))?;
        let entrypoint = config["config"]["Entrypoint"][0]
            .as_str()
            .context("no entrypoint")?;
        let output = capture(&mut Command::new(format!("{}{entrypoint}", dir.display())))?;
        assert_eq!(output, "unpacked\n");
        Ok(())
    }

    #[test]
    fn packing_twice_gives_the_same_bytes() -> Result<()> {
        let dir = tempfile::tempdir()?;
        let first = pack(dir.path(), "first.tar")?;
        // Archives keep times in whole seconds.
        std::thread::sleep(std::time::Duration::from_millis(1100));
        assert_eq!(
            sha256_of_file(&first)?,
            sha256_of_file(&pack(dir.path(), "second.tar")?)?
        );
        Ok(())
    }

    #[test]
    fn the_manifest_runs_this_image() {
        let manifest = include_str!("../../../deploy/ebpf-proxy.yaml");
        assert!(manifest.contains(&format!("image: \"{NAME}\"")));
    }
}
