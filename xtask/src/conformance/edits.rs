//! How upstream's test files are edited before they are compiled. No assertion changes.

use anyhow::{Result, ensure};

/// Each file of `test/e2e/network` that is built, and its [`cut`]s.
pub const FILES: [(&str, &[&str]); 8] = [
    ("conntrack.go", &[]),
    ("dual_stack.go", &[]),
    ("fixture.go", &[]),
    ("framework.go", &[]),
    ("kube_proxy.go", &[]),
    (
        "networking.go",
        &[
            // These call hosts on the Internet.
            "ginkgo.BeforeEach(",
            "should provide Internet connection",
            "\"net/http\"",
        ],
    ),
    (
        "service.go",
        &[
            // The lab has a load balancer, so the specs need not wait for a known cloud.
            "SkipUnlessProviderIs(\"gce\", \"gke\"",
            // These call a cloud's API.
            "should be able to create an internal type load balancer",
            "should reconcile LB health check interval",
            "if framework.ProviderIs(\"gce\", \"gke\") {",
            "staticIPName := ",
            "google.golang.org/api/compute",
            "framework/kubesystem\"",
            "providers/gce\"",
            // These are about kernel modules.
            "SIGDescribe(\"SCTP ",
            "e2e/storage/utils\"",
        ],
    ),
    (
        "util.go",
        &[
            "func CheckSCTPModuleLoadedOnNodes(",
            "e2e/storage/utils\"",
            "\"regexp\"",
        ],
    ),
];

/// One spec indexes the nodes by their addresses' positions, and so crashes on dual-stack nodes.
pub const REPLACEMENT: (&str, &str) = (
    "ips := e2enode.CollectAddresses(nodes, v1.NodeInternalIP)",
    "ips := oneAddressEach(nodes)",
);

/// Removes each line that has `marker`, and the block that it opens, if any. It relies on gofmt,
/// which closes a block at the indentation that opened it.
pub fn cut(source: &str, marker: &str) -> Result<String> {
    ensure!(source.contains(marker), "no line has {marker:?}");
    let mut kept = String::new();
    let mut lines = source.lines();
    while let Some(line) = lines.next() {
        if !line.contains(marker) {
            kept.extend([line, "\n"]);
        } else if line.ends_with('{') {
            let end = format!("{}}}", &line[..line.len() - line.trim_start().len()]);
            let is_closed = lines.any(|line| line.starts_with(&end) && !line.ends_with('{'));
            ensure!(is_closed, "the block at {marker:?} has no end");
        }
    }
    Ok(kept)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cuts_lines_and_whole_blocks() -> Result<()> {
        let source = "a {\n\tif x {\n\t\tb {\n\t\t}\n\t} else {\n\t\tc\n\t}\n\td\n\tx()\n}\n";
        assert_eq!(cut(source, "x")?, "a {\n\td\n}\n");
        Ok(())
    }

    #[test]
    fn a_cut_that_does_not_fit_is_an_error() {
        let error = |source| cut(source, "x").unwrap_err().to_string();
        assert_eq!(error("a\n"), "no line has \"x\"");
        assert_eq!(error("x {\n\t}\n"), "the block at \"x\" has no end");
    }
}
