//! The package, made from scripts in place of the binaries, which take minutes to build.

use std::collections::BTreeSet;
use std::process::Command;
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;
use toolchain::process::capture;

use super::binary::Glibc;
use super::*;

const VERSION: &str = env!("CARGO_PKG_VERSION");

struct Package {
    scratch: TempDir,
    dir: PathBuf,
}

impl Package {
    fn of(architectures: &[Arch]) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let mut binaries = Vec::new();
        for (arch, program) in architectures
            .iter()
            .flat_map(|arch| [(*arch, AGENT), (*arch, PLUGIN)])
        {
            let path = scratch.path().join(format!("{}-{arch}", program.name));
            fs::write(&path, format!("#!/bin/sh\necho {arch}\n"))?;
            let glibc = Glibc {
                version: "2.36-9+deb12u10".to_owned(),
                is_debians: true,
            };
            let libgcc = "12".to_owned();
            binaries.push(Binary {
                program,
                arch,
                path,
                glibc,
                libgcc,
            });
        }
        let dir = scratch.path().join("package");
        fs::create_dir(&dir)?;
        fs::write(dir.join("left-by-an-earlier-run"), "")?;
        package(&Workspace::locate()?, &binaries, &dir)?;
        Ok(Self { scratch, dir })
    }

    fn checked_files(&self) -> Result<Vec<String>> {
        let mut check = Command::new("sha256sum");
        check.args(["--check", "--strict", "SHA256SUMS"]);
        let report = capture(check.env("LC_ALL", "C").current_dir(&self.dir))?;
        Ok(Vec::from_iter(
            report.lines().map(|line| line.replace(": OK", "")),
        ))
    }
}

fn read_json(file: &Path) -> Result<Value> {
    Ok(serde_json::from_slice(&fs::read(file)?)?)
}

fn items(list: &Value) -> &[Value] {
    list.as_array().expect("a list")
}

#[test]
fn the_checksums_cover_every_file() -> Result<()> {
    let package = Package::of(&Arch::ALL)?;
    let expected = [
        "ebpf-proxy",
        &format!("ebpf-proxy-{VERSION}.tgz"),
        "ebpf-proxy-image.tar",
        "ebpf-proxy-linux-amd64",
        "ebpf-proxy-linux-amd64.cdx.json",
        "ebpf-proxy-linux-arm64",
        "ebpf-proxy-linux-arm64.cdx.json",
        "kubectl-ebpf_proxy",
        "kubectl-ebpf_proxy-linux-amd64",
        "kubectl-ebpf_proxy-linux-amd64.cdx.json",
        "kubectl-ebpf_proxy-linux-arm64",
        "kubectl-ebpf_proxy-linux-arm64.cdx.json",
    ];
    assert_eq!(package.checked_files()?, expected);
    assert_eq!(fs::read_dir(&package.dir)?.count(), expected.len() + 1);
    let plain = fs::read_to_string(package.dir.join("ebpf-proxy"))?;
    assert!(plain.contains(Arch::native()?.name()));
    Ok(())
}

#[test]
fn packing_twice_gives_the_same_bytes() -> Result<()> {
    let checksums = || {
        let package = Package::of(&[Arch::native()?])?;
        anyhow::Ok(fs::read_to_string(package.dir.join("SHA256SUMS"))?)
    };
    let first = checksums()?;
    // Archives keep times in whole seconds.
    thread::sleep(Duration::from_millis(1100));
    assert_eq!(first, checksums()?);
    Ok(())
}

