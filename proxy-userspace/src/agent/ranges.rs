//! Dropping traffic to the addresses of a ServiceCIDR that no Service has, as
//! kube-proxy does in its nftables mode only.

use anyhow::{Context, Result, anyhow};

use super::kernel::{Fit, Kernel};
use crate::datapath::writer::ServiceRows;
use crate::model::{Model, ServiceKey};
use crate::plan::ServicePlan;

/// Call it after the Services are written, whose addresses would be dropped until then.
/// Returns false if it must be called again, once a table has grown.
pub fn write(model: &Model, kernel: &mut Kernel, drops: bool) -> Result<bool> {
    let spared = ServicePlan {
        cluster_ips: model.foreign_ips().collect(),
        ..ServicePlan::default()
    };
    let rows = ServiceRows::new(&ServiceKey::new("", ""), &spared, None);
    let written = match kernel.fit(&rows) {
        Fit::Now => (kernel.writer)
            .write_service_ranges(model.service_cidrs().filter(|_| drops), model.foreign_ips())
            .context("can't write the Service ranges")
            .map(|()| true),
        Fit::Later => Ok(false),
        Fit::Never(_) => Err(anyhow!(
            "the table `cluster_ips` has no capacity for other proxies' Services, so unallocated Service addresses are not dropped"
        )),
    };
    if !matches!(written, Ok(true)) {
        // Dropping nothing is better than dropping another proxy's traffic.
        let _ = kernel
            .writer
            .write_service_ranges(std::iter::empty(), std::iter::empty());
    }
    written
}
