//! The command line of `cargo xtask vm`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::kernel::Series;
use crate::arch::Arch;

#[derive(Debug, PartialEq)]
pub struct Options {
    pub series: Series,
    pub arch: Arch,
    pub accelerator: String,
    pub timeout: Duration,
    /// A tap device in this network namespace, for the guest's `eth0`.
    pub tap: Option<String>,
    pub kubelet: bool,
    /// The only test binary to run. `command` is then its arguments.
    pub test: Option<String>,
    pub command: Vec<String>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            series: Series::OLDEST,
            arch: Arch::Amd64,
            // Emulation works everywhere. Within another guest, KVM often does not.
            accelerator: "tcg".to_owned(),
            timeout: Duration::from_secs(1800),
            tap: None,
            kubelet: false,
            test: None,
            command: Vec::new(),
        }
    }
}

impl Options {
    pub fn parse(args: &[String]) -> Result<Self> {
        let mut options = Self::default();
        let mut args = args.iter();
        while let Some(flag) = args.next() {
            let mut value = || args.next().with_context(|| format!("{flag} needs a value"));
            match flag.as_str() {
                "--kernel" => options.series = value()?.parse()?,
                "--arch" => options.arch = value()?.parse()?,
                "--accel" => options.accelerator.clone_from(value()?),
                "--tap" => options.tap = Some(value()?.clone()),
                "--test" => options.test = Some(value()?.clone()),
                "--kubelet" => options.kubelet = true,
                "--timeout" => {
                    let seconds = value()?.parse().context("--timeout takes seconds")?;
                    options.timeout = Duration::from_secs(seconds);
                }
                "--" => options.command = args.by_ref().cloned().collect(),
                _ => bail!("`cargo xtask vm` has no option {flag:?}: a command goes after `--`"),
            }
        }
        ensure!(
            !options.kubelet || options.command.is_empty() && options.test.is_none(),
            "--kubelet runs its own test, and takes no command"
        );
        ensure!(
            !options.kubelet || options.arch == Arch::Amd64,
            "--kubelet needs an amd64 guest"
        );
        Ok(options)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options> {
        Options::parse(&Vec::from_iter(line.split(' ').map(str::to_owned)))
    }

    #[test]
    fn flags_after_the_dashes_belong_to_the_command() {
        let options = parse("--kernel 6.12 -- ls --kernel -- x").unwrap();
        assert_eq!(options.series.to_string(), "6.12");
        assert_eq!(options.command, ["ls", "--kernel", "--", "x"]);
    }

    #[test]
    fn a_wrong_option_names_the_cause() {
        for (line, cause) in [
            ("--kernel 5.4", "6.1 or 6.12"),
            ("--kernel", "needs a value"),
            ("--arch riscv64", "amd64 or arm64"),
            ("--arch arm64 --kubelet", "needs an amd64 guest"),
            ("--timeout soon", "takes seconds"),
            ("--kubelet -- ls", "takes no command"),
            ("--kubelet --test guests", "runs its own test"),
            ("uname", "after `--`"),
        ] {
            let error = parse(line).unwrap_err().to_string();
            assert!(error.contains(cause), "{line}: {error}");
        }
    }
}
