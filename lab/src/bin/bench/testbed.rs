//! A cluster with a node for each contender, all alike but for their proxies.

use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsFd;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lab::{BACKEND_PORT, Cluster, Cni, Config, Endpoint, Family, Host, Kind, Node, Proxy};
use lab::{SocketLb, Source, Spec, in_parallel, program, tcp};
use nix::poll::{PollFd, PollFlags, poll};
use socket2::SockRef;

/// kube-proxy's rules are a list in iptables mode, so its cost depends on which Service is
/// timed. This many give a fair sample.
const MOST_TIMED: usize = 32;
const SERVERS: usize = 4;
const LONGEST_START: Duration = Duration::from_secs(1800);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Contender {
    NoProxy,
    /// No proxy, but one NAT rule that never matches, as most CNIs have.
    NatRule,
    Ours,
    /// With `--service-metrics=false`.
    NoAccounting,
    /// With no retries and no ejection of backends either.
    NoRetries,
    TcPath,
    ConntrackPath,
    FastPath,
    /// With `--xdp`.
    Xdp,
    Nftables,
    Iptables,
}

impl Contender {
    pub fn label(self) -> &'static str {
        match self {
            Self::NoProxy => "no proxy",
            Self::NatRule => "no proxy, with a CNI's NAT rule",
            Self::Ours => "ebpf-proxy",
            Self::NoAccounting => "ebpf-proxy, accounting off",
            Self::NoRetries => "ebpf-proxy, accounting and retries off",
            Self::TcPath => "ebpf-proxy, socket path off",
            Self::ConntrackPath => "ebpf-proxy, conntrack alone",
            Self::FastPath => "ebpf-proxy, fast path",
            Self::Xdp => "ebpf-proxy, XDP",
            Self::Nftables => "kube-proxy nftables",
            Self::Iptables => "kube-proxy iptables",
        }
    }

    pub fn proxy(self) -> Proxy {
        match self {
            Self::NoProxy | Self::NatRule => Proxy::None,
            Self::Ours | Self::NoAccounting | Self::NoRetries | Self::FastPath | Self::Xdp => {
                Proxy::Ours(SocketLb::All)
            }
            Self::TcPath => Proxy::Ours(SocketLb::Off),
            Self::ConntrackPath => Proxy::Conntrack,
            Self::Nftables => Proxy::Nftables,
            Self::Iptables => Proxy::Iptables,
        }
    }

    pub fn is_kube_proxy(self) -> bool {
        matches!(self, Self::Nftables | Self::Iptables)
    }
}

/// A pod with listening sockets and no thread: the client's thread plays both parts, so that no
/// measurement includes a wake-up.
pub struct Server {
    pub pod: Host,
    pub tcp: TcpListener,
    pub udp: UdpSocket,
}

impl Server {
    fn start(node: &Node) -> Result<Self> {
        let pod = node.pod("server")?;
        let address = (pod.ips().v4, BACKEND_PORT);
        let (tcp, udp) =
            pod.enter(|| Ok((TcpListener::bind(address)?, UdpSocket::bind(address)?)))?;
        tcp.set_nonblocking(true)?;
        udp.set_read_timeout(Some(lab::PATIENCE))?;
        Ok(Self { pod, tcp, udp })
    }

    pub fn address(&self) -> SocketAddr {
        (self.pod.ips().v4, BACKEND_PORT).into()
    }

    pub fn endpoint(&self) -> Endpoint {
        Endpoint::at(&self.pod, BACKEND_PORT)
    }
}

/// One contender's node. Its client and servers are all on it, where no network hides a proxy's cost.
pub struct Station {
    pub contender: Contender,
    index: usize,
    pub client: Host,
    pub servers: Vec<Server>,
    /// ClusterIPs that lead to all the servers. With no proxy, the servers' own addresses.
    pub frontends: Vec<SocketAddr>,
    /// A NodePort Service for TCP and UDP that leads to the first server.
    pub single: Option<Spec>,
}

/// The client's station and the server's.
pub type Pair<'a> = (&'a Station, &'a Station);

impl Station {
    pub fn direct(&self) -> Vec<SocketAddr> {
        self.servers.iter().map(Server::address).collect()
    }

    /// Takes the connection that was just made, and says which server had it.
    pub fn accept(&self) -> Result<(usize, TcpStream)> {
        let watch = |server| PollFd::new(AsFd::as_fd(server), PollFlags::POLLIN);
        let mut listeners: Vec<_> = self
            .servers
            .iter()
            .map(|server| watch(&server.tcp))
            .collect();
        poll(&mut listeners, 5000u16)?;
        let ready = listeners
            .iter()
            .position(|listener| listener.any() == Some(true));
        let index = ready.context("a connection reached no server")?;
        Ok((index, self.servers[index].tcp.accept()?.0))
    }

