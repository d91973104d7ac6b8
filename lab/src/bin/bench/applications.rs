//! Real servers and their usual load generators, through a ClusterIP.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use anyhow::{Context, Result};
use lab::{BACKEND_PORT, Family, Host, eventually, program};

use crate::report::{Report, progress};
use crate::stats::Series;
use crate::table::Table;
use crate::testbed::{Contender, Pair, Testbed};
use crate::workload::stay_on_one_cpu;

/// In the command lines, `{ip}` and `{port}` are the address to use, and `{dir}` has [`FILES`].
/// `:_` stands for a colon and a space within one argument.
struct Application {
    id: &'static str,
    title: &'static str,
    unit: &'static str,
    server: &'static str,
    client: &'static str,
    /// The rate is the first number after this in the client's output.
    label: &'static str,
    /// What that is divided by.
    scale: f64,
}

const NGINX: Application = Application {
    id: "nginx",
    title: "nginx under wrk, on 16 open connections",
    unit: "requests a second",
    server: "nginx -e stderr -p {dir} -c nginx.conf",
    client: "wrk -t1 -c16 -d1s http://{ip}:{port}/",
    label: "Requests/sec:",
    scale: 1.0,
};

const APPLICATIONS: [Application; 5] = [
    NGINX,
    Application {
        id: "nginx-close",
        title: "nginx under wrk, with a connection for each request",
        client: "wrk -t1 -c16 -d1s -H Connection:_close http://{ip}:{port}/",
        ..NGINX
    },
    Application {
        id: "redis",
        title: "Redis under redis-benchmark, on 16 connections",
        server: "redis-server --port {port} --protected-mode no --dir {dir}",
        client: "redis-benchmark -h {ip} -p {port} -c 16 -n 40000 -t get --csv",
        label: "\"GET\",",
        ..NGINX
    },
    Application {
        id: "dns",
        title: "CoreDNS under dnsperf, from 16 sockets",
        unit: "queries a second",
        server: "coredns -conf {dir}/Corefile",
        client: "dnsperf -s {ip} -p {port} -c 16 -q 16 -l 1 -d {dir}/queries",
        label: "Queries per second:",
        scale: 1.0,
    },
    Application {
        id: "iperf3",
        title: "iperf3, one stream",
        unit: "Gbit/s",
        server: "iperf3 -s -p {port}",
        client: "iperf3 -c {ip} -p {port} -t 1 -J",
        label: "\"bits_per_second\":",
        scale: 1e9,
    },
];

const FILES: [(&str, &str); 3] = [
    (
        "nginx.conf",
        "daemon off; master_process off; pid nginx.pid; events {}
         http { access_log off; keepalive_requests 1000000; server { listen 8080; return 200 hello; } }",
    ),
    ("Corefile", ".:8080 {\n hosts {\n 192.0.2.1 web.example\n }\n}\n"),
    ("queries", "web.example A\n"),
];

struct Lane<'a> {
    contender: Contender,
    client: &'a Host,
    server: Host,
    address: SocketAddr,
}

pub fn run(testbed: &Testbed, pairs: &[Pair], rounds: usize, report: &mut Report) -> Result<()> {
    let mut lanes = Vec::new();
    for (near, far) in pairs {
        let server = testbed.node(far).pod("application")?;
        let address = if near.contender == Contender::NoProxy {
            (server.ips().v4, BACKEND_PORT).into()
        } else {
            let service = testbed.cluster.service_nowait("application", |s| {
                s.families(&[Family::V4]).endpoints([server.listed()])
            })?;
            service.keep().cluster_ip(80)[0].address
        };
        lanes.push(Lane {
            contender: near.contender,
            client: &near.client,
            server,
            address,
        });
    }
    testbed.cluster.settle()?;
    for application in &APPLICATIONS {
        progress(&format!("Timing: {}", application.title));
        let rates = race(testbed, application, &lanes, rounds).context(application.title)?;
        let title = format!("{}, where more is better", application.title);
        let mut table = Table::new(application.id, title, application.unit);
        for (lane, series) in lanes.iter().zip(&rates) {
            table.add(lane.contender.label(), series, Some(&rates[0]));
        }
        report.table(table)?;
    }
    Ok(())
}

/// Client and server share one CPU, so a rate shows what a request costs in all.
fn race(
    testbed: &Testbed,
    application: &Application,
    lanes: &[Lane],
    rounds: usize,
) -> Result<Vec<Series>> {
    let dir = testbed.cluster.scratch_dir()?;
    (FILES.iter()).try_for_each(|(name, text)| fs::write(dir.join(name), text))?;
    let command = |line: &str, address: SocketAddr| -> Result<Command> {
        let line = (line.replace("{ip}", &address.ip().to_string()))
            .replace("{port}", &address.port().to_string())
            .replace("{dir}", &dir.to_string_lossy());
        let mut words = line.split(' ').map(|word| word.replace(":_", ": "));
        let mut command = program(&words.next().context("no program")?)?;
        command.args(words);
        Ok(command)
    };
    let load = |lane: &Lane| {
        let output = lane.client.enter(|| {
            stay_on_one_cpu()?;
            lane.client
                .run(&mut command(application.client, lane.address)?)
        })?;
        let rest = output
            .split_once(application.label)
            .map_or("", |(_, rest)| rest);
        let words = rest.split(|c: char| !c.is_ascii_digit() && c != '.');
        let rate = words.filter_map(|word| word.parse::<f64>().ok()).next();
        let rate = rate
            .filter(|rate| *rate > 0.0)
            .with_context(|| format!("no rate in {output}"))?;
        Ok(rate / application.scale)
    };
    let mut servers = Vec::new();
    for lane in lanes {
        let mut server = command(
            application.server,
            (lane.server.ips().v4, BACKEND_PORT).into(),
        )?;
        servers.push(lane.server.enter(|| {
            stay_on_one_cpu()?;
            lane.server.spawn(&mut server, &dir.join("log"))
        })?);
    }
    // A client that came too early would have the backend ejected.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let mut rates = vec![Vec::new(); lanes.len()];
    for round in 0..rounds {
        for index in (0..lanes.len()).map(|step| (round + step) % lanes.len()) {
            rates[index].push(eventually(|| load(&lanes[index]))?);
        }
    }
    Ok(rates.into_iter().map(Series::of).collect())
}
