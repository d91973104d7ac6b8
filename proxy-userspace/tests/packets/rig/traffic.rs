//! The two ways to send a packet: to the tc programs alone, or through the whole node.

use std::io;

use proxy_userspace::datapath::Program::{Egress, Ingress};
use proxy_userspace::datapath::sys::{self, Trial};
use proxy_userspace::datapath::{self, Program};

use super::packet::{ETHERNET_LEN, framed};
use super::{Node, Packet, Port};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Next,
    Drop,
}

impl Node {
    /// A frame on the pods' device that the node did not make itself.
    pub fn trial(&self) -> Trial {
        let device = self.tap(Port::Pod).index;
        Trial {
            device,
            arrival_device: device,
            checks_card_sum: false,
        }
    }

    pub fn try_frame(
        &self,
        program: Program,
        trial: Trial,
        frame: &[u8],
    ) -> io::Result<(Verdict, Vec<u8>)> {
        let (code, frame) = sys::try_frame(self.datapath.programs.fd(program), frame, trial)?;
        let verdict = match code {
            -1 => Verdict::Next,
            2 => Verdict::Drop,
            _ => panic!("verdict {code}"),
        };
        Ok((verdict, frame))
    }

    pub fn drops(&self, program: Program, packet: &Packet) -> bool {
        let frame = framed(&packet.bytes());
        self.try_frame(program, self.trial(), &frame).unwrap().0 == Verdict::Drop
    }

    /// Asserts that a program lets `ip` go on, and returns it as it is then.
    #[track_caller]
    pub fn pass(&self, program: Program, ip: &[u8]) -> Vec<u8> {
        self.pass_summed(program, ip, true)
    }

    #[track_caller]
    fn pass_summed(&self, program: Program, ip: &[u8], is_summed: bool) -> Vec<u8> {
        let trial = Trial {
            checks_card_sum: is_summed && datapath::version() >= (6, 11),
            ..self.trial()
        };
        let sent = framed(ip);
        let (verdict, mut frame) = self.try_frame(program, trial, &sent).unwrap();
        assert_eq!(verdict, Verdict::Next, "of {program:?}");
        assert_eq!(frame[..ETHERNET_LEN], sent[..ETHERNET_LEN]);
        frame.split_off(ETHERNET_LEN)
    }

    /// Runs the programs that `packet` would meet on its way, with no routing and no
    /// netfilter. Asserts that only addresses, ports and checksums change, and rightly.
    #[track_caller]
    pub fn translate(&self, packet: &Packet) -> Packet {
        let mut packet = packet.clone();
        for program in [Ingress, Egress] {
            let near_end = if program == Ingress {
                packet.from
            } else {
                packet.to
            };
            if Port::towards(near_end) == Port::Pod {
                // As in netfilter, a card's sum goes stale if no checksum cancels the change.
                let bytes = self.pass_summed(program, &packet.bytes(), !packet.is_unsummed);
                let translated = packet.readdressed_as(&bytes);
                assert_eq!(bytes, translated.bytes(), "{program:?} of {packet:?}");
                packet = translated;
            }
        }
        packet
    }

    /// Asserts that the next packet out of its destination's device is `packet`, routed.
    #[track_caller]
    pub fn assert_delivers(&self, packet: &Packet) {
        let received = self.tap(Port::towards(packet.to)).receive();
        assert_eq!(received, packet.routed().bytes());
    }

    /// Sends `packet` through the node, and returns it with the addresses and ports that
    /// it leaves with. Asserts that the rest is as routing alone would leave it.
    #[track_caller]
    pub fn route(&self, packet: &Packet, exit: Port) -> Packet {
        self.tap(Port::towards(packet.from)).send(&packet.bytes());
        let bytes = self.tap(exit).receive();
        let translated = packet.readdressed_as(&bytes);
        assert_eq!(bytes, translated.routed().bytes(), "{packet:?}");
        translated
    }
}
