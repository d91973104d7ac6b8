//! Adds up the results of many test harnesses.

use std::fmt;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::AddAssign;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

#[derive(Debug, Default, PartialEq)]
pub struct Totals {
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
}

/// An error that needs no message: the closing line has said it.
#[derive(Debug)]
pub struct TestsFailed;

impl fmt::Display for TestsFailed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tests failed")
    }
}

impl std::error::Error for TestsFailed {}

impl Totals {
    /// Runs `command`, passes its output on, and counts the results in it.
    pub fn watch(&mut self, command: &mut Command) -> Result<ExitStatus> {
        let mut child = command
            .stdout(Stdio::piped())
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let output = BufReader::new(child.stdout.take().context("no output to read")?);
        let copied = output.split(b'\n').try_for_each(|line| {
            let mut line = line?;
            self.count(&String::from_utf8_lossy(&line));
            line.push(b'\n');
            io::stdout().write_all(&line)
        });
        let status = child.wait()?;
        copied.context("cannot pass the output on")?;
        Ok(status)
    }

    /// Adds a harness's closing line: `test result: ok. 3 passed; 0 failed; 1 ignored; ...`
    fn count(&mut self, line: &str) {
        let Some(summary) = line.strip_prefix("test result: ") else {
            return;
        };
        for part in summary.split(';') {
            let mut words = part.split_whitespace().rev();
            let total = match words.next() {
                Some("passed") => &mut self.passed,
                Some("failed") => &mut self.failed,
                Some("ignored") => &mut self.skipped,
                _ => continue,
            };
            *total += words.next().and_then(|n| n.parse().ok()).unwrap_or(0);
        }
    }

    /// A harness that crashes prints no count, and must still show as a failure.
    pub fn note_outcome(&mut self, succeeded: bool) {
        if !succeeded {
            self.failed = self.failed.max(1);
        }
    }

    /// Adds one part of a run. A part that could not run is a failure, and stops no other.
    pub fn add_part(&mut self, part: Result<Self>) {
        match part {
            Ok(totals) => *self += totals,
            Err(error) => {
                eprintln!("error: {error:#}");
                self.failed += 1;
            }
        }
    }

    /// Prints the closing line.
    pub fn finish(self) -> Result<()> {
        println!("{self}");
        ensure!(self.failed == 0, TestsFailed);
        ensure!(self.passed + self.skipped > 0, "no test matched");
        Ok(())
    }
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.passed += other.passed;
        self.failed += other.failed;
        self.skipped += other.skipped;
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            passed,
            failed,
            skipped,
        } = self;
        write!(f, "{passed} passed, {failed} failed, {skipped} skipped")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adds_up_closing_lines_and_nothing_else() {
        let mut totals = Totals::default();
        for line in [
            "test result: ok. 12 passed; 0 failed; 1 ignored; 0 measured; 7 filtered out",
            "a test printed: 99 passed; 99 failed",
            "test result: \x1b[31mFAILED\x1b[0m. 3 passed; 2 failed; 0 ignored; finished in 1s\r",
        ] {
            totals.count(line);
        }
        assert_eq!(totals.to_string(), "15 passed, 2 failed, 1 skipped");
    }

    #[test]
    fn a_harness_that_dies_silently_is_a_failure() {
        let mut totals = Totals::default();
        let status = totals.watch(&mut Command::new("false")).unwrap();
        totals.note_outcome(status.success());
        assert_eq!(totals.failed, 1);
    }
}
