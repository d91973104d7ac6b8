//! Listing connections for a person, who is told of what can't be read.

use anyhow::Result;

use super::output;
use crate::datapath::Maps;
use crate::datapath::connections::{self, Connection};

pub fn scan(maps: &Maps, mut visit: impl FnMut(Connection)) -> Result<()> {
    connections::scan_tc(maps, &mut visit)?;
    if let Err(error) = connections::scan_conntrack(maps, visit) {
        output::remark(&format!(
            "The socket and conntrack paths' connections are left out: {error:#}."
        ));
    }
    Ok(())
}
