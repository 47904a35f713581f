//! What a command that moves many events sets up in its process, before it starts a thread.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// glibc gives each thread an arena that stays as large as it ever was. Buffers move between threads, so each arena
/// would grow towards the whole budget.
pub fn share_one_arena() {
    #[cfg(target_env = "gnu")]
    if std::env::var_os("MALLOC_ARENA_MAX").is_none() {
        // SAFETY: no other thread runs yet.
        unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
    }
}

/// Returns the new limit.
pub fn raise_descriptor_limit() -> u32 {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
    getrlimit(Resource::Nofile).current.and_then(|limit| limit.try_into().ok()).unwrap_or(u32::MAX)
}
