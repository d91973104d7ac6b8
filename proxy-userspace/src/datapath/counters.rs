//! The agent's share in the counters: ending the openings whose clients have given up, and
//! removing the entries that are no longer needed.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Result;
use proxy_common::counters::{BackendCounters, Reply};
use proxy_common::opening::State;
use proxy_common::service::{MemberKey, ServicePortId};
use proxy_common::time::SECOND;

use super::sys::{self, SharedWords, Trial};
use super::{Datapath, Maps, Program};

const SETTLE_INTERVAL: Duration = Duration::from_millis(500);

/// Only a program can add to a counter beside the others, so a thread keeps running one.
pub fn keep_settling(datapath: &Datapath) -> Result<()> {
    let program = datapath.programs.fd(Program::Settle).try_clone_to_owned()?;
    let states = datapath.maps.opening_states.raw().share()?;
    let settler = std::thread::Builder::new().name("settle".into());
    settler.spawn(move || {
        let mut has_warned = false;
        loop {
            if let Err(error) = settle(&program, &states)
                && !std::mem::replace(&mut has_warned, true)
            {
                tracing::warn!("can't count the connections that have timed out: {error}");
            }
            std::thread::sleep(SETTLE_INTERVAL);
        }
    })?;
    Ok(())
}

fn settle(program: &OwnedFd, states: &SharedWords) -> io::Result<()> {
    let now = super::now();
    for (index, word) in (0_u32..).zip(states.double_words()) {
        // The program looks again, and knows how long this client waits between SYNs.
        if State(word.load(Relaxed)).is_abandoned(0, now) {
            let mut frame = [0; 64];
            frame[..4].copy_from_slice(&index.to_ne_bytes());
            sys::try_frame(program.as_fd(), &frame, Trial::default())?;
        }
    }
    Ok(())
}

/// Removes the counters of ports that have gone, and of backends that have been idle.
pub fn sweep(maps: &Maps) -> io::Result<()> {
    let (is_kept, mut ports) = (maps.settings()?.keeps_counters != 0, Vec::new());
    maps.port_counters.scan(|id, _| ports.push(id))?;
    for id in ports {
        if !is_kept || maps.names.get(&id)?.is_none() {
            maps.port_counters.remove(&id)?;
        }
    }
    let mut idle = Vec::new();
    (maps.backend_counters)
        .scan(|key, counters| idle.extend((!is_recent(&counters)).then_some(key)))?;
    idle.iter()
        .try_for_each(|key| maps.backend_counters.remove(key))
}

fn is_recent(counters: &BackendCounters) -> bool {
    super::now()
        .plus(SECOND)
        .millis
        .wrapping_sub(counters.latest_at.millis)
        < BackendCounters::KEPT_FOR
}

/// What a backend has replied of late. A UDP flow counts as accepted until an ICMP error comes.
pub fn of_backend(
    maps: &Maps,
    key: MemberKey,
    is_udp: bool,
) -> io::Result<Option<BackendCounters>> {
    let Some(mut counters) = maps.backend_counters.get(&key)?.filter(is_recent) else {
        return Ok(None);
    };
    let unplaced = MemberKey::new(ServicePortId::NONE, key.endpoint());
    if is_udp && let Some(errors) = maps.backend_counters.get(&unplaced)? {
        counters.replies[Reply::Refused as usize] = errors.replies[Reply::Refused as usize];
        // Linux sends one such error a second.
        if counters.latest_at.since(errors.latest_at) <= SECOND {
            counters.latest = Reply::Refused as u32;
        }
    }
    Ok(Some(counters))
}
