//! Attaching to a device as a tc filter, on kernels without tcx.

use std::fs;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use netlink_packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE};
use netlink_packet_route::RouteNetlinkMessage as Request;
use netlink_packet_route::tc::{
    TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption,
};

use super::hook::{Direction, Effort, Hook};
use crate::datapath::{PinDir, Program, Programs};
use crate::network::netlink::{self, Netlink};

/// Identifies our filter among others, so that it can be replaced in place.
const HANDLE: TcHandle = TcHandle {
    major: 0,
    minor: 0xeb9f,
};
/// First, and for every protocol.
const PRIORITY_AND_PROTOCOL: u32 = 1 << 16 | (libc::ETH_P_ALL as u16).to_be() as u32;
const HEADER_LEN: usize = 20;
const TCA_BPF_ID: u16 = 11;
const QDISC_SUFFIX: &str = "_qdisc";

fn message(device: u32, parent: TcHandle) -> TcMessage {
    let mut message = TcMessage::default();
    message.header.index = device.cast_signed();
    message.header.parent = parent;
    message
}

fn qdisc(device: u32) -> TcMessage {
    let mut qdisc = message(device, TcHandle::CLSACT);
    qdisc.header.handle = TcHandle {
        major: u16::MAX,
        minor: 0,
    };
    qdisc.attributes.push(TcAttribute::Kind("clsact".into()));
    qdisc
}

fn side(device: u32, direction: Direction) -> TcMessage {
    let minor = if direction == Direction::Ingress {
        TcHandle::MIN_INGRESS
    } else {
        TcHandle::MIN_EGRESS
    };
    message(
        device,
        TcHandle {
            major: u16::MAX,
            minor,
        },
    )
}

fn our_filter(device: u32, direction: Direction) -> TcMessage {
    let mut filter = side(device, direction);
    filter.header.handle = HANDLE;
    filter.header.info = PRIORITY_AND_PROTOCOL;
    filter.attributes.push(TcAttribute::Kind("bpf".into()));
    filter
}

/// A folder that says that we added the device's qdisc. bpffs holds no plain files.
fn qdisc_marker(pins: &PinDir, device: u32) -> PathBuf {
    pins.links().join(format!("{device}{QDISC_SUFFIX}"))
}

fn dump(netlink: &mut Netlink, request: &Request) -> io::Result<Vec<(TcHeader, Vec<u8>)>> {
    let split = |payload: Vec<u8>| {
        Some((
            TcHeader::parse(&payload).ok()?,
            payload.get(HEADER_LEN..)?.to_vec(),
        ))
    };
    Ok(netlink
        .dump(request)?
        .into_iter()
        .filter_map(split)
        .collect())
}

/// The id of the program in our filter, if there is one.
pub fn attached_program(
    netlink: &mut Netlink,
    device: u32,
    direction: Direction,
) -> io::Result<Option<u32>> {
    let ours = filters(netlink, device, direction)?
        .into_iter()
        .find(|filter| filter.is_ours);
    Ok(ours.and_then(|filter| filter.program))
}

pub(super) fn ensure(
    netlink: &mut Netlink,
    pins: &PinDir,
    device: u32,
    direction: Direction,
    programs: &Programs,
    program: Program,
) -> Result<Effort> {
    match attached_program(netlink, device, direction)? {
        Some(id) if id == programs.id(program) => return Ok(Effort::Nothing),
        Some(_) => {}
        None => ensure_qdisc(netlink, pins, device)?,
    }
    let options = [
        TcFilterBpfOption::ProgFd(programs.fd(program).as_raw_fd().cast_unsigned()),
        TcFilterBpfOption::ProgName(program.name().into()),
        TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
    ];
    let mut filter = our_filter(device, direction);
    filter
        .attributes
        .push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
    netlink
        .request(
            Request::NewTrafficFilter(filter),
            NLM_F_CREATE | NLM_F_REPLACE,
        )
        .context("can't add a tc filter at priority 1")?;
    Ok(Effort::Attached)
}

