//! Steady traffic from one client, and the count of what failed.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use crate::wait::join;
use crate::{Answer, Connection, Host, Outcome, PATIENCE, Protocol, Target, Targets};
use crate::{await_backends, in_parallel, lock};

/// Under the second after which TCP sends a SYN again, so that one lost SYN is a failure.
pub(super) const HANDSHAKE: Duration = Duration::from_millis(900);
/// An answer needs a backend's thread to run, which a busy machine may put off.
const ANSWER: Duration = Duration::from_secs(4);
/// Open connections to each target.
const KEPT_OPEN: usize = 4;
/// After this long, a standing UDP flow sends its next datagram, and still takes a late answer.
const BEFORE_NEXT_DATAGRAM: Duration = Duration::from_secs(1);
/// Load runs for this long before a story and after it.
const MARGIN: Duration = Duration::from_millis(500);
const LONGEST_LOAD: Duration = Duration::from_secs(25 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Traffic {
    NewTcp,
    NewUdp,
    /// Counted by connection. It is broken by an error, another backend, or 8 s of silence.
    OpenTcp,
    /// Counted by datagram.
    OpenUdp,
}

impl Traffic {
    pub const ALL: [Self; 4] = [Self::NewTcp, Self::NewUdp, Self::OpenTcp, Self::OpenUdp];
}

#[derive(Debug)]
pub struct Failure {
    pub traffic: Traffic,
    pub begun: Instant,
    pub what: String,
}

/// What one client tried, and which of those attempts failed.
#[derive(Debug)]
pub struct Attempts {
    begun: Instant,
    pub(super) tried: BTreeMap<Traffic, usize>,
    pub(super) failures: Vec<Failure>,
    /// The open UDP flows that changed backend or source address, as they must if theirs leaves.
    pub moved: Vec<String>,
}

impl Default for Attempts {
    fn default() -> Self {
        Self {
            begun: Instant::now(),
            tried: BTreeMap::new(),
            failures: Vec::new(),
            moved: Vec::new(),
        }
    }
}

impl Attempts {
    /// A sentence for each kind of traffic that was never tried, or had a failure that `counts`.
    pub fn problems_among(&self, counts: impl Fn(&Failure) -> bool) -> Vec<String> {
        let problem = |traffic| self.problem_with(traffic, &counts);
        Traffic::ALL.into_iter().filter_map(problem).collect()
    }

    pub(super) fn problem_with(
        &self,
        traffic: Traffic,
        counts: impl Fn(&Failure) -> bool,
    ) -> Option<String> {
        let failures: Vec<_> = (self.failures.iter())
            .filter(|failure| failure.traffic == traffic && counts(failure))
            .collect();
        let Some(first) = failures.iter().min_by_key(|failure| failure.begun) else {
            return (self.tried(traffic) == 0).then(|| format!("no {traffic:?} was tried"));
        };
        let (count, at) = (failures.len(), first.begun - self.begun);
        Some(format!(
            "{count} of {traffic:?} failed, the first {at:.2?} in: {}",
            first.what
        ))
    }

    pub fn tried(&self, traffic: Traffic) -> usize {
        self.tried.get(&traffic).copied().unwrap_or(0)
    }

    pub fn failed(&self, traffic: Traffic) -> usize {
        self.failures
            .iter()
            .filter(|failure| failure.traffic == traffic)
            .count()
    }

    /// From the start of the first attempt that failed to the start of the last.
    pub fn outage(&self) -> Option<Duration> {
        let starts = || self.failures.iter().map(|failure| failure.begun);
        Some(starts().max()? - starts().min()?)
    }
}

/// Runs `story` while each client loads its targets, with `pace` between new connections. Returns
/// what the story gave, and each client's attempts.
pub fn under_load<T>(
    clients: &[(Host, Targets)],
    pace: Duration,
    story: impl FnOnce() -> Result<T>,
) -> Result<(T, Vec<Attempts>)> {
    let loads = in_parallel(clients, |(client, targets)| {
        Load::prepare(client, targets, pace)
    })?;
    thread::scope(|scope| {
        let running: Vec<_> = loads
            .iter()
            .map(|load| scope.spawn(|| load.run()))
            .collect();
        thread::sleep(MARGIN);
        let told = story();
        thread::sleep(MARGIN);
        loads.iter().for_each(Load::stop);
        let per_client: Result<_> = running.into_iter().map(join).collect();
        Ok((told?, per_client?))
    })
}

struct Load<'a> {
    client: &'a Host,
    targets: &'a Targets,
    pace: Duration,
    open: Mutex<Vec<(Connection, Answer)>>,
    attempts: Mutex<Attempts>,
    stopped: AtomicBool,
    started: Instant,
}

