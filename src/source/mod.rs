//! Sources: where batches come from. A new kind is a [`Source`], and a variant of [`Settings`].
//!
//! A source talks to its senders or brokers, or reads files or a command, and hands every batch to `intake`.

pub mod exec;
mod fleet;
mod from_millpond;
pub mod http;
mod intake;
mod interface;
pub mod kafka;
mod listener;
pub mod messages;
mod repeats;
pub mod rpc;
mod senders;
mod settings;
mod splitting;
pub mod spool;
pub mod tail;
mod troubles;

use std::sync::Arc;

use tokio::sync::Semaphore;

pub use fleet::FleetSender;
pub use intake::{Intake, Stats};
pub use interface::{Problem, ProblemKind, Reading, SenderStatus, Source};
pub use listener::Ports;
pub use settings::Settings;
pub use troubles::{Failures, Trouble};

use crate::base::env::Env;
use crate::net::kafka::Kafka;
use listener::{Listener, Listening};

pub type Factory = Box<dyn Fn(&Settings, Arc<Intake>) -> Arc<dyn Source> + Send + Sync>;

/// Makes real sources. They share one limit on connections and open files.
pub fn factory(env: Env, client: Arc<dyn Kafka>) -> Factory {
    let descriptors = Arc::new(Semaphore::new(env.sizes.connections));
    Box::new(move |settings, intake| {
        let descriptors = descriptors.clone();
        let listening = |ports: &Ports| Listening::new(&env, intake.clone(), ports.clone());
        match settings {
            Settings::Avro(settings) => {
                let listening = listening(&settings.ports);
                Arc::new(Listener::new(
                    listening.clone(),
                    rpc::Service::new(listening, (**settings).clone()),
                    descriptors,
                ))
            }
            Settings::Http(settings) => {
                let listening = listening(&settings.ports);
                Arc::new(Listener::new(
                    listening.clone(),
                    http::Service::new(listening, (**settings).clone()),
                    descriptors,
                ))
            }
            Settings::Tcp(settings) => {
                let listening = listening(&settings.ports);
                let service = messages::TcpService::new(listening.clone(), (**settings).clone());
                Arc::new(Listener::new(listening, service, descriptors))
            }
            Settings::Udp(settings) => Arc::new(messages::UdpSource::new(&env, (**settings).clone(), intake)),
            Settings::Exec(settings) => Arc::new(exec::ExecSource::new(&env, (**settings).clone(), intake)),
            Settings::Spool(settings) => Arc::new(spool::SpoolSource::new(&env, (**settings).clone(), intake)),
            Settings::Tail(settings) => {
                let files = Arc::new(tail::RealFiles);
                Arc::new(tail::TailSource::new(&env, files, (**settings).clone(), intake, descriptors))
            }
            Settings::Kafka(settings) => {
                Arc::new(kafka::KafkaSource::new(&env, client.clone(), (**settings).clone(), intake))
            }
        }
    })
}
