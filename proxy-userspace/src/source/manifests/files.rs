//! The last good content of each manifest file.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use super::parse::{Parsed, parse};
use super::watch::Watch;
use crate::model::{Name, Object, Printable};

/// Some editors save by moving the file away and then writing a new one.
const REMOVAL_GRACE: Duration = Duration::from_millis(400);

pub struct Files {
    root: PathBuf,
    root_is_unreadable: bool,
    files: BTreeMap<PathBuf, File>,
}

#[derive(Default)]
struct File {
    /// The version last read, whether it was good or not.
    stamp: Option<Stamp>,
    objects: Vec<(Name, Object)>,
    missing_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Stamp {
    Version {
        inode: (u64, u64),
        size: u64,
        changed: (i64, i64),
    },
    Unreadable,
}

impl Stamp {
    /// Follows symbolic links, so a ConfigMap's swap of its `..data` link shows as a change.
    fn of(path: &Path) -> Self {
        fs::metadata(path).map_or(Self::Unreadable, |file| Self::Version {
            inode: (file.dev(), file.ino()),
            size: file.size(),
            changed: (file.ctime(), file.ctime_nsec()),
        })
    }
}

#[derive(Default)]
pub struct Refresh {
    pub changed: bool,
    /// Each is reported once, until its file changes again.
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

impl Files {
    pub fn new(root: &Path) -> Self {
        Self {
            root: root.into(),
            root_is_unreadable: false,
            files: BTreeMap::new(),
        }
    }

    pub fn objects(&self) -> impl Iterator<Item = (&Path, &Name, &Object)> {
        self.files.iter().flat_map(|(path, file)| {
            file.objects
                .iter()
                .map(move |(name, object)| (&**path, name, object))
        })
    }

    /// False while a file has not been read even once: objects may be on their way into it.
    pub fn is_whole(&self) -> bool {
        self.files.values().all(|file| file.stamp.is_some())
    }

    pub fn refresh(&mut self, watch: &mut Watch) -> Refresh {
        let mut refresh = Refresh::default();
        let present = self.list();
        let was_unreadable = std::mem::replace(&mut self.root_is_unreadable, present.is_err());
        let present = match present {
            Ok(present) => present,
            Err(error) => {
                refresh
                    .errors
                    .extend((!was_unreadable).then(|| describe(&self.root, error)));
                return refresh;
            }
        };

        self.files.retain(|path, file| {
            if present.binary_search(path).is_ok() {
                file.missing_since = None;
                return true;
            }
            let since = *file.missing_since.get_or_insert_with(Instant::now);
            let gone = since.elapsed() >= REMOVAL_GRACE;
            refresh.changed |= gone;
            if !gone {
                watch.wake_at(since + REMOVAL_GRACE);
            }
            !gone
        });

        for path in present {
            let stamp = Stamp::of(&path);
            let file = self.files.entry(path.clone()).or_default();
            if file.stamp == Some(stamp) || watch.is_being_written(&path) {
                continue;
            }
            let parsed = parse(&path);
            // The first half of a YAML file is often valid YAML.
            if Stamp::of(&path) != stamp || watch.is_being_written(&path) {
                continue;
            }
            file.stamp = Some(stamp);
            match parsed {
                Ok(Parsed { objects, warnings }) => {
                    let described = warnings.iter().map(|warning| describe(&path, warning));
                    refresh.warnings.extend(described);
                    refresh.changed |= file.objects != objects;
                    file.objects = objects;
                }
                Err(error) => refresh.errors.push(describe(&path, error)),
            }
        }
        refresh
    }

    /// Sorted.
    fn list(&self) -> io::Result<Vec<PathBuf>> {
        if !fs::metadata(&self.root)?.is_dir() {
            return Ok(vec![self.root.clone()]);
        }
        let mut paths = fs::read_dir(&self.root)?
            .map(|entry| Ok(entry?.path()))
            .collect::<io::Result<Vec<_>>>()?;
        paths.retain(|path| is_manifest(path) && !path.is_dir());
        paths.sort();
        Ok(paths)
    }
}

/// Hidden files are editors' and the kubelet's.
fn is_manifest(path: &Path) -> bool {
    let name = path
        .file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .to_ascii_lowercase();
    !name.starts_with('.')
        && [".yaml", ".yml", ".json"]
            .iter()
            .any(|extension| name.ends_with(extension))
}

fn describe(path: &Path, problem: impl fmt::Display) -> String {
    format!("{}: {problem:#}", Printable(&path.to_string_lossy()))
}
