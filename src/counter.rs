//! Numbers and texts that only the monitor reads.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default, Debug, serde::Serialize, serde::Deserialize)]
pub struct Counter(AtomicU64);

impl Clone for Counter {
    fn clone(&self) -> Self {
        Self(self.get().into())
    }
}

impl Counter {
    pub fn add(&self, amount: u64) {
        self.0.fetch_add(amount, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// The last sample of something that is counted, or a fault that lasts.
#[derive(Default, Debug, serde::Serialize, serde::Deserialize)]
pub struct Latest(Mutex<Option<String>>);

impl Clone for Latest {
    fn clone(&self) -> Self {
        Self(self.get().into())
    }
}

impl Latest {
    pub fn replace(&self, text: Option<String>) {
        if let Ok(mut latest) = self.0.lock() {
            *latest = text;
        }
    }

    pub fn get(&self) -> Option<String> {
        self.0.lock().ok()?.clone()
    }
}
