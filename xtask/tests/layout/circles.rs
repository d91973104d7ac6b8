//! Finds modules that depend on each other.
//!
//! Each module is checked as a graph of its own. The nodes are its children, each with everything
//! below it, and the code in the module's own file.

use std::collections::{BTreeMap, BTreeSet};

use crate::resolve::definer;
use crate::tree::Modules;

/// For each node, the nodes that it uses, and the paths by which it does.
type Graph = BTreeMap<String, BTreeMap<String, BTreeSet<String>>>;

/// One line for each dependency that is part of a circle.
pub fn find(modules: &Modules) -> Vec<String> {
    let mut lines = Vec::new();
    for graph in graphs(modules).values() {
        for (user, uses) in graph {
            for (used, paths) in uses.iter().filter(|(used, _)| reaches(graph, used, user)) {
                let paths = Vec::from_iter(paths.iter().map(String::as_str));
                lines.push(format!("{user} -> {used}: {}", paths.join(", ")));
            }
        }
    }
    lines
}

fn graphs(modules: &Modules) -> BTreeMap<&[String], Graph> {
    let mut graphs = BTreeMap::<_, Graph>::new();
    for (user, module) in modules {
        for path in &module.mentioned {
            let Some(used) = definer(modules, user, path).filter(|used| used != user) else {
                continue;
            };
            let shared = user.iter().zip(&used).take_while(|(a, b)| a == b).count();
            let node = |module: &[String]| match module {
                [] => "crate".to_owned(),
                _ => module[..module.len().min(shared + 1)].join("::"),
            };
            let graph = graphs.entry(&user[..shared]).or_default();
            let uses = graph.entry(node(user)).or_default();
            uses.entry(node(&used)).or_default().insert(path.join("::"));
        }
    }
    graphs
}

fn reaches(graph: &Graph, from: &str, to: &str) -> bool {
    let mut seen = BTreeSet::from([from]);
    let mut unvisited = vec![from];
    while let Some(node) = unvisited.pop() {
        let used = graph.get(node).into_iter().flat_map(BTreeMap::keys);
        unvisited.extend(used.map(String::as_str).filter(|next| seen.insert(next)));
    }
    seen.contains(to)
}
