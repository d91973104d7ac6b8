//! Showing samples as they come: live on a terminal, or else printed.

use std::io::{self, IsTerminal, Write};
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::Duration;

use anyhow::{Result, bail};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, KeyCode, KeyModifiers};
use tabwriter::TabWriter;

use crate::options::{Format, Top};
use crate::sample::{self, Sample};
use crate::screen::Screen;
use crate::table::{BACKEND_HEADINGS, SERVICE_HEADINGS, backend_cells, service_cells};

pub enum Update {
    Sample(Sample),
    /// No more samples come from this node.
    Failed {
        node: Option<String>,
        problem: String,
    },
}

/// Runs until the user quits or the updates end. `with_backends` applies to printed tables.
pub fn show(
    updates: &Receiver<Update>,
    options: Top,
    format: Format,
    with_backends: bool,
) -> Result<()> {
    let mut problems = Vec::new();
    if format == Format::Table && options.count.is_none() && io::stdout().is_terminal() {
        let watched = watch(&mut ratatui::try_init()?, updates, options, &mut problems);
        ratatui::restore();
        watched?;
    } else {
        for update in updates {
            match update {
                Update::Failed { problem, .. } => problems.push(problem),
                Update::Sample(mut sample) => {
                    sample.services = sample::merge(&sample.services, options.sort);
                    match print(&sample, format, with_backends) {
                        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
                        printed => printed?,
                    }
                }
            }
        }
    }
    if !problems.is_empty() {
        bail!("{}", problems.join("\n"));
    }
    Ok(())
}

fn watch(
    terminal: &mut DefaultTerminal,
    updates: &Receiver<Update>,
    options: Top,
    problems: &mut Vec<String>,
) -> io::Result<()> {
    let (mut screen, mut has_changed) = (Screen::new(options.sort), true);
    loop {
        match updates.try_recv() {
            Ok(Update::Sample(sample)) => screen.take(sample),
            Ok(Update::Failed { node, problem }) => {
                screen.lose(node, problem.clone());
                problems.push(problem);
            }
            Err(TryRecvError::Disconnected) => return Ok(()),
            Err(TryRecvError::Empty) => {
                if std::mem::take(&mut has_changed) {
                    terminal.draw(|frame| screen.draw(frame))?;
                }
                if !event::poll(Duration::from_millis(100))? {
                    continue;
                }
                if let Some(key) = event::read()?.as_key_press_event() {
                    let interrupts =
                        key.modifiers == KeyModifiers::CONTROL && key.code.is_char('c');
                    if interrupts || key.code == KeyCode::Char('q') {
                        return Ok(());
                    }
                    screen.press(key.code);
                }
            }
        }
        has_changed = true;
    }
}

fn print(sample: &Sample, format: Format, with_backends: bool) -> io::Result<()> {
    let mut out = io::stdout().lock();
    if format == Format::Json {
        return writeln!(out, "{}", serde_json::to_string(sample)?);
    }
    let mut out = TabWriter::new(out).padding(2);
    let node = sample.node.as_deref().unwrap_or("this node");
    writeln!(
        out,
        "{}, on {node}\n{}",
        sample.time,
        SERVICE_HEADINGS.join("\t")
    )?;
    for port in &sample.services {
        writeln!(out, "{}", service_cells(port).join("\t"))?;
    }
    for port in sample.services.iter().filter(|_| with_backends) {
        writeln!(out, "\n{}\n{}", port.service, BACKEND_HEADINGS.join("\t"))?;
        for backend in &port.backends {
            writeln!(out, "{}", backend_cells(backend).join("\t"))?;
        }
    }
    writeln!(out)?;
    out.flush()
}
