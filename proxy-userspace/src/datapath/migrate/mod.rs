//! Bringing an earlier release's pins to today's layout. Any step can be repeated, so an
//! agent that is killed part way is followed by one that finishes.
//!
//! Layout 1 had the same Service maps, which are adopted as they are. Its programs did all
//! NAT themselves, so its flows go to conntrack.

mod layout1;

use anyhow::{Context, Result, bail};
use proxy_common::LAYOUT_VERSION;
use proxy_common::prefilter::PREFILTER_WORDS;

pub use self::layout1::Layout1;
use super::maps::{self, Maps, RETIRED};
use super::pins::{PinDir, remove_if_present};

/// Layout 1's maps that keep their contents under a new name.
const RENAMED: [(&str, &str); 2] = [("dialled", "peers"), ("dialled_slots", "peer_slots")];

/// Pins the maps that have a new name under that one too, and returns what else is left
/// to migrate. The old programs go on serving.
pub(super) fn begin(pins: &PinDir) -> Result<Option<Layout1>> {
    match maps::pinned_version(pins.path())? {
        None | Some(LAYOUT_VERSION) => return Ok(None),
        Some(1) => {}
        Some(version) => bail!(
            "{} has layout version {version}, and this build knows only versions 1 to {LAYOUT_VERSION}. What is there keeps serving. Run the build that made it, or its `ebpf-proxy cleanup`",
            pins.path().display()
        ),
    }
    for (old, new) in RENAMED {
        if let Some(map) = maps::open_pinned(pins.path(), old)? {
            pins.pin(map.fd(), &pins.path().join(new))?;
        }
    }
    Layout1::open(pins.path()).map(Some)
}

/// Adds the old prefilter's bits to the new one, which has the same hash functions.
pub(super) fn copy_prefilter(old: &Layout1, maps: &Maps) -> Result<()> {
    for index in 0..PREFILTER_WORDS as u32 {
        let word = old.prefilter.get(&index)?.unwrap_or(0);
        if word != 0 {
            let present = maps.prefilter.get(&index)?.unwrap_or(0);
            maps.prefilter.put(&index, &(present | word))?;
        }
    }
    Ok(())
}

/// Call once the old programs are off every hook.
pub(super) fn finish(pins: &PinDir, maps: &Maps) -> Result<()> {
    maps.layout.put(&0, &LAYOUT_VERSION)?;
    RETIRED.into_iter().try_for_each(|name| {
        remove_if_present(&pins.path().join(name)).with_context(|| format!("can't unpin `{name}`"))
    })
}
