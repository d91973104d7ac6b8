//! Finding programs, and keeping the ones that run in the background.

use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::within;

/// A command for the program `name`, found in `$KUBEBUILDER_ASSETS`, on `$PATH` or in `/usr/sbin`.
pub fn program(name: &str) -> Result<Command> {
    let search = ["KUBEBUILDER_ASSETS", "PATH"].map(|list| env::var_os(list).unwrap_or_default());
    let path = search
        .iter()
        .flat_map(env::split_paths)
        .chain(["/usr/sbin".into(), "/sbin".into()])
        .map(|directory| directory.join(name))
        .find(|path| path.is_file())
        .with_context(|| {
            format!("the lab needs {name}, which is neither on PATH nor in KUBEBUILDER_ASSETS")
        })?;
    Ok(Command::new(path))
}

/// A program running in the lab, from [`Host::spawn`](crate::Host::spawn). Dropping it kills it.
pub struct Process {
    pub(crate) child: Child,
    pub(crate) log: PathBuf,
}

impl Process {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// All that it has written to its standard output and error.
    pub fn log(&self) -> String {
        read_log(&self.log)
    }

    /// Fails, with the end of its log, if it has exited.
    pub fn check_running(&mut self) -> Result<()> {
        match self.child.try_wait()? {
            None => Ok(()),
            Some(status) => bail!("a program ended with {status}\n{}", tail(&self.log)),
        }
    }

    /// Sends SIGTERM and waits for it to exit.
    pub fn stop(mut self) -> Result<ExitStatus> {
        self.signal(Signal::SIGTERM)?;
        self.wait().context("it ignores SIGTERM")
    }

    /// Waits for it to exit by itself.
    pub fn wait(mut self) -> Result<ExitStatus> {
        within(Duration::from_secs(20), || {
            (self.child.try_wait()?).with_context(|| format!("it still runs\n{}", tail(&self.log)))
        })
    }

    /// Freezes it, with its sockets left open.
    pub fn pause(&mut self) -> Result<()> {
        self.signal(Signal::SIGSTOP)
    }

    pub fn resume(&mut self) -> Result<()> {
        self.signal(Signal::SIGCONT)
    }

    fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once it is reaped, its id may be another process's.
        self.check_running()?;
        Ok(kill(Pid::from_raw(self.pid().try_into()?), signal)?)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) fn read_log(log: &Path) -> String {
    String::from_utf8_lossy(&fs::read(log).unwrap_or_default()).into_owned()
}

/// The last lines of a log, under a heading.
pub(crate) fn tail(log: &Path) -> String {
    const LINES: usize = 12;
    let text = read_log(log);
    let lines: Vec<_> = text.lines().collect();
    let end = lines[lines.len().saturating_sub(LINES)..].join("\n");
    format!("--- {}\n{end}\n", log.display())
}
