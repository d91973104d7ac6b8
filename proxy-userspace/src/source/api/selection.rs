//! The requests for one resource, in the form that this server's version takes.

use http::Request;
use kube::core::params::{ListParams, WatchParams};

use super::failure::Failure;
use crate::model::Resource;

/// The objects of one resource that concern us.
pub struct Selection {
    pub resource: Resource,
    group: &'static str,
    labels: Option<String>,
    fields: Option<String>,
}

const NETWORKING: &str = "apis/networking.k8s.io/v1";
const NETWORKING_BETA: &str = "apis/networking.k8s.io/v1beta1";

impl Selection {
    pub fn new(resource: Resource, node_name: &str) -> Self {
        let (group, labels, fields) = match resource {
            Resource::Services => (
                "api/v1",
                // Other proxies' Services too: their addresses must not be taken for unallocated.
                None,
                Some("spec.clusterIP!=None".into()),
            ),
            Resource::Slices => (
                "apis/discovery.k8s.io/v1",
                Some("!service.kubernetes.io/headless"),
                None,
            ),
            Resource::Node => ("api/v1", None, Some(format!("metadata.name={node_name}"))),
            Resource::ServiceCidrs => (NETWORKING, None, None),
        };
        Self {
            resource,
            group,
            labels: labels.map(Into::into),
            fields,
        }
    }

    pub fn all_nodes() -> Self {
        Self {
            fields: None,
            ..Self::new(Resource::Node, "")
        }
    }

    /// Whether a list grows with the cluster. The others cost no more than any request.
    pub fn is_large(&self) -> bool {
        self.is_namespaced() || (self.resource == Resource::Node && self.fields.is_none())
    }

    pub fn is_namespaced(&self) -> bool {
        matches!(self.resource, Resource::Services | Resource::Slices)
    }

    /// Changes to what an older server takes, if `failure` calls for that.
    pub fn fall_back(&mut self, failure: &Failure) -> bool {
        match (self.resource, failure.code()) {
            // Before 1.31 there is no such selector. Decoding skips headless Services anyway.
            (Resource::Services, Some(400)) => self.fields.take().is_some(),
            // 1.31 and 1.32 have only the beta. If that is missing too, the next try starts over.
            (Resource::ServiceCidrs, Some(404)) => {
                let was_stable = self.group == NETWORKING;
                self.group = if was_stable {
                    NETWORKING_BETA
                } else {
                    NETWORKING
                };
                was_stable
            }
            _ => false,
        }
    }

    pub fn list(&self, params: ListParams) -> Result<Request<Vec<u8>>, Failure> {
        let params = ListParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..params
        };
        Ok(self.url("").list(&params)?)
    }

    pub fn watch(&self, version: &str, seconds: u32) -> Result<Request<Vec<u8>>, Failure> {
        let params = WatchParams {
            label_selector: self.labels.clone(),
            field_selector: self.fields.clone(),
            ..WatchParams::default().timeout(seconds)
        };
        Ok(self.url("").watch(&params, version)?)
    }

    /// A list that has etcd's current version for a namespaced resource. It reads a single key,
    /// which need not exist.
    pub fn current_version(&self) -> Result<Request<Vec<u8>>, Failure> {
        let params = ListParams::default().fields("metadata.name=kubernetes");
        Ok(self.url("namespaces/default/").list_metadata(&params)?)
    }

    /// A list of one object that says how many more there are, which it only does with no selector.
    /// Older servers also leave that out of a list of metadata.
    pub fn count(&self) -> Result<Request<Vec<u8>>, Failure> {
        let params = ListParams::default().limit(1);
        Ok(self.url("").list(&params)?)
    }

    fn url(&self, scope: &str) -> kube::core::Request {
        kube::core::Request::new(format!("/{}/{scope}{}", self.group, self.resource.plural()))
    }
}
