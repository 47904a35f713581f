//! The way from an Avro sink to a collector. It loses calls and replies, and delivers a call late.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;

use super::Process;
use crate::app::pipeline::Pipeline;
use crate::base::event::Batch;
use crate::net::rpc::client::{Connection, Destination, Dialer, Error, Reply};
use crate::net::rpc::notes::SenderNote;

/// What runs on each node. A sink's `port` is 1 for the first node.
pub type Network = BTreeMap<usize, Arc<Mutex<Option<(Arc<Process>, Arc<Pipeline>)>>>>;

pub struct FakeDialer {
    pub network: Arc<Mutex<Network>>,
    pub process: Arc<Process>,
}

struct FakeConnection {
    sender: Arc<Process>,
    collector: Arc<Process>,
    pipeline: Arc<Pipeline>,
}

#[async_trait::async_trait]
impl Dialer for FakeDialer {
    async fn connect(&self, destination: &Destination) -> Result<Box<dyn Connection>, Error> {
        self.process.world.pause(5).await;
        let running =
            self.network.lock().get(&(usize::from(destination.port) - 1)).and_then(|node| node.lock().clone());
        let (collector, pipeline) =
            running.filter(|(process, _)| process.alive()).ok_or(io::Error::from(io::ErrorKind::ConnectionRefused))?;
        Ok(Box::new(FakeConnection { sender: self.process.clone(), collector, pipeline }))
    }
}

#[async_trait::async_trait]
impl Connection for FakeConnection {
    async fn append(&mut self, batch: &Batch, note: Option<&SenderNote>) -> Result<Reply, Error> {
        let world = self.sender.world.clone();
        let listening = self.pipeline.sources().pop().filter(|own| own.source.obstacle().is_none());
        let Some(intake) = listening.map(|own| own.intake.clone()).filter(|_| self.sender.step() && !world.fault())
        else {
            return Err(Error::Closed);
        };
        let batch = batch.clone();
        let note = note.expect("a collector of the simulation is a Millpond").clone();
        world.note(("call", batch.count, note.batch.map(|id| id.serial)));
        let is_late = world.fault();
        let collector = self.collector.clone();
        // The call goes on if the sender dies.
        let (done, answer) = tokio::sync::oneshot::channel();
        self.collector.spawn_call(async move {
            collector.world.pause(if is_late { 8000 } else { 3 }).await;
            let answer = intake.put_from_millpond(batch, &note, [10, 0, 0, 1].into(), 4096).await;
            if collector.step() {
                let _ = done.send(Reply { is_taken: answer.outcome.is_ok(), note: Some(answer.note) });
            }
        });
        if is_late {
            return Err(Error::Closed);
        }
        answer.await.ok().filter(|_| !world.fault()).ok_or(Error::Closed)
    }

    fn is_closed(&mut self) -> bool {
        !self.collector.alive() && self.sender.world.one_in(2)
    }
}

impl Process {
    fn spawn_call(&self, call: impl Future<Output = ()> + Send + 'static) {
        crate::base::env::Machine::spawn(self, Box::pin(call));
    }
}
