//! The `bpf(2)` commands that aya lacks, or offers only by device name or with
//! ownership that detaches on drop.
#![expect(unsafe_code, reason = "system calls that take pointers")]

use std::ffi::CString;
use std::io;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;

pub use aya_obj::generated::bpf_attach_type as AttachType;
use aya_obj::generated::{bpf_attr, bpf_cmd, bpf_link_info, bpf_map_info, bpf_prog_info};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// Runs `command` with the attributes that `fill` sets, and returns them too.
///
/// # Safety
/// Each address that `fill` sets is valid for what the command does with it.
unsafe fn bpf(command: bpf_cmd, fill: impl FnOnce(&mut bpf_attr)) -> (io::Result<i32>, bpf_attr) {
    // SAFETY: the union holds only integers.
    let mut attr: bpf_attr = unsafe { std::mem::zeroed() };
    fill(&mut attr);
    // SAFETY: `attr` has the size given, and the caller answers for its addresses.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command as u32,
            &raw mut attr,
            size_of::<bpf_attr>(),
        )
    };
    (
        if result < 0 {
            Err(io::Error::last_os_error())
        } else {
            Ok(result as i32)
        },
        attr,
    )
}

fn number(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd().cast_unsigned()
}

fn address<T: ?Sized>(value: &T) -> u64 {
    ptr::from_ref(value).cast::<u8>().expose_provenance() as u64
}

fn address_mut<T: ?Sized>(value: &mut T) -> u64 {
    ptr::from_mut(value).cast::<u8>().expose_provenance() as u64
}

/// `Ok(false)` if the kernel says that there is no such entry.
fn found(result: io::Result<i32>) -> io::Result<bool> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        other => other.map(|_| true),
    }
}

/// # Safety
/// `T` is the info struct of `fd`'s kind of object.
unsafe fn info<T>(fd: BorrowedFd) -> io::Result<T> {
    // SAFETY: info structs hold only integers, and zeros ask for no arrays.
    unsafe {
        let mut info: T = std::mem::zeroed();
        let (result, _) = bpf(bpf_cmd::BPF_OBJ_GET_INFO_BY_FD, |attr| {
            attr.info.bpf_fd = number(fd);
            attr.info.info_len = size_of::<T>() as u32;
            attr.info.info = address_mut(&mut info);
        });
        result.map(|_| info)
    }
}

/// Opens the map or link that is pinned at `path`.
pub fn open_pin(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call, which returns a new descriptor.
    unsafe {
        Ok(OwnedFd::from_raw_fd(
            bpf(bpf_cmd::BPF_OBJ_GET, |attr| {
                attr.__bindgen_anon_4.pathname = address(path.as_c_str())
            })
            .0?,
        ))
    }
}

pub fn pin(fd: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path outlives the call.
    let (result, _) = unsafe {
        bpf(bpf_cmd::BPF_OBJ_PIN, |attr| {
            attr.__bindgen_anon_4.pathname = address(path.as_c_str());
            attr.__bindgen_anon_4.bpf_fd = number(fd);
        })
    };
    result.map(drop)
}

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

/// How many entries to ask for at once. A hash bucket must fit in it whole.
const BATCH: usize = 2048;

impl RawMap {
    pub fn new(fd: OwnedFd) -> io::Result<Self> {
        use std::os::fd::AsFd;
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
        std::os::fd::AsFd::as_fd(&self.fd)
    }

    fn entry_size(&self) -> usize {
        self.value_size * self.values_per_key
    }

    /// # Safety
    /// `value` is zero, or the address of what `command` reads or writes there.
    unsafe fn on_entry(&self, command: bpf_cmd, key: &[u8], value: u64) -> io::Result<i32> {
        assert_eq!(key.len(), self.key_size);
        // SAFETY: the key has the map's size, and the caller answers for the value.
        unsafe {
            bpf(command, |attr| {
                attr.__bindgen_anon_2.map_fd = number(self.fd());
                attr.__bindgen_anon_2.key = address(key);
                attr.__bindgen_anon_2.__bindgen_anon_1.value = value;
            })
            .0
        }
    }

    pub fn get(&self, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        assert_eq!(value.len(), self.entry_size());
        // SAFETY: the value has the map's size.
        found(unsafe { self.on_entry(bpf_cmd::BPF_MAP_LOOKUP_ELEM, key, address_mut(value)) })
    }

    pub fn put(&self, key: &[u8], value: &[u8]) -> io::Result<()> {
        assert_eq!(value.len(), self.entry_size());
        // SAFETY: the value has the map's size.
        unsafe { self.on_entry(bpf_cmd::BPF_MAP_UPDATE_ELEM, key, address(value)) }.map(drop)
    }

