//! Values that are read at each scrape.

use std::time::SystemTime;

use nix::sys::resource::{Resource, getrlimit};
use procfs::process::Process;

use super::registrar::{Registrar, unix_seconds};
use super::services::ServiceStats;

#[derive(Clone, Debug)]
pub struct KernelStats {
    /// Connections given a backend, by path.
    pub connections: Vec<(&'static str, u64)>,
    /// Handshakes that were tried again, by what the backend had done.
    pub retries: [(&'static str, u64); 2],
    pub ejected_backends: usize,
    pub flow_table_overflows: u64,
    pub conntrack_path_is_up: bool,
    /// Packets dropped or refused, by reason.
    pub drops: Vec<(&'static str, u64)>,
    pub tables: Vec<TableUse>,
    /// `None` if they are turned off.
    pub services: Option<ServiceStats>,
}

#[derive(Clone, Debug)]
pub struct TableUse {
    pub name: &'static str,
    pub entries: u64,
    pub capacity: u64,
}

pub(super) fn kernel(registry: &Registrar, stats: KernelStats) {
    let connections = registry.counters(
        "ebpf_proxy_connections_total",
        "New connections that were given a backend.",
        &["path"],
    );
    for (path, count) in stats.connections {
        connections.with_label_values(&[path]).inc_by(count);
    }
    let retries = registry.counters(
        "ebpf_proxy_connect_retries_total",
        "Failed TCP handshakes that were tried on another backend.",
        &["reason"],
    );
    for (reason, count) in stats.retries {
        retries.with_label_values(&[reason]).inc_by(count);
    }
    registry.constant(
        "ebpf_proxy_ejected_backends",
        "Backends that are ejected now, for one client or for all.",
        stats.ejected_backends as f64,
    );
    let overflows = registry.add(prometheus::IntCounter::new(
        "ebpf_proxy_flow_table_overflows_total",
        "Connections left to conntrack because the tc path's flow table was full.",
    ));
    overflows.inc_by(stats.flow_table_overflows);
    registry.constant(
        "ebpf_proxy_conntrack_path_up",
        "1 while the proxy's nftables table is in place.",
        stats.conntrack_path_is_up.into(),
    );
    let drops = registry.counters(
        "ebpf_proxy_drops_total",
        "Packets that were dropped or refused.",
        &["reason"],
    );
    for (reason, count) in stats.drops {
        drops.with_label_values(&[reason]).inc_by(count);
    }
    let entries = registry.gauges(
        "ebpf_proxy_table_entries",
        "Entries in a kernel table.",
        &["table"],
    );
    let capacity = registry.gauges(
        "ebpf_proxy_table_capacity",
        "Entries that a kernel table can hold.",
        &["table"],
    );
    for table in stats.tables {
        entries
            .with_label_values(&[table.name])
            .set(table.entries as f64);
        capacity
            .with_label_values(&[table.name])
            .set(table.capacity as f64);
    }
}

pub(super) fn process(registry: &Registrar, started: SystemTime) {
    let version = registry.gauges("ebpf_proxy_build_info", "Always 1.", &["version"]);
    version
        .with_label_values(&[env!("CARGO_PKG_VERSION")])
        .set(1.0);
    registry.constant(
        "process_start_time_seconds",
        "When the agent started.",
        unix_seconds(started),
    );
    // The `prometheus` crate's own collector rounds CPU time down to whole seconds, in which an
    // idle agent's rate would be lost.
    let Ok(process) = Process::myself() else {
        return;
    };
    if let Ok(stat) = process.stat() {
        let cpu = registry.add(prometheus::Counter::new(
            "process_cpu_seconds_total",
            "User and system CPU time.",
        ));
        cpu.inc_by((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64);
        registry.constant(
            "process_resident_memory_bytes",
            "Resident memory, without the kernel's tables.",
            (stat.rss * procfs::page_size()) as f64,
        );
        registry.constant(
            "process_virtual_memory_bytes",
            "Virtual memory.",
            stat.vsize as f64,
        );
    }
    if let Ok(count) = process.fd_count() {
        registry.constant("process_open_fds", "Open file descriptors.", count as f64);
    }
    if let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) {
        registry.constant(
            "process_max_fds",
            "The limit on open file descriptors.",
            limit as f64,
        );
    }
}
