//! Other kernels, in QEMU guests.

mod guest;
mod kernel;
mod kubelet;
mod options;
mod qemu;
mod userland;

use std::env;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use self::guest::{Guest, Job};
use self::kernel::Series;
pub use self::kubelet::container_runtime;
use self::options::Options;
use crate::arch::Arch;
use crate::tools::{self, Tool};
use crate::totals::Totals;
use crate::workspace::{TestBinary, Workspace};

/// The lab's scenarios in brief, with no API server, since that is too slow to emulate.
const TRAFFIC_TESTS: &str = "traffic";
/// One cluster that uses every program: UDP and NodePorts take the tc and conntrack paths.
const QUICK_CHECK: &str = "routed/socket_lb_all/";
/// Single packets through the tc programs, as the kernel has compiled them for its processor.
const PACKET_TESTS: &str = "packets";
/// The agent's tests that start API servers, and ask nothing of the kernel.
const API_TESTS: &str = "control_plane";
/// Those that change the whole machine.
const GUEST_TESTS: &str = "guest";
/// Those that need kernel modules, or another kernel than the machine's.
const MODULE_TESTS: &str = "guests";
/// kube-proxy shows that a test is fair. One kernel is enough for that.
const WITHOUT_KUBE_PROXY: [&str; 2] = ["--skip", "kube_proxy"];
/// The commands read hooks differently where there is no tcx.
const COMMAND_TESTS: &str = "commands";
const WITHOUT_API: &str = "manifests/";

pub fn run(workspace: &Workspace, args: &[String]) -> Result<()> {
    let options = Options::parse(args)?;
    if options.kubelet {
        return kubelet::run(workspace, &options)?.finish();
    }
    let guest = Guest::prepare(&options)?;
    let workspace = &workspace.for_arch(options.arch);
    let mut totals = Totals::default();

    if options.test.is_none() && !options.command.is_empty() {
        let needs = [tools::NETWORK, tools::CLUSTER, tools::GUEST];
        let mut job = job(workspace, &path_in_guest(options.arch, &needs)?);
        job.add(&env::current_dir()?, &options.command);
        let succeeded = guest.run(&job, &mut totals)?;
        ensure!(succeeded, "the command failed in the guest");
        return Ok(());
    }

    let mut job = job_for_tests(workspace, options.arch)?;
    if let Some(name) = &options.test {
        let binaries = workspace.build_test(name)?;
        add_test(&mut job, find(&binaries, name)?, &options.command);
    } else {
        for binary in workspace.build_tests()? {
            let is_agents = binary.package_dir.ends_with("proxy-userspace");
            let selection: &[&str] = match binary.name.as_str() {
                API_TESTS => continue,
                COMMAND_TESTS => &[WITHOUT_API],
                GUEST_TESTS | TRAFFIC_TESTS => &[],
                _ if is_agents => &[],
                _ => continue,
            };
            add_test(&mut job, &binary, selection);
        }
    }
    let succeeded = guest.run(&job, &mut totals)?;
    totals.note_outcome(succeeded);
    totals.finish()
}

/// What `cargo xtask test --full` adds: a boot of each kernel on each architecture, and the
/// kubelet on the newest.
pub fn run_slow_tests(workspace: &Workspace, binaries: &[TestBinary]) -> Totals {
    let options = |series| Options {
        series,
        timeout: Duration::from_secs(3600),
        ..Options::default()
    };
    let boot = |series, selection: &[&str]| {
        let guest = Guest::prepare(&options(series))?;
        let mut job = job_for_tests(workspace, Arch::Amd64)?;
        add_test(&mut job, find(binaries, MODULE_TESTS)?, selection);
        add_test(&mut job, find(binaries, GUEST_TESTS)?, selection);
        count_tests(&guest, &job)
    };

    let mut total = Totals::default();
    total.add_part(boot(Series::OLDEST, &[]));
    total.add_part(boot(Series::NEWEST, &WITHOUT_KUBE_PROXY));
    total.add_part(kubelet::run(workspace, &options(Series::NEWEST)));
    total.add_part(on_arm64(workspace, options(Series::OLDEST), &[]));
    total.add_part(on_arm64(workspace, options(Series::NEWEST), &[QUICK_CHECK]));
    total
}

