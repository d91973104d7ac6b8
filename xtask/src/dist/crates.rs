//! The crates that are compiled into a program.
//!
//! `cargo metadata` merges the features of the whole workspace, and so names crates that only
//! the tests use. `cargo tree` resolves them as a build of one package does.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use anyhow::{Context, Result};
use toolchain::process::capture;

use crate::workspace::Workspace;

#[derive(Debug, Default, PartialEq)]
pub struct Crate {
    pub name: String,
    pub version: String,
    /// An SPDX expression. Empty if the crate declares none.
    pub licence: String,
    /// Empty if the crate declares none.
    pub repository: String,
    /// The SHA-256 of its archive on crates.io. The workspace's own crates have none.
    pub checksum: Option<String>,
    pub dependencies: BTreeSet<String>,
}

/// By `NAME@VERSION`.
#[derive(Default)]
pub struct Crates(pub BTreeMap<String, Crate>);

impl Crates {
    /// Adds `package` and what it links for `target`, and returns its key. Macros and build
    /// scripts only run in the build, so they are left out.
    pub fn add(&mut self, workspace: &Workspace, package: &str, target: &str) -> Result<String> {
        let tree = capture(
            workspace
                .cargo("tree")
                .args(["--locked", "--package", package, "--target", target])
                .args(["--edges", "normal,no-proc-macro", "--color", "never"])
                .args(["--prefix", "depth", "--format", "|{l}|{r}|{p}"]),
        )?;
        let lock = fs::read_to_string(workspace.root.join("Cargo.lock"))?;
        self.add_tree(&tree, &lock)
            .with_context(|| format!("cannot read what `cargo tree` says of {package}"))
    }

    fn add_tree(&mut self, tree: &str, lock: &str) -> Option<String> {
        let mut ancestors: Vec<String> = Vec::new();
        for line in tree.lines() {
            let [depth, licence, repository, package] = *Vec::from_iter(line.splitn(4, '|')) else {
                return None;
            };
            // A folder may follow, and a sign that the crate was shown before.
            let (name, rest) = package.split_once(" v")?;
            let version = rest.split(' ').next()?;
            let key = format!("{name}@{version}");

            ancestors.truncate(depth.parse().ok()?);
            if let Some(parent) = ancestors.last() {
                self.0.get_mut(parent)?.dependencies.insert(key.clone());
            }
            self.0.entry(key.clone()).or_insert_with(|| Crate {
                name: name.to_owned(),
                version: version.to_owned(),
                // Older crates part their alternatives with a slash.
                licence: Vec::from_iter(licence.split('/').map(str::trim)).join(" OR "),
                repository: repository.to_owned(),
                checksum: checksum(lock, name, version),
                dependencies: BTreeSet::new(),
            });
            ancestors.push(key);
        }
        ancestors.into_iter().next()
    }
}

fn checksum(lock: &str, name: &str, version: &str) -> Option<String> {
    let heading = format!("\nname = \"{name}\"\nversion = \"{version}\"\n");
    let entry = lock
        .split("[[package]]")
        .find(|it| it.starts_with(&heading))?;
    let value = entry
        .lines()
        .find_map(|line| line.strip_prefix("checksum = "))?;
    Some(value.trim_matches('"').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_crate_gets_its_own_dependencies_and_checksum() {
        let tree = "0|MIT||app v1.0.0 (/a | b v2/app)\n\
                    1|MIT / Apache-2.0|https://example.com/left|left v0.1.0\n\
                    2|||leaf v2.0.0+x\n\
                    1|MIT||leaf v1.0.0\n\
                    2|MIT / Apache-2.0|https://example.com/left|left v0.1.0 (*)\n";
        let lock = "[[package]]\nname = \"app\"\nversion = \"1.0.0\"\n\n\
                    [[package]]\nname = \"leaf\"\nversion = \"1.0.0\"\nchecksum = \"11\"\n\n\
                    [[package]]\nname = \"leaf\"\nversion = \"2.0.0+x\"\nchecksum = \"22\"\n";
        let mut crates = Crates::default();
        assert_eq!(crates.add_tree(tree, lock).unwrap(), "app@1.0.0");

        let summary = Vec::from_iter(crates.0.iter().map(|(key, it)| {
            format!("{key} {:?} {:?}", it.checksum, it.dependencies).replace('"', "")
        }));
        let expected = [
            "app@1.0.0 None {leaf@1.0.0, left@0.1.0}",
            "leaf@1.0.0 Some(11) {left@0.1.0}",
            "leaf@2.0.0+x Some(22) {}",
            "left@0.1.0 None {leaf@2.0.0+x}",
        ];
        assert_eq!(summary, expected);
        assert_eq!(crates.0["left@0.1.0"].licence, "MIT OR Apache-2.0");
    }
}
