//! Trying a failed handshake on another backend, whichever path sent its SYN.
//!
//! A retry is the client's SYN coming again, to be decided again without the backends that have
//! failed it. If the backend is silent, the client sends it. If the backend refuses, that is kept
//! from the client, and [`resend`] has the SYN come again at once.

pub mod answer;
pub mod attempt;
mod failure;
pub mod resend;
pub mod socket;
pub mod unanswered;
