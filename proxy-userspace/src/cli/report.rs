//! `report`: one archive for a bug report. It reads no credential, and asks no API server.

use std::fs::OpenOptions;
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;

use super::access::{open_maps, require_root};
use super::{check, flows, output, services, status};
use crate::admin::{self, Question};
use crate::config::{Config, Flags};
use crate::datapath::iptables::listing::Chain;
use crate::network::netlink::Netlink;

pub fn run(flags: &Flags, file: &Path) -> Result<()> {
    require_root()?;
    let config = Config::resolve_nameless(flags)?;
    if file == Path::new("-") {
        ensure!(
            !io::stdout().is_terminal(),
            "the archive is not text: send it to a file or a pipe"
        );
        return write(&config, io::stdout().lock());
    }
    let created = OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(file);
    let context = || {
        format!(
            "can't write {}; `--file -` writes to standard output",
            file.display()
        )
    };
    write(&config, created.with_context(context)?)?;
    output::remark(&format!(
        "Wrote {}. It holds the names and addresses of Services, pods and clients.",
        file.display()
    ));
    Ok(())
}

struct Archive<W: Write>(tar::Builder<GzEncoder<W>>);

impl<W: Write> Archive<W> {
    /// A part that can't be read has its error in its place.
    fn add(&mut self, name: &str, text: Result<String>) -> io::Result<()> {
        let (name, text) = match text {
            Ok(text) => (name.to_owned(), text),
            Err(error) => (format!("{name}.error"), format!("{error:#}\n")),
        };
        let mut header = tar::Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        header.set_mtime(jiff::Timestamp::now().as_second().unsigned_abs());
        (self.0).append_data(
            &mut header,
            format!("ebpf-proxy-report/{name}"),
            text.as_bytes(),
        )
    }

    fn add_json(&mut self, name: &str, value: Result<impl Serialize>) -> io::Result<()> {
        self.add(
            name,
            value.and_then(|value| Ok(serde_json::to_string_pretty(&value)? + "\n")),
        )
    }
}

fn write(config: &Config, out: impl Write) -> Result<()> {
    let pin_dir = &config.pin_dir;
    let mut archive = Archive(tar::Builder::new(GzEncoder::new(out, Compression::fast())));
    archive.add("versions.txt", versions())?;
    let question = Question {
        wants_settings: true,
        ..Question::default()
    };
    archive.add_json(
        "settings.json",
        admin::ask(pin_dir, &question).map(|answer| answer.settings),
    )?;
    archive.add_json("check.json", Ok(check::of_node_alone(config)))?;
    archive.add_json("status.json", status::read(pin_dir))?;
    archive.add_json("services.json", services::read(pin_dir, None))?;
    archive.add_json("flows.json", flows::read(pin_dir, None, true))?;
    archive.add("rules.txt", rules())?;
    let add_map = |name: &str, text| archive.add(&format!("maps/{name}.txt"), Ok(text));
    if let Err(error) = open_maps(pin_dir).and_then(|maps| Ok(maps.describe(add_map)?)) {
        archive.add("maps", Err(error))?;
    }
    Ok(archive.0.into_inner()?.finish()?.flush()?)
}

fn versions() -> Result<String> {
    let name = nix::sys::utsname::uname()?;
    let kernel =
        [name.release(), name.version(), name.machine()].map(|part| part.to_string_lossy());
    Ok(format!(
        "ebpf-proxy {}\nlayout {}\nLinux {}\n",
        env!("CARGO_PKG_VERSION"),
        proxy_common::LAYOUT_VERSION,
        kernel.join(" ")
    ))
}

/// Our chains, and iptables-nft's FORWARD, which has two of our rules.
/// It gives each expression's name, and its attributes in hexadecimal.
fn rules() -> Result<String> {
    let (mut netlink, mut text) = (Netlink::open_netfilter()?, String::new());
    for chain in Chain::all(&mut netlink)? {
        if !(chain.table.starts_with("ebpf-proxy") || chain.name == "FORWARD") {
            continue;
        }
        text += &format!(
            "family {} table {:?} chain {:?}\n",
            chain.family, chain.table, chain.name
        );
        for rule in chain.rules(&mut netlink)? {
            for expression in &rule.expressions {
                let hex = String::from_iter(
                    expression
                        .attributes
                        .iter()
                        .map(|byte| format!("{byte:02x}")),
                );
                text += &format!("  {}({hex})", expression.name);
            }
            text.push('\n');
        }
    }
    Ok(text)
}
