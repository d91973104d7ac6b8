//! Every test of the workspace, against the release binary.

use anyhow::Result;

use crate::tally::Tally;
use crate::workspace::Workspace;
use crate::{announce, host, tools};

pub fn run(workspace: &Workspace, args: &[String]) -> Result<()> {
    host::require_fit("test")?;
    let needs = [tools::NETWORK, tools::CLUSTER, tools::DEPLOY];
    let (path, _) = tools::provide_during(&needs, || workspace.build_tests())?;

    announce("Running the tests");
    let mut tally = Tally::default();
    let status = tally.watch(
        workspace
            .cargo_release("test")
            .arg("--no-fail-fast")
            .args(args)
            .env("PATH", &path)
            .env("EBPF_PROXY_BIN", workspace.agent()),
    )?;
    tally.note_outcome(status.success());
    tally.finish()
}
