//! An OCI image archive of one layer. The same binary always gives the same bytes.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use toolchain::process::capture;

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
    let scratch = tempfile::tempdir()?;
    let (files, layout) = (scratch.path().join("files"), scratch.path().join("layout"));
    fs::create_dir_all(layout.join("blobs/sha256"))?;

    place(&image.program.0, &files.join(image.program.1), 0o755)?;
    for (source, path) in &image.files {
        place(source, &files.join(path), 0o644)?;
    }
    let layer_tar = scratch.path().join("layer.tar");
    tar(&files, &layer_tar)?;
    let diff_id = format!("sha256:{}", sha256(&layer_tar)?);
    capture(
        Command::new("gzip")
            .args(["--best", "--no-name"])
            .arg(&layer_tar),
    )?;
    let layer = add_blob(
        &layout,
        "layer.v1.tar+gzip",
        &layer_tar.with_extension("tar.gz"),
    )?;

    let config = add_json(&layout, "config.v1+json", &config(image, &diff_id)?)?;
    let manifest = json!({
        "schemaVersion": 2,
        "mediaType": media_type("manifest.v1+json"),
        "config": config,
        "layers": [layer],
    });
    let mut manifest = add_json(&layout, "manifest.v1+json", &manifest)?;
    manifest["annotations"] = json!({
        "io.containerd.image.name": image.name,
        "org.opencontainers.image.ref.name": image.name,
    });

    let index = json!({"schemaVersion": 2, "manifests": [manifest]});
    // Docker reads this one in place of the index.
    let docker_index = json!([{
        "RepoTags": [image.name],
        "Config": blob_path(&config),
        "Layers": [blob_path(&layer)],
    }]);
    fs::write(layout.join("index.json"), index.to_string())?;
    fs::write(layout.join("manifest.json"), docker_index.to_string())?;
    fs::write(
        layout.join("oci-layout"),
        r#"{"imageLayoutVersion":"1.0.0"}"#,
    )?;
    tar(&layout, archive)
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

fn place(source: &Path, destination: &Path, mode: u32) -> Result<()> {
    fs::create_dir_all(destination.parent().context("no folder to put it in")?)?;
    fs::copy(source, destination).with_context(|| format!("cannot copy {}", source.display()))?;
    Ok(fs::set_permissions(
        destination,
        fs::Permissions::from_mode(mode),
    )?)
}

/// Leaves out everything that depends on who ran it, and when.
fn tar(dir: &Path, archive: &Path) -> Result<()> {
    let mut entries = fs::read_dir(dir)?
        .map(|entry| Ok(entry?.file_name()))
        .collect::<Result<Vec<_>>>()?;
    entries.sort();
    capture(
        Command::new("tar")
            .args(["--create", "--format=ustar", "--sort=name", "--mtime=@0"])
            .args([
                "--owner=0",
                "--group=0",
                "--numeric-owner",
                "--mode=u=rwX,go=rX,a-s",
            ])
            .arg("--file")
            .arg(archive)
            .arg("--directory")
            .arg(dir)
            .args(entries),
    )
    .map(drop)
}

/// Moves `file` into the layout, and returns its descriptor.
fn add_blob(layout: &Path, kind: &str, file: &Path) -> Result<Value> {
    let descriptor = json!({
        "mediaType": media_type(kind),
        "digest": format!("sha256:{}", sha256(file)?),
        "size": file.metadata()?.len(),
    });
    fs::rename(file, layout.join(blob_path(&descriptor)))?;
    Ok(descriptor)
}

fn add_json(layout: &Path, kind: &str, document: &Value) -> Result<Value> {
    let file = layout.join("unnamed");
    fs::write(&file, document.to_string())?;
    add_blob(layout, kind, &file)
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
    use super::*;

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
            assert_eq!(descriptor["digest"], format!("sha256:{}", sha256(&blob)?));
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
        let diff_id = format!("sha256:{}", sha256(&dir.join("layer"))?);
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
        assert_eq!(sha256(&first)?, sha256(&pack(dir.path(), "second.tar")?)?);
        Ok(())
    }

    #[test]
    fn the_manifest_runs_this_image() {
        let manifest = include_str!("../../../deploy/ebpf-proxy.yaml");
        assert!(manifest.contains(&format!("image: \"{NAME}\"")));
    }
}