    /// The server that a new connection reaches, if any. Call it on the client.
    pub fn reached(&self, address: SocketAddr) -> Result<Option<usize>> {
        // The lab has no network delay, so a handshake is over when the call that began it returns.
        let Ok(stream) = TcpStream::connect_timeout(&address, Duration::from_millis(2)) else {
            return Ok(None);
        };
        let (index, _accepted) = self.accept()?;
        SockRef::from(&stream).set_linger(Some(Duration::ZERO))?;
        drop(stream);
        Ok(Some(index))
    }

    /// Resets whatever a connection that was given up on left in the servers' queues.
    fn drain(&self) {
        for server in &self.servers {
            server
                .tcp
                .incoming()
                .take_while(Result::is_ok)
                .for_each(drop);
        }
    }
}

pub struct Testbed {
    pub stations: Vec<Station>,
    pub cluster: Cluster,
    pub services: usize,
}

impl Testbed {
    /// Builds the nodes and about `services` Services. No proxy runs yet.
    pub fn build(
        contenders: &[Contender],
        services: usize,
        cni: Cni,
        source: Source,
    ) -> Result<Self> {
        let cluster = Cluster::start(Config {
            source,
            zones: vec!["bench".into(); contenders.len()],
            ..Config::new(cni, Proxy::None)
        })?;
        let proxies = contenders
            .iter()
            .filter(|contender| contender.proxy() != Proxy::None)
            .count();
        let each = (services / proxies).min(MOST_TIMED + 1);
        let stations = in_parallel(contenders.iter().enumerate(), |(index, contender)| {
            build_station(&cluster, index, *contender, each - 1)
        })?;
        let mut testbed = Self {
            stations,
            cluster,
            services: each * proxies,
        };
        testbed.grow_to(services)?;
        Ok(testbed)
    }

    pub fn grow_to(&mut self, services: usize) -> Result<()> {
        self.cluster.add_filler(services - self.services)?;
        self.services = services;
        Ok(())
    }

    pub fn station(&self, contender: Contender) -> Option<&Station> {
        self.stations
            .iter()
            .find(|station| station.contender == contender)
    }

    pub fn ours(&self) -> Result<&Station> {
        self.station(Contender::Ours)
            .context("no node runs this proxy")
    }

    pub fn node(&self, station: &Station) -> &Node {
        self.cluster.node(station.index)
    }

    /// Starts the station's proxy, and times it until each of the station's Services answers. This
    /// project's agent starts from an empty kernel, and must pass `/readyz` too.
    pub fn start_proxy(&self, station: &Station) -> Result<Duration> {
        let (node, proxy) = (self.node(station), station.contender.proxy());
        if proxy.is_ours() && node.proxy().is_some() {
            node.uninstall()?;
        }
        let start = Instant::now();
        node.start_proxy(match station.contender {
            Contender::NoAccounting => proxy.with_flags(&["--service-metrics=false"]),
            Contender::NoRetries => proxy.with_flags(&[
                "--service-metrics=false",
                "--connect-retries=0",
                "--backend-ejection=false",
            ]),
            Contender::FastPath => proxy.with_flags(&["--fast-path"]),
            Contender::Xdp => proxy.with_flags(&["--xdp=eth0"]),
            _ => proxy.into(),
        })?;
        station.client.enter(|| {
            for address in &station.frontends {
                while station.reached(*address)?.is_none() {
                    node.running_proxy()?;
                    ensure!(
                        start.elapsed() < LONGEST_START,
                        "{address} was never served"
                    );
                    thread::sleep((start.elapsed() / 100).max(Duration::from_millis(2)));
                }
            }
            Ok(())
        })?;
        if proxy.is_ours() {
            node.wait_until_ready()?;
        }
        let took = start.elapsed();
        // The unanswered tries would keep later connections from the same ports untranslated.
        node.run(program("conntrack")?.arg("--flush"))?;
        station.drain();
        Ok(took)
    }
}

fn build_station(
    cluster: &Cluster,
    index: usize,
    contender: Contender,
    timed: usize,
) -> Result<Station> {
    let node = cluster.node(index);
    if cluster.config().source == Source::Manifests {
        cluster.apply(&node.object())?;
    }
    let mut station = Station {
        contender,
        index,
        client: node.pod("client")?,
        servers: (0..SERVERS)
            .map(|_| Server::start(node))
            .collect::<Result<_>>()?,
        frontends: Vec::new(),
        single: None,
    };
    if contender == Contender::NatRule {
        node.nft(
            "table ip cni {
                chain out { type nat hook postrouting priority srcnat; oifname wan masquerade; }
            }",
        )?;
    }
    if contender.proxy() == Proxy::None {
        station.frontends = station.direct();
        return Ok(station);
    }
    for _ in 0..timed {
        let service = cluster.service_nowait("timed", |s| {
            s.families(&[Family::V4])
                .ports([tcp(80)])
                .endpoints(station.servers.iter().map(Server::endpoint))
        })?;
        station
            .frontends
            .push(service.keep().cluster_ip(80)[0].address);
    }
    let single = cluster.service_nowait("single", |s| {
        s.kind(Kind::NodePort)
            .families(&[Family::V4])
            .endpoints([station.servers[0].endpoint()])
    })?;
    station.single = Some(single.keep());
    Ok(station)
}
