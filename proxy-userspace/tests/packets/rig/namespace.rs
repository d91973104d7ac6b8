//! The node's network namespace and devices.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns, unshare};
use proxy_userspace::datapath::PinDir;

use super::tap::Tap;
use super::{Net, Port};

pub struct Namespace {
    handle: File,
    pub taps: [Tap; 2],
}

impl Namespace {
    /// Makes it, and moves this thread into it.
    pub fn create() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
        for (setting, value) in [
            ("ipv4/ip_forward", "1"),
            ("ipv6/conf/all/forwarding", "1"),
            ("ipv4/conf/all/send_redirects", "0"),
            ("ipv4/conf/default/send_redirects", "0"),
            ("ipv4/icmp_ratelimit", "0"),
            ("ipv6/icmp/ratelimit", "0"),
        ] {
            fs::write(Path::new("/proc/sys/net").join(setting), value).unwrap();
        }
        let taps = Port::ALL.map(Tap::create);
        // Without ARP, a device sends every frame to its own address.
        let mut script = String::from(
            "link set lo up
             link set pod address 02:02:02:02:02:02 arp off up
             link set uplink address 02:02:02:02:02:02 arp off up\n",
        );
        for net in [Net::V4, Net::V6] {
            let (prefix, flag) = net.pick((24, ""), (64, "nodad"));
            let (pods, node) = (net.pod_gateway(0).ip(), net.node(0).ip());
            for (ip, device) in [(pods, "pod"), (node, "uplink")] {
                script += &format!("address add {ip}/{prefix} dev {device} {flag}\n");
            }
            script += &format!(
                "route add {}/0 via {}\n",
                net.any(0).ip(),
                net.router().ip()
            );
        }
        ip(&script);
        Self {
            handle: File::open("/proc/thread-self/ns/net").unwrap(),
            taps,
        }
    }

    pub fn join(&self) {
        setns(&self.handle, CloneFlags::CLONE_NEWNET).unwrap();
    }
}

/// Runs commands of `ip`, one on each line, in this thread's namespace.
pub fn ip(script: &str) {
    let mut command = Command::new("ip");
    command.args(["-batch", "-"]).stdin(Stdio::piped());
    let mut child = command.spawn().expect("these tests need iproute2");
    (child.stdin.take().unwrap().write_all(script.as_bytes())).unwrap();
    assert!(child.wait().unwrap().success(), "{script}");
}

/// A pin folder on a file system that only this thread sees, and that ends with it.
pub fn private_pins() -> PinDir {
    const NONE: Option<&str> = None;
    unshare(CloneFlags::CLONE_NEWNS).expect("these tests need root");
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_PRIVATE, NONE).unwrap();
    mount(
        Some("bpf"),
        "/sys/fs/bpf",
        Some("bpf"),
        MsFlags::empty(),
        NONE,
    )
    .unwrap();
    PinDir::claim(Path::new("/sys/fs/bpf/packets")).unwrap()
}
