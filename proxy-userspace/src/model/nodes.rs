//! The nodes that endpoints are on.

use std::collections::HashMap;
use std::net::IpAddr;

use super::name::NodeName;
use super::records::Slice;

/// Each Node's primary IP in each family.
pub type NodeAddresses = HashMap<NodeName, Vec<IpAddr>>;

/// A reference count for each node, so that listing them needs no pass over the endpoints.
#[derive(Default)]
pub struct EndpointNodes(HashMap<NodeName, usize>);

impl EndpointNodes {
    pub fn add(&mut self, slice: &Slice) {
        for node in nodes_of(slice) {
            *self.0.entry(node.clone()).or_default() += 1;
        }
    }

    pub fn remove(&mut self, slice: &Slice) {
        for node in nodes_of(slice) {
            match self.0.get_mut(node) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(self.0.remove(node)),
            }
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &NodeName> {
        self.0.keys()
    }
}

fn nodes_of(slice: &Slice) -> impl Iterator<Item = &NodeName> {
    (slice.endpoints.iter()).filter_map(|endpoint| endpoint.node.as_ref())
}
