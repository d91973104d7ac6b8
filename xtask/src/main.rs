//! Builds, tests and measures ebpf-proxy.

mod arch;
mod archive;
mod compile;
mod conformance;
mod cross;
mod digest;
mod dist;
mod host;
mod lab;
mod progress;
mod test;
mod tools;
mod totals;
mod vm;
mod workspace;

use std::env;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail, ensure};

use crate::workspace::Workspace;

const USAGE: &str = "\
Usage: cargo xtask TASK [ARGS]

Each task fetches what it lacks. Those marked * need root.

  build-ebpf       Build the kernel programs: target/proxy-ebpf.o
  build            Build the agent, programs embedded: target/release/ebpf-proxy
  dist             Build the binaries, image, chart and SBOMs of a release: target/package/
      --arch amd64|arm64   Build only this architecture
  lint             Run rustfmt and Clippy, on the kernel programs too
  test [ARGS]    * Run the tests. ARGS go to `cargo test`: a filter, --test NAME
      --full               Run the slow ones too; with no ARGS, guests and a kubelet as well
  demo [ARGS]    * Show a ClusterIP at work, with no Kubernetes
  bench [ARGS]   * Measure the agent beside kube-proxy
  chaos [ARGS]   * Break things under load, beside kube-proxy
  conformance [ARGS]
                 * Run Kubernetes' own Service tests, beside kube-proxy
  vm [OPTIONS]     Run the datapath tests in a QEMU guest
      -- COMMAND           Run this instead
      --test NAME          Run only this test binary, with any arguments after --
      --kubelet          * Instead, run the shipped image and manifest under a kubelet
      --kernel 6.1|6.12    [default: 6.1]
      --arch amd64|arm64   [default: amd64]
      --accel tcg|kvm      [default: tcg]
      --timeout SECONDS    [default: 1800]
      --tap DEVICE         Give the guest a network device
";

fn main() -> ExitCode {
    let Err(error) = run() else {
        return ExitCode::SUCCESS;
    };
    if !error.is::<totals::TestsFailed>() {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}

fn run() -> Result<()> {
    let args: Vec<String> = env::args_os()
        .skip(1)
        .map(|arg| arg.into_string())
        .collect::<Result<_, _>>()
        .map_err(|arg| anyhow!("the argument {arg:?} is not UTF-8"))?;
    let Some((task, args)) = args.split_first() else {
        print!("{USAGE}");
        return Ok(());
    };
    let workspace = Workspace::locate()?;
    let without_args = |work: fn(&Workspace) -> Result<()>| {
        ensure!(args.is_empty(), "`cargo xtask {task}` takes no arguments");
        work(&workspace)
    };
    match task.as_str() {
        "build-ebpf" => without_args(compile::kernel_programs),
        "build" => without_args(compile::agent),
        "dist" => dist::run(&workspace, args),
        "lint" => without_args(compile::lint),
        "test" => test::run(&workspace, args),
        "demo" => lab::run(&workspace, task, args, &[tools::NETWORK]),
        "bench" => lab::run(
            &workspace,
            task,
            args,
            &[tools::NETWORK, tools::CLUSTER, tools::LOADS],
        ),
        "chaos" => lab::run(&workspace, task, args, &[tools::NETWORK, tools::CLUSTER]),
        "conformance" => conformance::run(&workspace, args),
        "vm" => vm::run(&workspace, args),
        "help" | "--help" | "-h" => {
            print!("{USAGE}");
            Ok(())
        }
        _ => bail!("there is no task {task:?}\n\n{USAGE}"),
    }
}
