//! No module of the workspace is part of an import circle.
//!
//! This reads names, not types. So it does not see a method that one module adds to another's type.

mod circles;
mod resolve;
mod tree;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;
use toolchain::process::{capture, cargo};

/// The root file of every library, program and test.
fn crate_roots() -> Result<Vec<PathBuf>> {
    let metadata = capture(cargo().args(["metadata", "--no-deps", "--format-version=1"]))?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let packages = metadata["packages"].as_array().context("no packages")?;
    Ok(packages
        .iter()
        .filter_map(|package| package["targets"].as_array())
        .flatten()
        .filter_map(|target| target["src_path"].as_str().map(PathBuf::from))
        .collect())
}

#[test]
fn no_crate_has_an_import_circle() -> Result<()> {
    let roots = crate_roots()?;
    let kernel_programs = Path::new("proxy-ebpf/src/main.rs");
    assert!(roots.iter().any(|root| root.ends_with(kernel_programs)));

    let mut report = String::new();
    for root in roots {
        let lines = circles::find(&tree::read(&root)?);
        if !lines.is_empty() {
            report += &format!("{}\n  {}\n", root.display(), lines.join("\n  "));
        }
    }
    assert!(
        report.is_empty(),
        "move what these modules share into one that imports none of them:\n{report}"
    );
    Ok(())
}

fn circles_in(source: &str) -> Vec<String> {
    let root = tempfile::NamedTempFile::new().unwrap();
    fs::write(&root, source).unwrap();
    circles::find(&tree::read(root.path()).unwrap())
}

#[test]
fn a_circle_is_found_however_its_paths_are_written() {
    for code in [
        "use crate::a::A;",
        "use crate::{a::{A as Renamed}};",
        "use crate::a::{self}; fn f(_: a::A) {}",
        "use crate::a::*; fn f(_: Vec<A>) {}",
        "use crate::Exported;",
        "use crate::a::MadeByAMacro;",
        "fn f() { super::a::A::new(); }",
        "fn f() { assert!(crate::a::A::is_fine()); }",
        "mod deeper { use super::super::a::A; }",
    ] {
        let found = circles_in(&format!(
            "pub use a::A as Exported;
             mod a {{ pub struct A(crate::b::B); }}
             mod b {{ pub struct B; {code} }}"
        ));
        assert_eq!(found.len(), 2, "{code}: {found:?}");
        assert_eq!(found[0], "a -> b: crate::b::B");
    }
}

#[test]
fn a_long_circle_is_reported_without_the_modules_beside_it() {
    let found = circles_in(
        "mod outer {
             mod a { pub struct A(super::b::B, super::leaf::Leaf); }
             mod b { pub struct B(super::c::C); }
             mod c { pub struct C(super::a::A); }
             mod leaf { pub struct Leaf; }
         }",
    );
    let expected = [
        "outer::a -> outer::b: super::b::B",
        "outer::b -> outer::c: super::c::C",
        "outer::c -> outer::a: super::a::A",
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_child_may_use_its_parent_only_if_the_parent_does_not_use_it() {
    let family = "pub struct Shared; mod child { pub fn f(_: super::Shared) {} } pub use child::f;";
    assert_eq!(circles_in(family), [""; 0]);
    assert_eq!(
        circles_in(&format!("{family} fn g() {{ f(Shared) }}")),
        ["child -> crate: super::Shared", "crate -> child: f"]
    );
}

#[test]
fn unit_tests_may_use_anything() {
    let found = circles_in(
        "mod a { pub struct A(crate::b::B); }
         mod b { pub struct B; #[cfg(test)] mod tests { use crate::a::A; } }",
    );
    assert_eq!(found, [""; 0]);
}
