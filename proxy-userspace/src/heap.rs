//! Keeping glibc's heap small.
#![expect(unsafe_code, reason = "calls into the C library")]

/// Returns freed memory to the kernel. glibc would keep what a start has used,
/// which is more than the agent holds afterwards.
pub fn release_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no address, and may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Has all threads share one heap, as [`release_freed_memory`] only shortens the first.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: as above.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}
