//! Naming what a kernel lacks, once it has refused the programs.
//!
//! The version number says little about a vendor's kernel. So the needs are read from the object
//! itself, and each is tried alone.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;

use anyhow::{Error, Result, bail};
use aya::maps::MapType;
use aya::programs::{ProgramError, ProgramType};
use aya::sys::{BpfHelper, is_helper_supported, is_map_supported};
use aya_obj::generated::{bpf_insn, bpf_map_type};
use aya_obj::{Object, ProgramSection};

use super::sys::{self, AttachType, Instruction};

pub(super) static OBJECT: &[u8] = aya::include_bytes_aligned!(env!("PROXY_EBPF_OBJECT"));

const CALL: u8 = 0x85;
const RETURN_ONE: [Instruction; 2] = [
    Instruction::new(0xb7, 0, 0, 0, 1),
    Instruction::new(0x95, 0, 0, 0, 0),
];

/// What version 3 of the instruction set has added, each with a sample.
const INSTRUCTIONS: [(&str, &[Instruction]); 2] = [
    (
        "32-bit jump instructions (BPF v3)",
        // `if w10 == 0 goto +0`
        &[Instruction::new(0x16, 10, 0, 0, 0)],
    ),
    (
        "atomic instructions that fetch a value (BPF v3)",
        &[
            // `r0 = 0; *(u64 *)(r10 - 8) = r0; r0 = cmpxchg(r10 - 8, r0, r0)`
            Instruction::new(0xb7, 0, 0, 0, 0),
            Instruction::new(0x7b, 10, 0, -8, 0),
            Instruction::new(0xdb, 10, 0, -8, 0xf1),
        ],
    ),
];

/// Puts the cause in front of an error from the kernel, so that it comes before any verifier log.
pub fn explain(error: Error) -> Error {
    let capabilities = missing_capabilities();
    if !capabilities.is_empty() {
        // Without them the kernel hides features that it has.
        return error.context(format!("this process lacks {}", capabilities.join(", ")));
    }
    let features = missing().unwrap_or_default();
    if !features.is_empty() {
        return error.context(Lacks(features));
    }
    let objection = match error.downcast_ref() {
        Some(ProgramError::LoadError { verifier_log, .. }) => objection(&verifier_log.to_string()),
        _ => None,
    };
    match objection {
        Some(objection) => error.context(format!("the verifier says {objection:?}")),
        None => error,
    }
}

/// The features that the programs need and the kernel doesn't have.
#[derive(Debug)]
pub struct Lacks(pub Vec<String>);

impl fmt::Display for Lacks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "this kernel lacks {}", self.0.join("; "))
    }
}

fn missing_capabilities() -> Vec<&'static str> {
    const SYS_ADMIN: u64 = 21;
    let status = procfs::process::Process::myself().and_then(|process| process.status());
    let held = status.map_or(u64::MAX, |status| status.capeff);
    [("CAP_BPF", 39), ("CAP_PERFMON", 38), ("CAP_NET_ADMIN", 12)]
        .into_iter()
        .filter(|(_, bit)| held & (1 << bit | 1 << SYS_ADMIN) == 0)
        .map(|(name, _)| name)
        .collect()
}

