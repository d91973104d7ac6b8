//! Builds, tests and measures ebpf-proxy.

use std::path::Path;

use toolchain::KernelPrograms;

fn main() -> anyhow::Result<()> {
    let workspace = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let target = workspace.join("target");
    KernelPrograms::prepare(&workspace, &target, |step| eprintln!("{step}"))?
        .build(&target.join("proxy-ebpf.o"))
}
