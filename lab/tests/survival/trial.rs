//! A fallible story as a test.

use anyhow::Result;
use libtest_mimic::Trial;

pub fn trial(name: String, test: impl FnOnce() -> Result<()> + Send + 'static) -> Trial {
    Trial::test(name, || test().map_err(|error| format!("{error:#}").into()))
}