/// A trial that fails for another reason, such as a seccomp filter, names nothing.
fn missing() -> Result<Vec<String>> {
    let mut object = Object::parse(OBJECT)?;
    // Each program then holds the functions that it calls.
    let sections = object.functions.keys().map(|(section, _)| *section);
    object.relocate_calls(&sections.collect())?;

    let mut missing = BTreeSet::new();
    for map in object.maps.values() {
        let kind = bpf_map_type::try_from(map.map_type());
        if let Ok(kind) = kind
            && let Ok(false) = is_map_supported(MapType::try_from(kind)?)
        {
            missing.insert(format!("the map type {kind:?}"));
        }
    }

    let mut lacking_helpers = BTreeMap::<_, BTreeSet<_>>::new();
    for program in object.programs.values() {
        let (kind, title, hook) = describe(&program.section)?;
        if is_invalid(kind, hook, &[]) {
            missing.insert(match hook {
                Some(hook) => format!("{title} programs at {hook:?}"),
                None => format!("{title} programs"),
            });
            continue;
        }
        for id in helpers(&object.functions[&program.function_key()].instructions) {
            if let Some(helper) = sys::helper(id)
                && is_needed(helper)
                && let Ok(false) = is_helper_supported(kind, helper)
            {
                let name = format!("{helper:?}").replace("BPF_FUNC_", "bpf_");
                lacking_helpers.entry(name).or_default().insert(title);
            }
        }
    }
    missing.extend(lacking_helpers.into_iter().map(|(name, titles)| {
        let titles = Vec::from_iter(titles).join(", ");
        format!("the helper {name} (in {titles} programs)")
    }));

    for (name, sample) in INSTRUCTIONS {
        if is_invalid(ProgramType::SocketFilter, None, sample) {
            missing.insert(name.into());
        }
    }
    if sys::netns_cookie().is_err_and(|error| error.raw_os_error() == Some(libc::ENOPROTOOPT)) {
        missing.insert("the socket option SO_NETNS_COOKIE".into());
    }
    Ok(missing.into_iter().collect())
}

fn describe(section: &ProgramSection) -> Result<(ProgramType, &'static str, Option<AttachType>)> {
    Ok(match *section {
        ProgramSection::SchedClassifier => (ProgramType::SchedClassifier, "tc", None),
        ProgramSection::SocketFilter => (ProgramType::SocketFilter, "socket filter", None),
        ProgramSection::SockOps => (ProgramType::SockOps, "sock_ops", None),
        ProgramSection::Xdp { .. } => (ProgramType::Xdp, "XDP", None),
        ProgramSection::CgroupSockAddr { attach_type } => (
            ProgramType::CgroupSockAddr,
            "cgroup sock_addr",
            Some(attach_type.into()),
        ),
        ProgramSection::CgroupSock { attach_type } => (
            ProgramType::CgroupSock,
            "cgroup sock",
            Some(attach_type.into()),
        ),
        _ => bail!("a program has an unexpected type"),
    })
}

fn helpers(code: &[bpf_insn]) -> BTreeSet<i32> {
    // A call to one of our own functions has a source register.
    let calls = code
        .iter()
        .filter(|instruction| instruction.code == CALL && instruction.src_reg() == 0);
    calls.map(|call| call.imm).collect()
}

/// The verifier skips a call that the loader has switched off.
fn is_needed(helper: BpfHelper) -> bool {
    match helper {
        BpfHelper::BPF_FUNC_probe_read_kernel => false,
        BpfHelper::BPF_FUNC_skc_to_mptcp_sock => has_mptcp(),
        _ => true,
    }
}

pub(super) fn has_mptcp() -> bool {
    Path::new("/proc/sys/net/mptcp").exists()
}

fn is_invalid(kind: ProgramType, hook: Option<AttachType>, sample: &[Instruction]) -> bool {
    let trial = sys::try_program(kind.into(), hook, &[sample, &RETURN_ONE].concat());
    trial.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
}

/// The verifier gives its reason last, before its statistics.
fn objection(log: &str) -> Option<String> {
    const STATISTICS: [&str; 3] = ["processed ", "verification time ", "stack depth "];
    let mut lines = log.lines().rev();
    let reason = lines.find(|line| {
        !line.trim().is_empty() && !STATISTICS.iter().any(|start| line.starts_with(start))
    });
    reason.map(str::to_owned)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_objection_is_the_last_line_before_the_statistics() {
        let log = "0: (95) exit\nR0 !read_ok\nverification time 9 usec\nstack depth 0\nprocessed 1 insns\n";
        assert_eq!(objection(log).as_deref(), Some("R0 !read_ok"));
        assert_eq!(objection(""), None);
    }

    #[test]
    fn every_program_and_helper_in_the_object_can_be_tried() {
        let object = Object::parse(OBJECT).unwrap();
        for program in object.programs.values() {
            describe(&program.section).unwrap();
        }
        let used: Vec<_> = (object.functions.values())
            .flat_map(|function| helpers(&function.instructions))
            .map(|id| sys::helper(id).unwrap())
            .collect();
        assert!(used.contains(&BpfHelper::BPF_FUNC_sk_storage_get));
    }
}
