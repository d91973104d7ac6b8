//! What writing a set of Services would come to, worked out with no maps. Pure.

use std::collections::HashMap;

use proxy_common::service::FrontendKey;

use super::claims::Claims;
use super::rows::PortRows;
use crate::model::ServiceKey;
use crate::plan::ServicePlan;

pub struct Forecast<'a> {
    /// The entries of the `services` and `backends` tables.
    pub frontends: usize,
    pub backends: usize,
    pub conflicts: Vec<Conflict<'a>>,
}

/// Two Services ask for one frontend.
pub struct Conflict<'a> {
    pub frontend: FrontendKey,
    pub loser: &'a ServiceKey,
    pub winner: &'a ServiceKey,
}

impl<'a> Forecast<'a> {
    pub fn new(plans: &'a [(ServiceKey, ServicePlan)]) -> Self {
        let (mut claims, mut owners, mut asked) = (Claims::default(), HashMap::new(), Vec::new());
        let mut forecast = Self {
            frontends: 0,
            backends: 0,
            conflicts: Vec::new(),
        };
        for (service, plan) in plans {
            for port in &plan.ports {
                let rows = PortRows::new(service, port, None);
                forecast.backends +=
                    (rows.sets().map(|(_, set)| set.backends.len())).sum::<usize>();
                owners.insert(rows.id, service);
                let frontends = claims.replace(rows.id, rows.frontends());
                asked.extend(frontends.into_iter().map(|frontend| (frontend, rows.id)));
            }
        }
        for (frontend, port) in asked {
            match claims.winner(frontend).map(|won| won.service_port) {
                Some(winner) if winner != port => forecast.conflicts.push(Conflict {
                    frontend,
                    loser: owners[&port],
                    winner: owners[&winner],
                }),
                _ => forecast.frontends += 1,
            }
        }
        forecast
    }
}
