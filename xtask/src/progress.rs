//! Progress lines on standard error.

/// Says what is being done, apart from the task's own output.
pub fn announce(step: &str) {
    eprintln!("==> {step}");
}
