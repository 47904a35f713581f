//! Sources: where batches come from. A new kind is a [`Source`], and a variant of [`Settings`].

mod intake;
pub mod rpc;

use std::sync::Arc;

use tokio::sync::Semaphore;

pub use intake::{Intake, SenderStatus, Source, Stats, Trouble};

use crate::env::Env;
use crate::listen::Endpoint;

#[derive(Clone, Debug, PartialEq)]
pub enum Settings {
    Avro(Box<rpc::Settings>),
}

impl Settings {
    pub fn endpoint(&self) -> &Endpoint {
        let Self::Avro(settings) = self;
        &settings.endpoint
    }

    pub fn is_encrypted(&self) -> bool {
        let Self::Avro(settings) = self;
        settings.tls.is_some()
    }

    pub fn is_compressed(&self) -> bool {
        let Self::Avro(settings) = self;
        settings.deflate
    }
}

pub type Factory = Box<dyn Fn(&Settings, Arc<Intake>) -> Arc<dyn Source> + Send + Sync>;

/// Makes real sources. They share one limit on connections.
pub fn factory(env: Env) -> Factory {
    let connections = Arc::new(Semaphore::new(env.sizes.connections));
    Box::new(move |Settings::Avro(settings), intake| {
        Arc::new(rpc::Server::new(&env, (**settings).clone(), intake, connections.clone()))
    })
}
