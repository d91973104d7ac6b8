//! What the cluster wants, as slim records, and which Services have changed since they were last
//! planned.

mod dirty;
mod event;
mod facts;
mod name;
mod net;
mod nodes;
mod records;
#[cfg(test)]
pub(crate) mod samples;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::mem;
use std::net::IpAddr;
use std::time::SystemTime;

use ipnet::IpNet;

pub use dirty::Dirty;
pub use event::{Event, Object, ObjectId, Resource};
pub use facts::NodeFacts;
pub use name::{Name, NodeName, ObjectKey, Printable, ServiceKey};
pub use net::{Family, PerFamily, parse_cidr, parse_ip};
use nodes::EndpointNodes;
pub use nodes::NodeAddresses;
pub use records::{
    BadAnnotation, Endpoint, Hints, InvalidValue, Node, Policy, Protocol, Service, ServicePort,
    Slice, SlicePort, SplitTarget, Steering,
};

pub struct Model {
    facts: NodeFacts,
    node: Option<Node>,
    entries: HashMap<ServiceKey, Entry>,
    /// The Service that each slice names. A label edit can move a slice to another.
    slice_owners: HashMap<ObjectKey, Name>,
    endpoint_nodes: EndpointNodes,
    /// Each target of a split, with a Service that sends it a share.
    splits: BTreeSet<(ServiceKey, Name)>,
    service_cidrs: BTreeMap<Name, Vec<IpNet>>,
    /// The ClusterIPs of other proxies' Services. No key here has a Service in `entries`.
    foreign: HashMap<ServiceKey, PerFamily<Option<IpAddr>>>,
    listed: HashSet<Resource>,
    lists: HashMap<Resource, List>,
    dirty: Dirty,
    node_changed: bool,
    ranges_changed: bool,
    changes: Changes,
}

/// A Service and its slices, either of which may arrive first.
#[derive(Default)]
struct Entry {
    service: Option<Box<Service>>,
    /// Sorted by name, so that plans don't depend on the order of arrival.
    slices: Vec<Slice>,
}

/// A list in progress. It takes effect only once it is whole: half of it could show an endpoint
/// leaving one slice and not yet its arrival in another. Only the differences are held back, so
/// there is no second copy of the cluster.
struct List {
    unseen: HashSet<ObjectId>,
    changed: Vec<Object>,
}

/// What has happened since the last [`Model::take_changes`], for the metrics.
#[derive(Debug, Default, PartialEq)]
pub struct Changes {
    pub services: u64,
    pub slices: u64,
    /// When the causes of the slice changes happened, for those that say.
    pub triggers: Vec<(Family, SystemTime)>,
}

