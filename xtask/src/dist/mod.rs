//! What is shipped: static binaries, their image and bills of materials, and the chart.

mod binary;
mod chart;
mod crates;
pub mod image;
mod sbom;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use self::binary::{AGENT, Binary, PLUGIN};
use self::image::Image;
use crate::arch::Arch;
use crate::digest::sha256_of_file;
use crate::progress::announce;
use crate::workspace::Workspace;

const IMAGE: &str = "ebpf-proxy-image.tar";
/// For each architecture, since a node pulls only its own.
const IMAGE_SIZE_LIMIT: u64 = 20_000_000;

pub fn run(workspace: &Workspace, args: &[String]) -> Result<()> {
    let architectures = match args {
        [] => Arch::ALL.into(),
        [flag, arch] if flag == "--arch" => vec![arch.parse()?],
        _ => bail!("`cargo xtask dist` takes only --arch amd64 or --arch arm64"),
    };
    let build = |arch| {
        [AGENT, PLUGIN]
            .into_iter()
            .map(move |program| Binary::build(workspace, program, arch))
    };
    let binaries: Vec<_> = architectures
        .into_iter()
        .flat_map(build)
        .collect::<Result<_>>()?;
    package(workspace, &binaries, &workspace.target_dir.join("package"))
}

/// Builds an image for this machine alone, and returns its path. A release stays as it is.
pub fn build(workspace: &Workspace) -> Result<PathBuf> {
    let binary = Binary::build(workspace, AGENT, Arch::native()?)?;
    let archive = binary.path.with_file_name(IMAGE);
    pack_image(workspace, &[binary], &archive)?;
    Ok(archive)
}

/// Builds the binary for this machine, and returns its path.
pub fn build_static(workspace: &Workspace) -> Result<PathBuf> {
    Ok(Binary::build(workspace, AGENT, Arch::native()?)?.path)
}

/// Builds the kubectl plugin for this machine, and returns its path.
pub fn build_plugin(workspace: &Workspace) -> Result<PathBuf> {
    Ok(Binary::build(workspace, PLUGIN, Arch::native()?)?.path)
}

fn package(workspace: &Workspace, binaries: &[Binary], dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir).with_context(|| format!("cannot clear {}", dir.display()))?;
    }
    fs::create_dir_all(dir)?;
    for binary in binaries {
        let name = format!("{}-linux-{}", binary.program.name, binary.arch);
        fs::copy(&binary.path, dir.join(&name))?;
        if binary.arch.is_native() {
            fs::copy(&binary.path, dir.join(binary.program.name))?;
        }
        let sbom = sbom::describe(workspace, binary)?;
        fs::write(dir.join(name + ".cdx.json"), format!("{sbom:#}\n"))?;
    }
    pack_image(workspace, binaries, &dir.join(IMAGE))?;
    fs::write(dir.join(chart::FILE), chart::pack(&workspace.root)?)?;
    write_checksums(dir)
}

fn pack_image(workspace: &Workspace, binaries: &[Binary], archive: &Path) -> Result<()> {
    announce(&format!("Packing the image {}", image::NAME));
    let variant = |binary: &Binary| (binary.arch, Image::of_agent(&binary.path, &workspace.root));
    let agents = binaries.iter().filter(|binary| binary.program == AGENT);
    let variants = Vec::from_iter(agents.map(variant));
    image::write_variants(&variants, archive)?;
    let size = archive.metadata()?.len();
    let limit = IMAGE_SIZE_LIMIT * variants.len() as u64;
    ensure!(
        size < limit,
        "the image has grown to {size} bytes, past its limit of {limit}"
    );
    Ok(())
}

fn write_checksums(dir: &Path) -> Result<()> {
    let paths = fs::read_dir(dir)?.map(|entry| Ok(entry?.path()));
    let mut files: Vec<_> = paths.collect::<Result<_>>()?;
    files.sort();
    let mut checksums = String::new();
    for file in files {
        let name = file.strip_prefix(dir)?.display();
        checksums += &format!("{}  {name}\n", sha256_of_file(&file)?);
        let kilobytes = file.metadata()?.len().div_ceil(1000);
        announce(&format!("Built {} ({kilobytes} kB)", file.display()));
    }
    Ok(fs::write(dir.join("SHA256SUMS"), checksums)?)
}
