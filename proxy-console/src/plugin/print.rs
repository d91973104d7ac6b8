//! Printing what several nodes say, each under its name.

use std::io::{self, Write};
use std::sync::mpsc::Receiver;

use anyhow::{Result, ensure};
use proxy_console::options::Format;
use serde_json::{Value, json};

pub fn answers<'a>(
    answers: impl Iterator<Item = (&'a str, Result<String>)>,
    format: Format,
) -> Result<()> {
    let (mut out, mut list, mut failed) = (io::stdout(), Vec::new(), 0);
    for (node, answer) in answers {
        failed += usize::from(answer.is_err());
        match (format, answer) {
            (Format::Table, Ok(text)) => writeln!(out, "== {node} ==\n{text}")?,
            (Format::Table, Err(error)) => writeln!(out, "== {node} ==\nerror: {error:#}\n")?,
            (Format::Json, Ok(text)) => {
                list.push(json!({"node": node, "result": text.parse::<Value>()?}))
            }
            (Format::Json, Err(error)) => {
                list.push(json!({"node": node, "error": format!("{error:#}")}))
            }
        }
    }
    if format == Format::Json {
        writeln!(out, "{:#}", Value::from(list))?;
    }
    ensure!(failed == 0, "it failed on {failed} of the nodes");
    Ok(())
}

/// `width` is that of the longest node's name. `count` is of all nodes' lines together.
pub fn trace(
    lines: Receiver<(String, Result<String>)>,
    format: Format,
    width: usize,
    count: Option<u64>,
) -> Result<()> {
    let (mut out, mut left, mut has_heading, mut failed) =
        (io::stdout(), count.unwrap_or(u64::MAX), false, 0);
    while left > 0
        && let Ok((node, line)) = lines.recv()
    {
        match line {
            Err(error) => {
                failed += 1;
                writeln!(io::stderr(), "{node}: {error:#}")?;
            }
            Ok(heading) if heading.starts_with("TIME ") => {
                if !std::mem::replace(&mut has_heading, true) {
                    writeln!(out, "{:width$}  {heading}", "NODE")?;
                }
            }
            Ok(line) if format == Format::Table => {
                left -= 1;
                writeln!(out, "{node:width$}  {line}")?;
            }
            Ok(line) => {
                left -= 1;
                let mut fields: serde_json::Map<_, _> = line.parse()?;
                fields.insert("node".into(), node.into());
                writeln!(out, "{}", Value::from(fields))?;
            }
        }
    }
    ensure!(failed == 0, "it failed on {failed} of the nodes");
    Ok(())
}
