//! Each test runs against the four real iptables programs, in a network namespace of its own.

use std::io::Write;
use std::process::{Command, Stdio};

use super::*;
use crate::testing::private_network;

const MARK: u32 = 0x4000;
const OURS: [&str; 2] = [
    r#"-A FORWARD -m comment --comment "ebpf-proxy: Service traffic marked 0x4000" -m mark --mark 0x4000/0x4000 -j ACCEPT"#,
    r#"-A FORWARD -m comment --comment "ebpf-proxy: the rest of accepted flows" -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"#,
];

fn run(line: &str, input: &str) -> String {
    let mut words = line.split(' ');
    let mut child = Command::new(words.next().unwrap())
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(input.as_bytes()).unwrap();
    drop(stdin);
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "{line} failed");
    String::from_utf8(output.stdout).unwrap()
}

struct Iptables(&'static str);

impl Iptables {
    fn run(&self, arguments: &str) -> String {
        run(&format!("{} -w {arguments}", self.0), "")
    }

    fn restore(&self, text: &str) {
        run(&format!("{}-restore -w -c", self.0), text);
    }

    /// With counters, and without the lines that hold the time.
    fn save(&self) -> String {
        let text = run(&format!("{}-save -c", self.0), "");
        let lines = text.lines().filter(|line| !line.starts_with('#'));
        lines.map(|line| format!("{line}\n")).collect()
    }

    fn forward(&self) -> Vec<String> {
        let listing = self.run("-S FORWARD");
        listing.lines().skip(1).map(str::to_owned).collect()
    }
}

fn with_each(test: fn(Iptables)) {
    for program in [
        "iptables-nft",
        "ip6tables-nft",
        "iptables-legacy",
        "ip6tables-legacy",
    ] {
        println!("with {program}");
        private_network();
        test(Iptables(program));
    }
}

fn ensure() -> bool {
    ensure_forward_accept(MARK).unwrap()
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
fn a_node_without_a_forward_chain_is_left_alone() {
    private_network();
    run("iptables-nft -A INPUT -j ACCEPT", "");
    run(
        "nft add table ip6 filter ; add chain ip6 filter FORWARD",
        "",
    );
    run("iptables-legacy -w -t nat -S", "");
    let before = run("nft list ruleset", "");
    assert!(!ensure());
    remove_forward_accept().unwrap();
    assert_eq!(run("nft list ruleset", ""), before);
    assert_eq!(Family::ALL.map(table::names), [vec!["nat"], vec![]]);
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
fn other_rules_keep_their_jumps_and_counters() {
    with_each(|iptables| {
        iptables.restore(
            "*filter
:INPUT ACCEPT [1:100]
:FORWARD DROP [2:200]
:OUTPUT ACCEPT [3:300]
:first - [0:0]
:second - [0:0]
[4:400] -A INPUT -j second
[5:500] -A INPUT -i eth1
[6:600] -A FORWARD -i eth0
[7:700] -A FORWARD -p tcp -m tcp --dport 22 -g first
[8:800] -A FORWARD -j REJECT
[9:900] -A OUTPUT -o eth0 -j first
[10:1000] -A first -i eth2 -j second
[11:1100] -A second -j RETURN
COMMIT
",
        );
        let before = iptables.save();
        assert!(ensure());
        assert!(!ensure());
        // ip6tables-nft 1.8.9 restores no rule's counters, so they can't mark the place.
        let mut expected: Vec<_> = before.lines().map(String::from).collect();
        let first = expected
            .iter()
            .position(|line| line.contains("-A FORWARD"))
            .unwrap();
        expected.splice(first..first, OURS.map(|rule| format!("[0:0] {rule}")));
        assert_eq!(iptables.save().lines().collect::<Vec<_>>(), expected);
        remove_forward_accept().unwrap();
        assert_eq!(iptables.save(), before);
    });
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
fn the_rules_come_back_after_any_loss() {
    with_each(|iptables| {
        assert!(!ensure());
        for damage in ["-P FORWARD DROP", "-F", "-D FORWARD 1", "-D FORWARD 2"] {
            iptables.run(damage);
            assert!(ensure(), "{damage}");
            assert!(!ensure(), "{damage}");
            assert_eq!(iptables.forward(), OURS, "{damage}");
        }
    });
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
fn restored_rules_are_recognised_and_a_new_mark_replaces_them() {
    with_each(|iptables| {
        iptables.run("-P FORWARD DROP");
        assert!(ensure());
        iptables.run("-I FORWARD -i eth0");
        iptables.restore(&iptables.save());
        assert!(!ensure());
        assert!(ensure_forward_accept(8).unwrap());
        let marked = OURS[0].replace("0x4000", "0x8");
        assert_eq!(iptables.forward(), ["-A FORWARD -i eth0", &marked, OURS[1]]);
    });
}

#[test]
#[cfg_attr(debug_assertions, ignore = "needs root: run `cargo xtask test`")]
fn what_was_ahead_of_kube_proxy_stays_ahead() {
    with_each(|iptables| {
        for (chains, place) in [
            (&["cali-FORWARD", "DOCKER"][..], 1),
            (&["KUBE-ROUTER-FORWARD"], 1),
            (&["mine", "theirs", "KUBE-FORWARD", "DOCKER"], 2),
        ] {
            iptables.restore("*filter\nCOMMIT\n");
            for chain in chains {
                iptables.run(&format!("-N {chain}"));
                iptables.run(&format!("-A FORWARD -j {chain}"));
            }
            let mut expected = iptables.forward();
            expected.splice(place..place, OURS.map(String::from));
            assert!(ensure());
            assert_eq!(iptables.forward(), expected);
        }
    });
}