/// The packet tests, and the traffic tests that `selection` names.
fn on_arm64(workspace: &Workspace, options: Options, selection: &[&str]) -> Result<Totals> {
    let arch = Arch::Arm64;
    let guest = Guest::prepare(&Options { arch, ..options })?;
    let workspace = &workspace.for_arch(arch);
    let mut job = job_for_tests(workspace, arch)?;
    job.export("EBPF_PROXY_BIN", workspace.agent().as_os_str());
    for (name, selection) in [(PACKET_TESTS, &[][..]), (TRAFFIC_TESTS, selection)] {
        add_test(
            &mut job,
            find(&workspace.build_test(name)?, name)?,
            selection,
        );
    }
    count_tests(&guest, &job)
}

fn count_tests(guest: &Guest, job: &Job) -> Result<Totals> {
    let mut totals = Totals::default();
    let succeeded = guest.run(job, &mut totals)?;
    totals.note_outcome(succeeded);
    ensure!(totals != Totals::default(), "the guest ran no test");
    Ok(totals)
}

/// Loads every program and passes traffic on the oldest supported kernel.
pub fn check_oldest_kernel(
    workspace: &Workspace,
    binaries: &[TestBinary],
    path: &OsStr,
    totals: &mut Totals,
) -> Result<()> {
    let traffic = find(binaries, TRAFFIC_TESTS)?;
    let mut job = job(workspace, path);
    job.export("EBPF_PROXY_BIN", workspace.agent().as_os_str());
    job.add(
        &traffic.package_dir,
        &[traffic.path.as_os_str(), QUICK_CHECK.as_ref()],
    );

    let passed_before = totals.passed;
    let succeeded = Guest::prepare(&Options::default())?.run(&job, totals)?;
    ensure!(
        succeeded,
        "the traffic tests failed on Linux {}",
        Series::OLDEST
    );
    ensure!(totals.passed > passed_before, "the guest ran no test");
    Ok(())
}

/// Fetches what [`check_oldest_kernel`] needs. An error means that it cannot run here.
pub fn fetch_oldest_kernel() -> Result<()> {
    Guest::prepare(&Options::default()).map(drop)
}

fn find<'a>(binaries: &'a [TestBinary], name: &str) -> Result<&'a TestBinary> {
    let binary = binaries.iter().find(|binary| binary.name == name);
    binary.with_context(|| format!("the {name} tests were not built"))
}

fn add_test(job: &mut Job, binary: &TestBinary, selection: &[impl AsRef<OsStr>]) {
    // Several agents verifying their programs on one processor would all time out.
    let mut command = vec![binary.path.as_os_str(), "--test-threads=1".as_ref()];
    if binary.name == GUEST_TESTS {
        command.push("--ignored".as_ref());
    }
    command.extend(selection.iter().map(AsRef::as_ref));
    job.add(&binary.package_dir, &command);
}

/// A job with all that any test needs in a guest.
fn job_for_tests(workspace: &Workspace, arch: Arch) -> Result<Job> {
    let needs = [
        tools::NETWORK,
        tools::CLUSTER,
        tools::GUEST,
        tools::IN_GUEST,
    ];
    let mut job = job(workspace, &path_in_guest(arch, &needs)?);
    if arch.is_native() {
        let plugins = kubelet::container_runtime()?.join("usr/lib/cni");
        job.export("CNI_PATH", plugins.as_os_str());
    }
    Ok(job)
}

/// A guest of another architecture has only Debian's programs, and none of Kubernetes'.
fn path_in_guest(arch: Arch, needs: &[&[Tool]]) -> Result<OsString> {
    if arch.is_native() {
        tools::provide(needs)
    } else {
        Ok(userland::PATH.into())
    }
}

fn job(workspace: &Workspace, path: &OsStr) -> Job {
    let chosen_agent = env::var_os("EBPF_PROXY_BIN");
    let agent = chosen_agent.map_or_else(|| workspace.agent(), Into::into);
    let mut job = Job::default();
    job.export("PATH", path);
    job.export("EBPF_PROXY_BIN", Path::new(&agent).as_os_str());
    job
}
