//! Direct server return. The node that an outside client's packet reaches sends it on to its
//! backend's node, in a tunnel. There it meets the conntrack path as if it had come straight.

mod entry;
mod exit;
mod flows;
mod recent;
mod split;
pub mod xdp;

pub use self::exit::guard_tunnel;
pub use self::flows::keep_here;
use crate::packet::Packet;
use crate::sys::skb::{Skb, Verdict};
use crate::tc::frame::Direction;
use crate::{maps, tc};

/// A packet arrives on an uplink. `None` leaves it, or the one that it held, to this node.
#[inline(always)]
pub fn arrive(skb: Skb) -> Option<Verdict> {
    (maps::knows_nodes() && skb.is_for_device()).then_some(())?;
    let mut packet = Packet::default();
    tc::read(skb, Direction::FromPod, &mut packet)?;
    if !exit::is_for_tunnel(&packet) {
        return entry::forward_to_node(skb, &packet);
    }
    let is_taken = exit::unwrap_tunnel(skb, &packet).and_then(
        #[inline(always)]
        |()| {
            packet = Packet::default();
            tc::read(skb, Direction::FromPod, &mut packet)?;
            exit::follow_inner_packet(&packet)
        },
    );
    is_taken.is_none().then(exit::drop_foreign)
}
