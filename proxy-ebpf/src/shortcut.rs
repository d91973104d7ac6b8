//! The socket shortcut: TCP to a ClusterIP, decided once at `connect()`.
//!
//! It acts only where it can decide as the packet path would. Wherever it
//! steps aside, the SYN goes out unchanged and the packet path takes it.

use proxy_common::filter::Mark;
use proxy_common::net::{Ip, TCP, Tuple};
use proxy_common::node::Settings;
use proxy_common::policy::{self, Client, Source};
use proxy_common::report::Outcome;
use proxy_common::service::{self, DialledSlot, Frontend, FrontendKey};

use crate::maps::{self, DIALLED_SLOTS, is_marked};
use crate::select::{self, Choice};
use crate::sys::atomic;
use crate::sys::map::Slots;
use crate::sys::socket::SocketCall;
use crate::{report, sys};

#[inline(always)]
pub fn connect(call: SocketCall) {
    if call.is_tcp()
        && translate(call).is_none()
        && let Some(earlier) = memory_of(call, false)
    {
        // A socket can be disconnected and used again.
        earlier.port = 0;
    }
}

#[inline(always)]
pub fn name_peer(call: SocketCall) {
    if let Some(dialled) = memory_of(call, false)
        && dialled.port != 0
    {
        call.set_address((dialled.address, dialled.port));
    }
}

#[inline(always)]
pub fn release(socket: u64) {
    if let Some(slot) = slot_of(socket).filter(|slot| slot.socket == socket) {
        atomic::exchange_wide(&mut slot.socket, socket, 0);
    }
}

/// Cookies count up, so sockets that are open together seldom share a slot.
#[inline(always)]
fn slot_of(socket: u64) -> Option<&'static mut DialledSlot> {
    DIALLED_SLOTS.slot(socket as u32 % service::DIALLED_SLOTS as u32)
}

/// Where the address that the socket dialled is kept. `create` makes the place.
#[inline(always)]
fn memory_of(call: SocketCall, create: bool) -> Option<&'static mut FrontendKey> {
    let socket = call.cookie();
    let slot = slot_of(socket)?;
    if slot.socket == socket || (create && atomic::exchange_wide(&mut slot.socket, 0, socket)) {
        return Some(&mut slot.frontend);
    }
    call.storage(create)
}

#[inline(always)]
fn translate(call: SocketCall) -> Option<()> {
    let dialled = call.address();
    if !is_marked(Mark::cluster_range(dialled.0)) {
        return None;
    }
    let settings = maps::settings()?;
    let key = FrontendKey::new(TCP, dialled);
    let mut choice = Choice::default();
    if !select::read_frontend(&key, &mut choice.frontend)
        || policy::shortcut_obstacle(&choice.frontend, key.port, settings).is_some()
    {
        return None;
    }
    // A chosen source could need masquerading, or clash once two Services share
    // a backend. Multipath TCP dials the Service address again for each subflow.
    if call.is_bound() || call.is_multipath() {
        return None;
    }
    let is_host = call.netns_cookie() == settings.host_netns_cookie;
    if !is_host
        && (settings.shortcut_host_only != 0
            || pod_needs_packets(call, &choice.frontend, &key, settings))
    {
        return None;
    }

    let now = sys::now();
    let route = policy::route(
        &choice.frontend,
        Client {
            source: Source::Unknown,
            is_host,
        },
        false,
    );
    choice.decision.tuple = Tuple::new(TCP, (dialled.0.any_of_family(), 0), dialled);
    choice.choose(route.set, now).ok()?;
    *memory_of(call, true)? = key;
    call.set_address(choice.decision.backend.endpoint());
    report::handshake_begun(&choice.decision.backend, now);
    report::record(&mut choice.decision, Outcome::Shortcut);
    Some(())
}

/// A mesh sidecar must see the Service address, and a pod that reaches itself
/// must be masqueraded. A listener on the telling port gives either away; a
/// false alarm only costs the shortcut.
#[inline(always)]
fn pod_needs_packets(
    call: SocketCall,
    frontend: &Frontend,
    key: &FrontendKey,
    settings: &Settings,
) -> bool {
    let localhost = if key.address.is_v4() {
        Ip::v4_localhost()
    } else {
        Ip::from_words([0, 0, 0, 1_u32.to_be()])
    };
    for port in settings.mesh_ports {
        if port == 0 {
            break;
        }
        if call.netns_listens_on(localhost, port) {
            return true;
        }
    }
    frontend.hairpin_port != 0 && call.netns_listens_on(localhost, frontend.hairpin_port)
}
