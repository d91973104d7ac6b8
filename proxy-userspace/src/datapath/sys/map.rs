//! Reading and writing maps as bytes.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use aya_obj::generated::{bpf_cmd, bpf_map_info};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

use super::{address, address_mut, bpf, info, number};

/// A map of any type. It knows the sizes of its keys and values, and so can
/// check every buffer that the kernel is given.
#[derive(Debug)]
pub struct RawMap {
    fd: OwnedFd,
    pub id: u32,
    pub kind: u32,
    pub key_size: usize,
    pub value_size: usize,
    /// A per-CPU map has a value for each possible CPU.
    pub values_per_key: usize,
    pub capacity: u32,
}

/// How an entry is read or written. These are the kernel's flags.
#[derive(Clone, Copy)]
pub enum Access {
    Plain = 0,
    /// A write that fails if the entry isn't there.
    Existing = 2,
    /// Under the spin lock in its value.
    Locked = 4,
}

/// How many bytes of entries to ask for at once, or else how many entries. A hash bucket
/// must fit in that whole.
const BATCH_BYTES: usize = 1 << 16;
const LEAST_BATCH: usize = 64;

impl RawMap {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        const PER_CPU_KINDS: [u32; 4] = [5, 6, 10, 21];
        let link = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        if !link.as_os_str().as_bytes().ends_with(b"bpf-map") {
            return Err(io::Error::new(
                io::ErrorKind::InvalidData,
                "it is not a BPF map",
            ));
        }
        // SAFETY: it is a map.
        let info: bpf_map_info = unsafe { info(fd.as_fd())? };
        let is_per_cpu = PER_CPU_KINDS.contains(&info.type_);
        Ok(Self {
            fd,
            id: info.id,
            kind: info.type_,
            key_size: info.key_size as usize,
            value_size: if is_per_cpu {
                info.value_size.next_multiple_of(8)
            } else {
                info.value_size
            } as usize,
            values_per_key: if is_per_cpu {
                aya::util::nr_cpus().map_err(|(_, error)| error)?
            } else {
                1
            },
            capacity: info.max_entries,
        })
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }

    fn entry_size(&self) -> usize {
        self.value_size * self.values_per_key
    }

    /// # Safety
    /// `value` is zero, or the address of what `command` reads or writes there.
    unsafe fn on_entry(
        &self,
        command: bpf_cmd,
        access: Access,
        key: &[u8],
        value: u64,
    ) -> io::Result<i32> {
        assert_eq!(key.len(), self.key_size);
        // SAFETY: the key has the map's size, and the caller answers for the value.
        unsafe {
            bpf(command, |attr| {
                attr.__bindgen_anon_2.map_fd = number(self.fd());
                attr.__bindgen_anon_2.key = address(key);
                attr.__bindgen_anon_2.__bindgen_anon_1.value = value;
                attr.__bindgen_anon_2.flags = access as u64;
            })
            .0
        }
    }

    pub fn get_as(&self, access: Access, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        assert_eq!(value.len(), self.entry_size());
        // SAFETY: the value has the map's size.
        found(unsafe {
            self.on_entry(
                bpf_cmd::BPF_MAP_LOOKUP_ELEM,
                access,
                key,
                address_mut(value),
            )
        })
    }

    pub fn put_as(&self, access: Access, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert_eq!(value.len(), self.entry_size());
        // SAFETY: the value has the map's size.
        unsafe { self.on_entry(bpf_cmd::BPF_MAP_UPDATE_ELEM, access, key, address(value)) }
            .map(drop)
    }

    pub fn remove(&self, key: &[u8]) -> io::Result<bool> {
        // SAFETY: the command takes no value.
        found(unsafe { self.on_entry(bpf_cmd::BPF_MAP_DELETE_ELEM, Access::Plain, key, 0) })
    }

    /// Shows `visit` every key and value.
    pub fn scan(&self, visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        self.scan_as(Access::Plain, visit)
    }

    pub fn scan_as(&self, access: Access, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        let batch = (BATCH_BYTES / (self.key_size + self.entry_size())).max(LEAST_BATCH);
        let (mut keys, mut values) = (
            vec![0; batch * self.key_size],
            vec![0; batch * self.entry_size()],
        );
        // The kernel's bookmark is a key or a bucket number.
        let mut bookmark = vec![0_u8; self.key_size.max(8)];
        let (bookmark, mut resume) = (address_mut(&mut bookmark[..]), 0);
        loop {
            // SAFETY: the buffers hold that many entries, and `attr.batch` was the field set.
            let (result, count) = unsafe {
                let (result, attr) = bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, |attr| {
                    attr.batch.map_fd = number(self.fd());
                    attr.batch.in_batch = resume;
                    attr.batch.out_batch = bookmark;
                    attr.batch.keys = address_mut(&mut keys[..]);
                    attr.batch.values = address_mut(&mut values[..]);
                    attr.batch.count = batch as u32;
                    attr.batch.elem_flags = access as u64;
                });
                (result, attr.batch.count as usize)
            };
            let has_more = found(result)?;
            let entries = keys
                .chunks_exact(self.key_size)
                .zip(values.chunks_exact(self.entry_size()));
            entries
                .take(count)
                .for_each(|(key, value)| visit(key, value));
            if !has_more {
                return Ok(());
            }
            resume = bookmark;
        }
    }

    /// Maps an array that was made for it into this process.
    pub fn share(&self) -> io::Result<SharedWords> {
        let len = NonZeroUsize::new(self.capacity as usize * self.value_size)
            .ok_or(io::ErrorKind::InvalidInput)?;
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let start = unsafe {
            mmap(
                None,
                len,
                ProtFlags::PROT_READ | ProtFlags::PROT_WRITE,
                MapFlags::MAP_SHARED,
                &self.fd,
                0,
            )?
        };
        Ok(SharedWords {
            start: start.cast(),
            len: len.get(),
        })
    }
}

/// `Ok(false)` if the kernel says that there is no such entry.
fn found(result: io::Result<i32>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        other => other.map(|_| true),
    }
}

/// Memory that the kernel programs read and write too.
pub struct SharedWords {
    start: NonNull<AtomicU32>,
    len: usize,
}

// SAFETY: it is only reached through atomics.
unsafe impl Send for SharedWords {}

impl SharedWords {
    pub fn words(&self) -> &[AtomicU32] {
        // SAFETY: the mapping is page-aligned, and lasts until `drop`.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.len / 4) }
    }

    /// For a map whose values are 64 bits wide, in place of [`Self::words`].
    pub fn double_words(&self) -> &[AtomicU64] {
        // SAFETY: as above.
        unsafe { std::slice::from_raw_parts(self.start.cast().as_ptr(), self.len / 8) }
    }
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: no reference to it is left.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}
