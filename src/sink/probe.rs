//! Finds out whether a directory or a store works again.

use bytes::Bytes;

use super::faults::StoreProbe;
use super::settings::Settings;
use crate::commit::Recovery;
use crate::store::{Address, Error, Kind, Result, Writes, join_path};

/// It writes a byte, as a space quota is checked only for a block.
pub async fn directory(recovery: &Recovery, address: &Address, directory: &str) -> Result<()> {
    if let Some(error) = recovery.error_in(directory) {
        return Err(error);
    }
    if let Writes::Objects(objects) = recovery.committer.channel.env.stores.get(address).writes() {
        return objects.probe(&join_path(directory, ".millpond-probe")).await;
    }
    let (committer, file) = (&recovery.committer, &recovery.committer.plan_temporary(address, directory, "probe"));
    committer
        .with_temporary(file, |mut writer| async move {
            writer.write(Bytes::from_static(b"\n")).await?;
            writer.close().await?;
            committer.delete_temporary(file).await
        })
        .await
}

/// An error about the directory means that the store works.
pub async fn store(recovery: &Recovery, settings: &Settings, probe: &StoreProbe) -> Result<()> {
    let (address, elsewhere) = (&settings.store, &settings.directory.fixed);
    match directory(recovery, address, &probe.directory).await {
        Err(error)
            if probe.also_elsewhere
                && probe.directory != *elsewhere
                && directory(recovery, address, elsewhere).await.is_ok() =>
        {
            Err(Error { kind: Kind::Directory, ..error })
        }
        result => result,
    }
}
