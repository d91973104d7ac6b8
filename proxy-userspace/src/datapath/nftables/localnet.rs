//! `route_localnet`, without which a NodePort on 127.0.0.1 can't reach a pod.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::datapath::PinDir;

const PARAMETER: &str = "/proc/sys/net/ipv4/conf/all/route_localnet";

/// A folder that says that we turned it on. bpffs holds no plain files.
fn marker(pins: &PinDir) -> PathBuf {
    pins.links().join("route_localnet")
}

/// Call it only once the rule that drops martians is in place.
pub fn turn_on(pins: &PinDir) -> Result<()> {
    let turn_on = || {
        if fs::read_to_string(PARAMETER)?.trim() == "0" {
            fs::create_dir_all(marker(pins))?;
            fs::write(PARAMETER, "1").inspect_err(|_| disown(pins))?;
        }
        std::io::Result::Ok(())
    };
    turn_on().with_context(|| format!("can't set {PARAMETER}, which NodePorts on 127.0.0.1 need"))
}

/// Undoes [`turn_on`], before the rule that drops martians goes.
pub fn turn_off(pins: &PinDir) -> Result<()> {
    if marker(pins).exists() {
        fs::write(PARAMETER, "0").with_context(|| format!("can't reset {PARAMETER}"))?;
        disown(pins);
    }
    Ok(())
}

/// Leaves the parameter as it is, to whoever else needs it.
pub fn disown(pins: &PinDir) {
    let _ = fs::remove_dir(marker(pins));
}
