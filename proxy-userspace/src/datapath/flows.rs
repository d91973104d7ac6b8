//! The tc path's flow table, read and changed under the locks that the programs take.

use std::io;
use std::sync::Arc;

use bytemuck::{bytes_of, bytes_of_mut, pod_read_unaligned};
use proxy_common::flow::{Bucket, Flow, WAYS};

use super::sys::{Access, RawMap};

#[derive(Clone, Debug)]
pub struct FlowTable(pub(super) Arc<RawMap>);

impl FlowTable {
    /// The number of flows that it has places for.
    pub fn capacity(&self) -> u32 {
        self.0.capacity * WAYS as u32
    }

    /// Shows `visit` each flow with the index of its bucket, expired or not.
    pub fn scan(&self, mut visit: impl FnMut(u32, &Flow)) -> io::Result<()> {
        self.0.scan_as(Access::Locked, |index, bucket| {
            let bucket: Bucket = pod_read_unaligned(bucket);
            bucket
                .iter()
                .for_each(|flow| visit(pod_read_unaligned(index), flow));
        })
    }

    pub(super) fn get(&self, index: u32) -> io::Result<Bucket> {
        let mut bucket = Bucket::default();
        (self.0).get_as(Access::Locked, bytes_of(&index), bytes_of_mut(&mut bucket))?;
        Ok(bucket)
    }

    /// What a program does to the bucket meanwhile is undone.
    pub(super) fn change<T>(
        &self,
        index: u32,
        change: impl FnOnce(&mut Bucket) -> T,
    ) -> io::Result<T> {
        let mut bucket = self.get(index)?;
        let result = change(&mut bucket);
        (self.0).put_as(Access::Locked, bytes_of(&index), bytes_of(&bucket))?;
        Ok(result)
    }
}
