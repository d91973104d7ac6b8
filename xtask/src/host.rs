//! Whether this machine can load the programs and host the lab.

use std::fs;

use anyhow::{Context, Result, ensure};

use crate::arch::Arch;

const CAP_NET_ADMIN: u64 = 1 << 12;
const CAP_SYS_ADMIN: u64 = 1 << 21;

/// Fails with one sentence if `task` cannot work here.
pub fn require_fit(task: &str) -> Result<()> {
    let read = |path| {
        fs::read_to_string(path).with_context(|| format!("`cargo xtask {task}` needs Linux"))
    };
    check_kernel(&read("/proc/filesystems")?)?;
    check_privilege(task, &read("/proc/self/status")?)
}

/// This machine's architecture, as Go releases and container images name it.
pub fn go_architecture() -> Result<&'static str> {
    Arch::native().map(Arch::name)
}

/// The agent names any BPF feature that the kernel lacks.
fn check_kernel(filesystems: &str) -> Result<()> {
    for needed in ["bpf", "cgroup2"] {
        ensure!(
            filesystems.split_whitespace().any(|name| name == needed),
            "ebpf-proxy needs the {needed} file system, which this kernel was built without."
        );
    }
    Ok(())
}

fn check_privilege(task: &str, status: &str) -> Result<()> {
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    let effective_uid = field("Uid:").and_then(|ids| ids.split_whitespace().nth(1));
    ensure!(
        effective_uid == Some("0"),
        "`cargo xtask {task}` loads BPF programs and makes network namespaces, so it needs root: \
         run `sudo -E env \"PATH=$PATH\" cargo xtask {task}`."
    );
    let needed = CAP_NET_ADMIN | CAP_SYS_ADMIN;
    let held = field("CapEff:").and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    ensure!(
        held.is_some_and(|held| held & needed == needed),
        "`cargo xtask {task}` needs CAP_SYS_ADMIN and CAP_NET_ADMIN, which root lacks here: \
         a container must be privileged."
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_file_system_is_named() {
        assert!(check_kernel("nodev\tcgroup2\nnodev\tbpf\n\text4\n").is_ok());
        let error = check_kernel("nodev\tcgroup\nnodev\tbpf\n").unwrap_err();
        assert!(error.to_string().contains("the cgroup2 file system"));
    }

    #[test]
    fn root_must_also_hold_the_capabilities() {
        let check = |uid, capabilities| {
            let status = format!("Uid:\t1000\t{uid}\t0\t0\nCapEff:\t{capabilities}\n");
            check_privilege("test", &status).map_err(|error| error.to_string())
        };
        assert_eq!(check(0, "000001ffffffffff"), Ok(()));
        assert!(check(1000, "0").unwrap_err().contains("needs root"));
        let unprivileged_container = "00000000a80425fb";
        let error = check(0, unprivileged_container).unwrap_err();
        assert!(error.contains("must be privileged"));
    }
}
