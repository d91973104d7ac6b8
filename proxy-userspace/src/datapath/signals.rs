//! The `signals` map: the epoch and the leases by which the agent controls the programs.

use std::io;

use proxy_common::node::{LONGEST_LEASE, Signal, SignalValue, lease_holds};

use super::Map;

#[derive(Clone, Debug)]
pub struct Signals(pub(super) Map<u32, SignalValue>);

impl Signals {
    fn get(&self, signal: Signal) -> io::Result<u32> {
        Ok(self.0.get(&(signal as u32))?.unwrap_or_default().value)
    }

    fn set(&self, signal: Signal, value: u32) -> io::Result<()> {
        self.0.put(&(signal as u32), &SignalValue { value })
    }

    /// Starts or renews a lease, which ends by itself if this process dies.
    pub fn lease(&self, signal: Signal) -> io::Result<()> {
        self.set(signal, super::now().plus(LONGEST_LEASE).millis | 1)
    }

    pub fn end_lease(&self, signal: Signal) -> io::Result<()> {
        self.set(signal, 0)
    }

    pub fn is_leased(&self, signal: Signal) -> io::Result<bool> {
        Ok(lease_holds(self.get(signal)?, super::now()))
    }

    pub fn set_outliers(&self, count: usize) -> io::Result<()> {
        self.set(Signal::Outliers, count as u32)
    }

    pub fn set_nodes(&self, count: usize) -> io::Result<()> {
        self.set(Signal::Nodes, count as u32)
    }

    /// Whether any Service uses direct server return.
    pub fn knows_nodes(&self) -> io::Result<bool> {
        Ok(self.get(Signal::Nodes)? != 0)
    }

    /// Has each flow of the fast path cross the stack again. Several threads call it, so the
    /// value isn't a count.
    pub fn void_records(&self) -> io::Result<()> {
        self.set(Signal::FastEpoch, fastrand::u32(..))
    }

    pub fn epoch(&self) -> io::Result<u32> {
        self.get(Signal::Epoch)
    }

    /// Makes each UDP flow of the tc path check its backend on its next packet.
    pub fn advance_epoch(&self) -> io::Result<()> {
        self.set(Signal::Epoch, self.epoch()?.wrapping_add(1))
    }
}
