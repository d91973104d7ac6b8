//! The kernel programs, by name, and loading them.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use aya::Ebpf;

use super::sys;

macro_rules! programs {
    ($($program:ident = $name:literal,)+) => {
        /// `proxy-ebpf/src/programs.rs` has each one's entry point.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Program { $($program,)+ }

        impl Program {
            pub const ALL: &[Self] = &[$(Self::$program,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$program => $name,)+ }
            }
        }
    };
}

// The largest come first, so that loading them overlaps with the rest.
programs! {
    Ingress = "proxy_ingress",
    Egress = "proxy_egress",
    NodeIngress = "proxy_node_in",
    Xdp = "proxy_xdp",
    Connect4 = "proxy_connect4",
    Connect6 = "proxy_connect6",
    DecideEarly = "proxy_nf_early",
    DecideNodePort = "proxy_nf_local",
    DecideLate = "proxy_nf_late",
    NoteHandshake = "proxy_nf_reply",
    Resend = "proxy_resend",
    NodeEgress = "proxy_node_out",
    Settle = "proxy_settle",
    Syn = "proxy_syn",
    Peer4 = "proxy_peer4",
    Peer6 = "proxy_peer6",
    Release = "proxy_release",
    HasBackend = "proxy_nf_chosen",
    CompareGuess = "proxy_nf_guess",
    NextBit = "proxy_nf_next",
    ConfirmDnat = "proxy_nf_dnat",
    ConfirmMasquerade = "proxy_nf_masq",
    ConfirmRefusal = "proxy_nf_refuse",
    ConfirmDrop = "proxy_nf_drop",
    CountLost = "proxy_nf_lost",
    CountMartian = "proxy_nf_alien",
}

/// Verifying is most of the agent's start, so several programs load side by side.
const LOADING_THREADS: usize = 4;

/// Every program, loaded, with its id.
#[derive(Clone, Debug)]
pub struct Programs(Arc<BTreeMap<Program, (OwnedFd, u32)>>);

impl Programs {
    pub(super) fn load(object: &mut Ebpf) -> Result<Self> {
        let mut found: BTreeMap<_, _> = object.programs_mut().collect();
        let waiting = Program::ALL
            .iter()
            .map(|program| (*program, found.remove(program.name())));
        let waiting = Mutex::new(waiting);
        let load_some = || {
            let next = || waiting.lock().expect("no holder panics").next();
            let load = |(program, found): (Program, Option<_>)| {
                let loaded = found.context("it isn't in the object").and_then(load_one);
                let context = || format!("the kernel won't load the program {}", program.name());
                Ok((program, loaded.with_context(context)?))
            };
            std::iter::from_fn(next)
                .map(load)
                .collect::<Vec<Result<_>>>()
        };
        let loaded = std::thread::scope(|scope| {
            let threads = [(); LOADING_THREADS].map(|()| scope.spawn(load_some));
            let results = threads.into_iter().flat_map(|thread| {
                (thread.join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            });
            results.collect::<Result<_>>()
        })?;
        Ok(Self(Arc::new(loaded)))
    }

    pub fn fd(&self, program: Program) -> BorrowedFd<'_> {
        self.0[&program].0.as_fd()
    }

    pub fn id(&self, program: Program) -> u32 {
        self.0[&program].1
    }
}

fn load_one(program: &mut aya::programs::Program) -> Result<(OwnedFd, u32)> {
    use aya::programs::Program::{
        CgroupSock, CgroupSockAddr, SchedClassifier, SockOps, SocketFilter, Xdp,
    };
    match program {
        SchedClassifier(classifier) => classifier.load()?,
        SocketFilter(filter) => filter.load()?,
        CgroupSockAddr(hook) => hook.load()?,
        CgroupSock(hook) => hook.load()?,
        SockOps(hook) => hook.load()?,
        Xdp(hook) => hook.load()?,
        _ => bail!("it has an unexpected type"),
    }
    let fd = program.fd()?.as_fd().try_clone_to_owned()?;
    let id = sys::program_id(fd.as_fd())?;
    Ok((fd, id))
}
