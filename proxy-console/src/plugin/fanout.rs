//! Running one command on several nodes. One node's failure doesn't stop the others.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use anyhow::{Context, Result, ensure};

use crate::kubectl::{Agent, Kubectl, succeeded};

/// Nodes that are asked at one time.
const AT_ONCE: usize = 16;
/// Each stream is a kubectl process, and a connection through the API server.
const MOST_STREAMS: usize = 100;

/// Each node's whole output, in the order of `agents`.
pub fn ask<'a>(
    kubectl: &'a Kubectl,
    agents: &'a [Agent],
    arguments: &'a [String],
) -> impl Iterator<Item = (&'a str, Result<String>)> {
    agents.chunks(AT_ONCE).flat_map(move |agents| {
        let run = |agent| succeeded(kubectl.exec(agent, arguments).output());
        thread::scope(|scope| {
            let threads =
                Vec::from_iter(agents.iter().map(|agent| scope.spawn(move || run(agent))));
            let outputs = threads
                .into_iter()
                .map(|thread| thread.join().expect("it has no panic"));
            Vec::from_iter(agents.iter().map(|agent| agent.node.as_str()).zip(outputs))
        })
    })
}

/// What `convert` makes of each node's lines as they come, and of its failure.
pub fn stream<T: Send + 'static>(
    kubectl: &Kubectl,
    agents: &[Agent],
    arguments: &[String],
    convert: fn(&str, Result<String>) -> T,
) -> Result<Receiver<T>> {
    ensure!(
        agents.len() <= MOST_STREAMS,
        "this follows at most {MOST_STREAMS} nodes, and there are {}: choose some with --node or --pod",
        agents.len()
    );
    // Otherwise it would go on running on the node once kubectl has gone.
    let arguments = [&["--until-input-ends".into()], arguments].concat();
    let (sender, lines) = mpsc::sync_channel(1024);
    for agent in agents {
        let mut command = kubectl.exec(agent, &arguments);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = command.spawn().context("can't run kubectl")?;
        let (node, sender) = (agent.node.clone(), sender.clone());
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        thread::spawn(move || {
            for line in output.lines().map_while(Result::ok) {
                let _ = sender.send(convert(&node, Ok(line)));
            }
            if let Err(error) = succeeded(child.wait_with_output()) {
                let _ = sender.send(convert(&node, Err(error)));
            }
        });
    }
    Ok(lines)
}
