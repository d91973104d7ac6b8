//! How netfilter rules read a backend's address out of a BPF program.
//!
//! A rule can only ask a program yes or no. So the rules write a guess at the backend
//! over the packet's source, and ask which of its bits to flip. For each byte of the
//! address and then the port, they ask whether it is wrong. If it is, they ask about
//! each of its eight bits, lowest first. Before all that, three questions pick a guess at the port.

use crate::net::Ip;

/// The bits in which a guess is wrong: 16 bytes of address, and then 2 of port.
pub type Difference = [u64; 3];

#[inline(always)]
pub fn difference(guess: (Ip, u16), backend: (Ip, u16)) -> Difference {
    let ([a, b], [c, d]) = (guess.0.halves(), backend.0.halves());
    let port = bytemuck::cast([(guess.1 ^ backend.1).to_be(), 0, 0, 0]);
    [a ^ c, b ^ d, port]
}

/// The guesses at a backend's port, by their number. Number 0 stands for the frontend's own port.
/// A wrong guess only costs more questions.
pub const PORT_GUESSES: [u16; 1 << PORT_QUESTIONS] = [0, 80, 443, 3000, 8000, 8080, 8443, 9090];
pub const PORT_QUESTIONS: u32 = 3;

/// What answers the questions from [`Question::PORT_GUESS`] on: the bits of a guess's number,
/// lowest first.
#[inline(always)]
pub fn port_guess(backend_port: u16) -> Difference {
    let mut number = 0;
    for (index, port) in PORT_GUESSES.into_iter().enumerate() {
        number |= index as u8 * u8::from(port == backend_port);
    }
    [bytemuck::cast([number, 0, 0, 0, 0, 0, 0, 0]), 0, 0]
}

/// The question that the rules ask next: a byte's index times 16, plus 0 to ask whether
/// it is wrong, or 1 to 8 to ask about a bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Question(pub u32);

impl Question {
    pub const PORT_GUESS: Self = Self(1);

    #[inline(always)]
    pub fn first_for(address: Ip) -> Self {
        Self(if address.is_v4() { 12 << 4 } else { 0 })
    }

    /// The index of the byte of the [`Difference`] that this is about.
    #[inline(always)]
    pub const fn byte(self) -> usize {
        (self.0 >> 4) as usize
    }

    /// The answer, given that byte, and the question after it.
    #[inline(always)]
    pub const fn answer(self, byte: u8) -> (bool, Self) {
        let (next_bit, next_byte) = (Self(self.0 + 1), Self((self.0 | 15) + 1));
        match self.0 & 15 {
            0 if byte == 0 => (false, next_byte),
            0 => (true, next_bit),
            step => (
                (byte as u32 >> (step - 1)) & 1 != 0,
                if step == 8 { next_byte } else { next_bit },
            ),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Does what the rules do.
    fn read_out(guess: (Ip, u16), backend: (Ip, u16)) -> (Ip, u16) {
        let wrong: [u8; 24] = bytemuck::cast(difference(guess, backend));
        let mut question = Question::first_for(backend.0);
        let first = question.byte();
        let mut ask = || {
            let answer;
            (answer, question) = question.answer(wrong[question.byte()]);
            answer
        };
        let (mut address, mut port) = (guess.0, guess.1.to_be_bytes());
        for byte in address.octets[first..].iter_mut().chain(&mut port) {
            if ask() {
                (0..8).for_each(|bit| *byte ^= u8::from(ask()) << bit);
            }
        }
        (address, u16::from_be_bytes(port))
    }

    #[test]
    fn a_common_port_is_guessed_and_any_other_is_left_to_the_frontend() {
        for port in 1..=u16::MAX {
            let bytes: [u8; 24] = bytemuck::cast(port_guess(port));
            let (mut question, mut number) = (Question::PORT_GUESS, 0);
            for bit in 0..PORT_QUESTIONS {
                let answer;
                (answer, question) = question.answer(bytes[question.byte()]);
                number |= usize::from(answer) << bit;
            }
            let expected = if PORT_GUESSES.contains(&port) {
                port
            } else {
                0
            };
            assert_eq!(PORT_GUESSES[number], expected);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_guess_becomes_the_backend(guess: [u32; 4], change: [u32; 4], mask: u32, ports: [u16; 2]) {
            let backend: [u32; 4] = core::array::from_fn(|at| guess[at] ^ (change[at] & mask));
            let v6 = (Ip::from_words(guess), Ip::from_words(backend));
            let v4 = (Ip::from_v4(guess[0]), Ip::from_v4(backend[0]));
            for (guess, backend) in [v4, v6] {
                prop_assert_eq!(read_out((guess, ports[0]), (backend, ports[1])), (backend, ports[1]));
            }
        }
    }
}
