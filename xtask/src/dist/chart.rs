//! The Helm chart as an archive. Unlike with `helm package`, the same files give the same bytes.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::archive::{Files, READABLE, gzip, tar};

/// As Helm would name it.
pub const FILE: &str = concat!("ebpf-proxy-", env!("CARGO_PKG_VERSION"), ".tgz");

pub fn pack(workspace: &Path) -> Result<Vec<u8>> {
    let (mut files, chart) = (Files::new(), workspace.join("deploy/chart"));
    add(&mut files, &chart, Path::new("ebpf-proxy"))
        .with_context(|| format!("cannot read {}", chart.display()))?;
    gzip(&tar(&files)?)
}

fn add(files: &mut Files, dir: &Path, place: &Path) -> Result<()> {
    for entry in fs::read_dir(dir)? {
        let entry = entry?;
        let (source, place) = (entry.path(), place.join(entry.file_name()));
        if source.is_dir() {
            add(files, &source, &place)?;
        } else {
            files.insert(place, (READABLE, fs::read(source)?));
        }
    }
    Ok(())
}
