//! The open sockets that the socket path has translated.

use std::collections::HashMap;
use std::io;

use proxy_common::net::Tuple;
use proxy_common::service::PeerRequest;

use super::Maps;

/// By the request that each sends.
pub fn by_request(maps: &Maps) -> io::Result<HashMap<Tuple, PeerRequest>> {
    let (mut held, mut sockets) = (Vec::new(), Vec::new());
    (maps.peer_slots).scan(|index, slot| held.extend((slot.socket != 0).then_some(index)))?;
    for index in held {
        sockets.extend(maps.peer_requests.get(&index)?);
    }
    maps.spare_peers.scan(|_, socket| sockets.push(socket))?;
    sockets.retain(|socket| socket.awaits_syn == 0);
    Ok(sockets
        .into_iter()
        .map(|socket| (socket.request, socket))
        .collect())
}
