//! `status` on a node whose agent runs with `--observe`.

use std::io::{self, Write};

use super::output::{Report, or_dash};
use crate::model::Printable;
use crate::observe::Observation;

impl Report for Observation {
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let (version, node) = (&self.version, &self.node);
        write!(out, "Agent\tobserving, version {version}, on {node}")?;
        if !self.awaiting.is_empty() {
            write!(out, "; still waiting to list {}", self.awaiting.join(", "))?;
        }
        write!(out, "\nSame\t{}", self.same)?;
        if self.masqueraded_by_others > 0 {
            let count = self.masqueraded_by_others;
            write!(out, ", of which other software masqueraded {count}")?;
        }
        writeln!(out, "\nDifferent\t{}", self.different)?;
        writeln!(out, "Pending\t{}", self.pending)?;
        for (reason, count) in &self.skipped {
            writeln!(out, "Skipped\t{count}, {reason}")?;
        }
        for difference in &self.differences {
            writeln!(
                out,
                "\n{}: {}\n  Connections:  {}\n  First:        {} > {} > {}\n  Why:          {}",
                or_dash(&difference.service),
                difference.reason,
                difference.connections,
                difference.client,
                difference.address,
                (difference.backend).map_or("not translated".into(), |backend| backend.to_string()),
                difference.explanation
            )?;
        }
        if let Some(cause) = &self.kube_proxy_error {
            writeln!(
                out,
                "\nNote: kube-proxy's settings are not known, so what the CNI masquerades counts as a difference: {}",
                Printable(cause)
            )?;
        }
        Ok(())
    }
}
