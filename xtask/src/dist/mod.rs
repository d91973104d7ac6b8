//! What is shipped: one static binary, and an image of it.

pub mod image;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use toolchain::process;

use self::image::Image;
use crate::digest::sha256_of_file;
use crate::progress::announce;
use crate::workspace::Workspace;

const IMAGE_SIZE_LIMIT: u64 = 20_000_000;

pub fn run(workspace: &Workspace) -> Result<()> {
    build(workspace).map(drop)
}

/// Returns the image's path.
pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    let built = build_static(workspace)?;
    let dir = workspace.target_dir.join("package");
    fs::create_dir_all(&dir)?;
    let binary = dir.join("ebpf-proxy");
    fs::copy(built, &binary)?;

    announce(&format!("Packing the image {}", image::NAME));
    let archive = dir.join("ebpf-proxy-image.tar");
    image::write(&Image::of_agent(&binary, &workspace.root), &archive)?;
    let size = archive.metadata()?.len();
    ensure!(
        size < IMAGE_SIZE_LIMIT,
        "the image has grown to {size} bytes, past its limit of {IMAGE_SIZE_LIMIT}"
    );

    let mut checksums = String::new();
    for file in [&binary, &archive] {
        let name = file.strip_prefix(&dir)?.display();
        checksums += &format!("{}  {name}\n", sha256_of_file(file)?);
        report(file)?;
    }
    fs::write(dir.join("SHA256SUMS"), checksums)?;
    Ok(archive)
}

pub fn build_static(workspace: &Workspace) -> Result<PathBuf> {
    workspace.kernel_programs()?;
    announce("Building a static ebpf-proxy");
    // Naming the target keeps the flag from macros, which cannot be linked statically.
    let target = toolchain::host_triple()?;
    process::run(
        workspace
            .cargo("build")
            .args(["--locked", "--profile", "dist", "--target", &target])
            .args(["--package", "proxy-userspace", "--bin", "ebpf-proxy"])
            .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static"),
    )?;
    Ok(workspace.target_dir.join(target).join("dist/ebpf-proxy"))
}

fn report(file: &Path) -> Result<()> {
    let megabytes = file.metadata()?.len() as f64 / 1e6;
    announce(&format!("Built {} ({megabytes:.1} MB)", file.display()));
    Ok(())
}
