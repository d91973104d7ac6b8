//! Reading the kernel's counts for a scrape.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use proxy_common::policy::Path;
use proxy_common::report::Outcome;
use proxy_common::service::{FrontendKind, ServicePortId};

use crate::datapath::connections::{self, Connection};
use crate::datapath::{Limits, Maps, nftables};
use crate::metrics::{KernelStats, PortLabels, PortStats, ServiceStats, TableUse};

pub fn read(maps: &Maps, limits: Limits) -> Result<KernelStats> {
    let drops = Outcome::ALL.iter().filter(|outcome| outcome.is_drop());
    let keeps_counters = maps.settings()?.keeps_counters != 0;
    Ok(KernelStats {
        connections: (Path::ALL.iter())
            .map(|path| Ok((path.name(), maps.connection_count(*path)?)))
            .collect::<Result<_>>()?,
        retries: [
            ("refused", maps.outcome_count(Outcome::BackendRefused)?),
            ("silent", maps.outcome_count(Outcome::BackendSilent)?),
        ],
        ejected_backends: maps.ejected_backends()?.len(),
        flow_table_overflows: maps.outcome_count(Outcome::FlowTableOverflow)?,
        conntrack_path_is_up: nftables::unserved_families().is_empty(),
        drops: drops
            .map(|outcome| Ok((outcome.name(), maps.outcome_count(*outcome)?)))
            .collect::<Result<_>>()?,
        tables: maps
            .usage()?
            .into_iter()
            .map(|(name, entries, capacity)| TableUse {
                name,
                entries,
                capacity: limits.ceiling(name, capacity).into(),
            })
            .collect(),
        services: keeps_counters.then(|| services(maps)).transpose()?,
    })
}

fn services(maps: &Maps) -> Result<ServiceStats> {
    let ports = maps.port_counters.entries()?.into_iter();
    let mut used =
        HashMap::<_, _>::from_iter(ports.map(|(id, counters)| (id, PortStats::of(counters))));
    let mut numbers = HashMap::<ServicePortId, u16>::new();
    let mut knows_open = true;
    if !used.is_empty() {
        maps.services.scan(|key, frontend| {
            if frontend.kind() != FrontendKind::NodePort
                && used.contains_key(&frontend.service_port)
            {
                numbers.insert(frontend.service_port, key.port);
            }
        })?;
        let mut count = |found: Connection| {
            let port = used.entry(found.service_port);
            port.and_modify(|port| port.open += u64::from(found.is_open_to_a_service()));
        };
        connections::scan_tc(maps, &mut count)?;
        knows_open = connections::scan_conntrack(maps, count).is_ok();
    }
    for (key, _) in maps.ejected_backends()? {
        used.entry(key.service_port)
            .and_modify(|port| port.ejected_backends += 1);
    }

    let mut ports = BTreeMap::<_, PortStats>::new();
    for (id, stats) in used {
        if let (Some(name), Some(number)) = (maps.names.get(&id)?, numbers.get(&id)) {
            let labels = PortLabels::new(name.parts(), *number);
            ports.entry(labels).or_default().add(&stats);
        }
    }
    Ok(ServiceStats {
        ports,
        knows_open,
        uncounted: [
            ("limit", maps.outcome_count(Outcome::CountersFull)?),
            ("unknown", maps.outcome_count(Outcome::EndingUnknown)?),
        ],
    })
}