impl<'a> Load<'a> {
    /// Opens the lasting connections, which must all be answered.
    fn prepare(client: &'a Host, targets: &'a Targets, pace: Duration) -> Result<Self> {
        let mut open = Vec::new();
        client.enter(|| {
            for target in targets.iter().cycle().take(KEPT_OPEN * targets.len()) {
                let mut connection =
                    Connection::open(client.socket_here(*target)?, *target, PATIENCE)?;
                let answer = connection.ask(PATIENCE).answer()?;
                open.push((connection, answer));
            }
            Ok(())
        })?;
        Ok(Self {
            client,
            targets,
            pace,
            open: open.into(),
            attempts: Mutex::default(),
            stopped: AtomicBool::new(false),
            started: Instant::now(),
        })
    }

    /// Runs until [`Load::stop`], and then waits for what is under way. Each new connection has a
    /// thread, so one that hangs doesn't hold up the next.
    fn run(&self) -> Result<Attempts> {
        self.client.enter(|| {
            thread::scope(|scope| {
                for (connection, first) in lock(&self.open).drain(..) {
                    scope.spawn(move || match connection.target().protocol {
                        Protocol::Tcp => self.keep_asking(connection, &first),
                        _ => self.keep_sending(&connection, first),
                    });
                }
                let (tcp, udp) = (self.targets.tcp(), self.targets.udp());
                for (tcp, udp) in tcp.iter().copied().cycle().zip(udp.iter().copied().cycle()) {
                    if !self.goes_on_after(self.pace) {
                        break;
                    }
                    scope.spawn(move || self.try_new(Traffic::NewTcp, tcp));
                    scope.spawn(move || self.try_new(Traffic::NewUdp, udp));
                }
            });
            Ok(std::mem::take(&mut *lock(&self.attempts)))
        })
    }

    fn stop(&self) {
        self.stopped.store(true, Ordering::SeqCst);
    }

    fn goes_on_after(&self, pause: Duration) -> bool {
        thread::sleep(pause);
        !self.stopped.load(Ordering::SeqCst) && self.started.elapsed() < LONGEST_LOAD
    }

    fn try_new(&self, traffic: Traffic, target: Target) {
        let begun = Instant::now();
        let answer = self.client.socket_here(target).and_then(|socket| {
            let mut connection = Connection::open(socket, target, HANDSHAKE)?;
            match connection.ask(ANSWER) {
                Outcome::Silence => connection.await_late_answer(ANSWER / 4)?.answer(),
                outcome => outcome.answer(),
            }
        });
        self.count(traffic, 1);
        if let Err(error) = answer {
            self.fail(traffic, begun, format!("{target}: {error}"));
        }
    }

    fn keep_asking(&self, mut connection: Connection, first: &Answer) {
        self.count(Traffic::OpenTcp, 1);
        loop {
            let is_last = !self.goes_on_after(self.pace * 8);
            let begun = Instant::now();
            match connection.ask(PATIENCE) {
                Outcome::Answered(answer) if answer == *first && is_last => return,
                Outcome::Answered(answer) if answer == *first => {}
                outcome => {
                    let what = format!("{}: {outcome}", connection.target());
                    return self.fail(Traffic::OpenTcp, begun, what);
                }
            }
        }
    }

    fn keep_sending(&self, connection: &Connection, mut last: Answer) {
        let mut socket = connection.socket();
        let mut unanswered = BTreeMap::new();
        let mut listen = |unanswered: &mut BTreeMap<usize, Instant>, awaited, patience| {
            let mut reply = [0; 256];
            let _ = socket.set_read_timeout(Some(patience));
            while unanswered.range(awaited..).next().is_some()
                && let Ok(length) = socket.read(&mut reply)
            {
                let Some((answer, line)) = Answer::parse(&reply[..length]) else {
                    continue;
                };
                if let Ok(number) = line.parse() {
                    unanswered.remove(&number);
                }
                if answer != last {
                    let change = format!("{}: {last:?} became {answer:?}", connection.target());
                    lock(&self.attempts).moved.push(change);
                    last = answer;
                }
            }
        };
        let mut sent = 0;
        while self.goes_on_after(self.pace * 8) {
            unanswered.insert(sent, Instant::now());
            // A send that fails goes unanswered, and is counted as that.
            let _ = connection.socket().send(sent.to_string().as_bytes());
            listen(&mut unanswered, sent, BEFORE_NEXT_DATAGRAM);
            // The next datagram may move the flow, and then a starved backend's answer is lost.
            if unanswered.contains_key(&sent) && await_backends().is_ok() {
                listen(&mut unanswered, sent, Duration::from_millis(1));
            }
            sent += 1;
        }
        listen(&mut unanswered, 0, ANSWER / 2);
        self.count(Traffic::OpenUdp, sent);
        for begun in unanswered.into_values() {
            self.fail(
                Traffic::OpenUdp,
                begun,
                format!("{}: no answer", connection.target()),
            );
        }
    }

    fn count(&self, traffic: Traffic, tries: usize) {
        *lock(&self.attempts).tried.entry(traffic).or_default() += tries;
    }

    fn fail(&self, traffic: Traffic, begun: Instant, what: String) {
        lock(&self.attempts).failures.push(Failure {
            traffic,
            begun,
            what,
        });
    }
}
