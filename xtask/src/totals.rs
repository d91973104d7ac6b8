//! Adds up the results of many test harnesses.

use std::fmt;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::AddAssign;
use std::process::{Command, ExitStatus, Stdio};

use anyhow::{Context, Result, ensure};

/// How much of a failed test's report is repeated at the end of a run.
const LINES_REPEATED: usize = 30;

#[derive(Debug, Default, PartialEq)]
pub struct Totals {
    pub passed: u64,
    pub failed: u64,
    pub skipped: u64,
    /// The first lines of each failed test's report.
    reports: Vec<Vec<String>>,
    is_in_report: bool,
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
            let text = String::from_utf8_lossy(&line);
            self.count(&text);
            self.keep_if_reported(text.trim_end());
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

    /// A report runs from `---- NAME ----` to the next one, or to the list of their names.
    fn keep_if_reported(&mut self, line: &str) {
        if line.starts_with("---- ") && line.ends_with(" ----") {
            self.reports.push(Vec::new());
            self.is_in_report = true;
        }
        self.is_in_report &= line != "failures:";
        if let Some(report) = self.reports.last_mut()
            && self.is_in_report
            && report.len() < LINES_REPEATED
        {
            report.push(line.into());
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

    /// Prints what failed, since it may be thousands of lines back, and the closing line.
    pub fn finish(self) -> Result<()> {
        for report in &self.reports {
            println!("{}", report.join("\n"));
        }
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
        self.reports.extend(other.reports);
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            passed,
            failed,
            skipped,
            ..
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
    fn keeps_the_start_of_each_failures_report() {
        let output = format!(
            "test a ... FAILED\nfailures:\n---- a ----\n{}---- b stdout ----\nwhy\nfailures:\n  a\n  b",
            "more\n".repeat(100)
        );
        let mut totals = Totals::default();
        output
            .lines()
            .for_each(|line| totals.keep_if_reported(line));
        let [a, b] = &totals.reports[..] else {
            panic!("{totals:?}");
        };
        assert_eq!((&*a[0], a.len()), ("---- a ----", LINES_REPEATED));
        assert_eq!(b, &["---- b stdout ----", "why"]);
    }

    #[test]
    fn a_harness_that_dies_silently_is_a_failure() {
        let mut totals = Totals::default();
        let status = totals.watch(&mut Command::new("false")).unwrap();
        totals.note_outcome(status.success());
        assert_eq!(totals.failed, 1);
    }
}
