//! The other systems that sinks talk to. The simulation passes fakes.

use std::sync::Arc;

use crate::java::hadoop;
use crate::net::kafka::{Kafka, RealKafka};
use crate::net::rpc::client::{Dialer, RealDialer};
use crate::store::{RealStores, Stores};
use crate::table::metastore::{Catalog, HiveCatalog};

#[derive(Clone)]
pub struct Services {
    pub stores: Arc<dyn Stores>,
    pub catalog: Arc<dyn Catalog>,
    pub kafka: Arc<dyn Kafka>,
    pub collectors: Arc<dyn Dialer>,
}

impl Services {
    pub fn real(hadoop: Arc<hadoop::Conf>) -> Self {
        Self {
            stores: Arc::new(RealStores::new(hadoop)),
            catalog: Arc::new(HiveCatalog),
            kafka: Arc::new(RealKafka),
            collectors: Arc::new(RealDialer),
        }
    }
}
