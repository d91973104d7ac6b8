//! What leads from a packet's tuple to its flow's slot.

use super::Form;
use crate::net::{Ip, Tuple};

/// The two kinds of key that `flow_index` has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Dialled,
    /// The inside and wire forms.
    Translated,
}

impl Form {
    #[inline(always)]
    pub const fn side(self) -> Side {
        match self {
            Self::Dialled => Side::Dialled,
            Self::Inside | Self::Wire => Side::Translated,
        }
    }
}

stored! { 40,
    /// Key of `flow_index`.
    pub struct FlowKey {
        pub first: Ip,
        pub second: Ip,
        pub first_port: u16,
        pub second_port: u16,
        pub protocol: u8,
        /// Zero for a dialled form, whose client is first. A translated form
        /// has its ends sorted: one key serves both directions, and so no
        /// other flow can use the tuple in either.
        pub translated: u8,
        pub _pad: [u8; 2],
    }
}

impl FlowKey {
    /// The key of a packet in `form`, and whether the packet's source is first.
    #[inline(always)]
    pub fn of(tuple: &Tuple, form: Form) -> (Self, bool) {
        let translated = form != Form::Dialled;
        let in_order = !translated || source_precedes(tuple);
        let (source, destination) = (
            (tuple.source.bits(), tuple.source_port),
            (tuple.destination.bits(), tuple.destination_port),
        );
        let (first, second) = if in_order {
            (source, destination)
        } else {
            (destination, source)
        };
        let key = Self {
            first: Ip::from_bits(first.0),
            second: Ip::from_bits(second.0),
            first_port: first.1,
            second_port: second.1,
            protocol: tuple.protocol,
            translated: translated.into(),
            _pad: [0; 2],
        };
        (key, in_order)
    }
}

#[inline(always)]
fn source_precedes(tuple: &Tuple) -> bool {
    let ([one_high, one_low], [other_high, other_low]) =
        (tuple.source.halves(), tuple.destination.halves());
    let (one_port, other_port) = (tuple.source_port, tuple.destination_port);
    if one_port != other_port {
        one_port < other_port
    } else if one_low != other_low {
        one_low < other_low
    } else {
        one_high < other_high
    }
}

stored! { 12,
    /// Value of `flow_index`.
    pub struct FlowRef {
        pub slot: u32,
        pub generation: u32,
        /// A [`Form`].
        pub form: u8,
        /// A request's source is the key's first end.
        pub client_first: u8,
        /// The [`Tallies`](crate::filter::Tallies) that the key counts in.
        pub tallies: u8,
        pub _pad: u8,
    }
}

stored! { 4,
    /// A guess at a [`FlowRef`], which saves the hash lookup when it is right.
    /// It is never cleared: its reader asks the flow in that slot.
    pub struct FlowHint {
        /// Twice the slot, and one more for a wire form.
        pub packed: u32,
    }
}

impl FlowHint {
    #[inline(always)]
    pub fn new(slot: u32, form: Form) -> Self {
        Self {
            packed: slot << 1 | u32::from(form == Form::Wire),
        }
    }

    #[inline(always)]
    pub const fn slot(self) -> u32 {
        self.packed >> 1
    }

    #[inline(always)]
    pub const fn form(self, side: Side) -> Form {
        match side {
            Side::Dialled => Form::Dialled,
            Side::Translated if self.packed & 1 == 0 => Form::Inside,
            Side::Translated => Form::Wire,
        }
    }
}

/// The keys that one flow can have in `flow_index`.
pub const KEYS_PER_FLOW: u32 = 3;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::flow::{Flow, FlowKind};
    use crate::net::{TCP, UDP};

    #[test]
    fn a_translated_key_serves_both_directions_and_a_dialled_key_one() {
        for (from, to) in [
            ("10.0.0.1:53", "10.0.0.2:53"),
            ("[fd01::1]:53", "[fd02::1]:53"),
            ("10.0.0.1:9", "10.0.0.1:8"),
        ] {
            let request = Tuple::between(UDP, from.parse().unwrap(), to.parse().unwrap());
            let (key, in_order) = FlowKey::of(&request, Form::Inside);
            assert_eq!(
                FlowKey::of(&request.reversed(), Form::Wire),
                (key, !in_order)
            );
            assert_ne!(
                FlowKey::of(&request, Form::Dialled).0,
                FlowKey::of(&request.reversed(), Form::Dialled).0
            );
        }
    }

    #[test]
    fn a_flow_owns_a_tuple_exactly_when_the_index_would_say_so() {
        let ip = |text: &str| Ip::from(text.parse::<core::net::IpAddr>().unwrap());
        let flow = Flow {
            kind: FlowKind::Forwarded as u8,
            protocol: UDP,
            client: ip("192.0.2.1"),
            frontend: ip("10.96.0.1"),
            backend: ip("10.244.0.1"),
            masquerade: ip("10.0.0.1"),
            client_port: 7,
            inside_port: 7,
            wire_port: 9,
            frontend_port: 53,
            backend_port: 5353,
            ..Flow::default()
        };
        let requests = || Form::ALL.iter().map(|form| flow.request(*form));
        let other_protocol = requests().map(|tuple| Tuple {
            protocol: TCP,
            ..tuple
        });
        for tuple in requests()
            .chain(other_protocol)
            .flat_map(|tuple| [tuple, tuple.reversed()])
        {
            for &form in Form::ALL {
                let (key, client_first) = FlowKey::of(&flow.request(form), form);
                let (asked, source_first) = FlowKey::of(&tuple, form);
                let indexed = (asked == key).then_some(source_first == client_first);
                assert_eq!(
                    flow.is_request(&tuple, form),
                    indexed,
                    "{tuple:?} as {form:?}"
                );
            }
        }
        for (form, flow) in [
            (
                Form::Dialled,
                Flow {
                    superseded: 1,
                    ..flow
                },
            ),
            (
                Form::Inside,
                Flow {
                    kind: FlowKind::Free as u8,
                    ..flow
                },
            ),
            (
                Form::Wire,
                Flow {
                    wire_port: 0,
                    ..flow
                },
            ),
        ] {
            assert_eq!(flow.is_request(&flow.request(form), form), None, "{form:?}");
        }
    }
}