    pub fn remove(&self, key: &[u8]) -> io::Result<bool> {
        // SAFETY: the command takes no value.
        found(unsafe { self.on_entry(bpf_cmd::BPF_MAP_DELETE_ELEM, key, 0) })
    }

    /// Shows `visit` every key and value.
    pub fn scan(&self, mut visit: impl FnMut(&[u8], &[u8])) -> io::Result<()> {
        let (mut keys, mut values) = (
            vec![0; BATCH * self.key_size],
            vec![0; BATCH * self.entry_size()],
        );
        // The kernel's bookmark is a key or a bucket number.
        let mut bookmark = vec![0_u8; self.key_size.max(8)];
        let (bookmark, mut resume) = (address_mut(&mut bookmark[..]), 0);
        loop {
            // SAFETY: the buffers hold `BATCH` entries, and `batch` was the field set.
            let (result, count) = unsafe {
                let (result, attr) = bpf(bpf_cmd::BPF_MAP_LOOKUP_BATCH, |attr| {
                    attr.batch.map_fd = number(self.fd());
                    attr.batch.in_batch = resume;
                    attr.batch.out_batch = bookmark;
                    attr.batch.keys = address_mut(&mut keys[..]);
                    attr.batch.values = address_mut(&mut values[..]);
                    attr.batch.count = BATCH as u32;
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
}

impl Drop for SharedWords {
    fn drop(&mut self) {
        // SAFETY: no reference to it is left.
        let _ = unsafe { munmap(self.start.cast(), self.len) };
    }
}

/// Where a link is attached.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Cgroup(BorrowedFd<'a>),
    /// By index, and ahead of the programs that are there.
    Device(u32),
}

pub fn create_link(program: BorrowedFd, target: Target, hook: AttachType) -> io::Result<OwnedFd> {
    const BEFORE_OTHERS: u32 = 1 << 3;
    let (target, flags) = match target {
        Target::Cgroup(fd) => (number(fd), 0),
        Target::Device(index) => (index, BEFORE_OTHERS),
    };
    // SAFETY: the call takes no address, and returns a new descriptor.
    unsafe {
        let (result, _) = bpf(bpf_cmd::BPF_LINK_CREATE, |attr| {
            attr.link_create.__bindgen_anon_1.prog_fd = number(program);
            attr.link_create.__bindgen_anon_2.target_fd = target;
            attr.link_create.attach_type = hook as u32;
            attr.link_create.flags = flags;
        });
        Ok(OwnedFd::from_raw_fd(result?))
    }
}

/// The ids of the programs on a hook, in the order in which they run. A
/// cgroup's include those that it inherits.
pub fn attached_programs(target: Target, hook: AttachType) -> io::Result<Vec<u32>> {
    const EFFECTIVE: u32 = 1;
    let (target, flags) = match target {
        Target::Cgroup(fd) => (number(fd), EFFECTIVE),
        Target::Device(index) => (index, 0),
    };
    // A device takes 64 programs, and so does each level of cgroups.
    let mut ids = vec![0_u32; 1024];
    // SAFETY: the buffer holds the number of ids given, and `query` was the field set.
    let count = unsafe {
        let (result, attr) = bpf(bpf_cmd::BPF_PROG_QUERY, |attr| {
            attr.query.__bindgen_anon_1.target_fd = target;
            attr.query.attach_type = hook as u32;
            attr.query.query_flags = flags;
            attr.query.prog_ids = address_mut(&mut ids[..]);
            attr.query.__bindgen_anon_2.prog_cnt = ids.len() as u32;
        });
        result.map(|_| attr.query.__bindgen_anon_2.prog_cnt)?
    };
    ids.truncate(count as usize);
    Ok(ids)
}

/// Swaps a link's program. Every packet meets the old one or the new one.
pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the call takes no address.
    let (result, _) = unsafe {
        bpf(bpf_cmd::BPF_LINK_UPDATE, |attr| {
            attr.link_update.link_fd = number(link);
            attr.link_update.__bindgen_anon_1.new_prog_fd = number(program);
        })
    };
    result.map(drop)
}

pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: the call takes no address.
    unsafe {
        bpf(bpf_cmd::BPF_LINK_DETACH, |attr| {
            attr.link_detach.link_fd = number(link)
        })
    }
    .0
    .map(drop)
}

#[derive(Clone, Copy, Debug)]
pub struct LinkState {
    pub id: u32,
    pub program_id: u32,
    /// A cgroup's id or a device's index, or zero once the link is detached.
    pub target: u64,
}

pub fn link_state(link: BorrowedFd) -> io::Result<LinkState> {
    const CGROUP_LINK: u32 = 3;
    // SAFETY: the kernel fills no more than the size given, whatever the object,
    // and each field of the union is made of integers.
    unsafe {
        let info: bpf_link_info = info(link)?;
        let target = if info.type_ == CGROUP_LINK {
            info.__bindgen_anon_1.cgroup.cgroup_id
        } else {
            info.__bindgen_anon_1.tcx.ifindex.into()
        };
        Ok(LinkState {
            id: info.id,
            program_id: info.prog_id,
            target,
        })
    }
}

pub fn program_id(program: BorrowedFd) -> io::Result<u32> {
    // SAFETY: as for a link.
    unsafe { info::<bpf_prog_info>(program) }.map(|info| info.id)
}

/// Runs a tc program on `frame`, `repeat` times, and returns its last verdict.
pub fn run(program: BorrowedFd, frame: &[u8], repeat: u32) -> io::Result<u32> {
    // SAFETY: the frame has the size given, and `test` was the field set.
    unsafe {
        let (result, attr) = bpf(bpf_cmd::BPF_PROG_TEST_RUN, |attr| {
            attr.test.prog_fd = number(program);
            attr.test.data_in = address(frame);
            attr.test.data_size_in = frame.len() as u32;
            attr.test.repeat = repeat;
        });
        result.map(|_| attr.test.retval)
    }
}

/// Where a trial run takes place.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trial {
    /// The device that the program runs on.
    pub device: u32,
    /// The device that the frame came in by, or zero if the node made it.
    pub arrival_device: u32,
    /// Gives the frame the sum that a network card would have taken of it, and
    /// fails the run if the program leaves that stale. Needs Linux 6.11.
    pub checks_card_sum: bool,
}

/// Runs a tc program once, and returns its verdict and what it made of `frame`.
pub fn try_frame(program: BorrowedFd, frame: &[u8], trial: Trial) -> io::Result<(i32, Vec<u8>)> {
    const CHECKSUM_COMPLETE: u32 = 1 << 2;
    const ROOM_TO_GROW: usize = 256;
    // A `__sk_buff` as far as `ifindex`. The kernel takes the rest as zeros.
    let mut context = [0_u32; 11];
    context[9..].copy_from_slice(&[trial.arrival_device, trial.device]);
    let mut output = vec![0; frame.len() + ROOM_TO_GROW];
    // SAFETY: each buffer has the size given, and `test` was the field set.
    let test = unsafe {
        let (result, attr) = bpf(bpf_cmd::BPF_PROG_TEST_RUN, |attr| {
            attr.test.prog_fd = number(program);
            attr.test.data_in = address(frame);
            attr.test.data_size_in = frame.len() as u32;
            attr.test.data_out = address_mut(&mut output[..]);
            attr.test.data_size_out = output.len() as u32;
            attr.test.ctx_in = address(&context);
            attr.test.ctx_size_in = size_of_val(&context) as u32;
            attr.test.flags = u32::from(trial.checks_card_sum) * CHECKSUM_COMPLETE;
        });
        result.map(|_| attr.test)?
    };
    output.truncate(test.data_size_out as usize);
    Ok((test.retval.cast_signed(), output))
}

/// The number by which the kernel programs know this thread's network namespace.
pub fn netns_cookie() -> io::Result<u64> {
    let socket = std::os::unix::net::UnixDatagram::unbound()?;
    let (mut cookie, mut len) = (0_u64, size_of::<u64>() as libc::socklen_t);
    // SAFETY: the value has the size given.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_NETNS_COOKIE,
            (&raw mut cookie).cast(),
            &raw mut len,
        )
    };
    if result == 0 {
        Ok(cookie)
    } else {
        Err(io::Error::last_os_error())
    }
}

/// What can be asked of a legacy iptables table.
#[derive(Clone, Copy)]
pub enum LegacyQuery {
    Info = 64,
    Entries = 65,
}

/// `buffer` holds the question, which starts with the table's name, and then the answer.
pub fn read_legacy_table(is_v6: bool, query: LegacyQuery, buffer: &mut [u8]) -> io::Result<()> {
    let (domain, level) = if is_v6 {
        (socket2::Domain::IPV6, libc::SOL_IPV6)
    } else {
        (socket2::Domain::IPV4, libc::SOL_IP)
    };
    let socket = socket2::Socket::new(domain, socket2::Type::DGRAM, None)?;
    let mut len = buffer.len() as libc::socklen_t;
    // SAFETY: the buffer has the size given, and neither query reads an address from it.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            level,
            query as i32,
            buffer.as_mut_ptr().cast(),
            &raw mut len,
        )
    };
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
