//! Builds the kernel programs, and names the object in `PROXY_EBPF_OBJECT`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::{env, fs};

use anyhow::{Context, Result};
use object::build::elf::{Builder, SectionData};
use toolchain::{KernelPrograms, SOURCES};

fn main() -> ExitCode {
    let Err(error) = build() else {
        return ExitCode::SUCCESS;
    };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn build() -> Result<()> {
    let package = PathBuf::from(env::var_os("CARGO_MANIFEST_DIR").context("no manifest folder")?);
    let workspace = package.parent().context("no workspace")?;
    let out_dir = PathBuf::from(env::var_os("OUT_DIR").context("no output folder")?);

    for source in SOURCES {
        // An absolute path would go on naming the old checkout after a move or a copy.
        println!("cargo::rerun-if-changed=../{source}");
    }
    println!("cargo::rerun-if-env-changed=BPF_LINKER");

    let object = out_dir.join("proxy-ebpf.o");
    KernelPrograms::prepare(workspace, target_dir(&out_dir), announce)?.build(&object)?;
    remove_dwarf(&object).context("cannot strip the kernel programs")?;
    println!("cargo::rustc-env=PROXY_EBPF_OBJECT={}", object.display());
    Ok(())
}

/// The kernel reads only the BTF. The DWARF that it was made from is most of the object, and
/// the agent would parse it at every start.
fn remove_dwarf(path: &Path) -> Result<()> {
    let whole = fs::read(path)?;
    let mut elf = Builder::read(&*whole)?;
    for section in &mut elf.sections {
        section.delete |=
            section.name.starts_with(b".debug") || section.name.starts_with(b".rel.debug");
    }
    // LLVM keeps the sections' names with the symbols', and this writer wants them apart.
    let names = elf.sections.add();
    names.name = ".shstrtab".into();
    names.sh_type = object::elf::SHT_STRTAB;
    names.data = SectionData::SectionString;
    let mut stripped = Vec::new();
    elf.write(&mut stripped)?;
    Ok(fs::write(path, stripped)?)
}

/// Cargo does not name its target folder, but it leaves this file at the top of it.
fn target_dir(out_dir: &Path) -> &Path {
    // TARGET_DIR/[TRIPLE/]PROFILE/build/PACKAGE/out
    let mut candidates = out_dir.ancestors().skip(4).take(2);
    candidates
        .find(|dir| dir.join(".rustc_info.json").exists())
        .or_else(|| out_dir.ancestors().nth(4))
        .unwrap_or(out_dir)
}

/// A warning is the only thing that Cargo shows of a build script that succeeds.
fn announce(step: &str) {
    println!("cargo::warning={step}");
}
