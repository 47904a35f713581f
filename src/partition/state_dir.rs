//! The files by which the collectors of one path know of each other.

use super::collector_state::{CollectorState, VERSION};
use super::settings::Settings;
use crate::limits::{COLLECTORS_ON_A_PATH, MIB};
use crate::store::{Error, Kind, Result, Store, join_path, split_path};

pub const MAX_STATE_BYTES: usize = 32 * MIB;

pub fn to_json(value: &impl serde::Serialize) -> bytes::Bytes {
    serde_json::to_vec(value).expect("a state has only text and numbers").into()
}

/// Beside a collector's state file.
pub fn senders_file(state_file: &str) -> String {
    let (dir, name) = split_path(state_file);
    join_path(dir, &format!("{}.senders", name.split('.').next().unwrap_or(name)))
}

/// The files in a state directory. `now_ms` is to be the store's time.
pub async fn read_all(
    store: &(dyn Store + 'static),
    settings: &Settings,
    dir: &str,
    now_ms: i64,
) -> Result<Vec<CollectorState>> {
    let mut files = store.list(dir).await?;
    files.retain(|file| file.path.ends_with(".json") || file.path.ends_with(".retired"));
    if files.len() > COLLECTORS_ON_A_PATH {
        return Err(Error::refused(
            Kind::Directory,
            format!("it lists more than {COLLECTORS_ON_A_PATH} collectors. Retire those that are gone"),
        ));
    }
    let mut all = Vec::new();
    for file in files {
        let name = split_path(&file.path).1;
        let path = join_path(dir, name);
        let parsed = serde_json::from_slice::<CollectorState>(&store.read_whole(&path, MAX_STATE_BYTES).await?);
        // One that cannot be understood is ready for nothing.
        let state = parsed.ok().filter(|state| state.version == VERSION);
        all.push(CollectorState {
            silent: state.is_none() || now_ms - file.modified_ms > settings.silence().as_millis() as i64,
            absent: now_ms - file.modified_ms > settings.takeover().as_millis() as i64,
            retired: name.ends_with(".retired"),
            file: path,
            ..state.unwrap_or_else(|| CollectorState { name: name.to_owned(), ..CollectorState::default() })
        });
    }
    Ok(all)
}

/// Tells collectors that have yet to join that periods up to `time` are complete, so their events for those are late.
pub async fn note_marked(store: &(dyn Store + 'static), dir: &str, time: i64) -> Result<()> {
    let state = CollectorState {
        version: VERSION,
        name: "millpond mark".to_owned(),
        watermark: Some(time),
        ..CollectorState::default()
    };
    store.publish(&join_path(dir, &format!("marked-{time}.retired")), to_json(&state)).await
}

/// A state stays under this name until some collector has taken over its directories and its watermark. Its collector
/// may join and retire again before that, so the name has the time.
pub async fn retired_name(store: &(dyn Store + 'static), file: &str) -> Result<String> {
    let time = store.stat(file).await?.map_or(0, |file| file.modified_ms);
    Ok(format!("{}.{time}.retired", file.trim_end_matches(".json")))
}

/// For a collector that cannot do it itself.
pub async fn retire(store: &(dyn Store + 'static), file: &str) -> Result<()> {
    store.move_small(file, &retired_name(store, file).await?, MAX_STATE_BYTES).await
}