#[test]
fn the_image_leads_through_true_digests_to_each_architectures_entrypoint() -> Result<()> {
    let package = Package::of(&Arch::ALL)?;
    let dir = package.scratch.path();
    let unpack = |file: &Path| capture(Command::new("tar").arg("xf").arg(file).current_dir(dir));
    let digest = |file: &Path| anyhow::Ok(format!("sha256:{}", sha256_of_file(file)?));
    let follow = |descriptor: &Value| {
        let name = descriptor["digest"].as_str().context("no digest")?;
        let blob = dir.join("blobs").join(name.replace(':', "/"));
        assert_eq!(name, digest(&blob)?);
        assert_eq!(descriptor["size"], blob.metadata()?.len());
        anyhow::Ok(blob)
    };

    unpack(&package.dir.join(IMAGE))?;
    let named = &read_json(&dir.join("index.json"))?["manifests"];
    assert_eq!(items(named).len(), 1);
    let variants = &read_json(&follow(&named[0])?)?["manifests"];
    assert_eq!(items(variants).len(), Arch::ALL.len());
    for (arch, variant) in Arch::ALL.into_iter().zip(items(variants)) {
        let platform = json!({"os": "linux", "architecture": arch.name()});
        assert_eq!(variant["platform"], platform);
        let manifest = read_json(&follow(variant)?)?;
        let config = read_json(&follow(&manifest["config"])?)?;
        assert_eq!(config["architecture"], arch.name());

        fs::copy(follow(&manifest["layers"][0])?, dir.join("layer.gz"))?;
        capture(Command::new("gunzip").arg("-f").arg(dir.join("layer.gz")))?;
        let diff_id = digest(&dir.join("layer"))?;
        assert_eq!(config["rootfs"]["diff_ids"], json!([diff_id]));
        unpack(&dir.join("layer"))?;
        let entrypoint = config["config"]["Entrypoint"][0].as_str();
        let program = format!("{}{}", dir.display(), entrypoint.context("no entrypoint")?);
        assert_eq!(capture(&mut Command::new(program))?, format!("{arch}\n"));
    }

    let for_docker = read_json(&dir.join("manifest.json"))?;
    let config = for_docker[0]["Config"].as_str().context("no config")?;
    let config = read_json(&dir.join(config))?;
    assert_eq!(config["architecture"], Arch::native()?.name());
    Ok(())
}

#[test]
fn the_bill_of_materials_lists_what_is_linked_and_nothing_of_this_machine() -> Result<()> {
    let package = Package::of(&[Arch::Arm64])?;
    let sbom = read_json(&package.dir.join("ebpf-proxy-linux-arm64.cdx.json"))?;
    let root = &sbom["metadata"]["component"];
    assert_eq!(root["version"], VERSION);
    let binary = package.dir.join("ebpf-proxy-linux-arm64");
    assert_eq!(root["hashes"][0]["content"], sha256_of_file(&binary)?);

    let components = items(&sbom["components"]);
    let has = |name| components.iter().any(|it| it["name"] == name);
    let in_kernel_programs = ["proxy-ebpf", "aya-ebpf", "network-types"];
    let in_agent = ["aya", "ring", "rustls", "glibc", "libgcc", "rust-std"];
    for name in in_kernel_programs.into_iter().chain(in_agent) {
        assert!(has(name), "{name} is missing");
    }
    // A macro, two build tools, two crates of the tests, and one for another system.
    for name in [
        "serde_derive",
        "cc",
        "toolchain",
        "lab",
        "proptest",
        "windows-sys",
    ] {
        assert!(!has(name), "{name} is not linked");
    }
    for it in components {
        assert!(it["licenses"][0]["expression"].is_string(), "{it}");
        let name = it["name"].as_str().context("no name")?;
        let is_published =
            !name.starts_with("proxy-") && !["glibc", "libgcc", "rust-std"].contains(&name);
        let checksum = it["hashes"][0]["content"].as_str();
        assert_eq!(checksum.map(str::len), is_published.then_some(64), "{it}");
    }

    let edges = items(&sbom["dependencies"]).iter();
    let needed = edges.flat_map(|it| items(&it["dependsOn"]));
    assert_eq!(
        BTreeSet::from_iter(needed.map(Value::as_str)),
        BTreeSet::from_iter(components.iter().map(|it| it["bom-ref"].as_str())),
    );

    let (text, checkout) = (sbom.to_string(), Workspace::locate()?.root);
    for local in [&*checkout.to_string_lossy(), "\"/", "file:", "registry+"] {
        assert!(!text.contains(local), "it holds {local}");
    }
    Ok(())
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs Helm: run `cargo xtask test`")]
fn helm_reads_the_packed_chart_as_it_does_the_folder() -> Result<()> {
    let package = Package::of(&[Arch::native()?])?;
    let archive = package.dir.join(chart::FILE);
    let folder = Workspace::locate()?.root.join("deploy/chart");
    let helm = |args: &str, chart| capture(Command::new("helm").args(args.split(' ')).arg(chart));

    let render = "template --set monitoring.alerts=true,monitoring.dashboard=true ebpf-proxy";
    assert_eq!(helm(render, &archive)?, helm(render, &folder)?);
    helm("lint --strict", &archive)?;
    let about = helm("show chart", &archive)?;
    for field in ["version", "appVersion"] {
        let line = format!("{field}: {VERSION}");
        assert!(about.lines().any(|it| it == line), "no {line:?} in {about}");
    }
    Ok(())
}

#[test]
fn the_manifest_and_the_dockerfile_name_this_image() {
    let manifest = include_str!("../../../deploy/ebpf-proxy.yaml");
    assert!(manifest.contains(&format!("image: \"{}\"", image::NAME)));
    assert!(include_str!("../../../Dockerfile").contains(image::NAME));
}
