//! Containers with no runtime: a process in namespaces of its own, with a read-only root.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::chroot;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};
use lab::{Host, Process, program};
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, chdir, sethostname};
use serde_json::Value;

use crate::fields::{list, text};

/// In the lab's own `/run`, and outside every folder that the lab clears.
const ROOT: &str = "/run/image";

/// Stands for every image: upstream's `agnhost`, and this machine's programs.
pub struct Image(());

impl Image {
    pub fn mount(agnhost: &Path) -> Result<Self> {
        let root = Path::new(ROOT);
        let folders = ["bin", "etc/alternatives", "lib", "lib64", "sbin", "usr"];
        for path in folders.into_iter().chain(["dev/null", "dev/urandom"]) {
            let source = Path::new("/").join(path);
            if source.exists() {
                bind_read_only(&source, &root.join(path))?;
            }
        }
        bind_read_only(agnhost, &root.join("agnhost"))?;
        fs::write(root.join("etc/hosts"), "127.0.0.1 localhost\n")?;
        // The real image has BusyBox's wget, which does not retry.
        fs::write(root.join("etc/wgetrc"), "tries = 1\n")?;
        Ok(Self(()))
    }

    /// Starts the container of `pod` in `sandbox`, and keeps its log and process id in `dir`.
    pub fn start(
        &self,
        pod: &Value,
        sandbox: &Host,
        nameserver: Ipv4Addr,
        dir: &Path,
    ) -> Result<Container> {
        let [namespace, name] = ["namespace", "name"].map(|key| text(&pod["metadata"][key]));
        let file = |extension: &str| dir.join(format!("{namespace}_{name}.{extension}"));
        let resolv_conf = format!(
            "nameserver {nameserver}\n\
             search {namespace}.svc.cluster.local svc.cluster.local cluster.local\n\
             options ndots:5\n"
        );
        fs::write(file("resolv"), resolv_conf)?;

        let words = command_line(&pod["spec"]["containers"][0]);
        let log = File::create(file("log"))?;
        let mut command = Command::new(words[0]);
        with_environment(&mut command)
            .args(&words[1..])
            .stdin(File::open("/dev/null")?)
            .stdout(log.try_clone()?)
            .stderr(log);
        // All of this changes only a thread that ends with the job, and the child that it starts.
        let child = sandbox.enter(|| {
            unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWUTS | CloneFlags::CLONE_NEWPID)?;
            sethostname(sandbox.name())?;
            bind_read_only(&file("resolv"), &Path::new(ROOT).join("etc/resolv.conf"))?;
            chroot(ROOT)?;
            chdir("/")?;
            command
                .spawn()
                .with_context(|| format!("starting {words:?}"))
        })?;
        let container = Container {
            child,
            sandbox: sandbox.clone(),
            pid_file: file("pid"),
            pre_stop: None,
        };
        fs::write(&container.pid_file, container.child.id().to_string())?;
        Ok(container)
    }
}

/// With the defaults of the `agnhost` image.
fn command_line(container: &Value) -> Vec<&str> {
    let words = |key| Vec::from_iter(list(&container[key]).iter().map(text));
    match (words("command"), words("args")) {
        (command, args) if !command.is_empty() => [command, args].concat(),
        (_, args) if !args.is_empty() => [vec!["/agnhost"], args].concat(),
        _ => vec!["/agnhost", "pause"],
    }
}

pub fn with_environment(command: &mut Command) -> &mut Command {
    (command.env_clear()).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin")
}

fn bind_read_only(source: &Path, target: &Path) -> Result<()> {
    if source.is_dir() {
        fs::create_dir_all(target)?;
    } else {
        fs::create_dir_all(target.with_file_name(""))?;
        File::options().create(true).append(true).open(target)?;
    }
    let none = None::<&str>;
    let read_only = MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY;
    mount(Some(source), target, none, MsFlags::MS_BIND, none)
        .and_then(|()| mount(none, target, none, read_only, none))
        .with_context(|| format!("mounting {}", source.display()))
}

/// Dropping it kills every process in it.
pub struct Container {
    child: Child,
    sandbox: Host,
    pid_file: PathBuf,
    pre_stop: Option<Process>,
}

impl Container {
    /// `None` while it runs. This also sends SIGTERM once the preStop hook has ended.
    pub fn exit_code(&mut self) -> Result<Option<i32>> {
        if (self.pre_stop.take_if(|hook| hook.check_running().is_err())).is_some() {
            self.terminate()?;
        }
        let status = self.child.try_wait()?;
        Ok(status
            .map(|status| (status.code()).unwrap_or_else(|| 128 + status.signal().unwrap_or(0))))
    }

    /// Starts the `pre_stop` hook, or else sends SIGTERM.
    pub fn begin_to_stop(&mut self, pre_stop: &Value) -> Result<()> {
        if pre_stop.is_null() {
            return self.terminate();
        }
        let mut hook = self.exec(pre_stop)?;
        self.pre_stop = Some(self.sandbox.spawn(&mut hook, Path::new("/dev/null"))?);
        Ok(())
    }

    pub fn succeeds(&self, probe: &Value) -> Result<bool> {
        Ok(self.sandbox.run(&mut self.exec(probe)?).is_ok())
    }

    fn exec(&self, handler: &Value) -> Result<Command> {
        let action =
            (handler.get("exec")).with_context(|| format!("{handler} is not supported"))?;
        let mut command = program("nsenter")?;
        with_environment(&mut command)
            .arg(format!("--target={}", self.child.id()))
            .args(["--uts", "--mount", "--pid", "--root", "--wd", "--"])
            .args(list(&action["command"]).iter().map(text));
        Ok(command)
    }

    fn terminate(&mut self) -> Result<()> {
        // Once it is reaped, its id may be another process's.
        if self.child.try_wait()?.is_none() {
            kill(Pid::from_raw(self.child.id().try_into()?), Signal::SIGTERM)?;
        }
        Ok(())
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        // A new pod of the same name may have written the file since.
        if fs::read_to_string(&self.pid_file).is_ok_and(|id| id == self.child.id().to_string()) {
            let _ = fs::remove_file(&self.pid_file);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
