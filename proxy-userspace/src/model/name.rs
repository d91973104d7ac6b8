//! Interned names. A large cluster repeats the same few node, zone, namespace and port names
//! hundreds of thousands of times.

use std::collections::HashSet;
use std::fmt::{self, Write};
use std::hash::{Hash, Hasher};
use std::sync::{LazyLock, Mutex, PoisonError};

use arcstr::ArcStr;

/// A shared string, one pointer wide: cloning, hashing and comparing for equality never touch the text.
#[derive(Clone, Eq, PartialOrd, Ord, Default)]
pub struct Name(ArcStr);

pub type NodeName = Name;

#[derive(Default)]
struct Pool {
    names: HashSet<ArcStr>,
    /// Unused names are dropped when the pool has doubled, which keeps the cost per name constant.
    purge_at: usize,
}

static POOL: LazyLock<Mutex<Pool>> = LazyLock::new(Mutex::default);

impl Name {
    pub fn new(text: &str) -> Self {
        let mut pool = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(known) = pool.names.get(text) {
            return Self(known.clone());
        }
        if pool.names.len() >= pool.purge_at {
            pool.names
                .retain(|name| ArcStr::strong_count(name) != Some(1));
            pool.purge_at = (pool.names.len() * 2).max(256);
        }
        let name = ArcStr::from(text);
        pool.names.insert(name.clone());
        Self(name)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl PartialEq for Name {
    fn eq(&self, other: &Self) -> bool {
        ArcStr::ptr_eq(&self.0, &other.0)
    }
}

impl Hash for Name {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.as_ptr().hash(state);
    }
}

impl From<&str> for Name {
    fn from(text: &str) -> Self {
        Self::new(text)
    }
}

impl fmt::Debug for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Printable(self.as_str()).fmt(f)
    }
}

/// Displays outside text with its control characters escaped, so that it can't forge a log line
/// or drive a terminal.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '"' | '\'' | '\\' => f.write_char(c),
            _ => c.escape_debug().fmt(f),
        })
    }
}

/// The identity of a namespaced object.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ObjectKey {
    pub namespace: Name,
    pub name: Name,
}

pub type ServiceKey = ObjectKey;

impl ObjectKey {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self {
            namespace: Name::new(namespace),
            name: Name::new(name),
        }
    }

    /// The key of another object in the same namespace.
    pub fn sibling(&self, name: &Name) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: name.clone(),
        }
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_in_use_outlive_purges_and_others_do_not() {
        let kept = Name::new("kept");
        Name::new("dropped");
        for i in 0..100_000 {
            Name::new(&format!("passing-{i}"));
        }
        assert_eq!(kept, Name::new("kept"));
        assert!(!POOL.lock().unwrap().names.contains("dropped"));
    }

    #[test]
    fn control_characters_are_shown_escaped() {
        let name = Name::new("a\n\u{1b}[2J\u{202e}é\"");
        assert_eq!(name.to_string(), r#"a\n\u{1b}[2J\u{202e}é""#);
    }
}
