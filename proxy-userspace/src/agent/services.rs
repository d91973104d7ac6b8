//! Taking each changed Service from the model, through its plan, to the kernel.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use anyhow::{Context, Result};
use tokio::sync::mpsc;

use super::kernel::{Fit, Kernel};
use crate::datapath::writer::{ServiceRows, Shortfall};
use crate::http::HealthCheckPorts;
use crate::metrics::Metrics;
use crate::model::{Model, NodeFacts, ServiceKey, Slice};
use crate::plan::{self, Notice, PortPlan, ServicePlan};
use crate::source::Warning;

pub struct Services {
    metrics: Arc<Metrics>,
    health_checks: HealthCheckPorts,
    /// Those whose last write failed.
    backlog: BTreeSet<ServiceKey>,
    /// Those that wait for a table to grow.
    waiting: BTreeSet<ServiceKey>,
    /// Those that don't fit in a table that can't grow.
    refused: BTreeSet<ServiceKey>,
    with_direct_return: BTreeSet<ServiceKey>,
    /// Until then, a sync waits for the tables to grow, since readiness means that all is written.
    has_synced: bool,
    /// What has been logged of each, so that it is logged once.
    notices: HashMap<ServiceKey, Vec<Notice>>,
    warnings: Option<mpsc::Sender<Warning>>,
}

impl Services {
    pub fn new(
        metrics: Arc<Metrics>,
        health_checks: HealthCheckPorts,
        warnings: Option<mpsc::Sender<Warning>>,
    ) -> Self {
        Self {
            metrics,
            health_checks,
            backlog: BTreeSet::new(),
            waiting: BTreeSet::new(),
            refused: BTreeSet::new(),
            with_direct_return: BTreeSet::new(),
            has_synced: false,
            notices: HashMap::new(),
            warnings,
        }
    }

    pub fn has_backlog(&self, kernel: &Kernel) -> bool {
        !(self.backlog.is_empty() && (self.waiting.is_empty() || kernel.is_growing()))
    }

    pub fn has_direct_return(&self) -> bool {
        !self.with_direct_return.is_empty()
    }

    /// Has the refused Services tried again, since a table has grown or may now.
    pub fn retry_refused(&mut self) {
        self.waiting.extend(self.refused.iter().cloned());
    }

    pub fn set_node_port_addresses(&mut self, addresses: Vec<IpAddr>) {
        self.health_checks.set_addresses(addresses);
    }

    /// One Service's failure doesn't stop the others. The last is returned.
    pub fn write_changed(&mut self, model: &mut Model, kernel: &mut Kernel) -> Result<()> {
        let prunes = !self.has_synced;
        let mut changed = BTreeSet::new();
        for (key, former) in model.take_dirty().0 {
            if !former.is_some_and(|former| self.amend(&key, &former, model, kernel)) {
                changed.insert(key);
            }
        }
        changed.append(&mut self.backlog);
        if !kernel.is_growing() {
            changed.append(&mut self.waiting);
        }
        // Deletions last: an address that changes hands is then never unserved.
        let (present, deleted): (Vec<_>, Vec<_>) = changed
            .into_iter()
            .partition(|key| model.get(key).is_some());
        let mut result = self.write_all(present.into_iter().chain(deleted), model, kernel);
        if prunes && result.is_ok() {
            result = kernel
                .writer
                .prune()
                .context("can't remove what no Service has any more");
        }
        if kernel.writer.tables.take_freed() || prunes {
            let refused = self.refused.clone();
            result = result.and(self.write_all(refused.into_iter(), model, kernel));
        }
        self.metrics.refused_services.set(self.refused.len() as i64);
        self.has_synced |= result.is_ok();
        result
    }

    /// Writes only what the replacement of `former` has changed. Returns whether that was enough.
    /// After an error, the Service is written whole.
    fn amend(&self, key: &ServiceKey, former: &Slice, model: &Model, kernel: &mut Kernel) -> bool {
        let is_written = self.has_synced
            && [&self.backlog, &self.waiting, &self.refused]
                .iter()
                .all(|keys| !keys.contains(key));
        let amendment = (model.get(key).filter(|_| is_written))
            .and_then(|(service, slices)| plan::amendment(service, slices, former, model.facts()));
        amendment.is_some_and(|amendment| kernel.writer.amend(key, &amendment).unwrap_or(false))
    }