fn ensure_qdisc(netlink: &mut Netlink, pins: &PinDir, device: u32) -> Result<()> {
    match netlink.request(
        Request::NewQueueDiscipline(qdisc(device)),
        NLM_F_CREATE | NLM_F_EXCL,
    ) {
        Ok(()) => Ok(fs::create_dir_all(qdisc_marker(pins, device))?),
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
            // An `ingress` qdisc would take our egress filter as an ingress one.
            let has_ingress = qdiscs(netlink)?.contains(&(device, "ingress".into()));
            ensure!(!has_ingress, "the device has just got an `ingress` qdisc");
            Ok(())
        }
        Err(error) => Err(error).context("can't add a clsact qdisc"),
    }
}

/// Removes our filters from `sides`, and the qdisc too if we added it and nothing else uses it.
pub(super) fn detach(
    netlink: &mut Netlink,
    pins: &PinDir,
    device: u32,
    sides: &[Direction],
) -> Result<()> {
    let mut is_unused = true;
    for direction in [Direction::Ingress, Direction::Egress] {
        if sides.contains(&direction) && attached_program(netlink, device, direction)?.is_some() {
            netlink.request(Request::DelTrafficFilter(our_filter(device, direction)), 0)?;
        }
        is_unused &= dump(netlink, &Request::GetTrafficFilter(side(device, direction)))?.is_empty();
    }
    if is_unused && fs::remove_dir(qdisc_marker(pins, device)).is_ok() {
        // The device may have gone, and its qdisc with it.
        let _ = netlink.request(Request::DelQueueDiscipline(qdisc(device)), 0);
    }
    Ok(())
}

/// Removes the markers that are left: of qdiscs that others use, and of devices that have gone.
pub(super) fn forget_all(pins: &PinDir) {
    for entry in fs::read_dir(pins.links()).into_iter().flatten().flatten() {
        if entry.file_name().to_string_lossy().ends_with(QDISC_SUFFIX) {
            let _ = fs::remove_dir(entry.path());
        }
    }
}

/// A tc filter, whoever added it.
pub struct Filter {
    pub is_ours: bool,
    pub kind: String,
    pub program: Option<u32>,
}

/// The filters on one side of a device, in the order in which they run.
pub fn filters(
    netlink: &mut Netlink,
    device: u32,
    direction: Direction,
) -> io::Result<Vec<Filter>> {
    let found = dump(netlink, &Request::GetTrafficFilter(side(device, direction)))?;
    // An entry with no handle is the header of a priority, not a filter.
    let filters = found
        .iter()
        .filter(|(header, _)| header.handle != TcHandle::UNSPEC);
    let filter = |(header, attributes): &(TcHeader, Vec<u8>)| {
        let kind = netlink::text(attributes, libc::TCA_KIND).unwrap_or_default();
        let options = netlink::attribute(attributes, libc::TCA_OPTIONS).filter(|_| kind == "bpf");
        Filter {
            is_ours: header.handle == HANDLE && header.info == PRIORITY_AND_PROTOCOL,
            program: options.and_then(|options| netlink::number(options, TCA_BPF_ID)),
            kind,
        }
    };
    Ok(filters.map(filter).collect())
}

/// Each device that has a qdisc for tc filters, and its kind: `clsact` or `ingress`.
pub fn qdiscs(netlink: &mut Netlink) -> io::Result<Vec<(u32, String)>> {
    let qdiscs = dump(netlink, &Request::GetQueueDiscipline(TcMessage::default()))?;
    let describe = |(header, attributes): &(TcHeader, Vec<u8>)| {
        let kind = netlink::text(attributes, libc::TCA_KIND)?;
        (header.parent == TcHandle::CLSACT).then_some((header.index.cast_unsigned(), kind))
    };
    Ok(qdiscs.iter().filter_map(describe).collect())
}

/// The hooks on which an earlier agent has left its filter.
pub(super) fn our_hooks(netlink: &mut Netlink) -> io::Result<Vec<Hook>> {
    let mut hooks = Vec::new();
    for (device, _) in qdiscs(netlink)?
        .into_iter()
        .filter(|(_, kind)| kind == "clsact")
    {
        for direction in Direction::BOTH {
            let is_ours = attached_program(netlink, device, direction)?.is_some();
            hooks.extend(is_ours.then_some(Hook::Device(device, direction)));
        }
    }
    Ok(hooks)
}
