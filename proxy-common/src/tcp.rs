//! Following a TCP connection closely enough to know when it is over.
//!
//! Segments are never dropped for their sequence numbers. Those only decide
//! whether a segment may change the state, so that an invalid reset can't take
//! the translation from a live connection.

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

/// Whether a segment with these flags asks for a new connection.
#[inline(always)]
pub const fn opens(flags: u8) -> bool {
    flags & (FIN | SYN | RST | ACK) == SYN
}

/// Whether a segment with these flags accepts or refuses a new connection.
#[inline(always)]
pub const fn answers(flags: u8) -> bool {
    flags & (SYN | ACK) == SYN | ACK || flags & RST != 0
}

stored! { 12,
    pub struct Segment {
        pub seq: u32,
        pub ack: u32,
        pub flags: u8,
        pub _pad: [u8; 3],
    }
}

coded! {
    pub enum TcpState {
        SynSent = 0 as "syn-sent",
        SynReceived = 1 as "syn-received",
        Established = 2 as "established",
        HalfClosed = 3 as "half-closed",
        TimeWait = 4 as "time-wait",
        Reset = 5 as "reset",
    }
}

stored! { 16,
    /// Apart from the handshake, each direction writes only its own fields, so
    /// two CPUs can follow one connection without a lock.
    pub struct Tracker {
        /// What an answer to the client's latest SYN acknowledges.
        pub after_syn: u32,
        /// The sequence number that the client expects next.
        pub client_expects: u32,
        /// The sequence number that the server expects next.
        pub server_expects: u32,
        /// The flags that each end has sent with a credible sequence number.
        pub client_sent: u8,
        pub server_sent: u8,
        pub _pad: [u8; 2],
    }
}

/// The most data that a SYN can carry.
const SYN_DATA: u32 = 1 << 16;
/// How far a credible FIN or reset may lie behind and ahead of what its peer expects.
const BEHIND: u32 = 1 << 16;
const AHEAD: u32 = 1 << 24;

impl Tracker {
    #[inline(always)]
    pub const fn state(&self) -> TcpState {
        let (client, server) = (self.client_sent, self.server_sent);
        if (client | server) & RST != 0 {
            TcpState::Reset
        } else if server & SYN == 0 {
            TcpState::SynSent
        } else if client & ACK == 0 {
            TcpState::SynReceived
        } else if client & server & FIN != 0 {
            TcpState::TimeWait
        } else if (client | server) & FIN != 0 {
            TcpState::HalfClosed
        } else {
            TcpState::Established
        }
    }

    /// Whether `reply` acknowledges the client's latest SYN.
    #[inline(always)]
    pub const fn is_answered_by(&self, reply: &Segment) -> bool {
        reply.flags & ACK != 0 && reply.ack.wrapping_sub(self.after_syn) < SYN_DATA
    }

    #[inline(always)]
    pub fn client_sends(&mut self, segment: &Segment) {
        if opens(segment.flags) {
            self.after_syn = segment.seq.wrapping_add(1);
            if self.server_sent & SYN == 0 {
                self.server_expects = self.after_syn;
            }
            return;
        }
        let completes =
            self.server_sent & SYN != 0 && segment.ack.wrapping_sub(self.client_expects) < AHEAD;
        if self.client_sent & ACK != 0 || completes || segment.flags & RST != 0 {
            follow(
                segment,
                self.server_expects,
                &mut self.client_sent,
                &mut self.client_expects,
            );
        }
    }

    #[inline(always)]
    pub fn server_sends(&mut self, segment: &Segment) {
        if answers(segment.flags) && self.is_answered_by(segment) {
            if segment.flags & RST != 0 {
                self.server_sent |= RST;
            } else {
                // This may be a new connection on the tuple of one that vanished.
                self.client_sent &= ACK;
                self.server_sent = SYN;
                self.client_expects = segment.seq.wrapping_add(1);
                self.server_expects = segment.ack;
            }
        } else if self.server_sent & SYN != 0 && segment.flags & SYN == 0 {
            follow(
                segment,
                self.client_expects,
                &mut self.server_sent,
                &mut self.server_expects,
            );
        }
    }
}

