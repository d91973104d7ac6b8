//! What runs at the operator's terminal, on a node or away from it. None of it needs Linux.

pub mod options;
pub mod sample;
mod screen;
mod table;
pub mod top;
