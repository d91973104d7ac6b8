//! The socket path: TCP to a ClusterIP, decided once at `connect()`.
//!
//! It acts only where it can decide as conntrack would. Wherever it steps aside,
//! the SYN goes out unchanged, and a later path takes it.

use proxy_common::net::{Ip, TCP, Tuple};
use proxy_common::node::{Settings, Source};
use proxy_common::policy::{self, Client, Path};
use proxy_common::prefilter::FilterBit;
use proxy_common::report::Outcome;
use proxy_common::service::{Frontend, FrontendKey, PeerSlot};

use crate::lb::{self, Choice, frontend, scheduler, substitute};
use crate::maps::{self, PEER_SLOTS, PEERS, SPARE_PEERS, prefilter_has};
use crate::sys::connecting::Connecting;
use crate::sys::map::{Entries, Slots};
use crate::sys::shared::Shared;
use crate::sys::socket::SocketCall;
use crate::{report, retry, sys};

#[inline(always)]
pub fn connect(call: SocketCall) {
    if call.is_tcp()
        && translate(call).is_none()
        && let Some(earlier) = original_peer(call, call.cookie(), false)
    {
        // A socket can be disconnected and used again.
        earlier.write(&FrontendKey::default());
        retry::socket::withdraw_note(call.cookie());
    }
}

/// For nodes on which a pod's device may have no tc program to see the SYN with its socket.
#[inline(always)]
pub fn send_syn(socket: Connecting) -> Option<()> {
    retry::socket::note_syn(socket.cookie(), &socket.request(), socket.seq())
}

#[inline(always)]
pub fn name_peer(call: SocketCall) {
    if let Some(original) = original_peer(call, call.cookie(), false).map(Shared::read)
        && original.port != 0
    {
        call.set_address((original.address, original.port));
    }
}

#[inline(always)]
pub fn release(socket: u64) {
    if let Some(holder) = slot_of(socket).map(|slot| slot.field(|slot| &slot.socket))
        && holder.load() == socket
    {
        holder.exchange(socket, 0);
    }
    if SPARE_PEERS.entry(socket).is_some() {
        SPARE_PEERS.delete(socket);
    }
}

#[inline(always)]
fn slot_of(socket: u64) -> Option<Shared<PeerSlot>> {
    PEER_SLOTS.slot(PeerSlot::index_of(socket))
}

/// Where the address that the socket asked for is kept. `create` allocates the entry.
#[inline(always)]
fn original_peer(call: SocketCall, socket: u64, create: bool) -> Option<Shared<FrontendKey>> {
    let slot = slot_of(socket)?;
    let holder = slot.field(|slot| &slot.socket);
    if holder.load() == socket || (create && holder.exchange(0, socket)) {
        return Some(slot.field(|slot| &slot.frontend));
    }
    call.storage(&PEERS, create)
}

#[inline(always)]
fn translate(call: SocketCall) -> Option<()> {
    let original = call.address();
    if !prefilter_has(FilterBit::cluster_range(original.0)) {
        return None;
    }
    let settings = maps::settings()?;
    let key = FrontendKey::new(TCP, original);
    let mut choice = Choice::default();
    choice.decision.tuple = Tuple::new(TCP, (original.0.any_of_family(), 0), original);
    if !frontend::find_frontend(&choice.decision.tuple, &mut choice.frontend)
        || policy::socket_obstacle(&key, &choice.frontend, settings).is_some()
        || frontend::is_bound_on_node(key.address)
    {
        return None;
    }
    // A chosen source could need masquerading, or clash once two Services share
    // a backend. Multipath TCP connects to the Service address again for each subflow.
    if call.is_bound() || call.is_multipath() {
        return None;
    }
    let is_host = call.netns_cookie() == settings.host_netns_cookie;
    if !is_host
        && (settings.socket_host_only != 0
            || !is_plain_pod(call, key.address.is_v4(), settings)
            || pod_needs_packets(call, &choice.frontend, key.address.is_v4(), settings))
    {
        return None;
    }

    let (now, source) = (sys::now(), Source::Unknown);
    if lb::decide(&mut choice, Client { source, is_host }, false, now) != Outcome::Translated {
        return None;
    }
    if frontend::backend_is_service(&choice.decision)
        || (!is_host && maps::has_outliers() && substitute::is_ejected_for_one_client(&choice, now))
    {
        scheduler::put_back(&choice);
        return None;
    }
    let socket = call.cookie();
    original_peer(call, socket, true)?.write(&key);
    retry::socket::leave_note(socket, &key, &choice);
    call.set_address(choice.decision.backend.endpoint());
    report::handshake_begun(&choice.decision.backend, now);
    report::record(
        &mut choice.decision,
        Path::Socket,
        Outcome::SocketTranslated,
    );
    Some(())
}

/// Whether everything that the caller sends reaches this node as it was sent, whatever
/// the destination. Otherwise the namespace's own routes or rules must see the ClusterIP.
#[inline(always)]
fn is_plain_pod(call: SocketCall, is_v4: bool, settings: &Settings) -> bool {
    call.netns()
        .filter(|netns| !netns.filters_output(is_v4))
        .and_then(|netns| netns.only_device()?.peer_netns())
        .is_some_and(|peer| peer.cookie() == settings.host_netns_cookie)
}

/// A mesh sidecar must see the Service address, and a pod that reaches itself
/// must be masqueraded. Both cases show as a listener on the port concerned.
/// A false match is harmless: a later path takes the connection.
#[inline(always)]
fn pod_needs_packets(
    call: SocketCall,
    frontend: &Frontend,
    is_v4: bool,
    settings: &Settings,
) -> bool {
    let localhost = if is_v4 {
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
