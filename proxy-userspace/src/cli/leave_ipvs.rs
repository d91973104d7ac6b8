//! `leave-ipvs`: the step between stopping kube-proxy in IPVS mode and cleaning up after it.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::access::open_maps;
use crate::admin::{self, Question};
use crate::datapath::{Maps, ipvs, nftables};

pub fn run(pin_dir: &Path) -> Result<()> {
    let maps = serving_maps(pin_dir).context("IPVS is left as it is, until the agent serves")?;
    ipvs::leave(&maps)
}

fn serving_maps(pin_dir: &Path) -> Result<Maps> {
    let maps = open_maps(pin_dir)?;
    let awaited = admin::ask(pin_dir, &Question::default())?.awaited;
    ensure!(
        awaited.is_empty(),
        "it has yet to list {}",
        awaited.join(", ")
    );
    ensure!(
        nftables::unserved_families().is_empty(),
        "its nftables table is missing, and `ebpf-proxy check` says why"
    );
    Ok(maps)
}