impl Model {
    pub fn new(mut facts: NodeFacts) -> Self {
        facts.primary_ips = PerFamily::first_of(
            facts
                .bind_address
                .into_iter()
                .chain(facts.primary_ips.ips()),
        );
        Self {
            facts,
            node: None,
            entries: HashMap::new(),
            slice_owners: HashMap::new(),
            endpoint_nodes: EndpointNodes::default(),
            splits: BTreeSet::new(),
            service_cidrs: BTreeMap::new(),
            foreign: HashMap::new(),
            listed: HashSet::new(),
            lists: HashMap::new(),
            dirty: Dirty::default(),
            node_changed: false,
            ranges_changed: false,
            changes: Changes::default(),
        }
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Put(object) => self.offer(object),
            Event::Delete(id) => match self.lists.get_mut(&id.resource()) {
                Some(list) => drop(list.unseen.insert(id)),
                None => self.delete(id),
            },
            Event::Unreadable(id) => {
                if let Some(list) = self.lists.get_mut(&id.resource()) {
                    list.unseen.remove(&id);
                }
            }
            Event::ListStarted(resource) => {
                let list = List {
                    unseen: self.ids(resource),
                    changed: Vec::new(),
                };
                self.lists.insert(resource, list);
            }
            Event::ListFinished(resource) => {
                if let Some(list) = self.lists.remove(&resource) {
                    list.changed.into_iter().for_each(|object| self.put(object));
                    list.unseen.into_iter().for_each(|id| self.delete(id));
                    self.listed.insert(resource);
                }
            }
            Event::ApiServers(addresses) if addresses == self.facts.api_servers => {}
            Event::ApiServers(addresses) => {
                self.facts.api_servers = addresses;
                self.dirty_where(|service, _| {
                    !service.external_ips.is_empty() || !service.load_balancer_ips.is_empty()
                });
            }
        }
    }

    /// Whether every resource has been listed once. Until then the view is partial, and nothing
    /// may be written or pruned from it.
    pub fn is_synced(&self) -> bool {
        self.listed.len() == Resource::ALL.len()
    }

    /// The resources whose first list is still awaited.
    pub fn awaited(&self) -> impl Iterator<Item = Resource> {
        Resource::ALL
            .into_iter()
            .filter(|resource| !self.listed.contains(resource))
    }

    /// The Services whose plans may have changed, deleted ones included.
    pub fn take_dirty(&mut self) -> Dirty {
        let mut dirty = mem::take(&mut self.dirty);
        if !self.splits.is_empty() {
            let first = Name::new("");
            let senders = |target: &ServiceKey| {
                let splits = self.splits.range((target.clone(), first.clone())..);
                let own = splits.take_while(|(found, _)| found == target);
                Vec::from_iter(own.map(|(target, sender)| target.sibling(sender)))
            };
            let senders = Vec::from_iter(dirty.0.keys().flat_map(senders));
            senders.into_iter().for_each(|sender| dirty.insert(sender));
        }
        dirty
    }

    pub fn has_dirty(&self) -> bool {
        !self.dirty.0.is_empty()
    }

    /// Whether our Node has changed since the last call.
    pub fn take_node_changed(&mut self) -> bool {
        mem::take(&mut self.node_changed)
    }

    /// Whether the ServiceCIDRs or the foreign ClusterIPs have changed since the last call.
    pub fn take_ranges_changed(&mut self) -> bool {
        mem::take(&mut self.ranges_changed)
    }

    pub fn take_changes(&mut self) -> Changes {
        mem::take(&mut self.changes)
    }

    /// Every Service, in no particular order.
    pub fn keys(&self) -> impl Iterator<Item = &ServiceKey> {
        self.entries
            .iter()
            .filter(|(_, entry)| entry.service.is_some())
            .map(|(key, _)| key)
    }

    pub fn get(&self, key: &ServiceKey) -> Option<(&Service, &[Slice])> {
        let entry = self.entries.get(key)?;
        Some((entry.service.as_deref()?, &entry.slices))
    }

    /// Every node that has an endpoint, in no particular order.
    pub fn endpoint_nodes(&self) -> impl Iterator<Item = &NodeName> {
        self.endpoint_nodes.iter()
    }

    /// Every endpoint of every Service.
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        (self.entries.values()).flat_map(|entry| endpoints(&entry.slices))
    }

    /// The endpoints of a Service and of the targets of its split.
    pub fn endpoints_of(&self, key: &ServiceKey) -> impl Iterator<Item = &Endpoint> {
        let own = self.get(key);
        let targets = own
            .into_iter()
            .flat_map(|(service, _)| service.split_targets());
        let targets = targets.filter_map(|target| self.get(&key.sibling(&target.service)));
        (own.into_iter().chain(targets)).flat_map(|(_, slices)| endpoints(slices))
    }

    pub fn facts(&self) -> &NodeFacts {
        &self.facts
    }

    /// Our Node, if it exists.
    pub fn node(&self) -> Option<&Node> {
        self.node.as_ref()
    }

    pub fn service_cidrs(&self) -> impl Iterator<Item = IpNet> {
        self.service_cidrs.values().flatten().copied()
    }

    /// The ClusterIPs of the Services that are labelled for another proxy.
    pub fn foreign_ips(&self) -> impl Iterator<Item = IpAddr> {
        self.foreign.values().flat_map(|ips| ips.ips())
    }

    pub fn is_foreign(&self, key: &ServiceKey) -> bool {
        self.foreign.contains_key(key)
    }

    /// Replaces the set of dead nodes.
    pub fn set_ejected(&mut self, ejected: HashSet<NodeName>) {
        let flipped: HashSet<_> = ejected
            .symmetric_difference(&self.facts.ejected)
            .cloned()
            .collect();
        self.facts.ejected = ejected;
        if !flipped.is_empty() {
            self.dirty_where(|_, slices| {
                endpoints(slices)
                    .filter_map(|e| e.node.as_ref())
                    .any(|node| flipped.contains(node))
            });
        }
    }

    fn offer(&mut self, object: Object) {
        let id = object.id();
        let resource = id.resource();
        let known = self.holds(&object);
        if let Some(list) = self.lists.get_mut(&resource) {
            list.unseen.remove(&id);
            // Nobody acts on the model before its first lists are in, so those needn't wait.
            if !known && self.listed.contains(&resource) {
                return list.changed.push(object);
            }
        }
        if !known {
            self.put(object);
        }
    }

    fn holds(&self, object: &Object) -> bool {
        match object {
            Object::Service(key, service) => {
                self.get(key).is_some_and(|(held, _)| *held == **service)
            }
            Object::ForeignService(key, ips) => self.foreign.get(key) == Some(ips),
            Object::Slice { service, slice, .. } => self
                .entries
                .get(service)
                .is_some_and(|entry| entry.slices.contains(slice)),
            Object::Node(node) => self.node.as_ref() == Some(node),
            Object::ServiceCidr(name, cidrs) => self.service_cidrs.get(name) == Some(cidrs),
        }
    }

    fn ids(&self, resource: Resource) -> HashSet<ObjectId> {
        match resource {
            Resource::Services => self
                .keys()
                .chain(self.foreign.keys())
                .cloned()
                .map(ObjectId::Service)
                .collect(),
            Resource::Slices => self
                .slice_owners
                .keys()
                .cloned()
                .map(ObjectId::Slice)
                .collect(),
            Resource::Node => HashSet::from_iter(
                self.node
                    .iter()
                    .map(|node| ObjectId::Node(node.name.clone())),
            ),
            Resource::ServiceCidrs => self
                .service_cidrs
                .keys()
                .cloned()
                .map(ObjectId::ServiceCidr)
                .collect(),
        }
    }

    fn put(&mut self, object: Object) {
        match object {
            Object::Service(key, service) => {
                self.ranges_changed |= self.foreign.remove(&key).is_some();
                self.take_service(&key);
                self.splits.extend(splits_of(&key, &service));
                self.entries.entry(key.clone()).or_default().service = Some(service);
                self.dirty.insert(key);
                self.changes.services += 1;
            }
            Object::ForeignService(key, ips) => {
                self.delete(ObjectId::Service(key.clone()));
                self.foreign.insert(key, ips);
                self.ranges_changed = true;
            }
            Object::Slice {
                service,
                slice,
                triggered_at,
            } => {
                if let Some(time) = triggered_at.filter(|_| self.is_synced()) {
                    self.changes.triggers.push((slice.family, time));
                }
                self.put_slice(service, slice);
                self.changes.slices += 1;
            }
            Object::Node(node) => self.put_node(*node),
            Object::ServiceCidr(name, cidrs) => {
                self.service_cidrs.insert(name, cidrs);
                self.ranges_changed = true;
            }
        }
    }

    fn put_slice(&mut self, service: ServiceKey, slice: Slice) {
        let former = self
            .slice_owners
            .insert(service.sibling(&slice.name), service.name.clone());
        if let Some(former) = former.filter(|former| *former != service.name) {
            self.take_slice_from(service.sibling(&former), &slice.name);
        }
        self.endpoint_nodes.add(&slice);
        let entry = self.entries.entry(service.clone()).or_default();
        let former = match (entry.slices).binary_search_by(|held| held.name.cmp(&slice.name)) {
            Ok(index) => Some(mem::replace(&mut entry.slices[index], slice)),
            Err(index) => {
                // Most Services have one slice, and a Vec would start with a capacity of four.
                entry.slices.reserve_exact(1);
                entry.slices.insert(index, slice);
                None
            }
        };
        former
            .iter()
            .for_each(|former| self.endpoint_nodes.remove(former));
        match former {
            _ if entry.service.is_none() => {}
            Some(former) if entry.slices.len() > 1 => self.dirty.note_replaced(service, former),
            _ => self.dirty.insert(service),
        }
    }

    fn put_node(&mut self, node: Node) {
        let primary_ips = PerFamily::first_of(
            self.facts
                .bind_address
                .into_iter()
                .chain(node.primary_ips.ips()),
        );
        if self.facts.primary_ips != primary_ips {
            self.facts.primary_ips = primary_ips;
            self.dirty_where(|service, _| !service.source_ranges.is_empty());
        }
        if self.facts.zone != node.zone {
            self.facts.zone.clone_from(&node.zone);
            self.dirty_where(|_, slices| {
                endpoints(slices).any(|endpoint| endpoint.hints.is_some())
            });
        }
        self.facts.pod_cidrs.clone_from(&node.pod_cidrs);
        self.node = Some(node);
        self.node_changed = true;
    }

    fn delete(&mut self, id: ObjectId) {
        match id {
            ObjectId::Service(key) => {
                self.ranges_changed |= self.foreign.remove(&key).is_some();
                if self.take_service(&key).is_some() {
                    self.drop_if_empty(&key);
                    self.dirty.insert(key);
                    self.changes.services += 1;
                }
            }
            ObjectId::Slice(key) => {
                if let Some(owner) = self.slice_owners.remove(&key) {
                    self.take_slice_from(key.sibling(&owner), &key.name);
                    self.changes.slices += 1;
                }
            }
            // The facts stay: the machine is where it was, and its pods may still be running.
            ObjectId::Node(_) => self.node_changed |= self.node.take().is_some(),
            ObjectId::ServiceCidr(name) => {
                self.ranges_changed |= self.service_cidrs.remove(&name).is_some()
            }
        }
    }

    fn take_service(&mut self, key: &ServiceKey) -> Option<Box<Service>> {
        let service = self.entries.get_mut(key)?.service.take()?;
        for split in splits_of(key, &service) {
            self.splits.remove(&split);
        }
        Some(service)
    }

    fn take_slice_from(&mut self, service: ServiceKey, slice: &Name) {
        let Some(entry) = self.entries.get_mut(&service) else {
            return;
        };
        for taken in entry.slices.extract_if(.., |held| held.name == *slice) {
            self.endpoint_nodes.remove(&taken);
        }
        if entry.service.is_some() {
            self.dirty.insert(service);
        } else {
            self.drop_if_empty(&service);
        }
    }

    fn drop_if_empty(&mut self, key: &ServiceKey) {
        if self
            .entries
            .get(key)
            .is_some_and(|entry| entry.service.is_none() && entry.slices.is_empty())
        {
            self.entries.remove(key);
        }
    }

    fn dirty_where(&mut self, affected: impl Fn(&Service, &[Slice]) -> bool) {
        for (key, entry) in &self.entries {
            if entry
                .service
                .as_ref()
                .is_some_and(|service| affected(service, &entry.slices))
            {
                self.dirty.insert(key.clone());
            }
        }
    }
}

fn endpoints(slices: &[Slice]) -> impl Iterator<Item = &Endpoint> {
    slices.iter().flat_map(|slice| &slice.endpoints)
}

fn splits_of(key: &ServiceKey, service: &Service) -> impl Iterator<Item = (ServiceKey, Name)> {
    (service.split_targets().iter()).map(|target| (key.sibling(&target.service), key.name.clone()))
}
