//! Printing a command's result as tables or as JSON.

use std::io::{self, BufWriter, StdoutLock, Write};

use anyhow::{Context, Result};
pub use proxy_console::options::Format;
use serde::Serialize;
use tabwriter::TabWriter;

#[derive(Clone, Copy, clap::Args)]
pub struct Output {
    /// How to print the result
    #[arg(short = 'o', long = "output", value_enum, default_value_t)]
    pub format: Format,
}

/// A command's result. Text from outside has been through [`Printable`](crate::model::Printable).
pub trait Report: Serialize {
    /// Tabs separate the columns of a row, and neighbouring rows are aligned.
    fn write_text(&self, out: &mut dyn Write) -> io::Result<()>;
}

impl Output {
    pub fn show(self, report: &impl Report) -> Result<()> {
        let printed = print(|out| match self.format {
            Format::Json => {
                serde_json::to_writer_pretty(&mut *out, report)?;
                writeln!(out)
            }
            Format::Table => {
                let mut table = TabWriter::new(out).padding(2);
                report.write_text(&mut table)?;
                table.flush()
            }
        });
        printed.map(drop)
    }
}

/// Writes to standard output, and returns whether it still has a reader.
pub fn print(write: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>) -> Result<bool> {
    let mut out = BufWriter::new(io::stdout().lock());
    match write(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        other => other.map(|()| true).context("can't write the output"),
    }
}

/// A remark for the person, kept out of what a pipe reads.
pub fn remark(text: &str) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// The value as text, or a dash if there is none.
pub fn or_dash(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or("-".into(), ToString::to_string)
}

/// The first few of `items`, and how many more there are.
pub fn some_of(items: impl IntoIterator<Item = impl ToString>) -> String {
    const SHOWN: usize = 4;
    let mut items = items.into_iter();
    let shown: Vec<_> = items
        .by_ref()
        .take(SHOWN)
        .map(|item| item.to_string())
        .collect();
    match items.count() {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}
