//! Writing a [`Spec`] to the cluster, and keeping the two in step.

use std::ops::Deref;

use anyhow::Result;

use crate::publisher::Published;
use crate::{Cluster, Spec};

/// A Service that exists in the cluster, and reads as its [`Spec`]. Dropping it deletes it.
pub struct Service<'c> {
    cluster: &'c Cluster,
    spec: Spec,
    published: Published,
}

impl Cluster {
    /// Creates a Service as `describe` leaves it, and waits until every proxy serves it.
    pub fn service(
        &self,
        name: &str,
        describe: impl FnOnce(&mut Spec) -> &mut Spec,
    ) -> Result<Service<'_>> {
        let service = self.service_nowait(name, describe)?;
        self.settle()?;
        Ok(service)
    }

    pub fn service_nowait(
        &self,
        name: &str,
        describe: impl FnOnce(&mut Spec) -> &mut Spec,
    ) -> Result<Service<'_>> {
        let mut service = Service {
            cluster: self,
            spec: self.spec(name),
            published: Published::default(),
        };
        service.change_nowait(describe)?;
        Ok(service)
    }
}

impl Service<'_> {
    /// Edits the Service and its slices, and waits until every proxy has acted on that.
    pub fn change(&mut self, edit: impl FnOnce(&mut Spec) -> &mut Spec) -> Result<()> {
        self.change_nowait(edit)?;
        self.cluster.settle()
    }

    /// Writes only the objects that the edit changes.
    pub fn change_nowait(&mut self, edit: impl FnOnce(&mut Spec) -> &mut Spec) -> Result<()> {
        edit(&mut self.spec);
        self.published
            .update(&self.cluster.publisher, &mut self.spec)
    }

    /// Deletes it, waits until every proxy has acted on that, and returns what it was.
    pub fn delete(mut self) -> Result<Spec> {
        self.published
            .replace(&self.cluster.publisher, Vec::new())?;
        self.cluster.settle()?;
        Ok(self.spec.clone())
    }

    /// Leaves it in the cluster for good.
    pub fn keep(mut self) -> Spec {
        self.published = Published::default();
        self.spec.clone()
    }
}

impl Deref for Service<'_> {
    type Target = Spec;

    fn deref(&self) -> &Spec {
        &self.spec
    }
}

impl Drop for Service<'_> {
    fn drop(&mut self) {
        // A Service left behind has addresses that nothing else uses.
        let _ = self.published.replace(&self.cluster.publisher, Vec::new());
    }
}
