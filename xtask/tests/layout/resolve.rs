//! Follows a path through imports and re-exports to the module that defines the item.

use crate::tree::{Modules, Segments};

/// Globs may import each other, so a search has to end by itself.
const MOST_HOPS: u8 = 8;

enum Found {
    Module(Segments),
    ItemIn(Segments),
}

/// The module that defines the item that `path` names in `module`. There is none for another
/// crate's item, for a local variable, or for a path that names a module.
pub fn definer(modules: &Modules, module: &[String], path: &[String]) -> Option<Segments> {
    match follow(modules, module, path, MOST_HOPS, false)? {
        Found::ItemIn(definer) => Some(definer),
        Found::Module(_) => None,
    }
}

/// A function and a module may share a name. `is_prefix` says that more segments will follow.
fn follow(
    modules: &Modules,
    from: &[String],
    path: &[String],
    hops: u8,
    is_prefix: bool,
) -> Option<Found> {
    let mut at = from.to_vec();
    for (index, segment) in path.iter().enumerate() {
        match segment.as_str() {
            "crate" => at.clear(),
            "self" => {}
            "super" => at.truncate(at.len().checked_sub(1)?),
            name => {
                let is_prefix = is_prefix || index + 1 < path.len();
                match look_up(modules, &at, name, hops.checked_sub(1)?, is_prefix) {
                    Some(Found::Module(next)) => at = next,
                    // The code compiles, so a macro in that module must have defined the name.
                    None if index > 0 && !modules[&at].imported.contains_key(name) => {
                        return Some(Found::ItemIn(at));
                    }
                    item => return item,
                }
            }
        }
    }
    Some(Found::Module(at))
}

fn look_up(
    modules: &Modules,
    at: &[String],
    name: &str,
    hops: u8,
    is_prefix: bool,
) -> Option<Found> {
    let module = &modules[at];
    let child = [at, &[name.to_owned()]].concat();
    let is_child = modules.contains_key(&child);
    if is_child && is_prefix {
        return Some(Found::Module(child));
    }
    if module.defined.contains(name) {
        return Some(Found::ItemIn(at.to_vec()));
    }
    if let Some(path) = module.imported.get(name) {
        return follow(modules, at, path, hops, is_prefix);
    }
    if is_child {
        return Some(Found::Module(child));
    }
    let through_glob = |glob: &Segments| match follow(modules, at, glob, hops, true)? {
        Found::Module(source) => look_up(modules, &source, name, hops.checked_sub(1)?, is_prefix),
        Found::ItemIn(_) => None,
    };
    module.globs.iter().find_map(through_glob)
}
