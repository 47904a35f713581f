//! A sink's path whose directories are announced, as `mark`, `merge` and `replay` see it.

use std::sync::Arc;

use crate::base::env::Machine;
use crate::java::time::Period;
use crate::partition::actions::DirectoryActions;
use crate::partition::{self, Marking};
use crate::sink;
use crate::store::{Store, Stores};
use crate::table::metastore::HiveCatalog;

pub struct MarkedPath<'a> {
    pub sink: &'a sink::Settings,
    pub settings: &'a partition::Settings,
    pub marking: &'a Marking,
    pub store: Arc<Store>,
}

impl<'a> MarkedPath<'a> {
    /// `None` if the sink has no marker, manifest, table or command.
    pub fn of(sink: &'a sink::Settings, stores: &dyn Stores) -> Option<Self> {
        let settings = sink.partition.as_ref()?;
        let marking = sink.marking()?;
        Some(Self { sink, settings, marking, store: stores.get(&sink.store) })
    }

    pub fn actions(&'a self, machine: &'a dyn Machine, directory: &'a str, period: Period) -> DirectoryActions<'a> {
        DirectoryActions {
            settings: self.settings,
            marking: self.marking,
            store: self.store.clone(),
            machine,
            catalog: &HiveCatalog,
            directory,
            period,
        }
    }
}
