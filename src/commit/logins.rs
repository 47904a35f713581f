//! As whom a file is finished.

use parking_lot::Mutex;

use crate::store::Address;

/// The addresses of the running sinks. Their credentials may be newer than those that the ledger has for a file.
#[derive(Default)]
pub struct Logins(Mutex<Vec<Address>>);

impl Logins {
    pub fn replace(&self, running: Vec<Address>) {
        *self.0.lock() = running;
    }

    /// `stored` itself if a sink still uses it, or if no sink writes to that cluster as that user.
    pub fn current(&self, stored: &Address) -> Address {
        let running = self.0.lock();
        let same_user =
            running.iter().find(|other| other.cluster == stored.cluster && other.proxy_user == stored.proxy_user);
        same_user.filter(|_| !running.contains(stored)).unwrap_or(stored).clone()
    }
}
