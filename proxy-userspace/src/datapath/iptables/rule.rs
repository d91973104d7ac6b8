//! Our rules and their place in the chain, the same for both kinds of iptables.

/// Every comment of ours starts so. The comment is how a rule is recognised, since
/// `iptables-restore` keeps it but may encode the rest differently.
const COMMENT_PREFIX: &str = "ebpf-proxy: ";
const COMMENT_LEN: usize = 256;

/// Network policy engines put their jump ahead of kube-proxy's, but only look again now and then.
const POLICY_CHAIN_PREFIXES: [&str; 3] = ["cali-", "KUBE-ROUTER-", "CILIUM_"];

/// An xtables match. Even iptables-nft gets these, not native expressions: older versions of it
/// skip an expression that they don't know, and would restore the rule as an accept of everything.
pub struct Match {
    pub name: &'static str,
    pub revision: u8,
    /// The kernel's struct for this match, padded to 8 bytes.
    pub data: Vec<u8>,
}

/// Accepts the packets that meet its condition.
pub struct Rule {
    comment: String,
    condition: Match,
}

impl Rule {
    /// The mark is only on a flow's first packet, so the rest are accepted by their state.
    pub fn forward_accept(mark: u32) -> [Self; 2] {
        [
            Self {
                comment: format!("{COMMENT_PREFIX}Service traffic marked {mark:#x}"),
                condition: has_mark(mark),
            },
            Self {
                comment: format!("{COMMENT_PREFIX}the rest of accepted flows"),
                condition: is_related_or_established(),
            },
        ]
    }

    pub fn comment(&self) -> &str {
        &self.comment
    }

    pub fn matches(&self) -> [Match; 2] {
        let mut text = self.comment.clone().into_bytes();
        text.resize(COMMENT_LEN, 0);
        let comment = Match {
            name: "comment",
            revision: 0,
            data: text,
        };
        let condition = Match {
            data: self.condition.data.clone(),
            ..self.condition
        };
        [comment, condition]
    }
}

/// `struct xt_mark_mtinfo1`: the value, the mask, and no inversion.
fn has_mark(mark: u32) -> Match {
    Match {
        name: "mark",
        revision: 1,
        data: bytemuck::bytes_of(&[mark, mark, 0, 0]).to_vec(),
    }
}

/// `struct xt_conntrack_mtinfo3`.
fn is_related_or_established() -> Match {
    const MATCH_FLAGS_AT: usize = 146;
    const STATE_MASK_AT: usize = 150;
    const BY_STATE: u16 = 1;
    const ESTABLISHED: u16 = 1 << 1;
    const RELATED: u16 = 1 << 2;
    let mut data = vec![0; 168];
    data[MATCH_FLAGS_AT..][..2].copy_from_slice(&BY_STATE.to_ne_bytes());
    data[STATE_MASK_AT..][..2].copy_from_slice(&(RELATED | ESTABLISHED).to_ne_bytes());
    Match {
        name: "conntrack",
        revision: 3,
        data,
    }
}

/// What is read of a rule that is in the chain now.
#[derive(Default)]
pub struct Present {
    pub comment: Option<String>,
    pub jumps_to: Option<String>,
}

impl Present {
    fn our_comment(&self) -> Option<&str> {
        let comment = self.comment.as_deref();
        comment.filter(|comment| comment.starts_with(COMMENT_PREFIX))
    }

    fn enforces_policy(&self) -> bool {
        let chain = self.jumps_to.as_deref().unwrap_or_default();
        let mut prefixes = POLICY_CHAIN_PREFIXES.iter();
        prefixes.any(|prefix| chain.starts_with(prefix))
    }
}

/// One change to a chain. Its numbers are positions in the chain as it was read.
pub struct Edit {
    pub remove: Vec<usize>,
    /// The wanted rules go ahead of this one. It may be the chain's length.
    pub insert_at: usize,
}

impl Edit {
    /// `None` if our rules in `chain` are just the `wanted` ones, wherever others have pushed them.
    pub fn plan(chain: &[Present], wanted: &[Rule]) -> Option<Self> {
        let ours = chain.iter().filter_map(Present::our_comment);
        if ours.eq(wanted.iter().map(Rule::comment)) {
            return None;
        }
        let remove: Vec<_> = (0..chain.len())
            .filter(|&index| chain[index].our_comment().is_some())
            .collect();
        // kube-proxy prepends its jump. A rule that is ahead of that jump, or of our earlier rules,
        // was put there on purpose, and stays ahead.
        let kube_proxys = chain
            .iter()
            .position(|rule| rule.jumps_to.as_deref() == Some("KUBE-FORWARD"));
        let after_policy = chain.iter().rposition(Present::enforces_policy);
        let insert_at = (remove.first().copied())
            .or(kube_proxys)
            .unwrap_or(after_policy.map_or(0, |index| index + 1));
        Some(Self { remove, insert_at })
    }
}

/// A C string in a buffer of fixed size.
pub fn c_text(bytes: &[u8]) -> String {
    let text = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
    String::from_utf8_lossy(text).into_owned()
}