    fn write_all(
        &mut self,
        keys: impl Iterator<Item = ServiceKey>,
        model: &Model,
        kernel: &mut Kernel,
    ) -> Result<()> {
        // The usual sets are written as if no node were ejected, so that the
        // kernel can go back to them by itself.
        let facts = model.facts();
        let unejected = (!facts.ejected.is_empty()).then(|| NodeFacts {
            ejected: Default::default(),
            ..facts.clone()
        });
        let mut result = Ok(());
        for key in keys {
            let plan_with = |facts| plan::plan_with(model, &key, facts);
            let plan = plan_with(unejected.as_ref().unwrap_or(facts));
            let failover = unejected.as_ref().and_then(|_| plan_with(facts));
            if let Err(error) = self.write(&key, plan, failover.as_ref(), kernel) {
                result = Err(error.context(format!("can't write the Service {key}")));
                self.backlog.insert(key);
            }
        }
        result
    }

    fn write(
        &mut self,
        key: &ServiceKey,
        plan: Option<ServicePlan>,
        failover: Option<&ServicePlan>,
        kernel: &mut Kernel,
    ) -> Result<()> {
        let mut lacks = None;
        match &plan {
            Some(plan) => {
                let mut rows = ServiceRows::new(key, plan, failover);
                let fit = match self.has_synced {
                    true => kernel.fit(&rows),
                    false => kernel.wait_for_fit(&rows),
                };
                match fit {
                    Fit::Now => {}
                    // It keeps all that it has. Half of a change could leave it unserved.
                    Fit::Later => {
                        self.waiting.insert(key.clone());
                        return Ok(());
                    }
                    Fit::Never(shortfall) => {
                        lacks = Some(shortfall);
                        kernel.writer.trim(&mut rows);
                    }
                }
                kernel.writer.write(key, &rows)?;
            }
            None => kernel.writer.remove(key)?,
        }
        if (plan.iter().flat_map(|plan| &plan.ports)).any(PortPlan::has_direct_return) {
            self.with_direct_return.insert(key.clone());
        } else {
            self.with_direct_return.remove(key);
        }
        self.note_refusal(key, lacks, plan.is_some());
        self.metrics.sync.planned(key, plan.as_ref());
        self.health_checks
            .update(key, plan.as_ref().and_then(|plan| plan.health_check));
        self.log_notices(key, plan.map(|plan| plan.notices).unwrap_or_default());
        Ok(())
    }

    fn note_refusal(&mut self, key: &ServiceKey, lacks: Option<Shortfall>, exists: bool) {
        match lacks {
            None => {
                if self.refused.remove(key) && exists {
                    tracing::info!(service = %key, "programmed, now that there is capacity");
                }
            }
            Some(Shortfall { table, needed }) => {
                if self.refused.insert(key.clone()) {
                    tracing::error!(service = %key, "refused: the table `{}` is full, and would need {needed} entries. The Service keeps what it has, and gets the rest once there is capacity", table.name());
                    self.warn(
                        key,
                        "TableFull",
                        format!(
                            "the proxy's table `{}` is full, so the Service is not served whole",
                            table.name()
                        ),
                    );
                }
            }
        }
    }

    /// One that finds the queue full is only in the log.
    fn warn(&self, key: &ServiceKey, reason: &'static str, message: String) {
        if let Some(warnings) = &self.warnings {
            let service = key.clone();
            let _ = warnings.try_send(Warning {
                service,
                reason,
                message,
            });
        }
    }

    fn log_notices(&mut self, key: &ServiceKey, notices: Vec<Notice>) {
        let logged = self.notices.remove(key).unwrap_or_default();
        for notice in notices.iter().filter(|notice| !logged.contains(notice)) {
            tracing::warn!(service = %key, "{notice}");
            self.warn(key, notice.reason(), notice.to_string());
        }
        if !notices.is_empty() {
            self.notices.insert(key.clone(), notices);
        }
    }
}
