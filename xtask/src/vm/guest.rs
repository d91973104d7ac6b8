//! One boot: this machine's files under another kernel.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use toolchain::process::capture;

use super::kernel::{Kernel, Series};
use super::options::Options;
use super::qemu::Qemu;
use super::userland;
use crate::arch::Arch;
use crate::progress::announce;
use crate::tools;
use crate::totals::Totals;

const INIT: &str = include_str!("init.sh");
/// The exit status of `timeout` when time ran out.
const TIMED_OUT: i32 = 124;
/// For the kernel's messages, the job's output and its exit status, as init.sh expects.
const SERIAL_PORTS: [&str; 3] = ["file,path=console", "stdio", "file,path=status"];

/// Commands for a guest, as a shell script. All of them run, even if one fails.
#[derive(Default)]
pub struct Job {
    script: Vec<u8>,
}

impl Job {
    pub fn export(&mut self, name: &str, value: &OsStr) {
        self.script.extend(format!("export {name}=").bytes());
        self.push_word(value);
        self.script.push(b'\n');
    }

    pub fn add(&mut self, dir: &Path, command: &[impl AsRef<OsStr>]) {
        self.script.extend(b"cd ");
        self.push_word(dir.as_os_str());
        self.script.extend(b"&& ");
        for word in command {
            self.push_word(word.as_ref());
        }
        self.script.extend(b"|| failed=1\n");
    }

    fn push_word(&mut self, word: &OsStr) {
        let parts: Vec<_> = word.as_bytes().split(|&byte| byte == b'\'').collect();
        self.script.push(b'\'');
        self.script.extend(parts.join(&b"'\\''"[..]));
        self.script.extend(b"' ");
    }

    fn text(&self) -> Vec<u8> {
        [b"failed=0\n", &self.script[..], b"exit $failed\n"].concat()
    }
}

pub struct Guest {
    qemu: Qemu,
    kernel: Kernel,
    /// Programs to run in place of this machine's.
    userland: Option<PathBuf>,
    /// Where this machine has the programs that pack an initramfs.
    path: OsString,
    series: Series,
    arch: Arch,
    accelerator: String,
    timeout: Duration,
    tap: Option<String>,
}

impl Guest {
    pub fn prepare(options: &Options) -> Result<Self> {
        ensure!(cfg!(target_arch = "x86_64"), "guests need an x86_64 host");
        let arch = options.arch;
        Ok(Self {
            kernel: Kernel::fetch(options.series, arch)?,
            qemu: Qemu::fetch(arch)?,
            userland: (!arch.is_native())
                .then(|| userland::fetch(arch))
                .transpose()?,
            path: tools::provide(&[tools::GUEST])?,
            series: options.series,
            arch,
            accelerator: options.accelerator.clone(),
            timeout: options.timeout,
            tap: options.tap.clone(),
        })
    }

    /// Runs `job` as root, and tells whether all of its commands succeeded.
    pub fn run(&self, job: &Job, totals: &mut Totals) -> Result<bool> {
        let scratch = tempfile::tempdir()?;
        let scratch = scratch.path();
        self.write_initramfs(scratch, job)?;

        announce(&format!("Booting Linux {} on {}", self.series, self.arch));
        let network = match &self.tap {
            None => vec!["-nic".to_owned(), "none".to_owned()],
            Some(tap) => vec![
                "-netdev".to_owned(),
                format!("tap,id=lab,script=no,downscript=no,ifname={tap}"),
                "-device".to_owned(),
                // It never boots from the network, so it needs no ROM.
                "virtio-net-pci,netdev=lab,romfile=".to_owned(),
            ],
        };
        // With two emulated processors, the kernel can lock up under QEMU 7.2.
        let processors = if self.accelerator == "kvm" { "2" } else { "1" };
        let seconds = self.timeout.as_secs();
        let status = totals.watch(
            self.qemu
                .command(seconds, &SERIAL_PORTS)?
                .current_dir(scratch)
                .stdin(Stdio::null())
                .args(["-nodefaults", "-no-reboot", "-display", "none"])
                .args(&network)
                .args(["-accel", &self.accelerator, "-smp", processors, "-m", "3G"])
                .arg("-kernel")
                .arg(self.kernel.image())
                .args(["-initrd", "initramfs"])
                .args(["-append", "console=ttyS0 quiet panic=-1 mitigations=off"])
                .arg("-virtfs")
                .arg("local,path=/,mount_tag=host,readonly=on,security_model=none,multidevs=remap"),
        )?;

        let read = |name| {
            let bytes = fs::read(scratch.join(name)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).trim().to_owned()
        };
        match read("status").parse::<u8>() {
            Ok(code) => Ok(code == 0),
            Err(_) if status.code() == Some(TIMED_OUT) => {
                bail!(
                    "the guest was stopped after {seconds} s\n{}",
                    read("console")
                )
            }
            Err(_) => bail!("the guest died ({status})\n{}", read("console")),
        }
    }

    fn write_initramfs(&self, scratch: &Path, job: &Job) -> Result<()> {
        let tree = scratch.join("tree");
        fs::create_dir_all(tree.join("boot-modules"))?;
        for module in fs::read_dir(self.kernel.boot_modules())? {
            let module = module?;
            fs::copy(
                module.path(),
                tree.join("boot-modules").join(module.file_name()),
            )?;
        }
        fs::copy(self.kernel.busybox(), tree.join("busybox"))?;
        symlink(self.kernel.modules(), tree.join("modules"))?;
        if let Some(userland) = &self.userland {
            symlink(userland, tree.join("userland"))?;
        }
        fs::write(tree.join("job"), job.text())?;
        fs::write(tree.join("init"), INIT)?;
        fs::set_permissions(tree.join("init"), fs::Permissions::from_mode(0o755))?;

        let pack = "find . | cpio --create --format=newc >../initramfs";
        capture(
            Command::new("sh")
                .args(["-c", pack])
                .env("PATH", &self.path)
                .current_dir(tree),
        )
        .map(drop)
        .context("cannot pack the guest's initramfs")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(job: &Job) -> (bool, String) {
        let script = job.text();
        let mut shell = Command::new("sh");
        let output = shell
            .arg("-c")
            .arg(OsStr::from_bytes(&script))
            .output()
            .unwrap();
        (
            output.status.success(),
            String::from_utf8(output.stdout).unwrap(),
        )
    }

    #[test]
    fn arguments_reach_the_command_as_typed() {
        let mut job = Job::default();
        job.add(
            Path::new("/"),
            &["printf", "[%s]", "it's $HOME; `id` \\", "", "a\nb"],
        );
        assert_eq!(
            run(&job),
            (true, "[it's $HOME; `id` \\][][a\nb]".to_owned())
        );
    }

    #[test]
    fn a_failure_is_remembered_and_stops_nothing() {
        let mut job = Job::default();
        job.export("WORD", OsStr::new("still here"));
        job.add(Path::new("/"), &["false"]);
        job.add(Path::new("/"), &["printenv", "WORD"]);
        assert_eq!(run(&job), (false, "still here\n".to_owned()));
    }
}
