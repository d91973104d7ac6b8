//! Two clusters that differ only in their proxy, and the seeded story that both are told.

use std::net::Ipv4Addr;
use std::sync::Mutex;

use anyhow::{Result, ensure};
use lab::{Cni, Launch, Node, Proxy, Spec};
use lab::{Target, in_parallel};

use crate::compare::{Report, compare};
use crate::observers;
use crate::random::{Dice, Draft, describe, keep_on_conntrack};
use crate::sample::Sample;
use crate::side::Side;
use crate::surroundings::Surroundings;
use crate::tolerated::Circumstances;

const SERVICES: usize = 12;
/// The first creates the Services, and each later one edits or replaces them all.
const ROUNDS: usize = 3;
const PROBES_PER_SERVICE: usize = 12;
/// A probe of a drop only waits, so this is well above the number of cores.
const PROBES_AT_ONCE: usize = 36;

/// A deliberate error in what this proxy is given.
#[derive(Clone, Copy)]
pub enum Fault {
    Flags(fn(&mut Launch)),
    Service(fn(&mut Spec)),
    /// Its nodes don't get what the seed drew for them.
    NoSurroundings,
}

/// What to tell both clusters.
#[derive(Clone, Copy)]
pub struct Story {
    pub seed: u64,
    /// This proxy's setting on every node. By default, each of the three has a node.
    pub proxy: Option<Proxy>,
    pub fault: Option<Fault>,
}

pub struct Twins {
    ours: Side,
    theirs: Side,
}

impl Twins {
    pub fn start(cni: Cni) -> Result<Self> {
        let mut sides = in_parallel([cni, cni], Side::start)?;
        let (ours, theirs) = (sides.remove(0), sides.remove(0));
        Ok(Self { ours, theirs })
    }

    pub fn cni(&self) -> Cni {
        self.ours.cluster.config().cni
    }

    /// What this proxy has counted as dropped on each node, to print beside a difference.
    pub fn drop_counts(&self) -> Result<String> {
        let mut text = String::new();
        for node in self.ours.cluster.nodes() {
            let (_, page) = node.http_get((Ipv4Addr::LOCALHOST, 10249).into(), "/metrics")?;
            let counts = page
                .lines()
                .filter_map(|line| line.strip_prefix("ebpf_proxy_drops_total"));
            let counts: Vec<_> = counts.filter(|count| !count.ends_with(" 0")).collect();
            text += &format!("\n{} dropped: {}", node.name(), counts.join(", "));
        }
        Ok(text)
    }

    /// Plays the story to its end, or to the first round with a difference.
    pub fn play(&self, story: Story, report: &mut Report) -> Result<()> {
        let mut dice = Dice::new(story.seed, &self.theirs);
        let mut drafts: Vec<_> = (0..SERVICES).map(|_| dice.service()).collect();
        keep_on_conntrack(&mut drafts[0].spec);
        let surroundings: Vec<_> = (0..self.ours.cluster.nodes().len())
            .map(|node| Surroundings::draw(&mut dice, node, &drafts))
            .collect();
        report.note_surroundings(&surroundings);

        let sides = match story.fault {
            Some(Fault::NoSurroundings) => &[&self.theirs][..],
            _ => &[&self.theirs, &self.ours],
        };
        let on_each_node = |act: fn(&Surroundings, &Node) -> Result<()>| {
            let nodes =
                (sides.iter()).flat_map(|side| surroundings.iter().zip(side.cluster.nodes()));
            in_parallel(nodes, |(surroundings, node)| act(surroundings, node))
        };
        on_each_node(Surroundings::apply)?;
        self.start_proxies(&mut dice, story)?;
        self.play_rounds(story, &mut dice, drafts, report)?;
        on_each_node(Surroundings::remove).map(drop)
    }

    fn play_rounds(
        &self,
        Story { seed, fault, .. }: Story,
        dice: &mut Dice,
        mut drafts: Vec<Draft>,
        report: &mut Report,
    ) -> Result<()> {
        let (mut our_services, mut their_services) = (Vec::new(), Vec::new());
        for round in 0..ROUNDS {
            if round > 0 {
                drafts[round] = dice.service();
                drafts.iter_mut().for_each(|draft| dice.edit(draft));
            }
            let specs =
                |drafts: &[Draft]| drafts.iter().map(|d| d.spec.clone()).collect::<Vec<_>>();
            let mut our_specs = specs(&drafts);
            if let Some(Fault::Service(damage)) = fault {
                our_specs.iter_mut().for_each(damage);
            }
            let sides = [
                (&self.ours, &mut our_services, our_specs.clone()),
                (&self.theirs, &mut their_services, specs(&drafts)),
            ];
            in_parallel(sides, |(side, services, specs)| {
                side.publish(services, specs)
            })?;

            let mut probes = Vec::new();
            for draft in &drafts {
                probes.extend((0..PROBES_PER_SERVICE).map(|_| (dice.probe(draft), &draft.spec)));
            }
            let when = format!("seed {seed}, round {round}");
            let launches = Vec::from_iter(self.ours.cluster.nodes().iter().map(Node::launch));
            let told = matches!(fault, Some(Fault::Service(_))).then_some(&*our_specs);
            let observers = observers::start(&self.theirs, &launches, told)?;
            self.probe(probes, &when, report)?;
            observers::collect(observers, &when, report)?;
            if !report.differences.is_empty() {
                break;
            }
        }
        Ok(())
    }

    /// Each node gets flags of its own, so one story tries three configurations.
    fn start_proxies(&self, dice: &mut Dice, story: Story) -> Result<()> {
        let (mut ours, mut theirs) = (Vec::new(), Vec::new());
        for drawn in dice.paths() {
            let flags = dice.flags();
            ours.push(story.proxy.unwrap_or(drawn).with_flags(&flags));
            theirs.push(Proxy::Nftables.with_flags(&flags));
        }
        if let Some(Fault::Flags(damage)) = story.fault {
            ours.iter_mut().for_each(damage);
        }
        self.ours.relaunch(&ours)?;
        self.theirs.relaunch(&theirs)
    }

    fn probe(
        &self,
        probes: Vec<((usize, Target), &Spec)>,
        when: &str,
        report: &mut Report,
    ) -> Result<()> {
        let (queue, report) = (Mutex::new(probes.into_iter()), Mutex::new(report));
        let next = || queue.lock().ok()?.next();
        let work = |_| {
            while let Some(((index, target), service)) = next() {
                let [ours, theirs] = [&self.ours, &self.theirs].map(|side| &side.clients[index]);
                ensure!(
                    ours.host.ips() == theirs.host.ips(),
                    "the twins' addresses differ"
                );
                let node = self.ours.cluster.node(ours.node);
                let launch = node.launch();
                let circumstances = Circumstances {
                    client: &ours.host,
                    target,
                    service,
                    node,
                };
                let samples = [ours, theirs].map(|client| Sample::new(&client.host, target));
                let comparison = compare(samples, &circumstances)?;
                report
                    .lock()
                    .expect("no prober panics")
                    .add(&comparison, || {
                        let (client, proxy, flags) =
                            (&ours.host, launch.proxy.name(), &launch.flags);
                        format!(
                            "{when}: {client} to {target}, {proxy} {flags:?}\n{}",
                            describe(service)
                        )
                    });
            }
            Ok(())
        };
        in_parallel(0..PROBES_AT_ONCE, work).map(drop)
    }
}
