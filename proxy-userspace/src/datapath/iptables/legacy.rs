//! The FORWARD chain of iptables-legacy, which can only be changed by replacing its whole table.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use anyhow::{Context, Result, ensure};

use super::rule::{Edit, Present, Rule, c_text};
use super::table::{self, Entry, Info, Table};
use crate::datapath::sys::{self, LegacyCounters};
use crate::model::{Family, PerFamily};

const TABLE: &str = "filter";
const FORWARD: usize = libc::NF_INET_FORWARD as usize;
/// How often the table is read again if another program changes it under us.
const TRIES: usize = 5;
/// How long a table of unchanged shape is taken to have unchanged rules.
const TRUSTED_FOR: Duration = Duration::from_secs(10);

/// A table that needed no change. Reading one copies all of it, which can be megabytes.
#[derive(PartialEq)]
struct Shape {
    netns_cookie: u64,
    info: Info,
    comments: Vec<String>,
}

thread_local! {
    static VERIFIED: RefCell<PerFamily<Option<(Shape, Instant)>>> = RefCell::default();
}

pub fn converge(family: Family, wanted: &[Rule], lock_patience: Duration) -> Result<bool> {
    if !table::names(family).iter().any(|name| name == TABLE) {
        return Ok(false);
    }
    let shape = Shape {
        netns_cookie: sys::netns_cookie()?,
        info: Info::read(family, TABLE)?,
        comments: wanted.iter().map(|rule| rule.comment().into()).collect(),
    };
    let is_verified = VERIFIED.with_borrow(|verified| {
        let last = verified[family].as_ref();
        last.is_some_and(|(last, at)| *last == shape && at.elapsed() < TRUSTED_FOR)
    });
    if is_verified {
        return Ok(false);
    }
    let table = retrying(|| Table::read(family, TABLE))?;
    if plan(&table, wanted).is_none() {
        let info = table.info;
        let verified = (Shape { info, ..shape }, Instant::now());
        VERIFIED.with_borrow_mut(|all| all[family] = Some(verified));
        return Ok(false);
    }

    let _lock = lock(lock_patience)?;
    let wrote = retrying(|| {
        let table = Table::read(family, TABLE)?;
        let Some(edit) = plan(&table, wanted) else {
            return Ok(false);
        };
        Replacement::new(&table, &edit, wanted).commit(&table)?;
        Ok(true)
    });
    wrote
        .context("the table was refused; it needs the modules xt_comment, xt_mark and xt_conntrack")
}

fn retrying<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    for _ in 1..TRIES {
        match attempt() {
            Err(error) if error.raw_os_error() == Some(libc::EAGAIN) => {}
            result => return result,
        }
    }
    attempt()
}

/// The lock that iptables takes, or `None` if its file is out of reach, as in a container that
/// doesn't mount it. The kernel then still refuses a replacement if the rule count has changed.
fn lock(patience: Duration) -> Result<Option<File>> {
    let path = env::var_os("XTABLES_LOCKFILE").filter(|path| !path.is_empty());
    let path = path.unwrap_or_else(|| "/run/xtables.lock".into());
    let create = || {
        File::options()
            .append(true)
            .create(true)
            .mode(0o600)
            .open(&path)
    };
    let Ok(file) = File::open(&path).or_else(|_| create()) else {
        return Ok(None);
    };
    let start = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(Some(file)),
            Err(TryLockError::WouldBlock) => {}
            Err(TryLockError::Error(error)) => return Err(error.into()),
        }
        ensure!(
            start.elapsed() < patience,
            "another program holds {}",
            path.display()
        );
        thread::sleep(Duration::from_millis(10));
    }
}

fn plan(table: &Table, wanted: &[Rule]) -> Option<Edit> {
    let forward = table.built_in(FORWARD)?;
    let chains: HashMap<_, _> = table.user_chains().collect();
    let present = |entry: Entry| Present {
        comment: (entry.matches())
            .find(|(name, _)| name == "comment")
            .map(|(_, text)| c_text(text)),
        jumps_to: entry.jump().and_then(|offset| chains.get(&offset).cloned()),
    };
    let rules = table.entries().filter(|e| forward.contains(&e.offset));
    Edit::plan(&rules.map(present).collect::<Vec<_>>(), wanted)
}

/// A table with an edit made.
struct Replacement {
    info: Info,
    bytes: Vec<u8>,
    /// Each entry's index in the old table.
    origins: Vec<Option<usize>>,
}

impl Replacement {
    fn new(table: &Table, edit: &Edit, wanted: &[Rule]) -> Self {
        let forward_at = table.info.first_entries[FORWARD] as usize;
        let first = table
            .entries()
            .take_while(|e| e.offset < forward_at)
            .count();
        let (mut bytes, mut origins, mut jumps) = (Vec::new(), Vec::new(), Vec::new());
        // By old offset: where what led to that entry leads now, and where the entry itself is.
        let (mut arrivals, mut places) = (HashMap::new(), HashMap::new());
        for (index, entry) in table.entries().enumerate() {
            let position = index.checked_sub(first);
            arrivals.insert(entry.offset, bytes.len() as u32);
            if position == Some(edit.insert_at) {
                for rule in wanted {
                    bytes.extend(table::accept_entry(table.family, &rule.matches()));
                    origins.push(None);
                }
            }
            if position.is_some_and(|position| edit.remove.contains(&position)) {
                continue;
            }
            places.insert(entry.offset, bytes.len() as u32);
            jumps.extend(
                entry
                    .jump()
                    .map(|to| (bytes.len() + entry.verdict_at(), to)),
            );
            bytes.extend(entry.bytes);
            origins.push(Some(index));
        }

        // An offset that leads nowhere is left for the kernel to refuse.
        let moved =
            |map: &HashMap<usize, u32>, old| map.get(&old).copied().unwrap_or(i32::MAX as u32);
        for (verdict_at, to) in jumps {
            bytes[verdict_at..][..4].copy_from_slice(&moved(&arrivals, to).to_ne_bytes());
        }
        let mut info = Info {
            entries: origins.len() as u32,
            size: bytes.len() as u32,
            ..table.info
        };
        for hook in (0..info.policies.len()).filter(|hook| table.info.has_hook(*hook)) {
            info.first_entries[hook] = moved(&arrivals, info.first_entries[hook] as usize);
            info.policies[hook] = moved(&places, info.policies[hook] as usize);
        }
        Self {
            info,
            bytes,
            origins,
        }
    }

    /// The kernel starts the new table's counters at zero, and hands back the old ones to be added.
    fn commit(&self, old: &Table) -> io::Result<()> {
        let (is_v6, info) = (old.family == Family::V6, &self.info);
        let sizes = [info.valid_hooks, info.entries, info.size];
        let header = [
            &info.name[..],
            bytemuck::bytes_of(&sizes),
            bytemuck::bytes_of(&info.first_entries),
            bytemuck::bytes_of(&info.policies),
        ];
        let header = header.concat().try_into().expect("the fields fill it");
        let counters = sys::replace_legacy_table(is_v6, &header, &self.bytes, old.info.entries)?;
        let kept: Vec<LegacyCounters> = (self.origins.iter())
            .map(|origin| origin.map_or([0; 2], |index| counters[index]))
            .collect();
        // The rules are in force, and this only fails if another program has replaced them since.
        let _ = sys::add_legacy_counters(is_v6, &info.name, &kept);
        Ok(())
    }
}
