//! Pods that fail while their Service still lists them, and counting what reaches them.

use anyhow::{Context, Result};

use crate::{BACKEND_PORT, Backend, Endpoint, Host, Node, eventually};

impl Node {
    /// A pod whose process has gone, so its kernel refuses. It [counts SYNs](Host::count_syns).
    pub fn crashed_pod(&self, name: &str) -> Result<Host> {
        let pod = self.pod(name)?;
        pod.count_syns().map(|()| pod)
    }

    /// A pod that answers nothing on [`BACKEND_PORT`]. It counts SYNs too.
    pub fn silent_pod(&self, name: &str) -> Result<Host> {
        let pod = self.crashed_pod(name)?;
        let rule = format!("type filter hook input priority 0; th dport {BACKEND_PORT} drop");
        pod.nft(&format!(
            "table inet silence {{ chain input {{ {rule}; }}; }}"
        ))?;
        Ok(pod)
    }
}

impl Backend {
    /// Makes it a [crashed pod](Node::crashed_pod).
    pub fn crash(self) -> Result<Host> {
        let (pod, direct) = (Host::clone(&self), self.direct());
        drop(self);
        // A program that another thread is starting holds the listeners until it has started.
        eventually(|| pod.is_refused(direct.tcp()))?;
        pod.count_syns().map(|()| pod)
    }
}

impl Host {
    /// A ready endpoint at its [`BACKEND_PORT`], whether or not anything listens there.
    pub fn listed(&self) -> Endpoint {
        Endpoint::at(self, BACKEND_PORT)
    }

    /// Starts counting the SYNs that come to [`BACKEND_PORT`].
    pub fn count_syns(&self) -> Result<()> {
        self.nft(&format!(
            "table inet syns {{
                counter seen {{}}
                chain input {{
                    type filter hook input priority -1
                    tcp dport {BACKEND_PORT} tcp flags & (syn | ack) == syn counter name seen
                }}
            }}"
        ))
        .map(drop)
    }

    pub fn syns(&self) -> Result<usize> {
        self.packets_in("inet syns seen")
    }

    /// The value of an nftables counter, given by its family, table and name.
    pub fn packets_in(&self, counter: &str) -> Result<usize> {
        let listing = self.nft(&format!("list counter {counter}"))?;
        let mut words = listing
            .split_whitespace()
            .skip_while(|word| *word != "packets");
        Ok(words.nth(1).context("no count")?.parse()?)
    }
}