#[inline(always)]
fn follow(segment: &Segment, peer_expects: u32, sent: &mut u8, expects: &mut u32) {
    let credible = segment.seq.wrapping_sub(peer_expects).wrapping_add(BEHIND) < BEHIND + AHEAD;
    if credible && segment.flags & RST != 0 {
        *sent |= RST;
    } else if credible && segment.flags & ACK != 0 {
        *expects = segment.ack;
        // An end that goes on talking did not send the reset seen before.
        *sent = (*sent & !RST) | ACK | (segment.flags & FIN);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLIENT: u32 = u32::MAX - 1;
    const SERVER: u32 = 7000;

    fn segment(flags: u8, seq: u32, ack: u32) -> Segment {
        Segment {
            seq,
            ack,
            flags,
            _pad: [0; 3],
        }
    }

    fn answered() -> Tracker {
        let mut tracker = Tracker::default();
        tracker.client_sends(&segment(SYN, CLIENT, 0));
        assert_eq!(tracker.state(), TcpState::SynSent);
        tracker.server_sends(&segment(SYN | ACK, SERVER, CLIENT + 1));
        assert_eq!(tracker.state(), TcpState::SynReceived);
        tracker
    }

    fn established() -> Tracker {
        let mut tracker = answered();
        tracker.client_sends(&segment(ACK, CLIENT + 1, SERVER + 1));
        assert_eq!(tracker.state(), TcpState::Established);
        tracker
    }

    #[test]
    fn a_connection_closes_with_a_fin_from_each_end() {
        let mut tracker = established();
        tracker.client_sends(&segment(FIN | ACK, 500, SERVER + 1));
        assert_eq!(tracker.state(), TcpState::HalfClosed);
        tracker.server_sends(&segment(FIN | ACK, SERVER + 1, 501));
        assert_eq!(tracker.state(), TcpState::TimeWait);
    }

    #[test]
    fn a_refused_connection_is_reset() {
        let mut tracker = Tracker::default();
        tracker.client_sends(&segment(SYN, CLIENT, 0));
        tracker.server_sends(&segment(RST | ACK, 0, CLIENT + 1));
        assert_eq!(tracker.state(), TcpState::Reset);
    }

    #[test]
    fn a_blind_ack_establishes_nothing() {
        let mut tracker = answered();
        tracker.client_sends(&segment(ACK, CLIENT + 1, 1 << 31));
        assert_eq!(tracker.state(), TcpState::SynReceived);
    }

    #[test]
    fn out_of_window_segments_leave_a_connection_established() {
        for flags in [RST, RST | ACK, FIN | ACK, SYN, SYN | ACK] {
            let mut tracker = established();
            tracker.server_sends(&segment(flags, 1 << 31, 1 << 30));
            assert_eq!(
                tracker.state(),
                TcpState::Established,
                "{flags:#x} from the server"
            );
            let mut tracker = established();
            tracker.client_sends(&segment(flags, 1 << 31, 1 << 30));
            assert_eq!(
                tracker.state(),
                TcpState::Established,
                "{flags:#x} from the client"
            );
        }
    }

    #[test]
    fn an_out_of_window_segment_does_not_make_another_credible() {
        let mut tracker = established();
        tracker.server_sends(&segment(ACK, 1 << 31, 1 << 30));
        tracker.client_sends(&segment(RST, 1 << 30, 0));
        assert_eq!(tracker.state(), TcpState::Established);
    }

    #[test]
    fn a_reset_is_forgotten_when_its_sender_talks_on() {
        let mut tracker = established();
        tracker.server_sends(&segment(RST, SERVER + 900, 0));
        assert_eq!(tracker.state(), TcpState::Reset);
        tracker.server_sends(&segment(ACK, SERVER + 1, CLIENT + 1));
        assert_eq!(tracker.state(), TcpState::Established);
    }

    #[test]
    fn a_new_handshake_on_an_abandoned_tuple_is_followed() {
        let mut tracker = established();
        tracker.server_sends(&segment(FIN | ACK, SERVER + 1, CLIENT + 1));
        tracker.client_sends(&segment(SYN, 1 << 30, 0));
        tracker.server_sends(&segment(SYN | ACK, 1 << 31, (1 << 30) + 1));
        assert_eq!(tracker.state(), TcpState::Established);
        tracker.client_sends(&segment(RST, (1 << 30) + 1, 0));
        assert_eq!(tracker.state(), TcpState::Reset);
    }
}
