//! What a source tells the model.

use std::net::{IpAddr, SocketAddr};
use std::time::SystemTime;

use ipnet::IpNet;

use super::{Name, Node, ObjectKey, PerFamily, Service, ServiceKey, Slice};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Services,
    Slices,
    Node,
    ServiceCidrs,
}

impl Resource {
    pub const ALL: [Self; 4] = [Self::Services, Self::Slices, Self::Node, Self::ServiceCidrs];

    /// Its name in the API.
    pub fn plural(self) -> &'static str {
        match self {
            Self::Services => "services",
            Self::Slices => "endpointslices",
            Self::Node => "nodes",
            Self::ServiceCidrs => "servicecidrs",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// An object was created or changed, or is part of a list.
    Put(Object),
    /// An object was deleted, or is no longer ours to proxy.
    Delete(ObjectId),
    /// An object exists but can't be read: whatever is known of it stays.
    Unreadable(ObjectId),
    /// Every object of the resource follows. A list that breaks off is simply started again.
    ListStarted(Resource),
    ListFinished(Resource),
    /// The addresses at which the API server is reached.
    ApiServers(Vec<SocketAddr>),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Object {
    Service(ServiceKey, Box<Service>),
    /// A Service that is labelled for another proxy, and its ClusterIPs.
    ForeignService(ServiceKey, PerFamily<Option<IpAddr>>),
    Slice {
        service: ServiceKey,
        slice: Slice,
        /// When the pod or Service change behind this version happened.
        triggered_at: Option<SystemTime>,
    },
    /// The model is told only of its own.
    Node(Box<Node>),
    ServiceCidr(Name, Vec<IpNet>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ObjectId {
    Service(ServiceKey),
    Slice(ObjectKey),
    Node(Name),
    ServiceCidr(Name),
}

impl Object {
    pub fn id(&self) -> ObjectId {
        match self {
            Self::Service(key, _) | Self::ForeignService(key, _) => ObjectId::Service(key.clone()),
            Self::Slice { service, slice, .. } => ObjectId::Slice(service.sibling(&slice.name)),
            Self::Node(node) => ObjectId::Node(node.name.clone()),
            Self::ServiceCidr(name, _) => ObjectId::ServiceCidr(name.clone()),
        }
    }
}

impl ObjectId {
    pub fn resource(&self) -> Resource {
        match self {
            Self::Service(_) => Resource::Services,
            Self::Slice(_) => Resource::Slices,
            Self::Node(_) => Resource::Node,
            Self::ServiceCidr(_) => Resource::ServiceCidrs,
        }
    }
}
