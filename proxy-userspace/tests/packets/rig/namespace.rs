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

/// The MTU of the route to subnet 246.
pub const NARROW_MTU: usize = 1300;

pub struct Namespace {
    handle: File,
    pub taps: [Tap; 3],
}

impl Namespace {
    /// Makes it, and moves this thread into it.
    pub fn create() -> Self {
        unshare(CloneFlags::CLONE_NEWNET).expect("these tests need root");
        for setting in ["ipv4/ip_forward", "ipv6/conf/all/forwarding"] {
            fs::write(Path::new("/proc/sys/net").join(setting), "1").unwrap();
        }
        let taps = Port::ALL.map(Tap::create);
        // Without ARP, a device sends every frame to its own address.
        let mut script = String::from(
            "link set lo up
             link set pod address 02:02:02:02:02:02 arp off up
             link set uplink address 02:02:02:02:02:02 arp off up
             link add offloader type veth peer name sink
             link set offloader arp off up
             link set sink up
             link set tunnel up\n",
        );
        for net in [Net::V4, Net::V6] {
            let (prefix, flag) = net.pick((24, ""), (64, "nodad"));
            let at = |subnet, host| net.at(subnet, host, 0).ip();
            let (node, router, narrow) = (net.node(0).ip(), at(1, 1), at(246, 0));
            for (ip, device) in [(at(244, 1), "pod"), (node, "uplink"), (at(2, 1), "tunnel")] {
                script += &format!("address add {ip}/{prefix} dev {device} {flag}\n");
            }
            script += &format!("route add {}/0 via {router}\n", net.any(0).ip());
            // Linux 6.1 sends a UDP aggregate only by a device that offloads checksums.
            script += &format!("route add {} dev offloader\n", at(96, 200));
            script += &format!("route add {narrow}/{prefix} via {router} mtu lock {NARROW_MTU}\n");
        }
        let mut ip = Command::new("ip");
        let mut ip = ip
            .args(["-batch", "-"])
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        ip.stdin
            .take()
            .unwrap()
            .write_all(script.as_bytes())
            .unwrap();
        assert!(ip.wait().unwrap().success());
        Self {
            handle: File::open("/proc/thread-self/ns/net").unwrap(),
            taps,
        }
    }

    pub fn join(&self) {
        setns(&self.handle, CloneFlags::CLONE_NEWNET).unwrap();
    }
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
