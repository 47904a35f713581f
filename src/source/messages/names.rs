//! The host names of senders, for the header that `clientHostnameHeader` names.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::format::{Format, Peer};
use crate::base::env::Env;
use crate::base::host;
use crate::base::limits::{DNS_LOOKUPS, LATELY, SENDERS};

pub struct Names {
    known: Mutex<HashMap<IpAddr, Name>>,
    lookups: Semaphore,
}

struct Name {
    text: String,
    looked_up: Instant,
}

impl Default for Names {
    fn default() -> Self {
        Self { known: Mutex::default(), lookups: Semaphore::new(DNS_LOOKUPS) }
    }
}

impl Names {
    pub async fn peer(&self, env: &Env, format: &Format, address: SocketAddr, own_port: u16) -> Peer {
        let name = match format.peer_headers.host_name {
            Some(_) => Some(self.name_of(env, address.ip()).await),
            None => None,
        };
        format.peer(address, name, own_port)
    }

    async fn name_of(&self, env: &Env, address: IpAddr) -> String {
        if let Some(name) = self.known.lock().get(&address).filter(|name| name.looked_up.elapsed() < LATELY) {
            return name.text.clone();
        }
        let _permit = self.lookups.acquire().await;
        let text = env.offload(move || host::reverse_name(address)).await;
        let mut known = self.known.lock();
        if known.len() >= SENDERS {
            known.clear();
        }
        known.insert(address, Name { text: text.clone(), looked_up: Instant::now() });
        text
    }
}
