//! The store behind `s3a:` paths.

mod client;
mod errors;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::multipart::{MultipartStore, PartId};
use object_store::path::Path;
use object_store::{
    Attribute, GetOptions, GetResult, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, PutMultipartOptions,
    UpdateVersion,
};
use tokio::sync::OnceCell;

use super::hadoop::Conf;
use super::hadoop::s3::{BadSetting, Settings};
use super::{Backend, BackendWrites, Error, Kind, Object, ObjectBackend, Result, Stat, Version};
use client::Clients;
use errors::{code_of, explain};

const TOKEN: Attribute = Attribute::Metadata(std::borrow::Cow::Borrowed("millpond-upload"));

pub struct S3 {
    settings: std::result::Result<Settings, BadSetting>,
    clients: OnceCell<Clients>,
}

fn key(path: &str) -> Result<Path> {
    Path::parse(path)
        .map_err(|_| Error::refused(Kind::Directory, "a key can have no control character and no empty name"))
}

/// The server's id for an upload stands behind the token.
fn id_of(upload: &str) -> String {
    upload.split_once(' ').map_or(upload, |(_, id)| id).to_owned()
}

fn stat(object: ObjectMeta) -> Stat {
    let modified_ms = object.last_modified.timestamp_millis();
    Stat { path: format!("/{}", object.location), len: object.size, is_dir: false, modified_ms }
}

fn directory(path: String) -> Stat {
    Stat { path, len: 0, is_dir: true, modified_ms: 0 }
}

impl S3 {
    pub fn new(hadoop: &Conf, bucket: &str) -> Self {
        Self { settings: Settings::read(hadoop, bucket), clients: OnceCell::new() }
    }

    async fn clients(&self) -> Result<&Clients> {
        let settings = self.settings.as_ref().map_err(|why| Error::refused(Kind::Store, why.to_string()))?;
        self.clients.get_or_try_init(|| Clients::new(settings)).await
    }

    async fn find(&self, key: &Path) -> Result<Option<GetResult>> {
        let client = &self.clients().await?.usual;
        match client.get_opts(key, GetOptions { head: true, ..Default::default() }).await {
            Ok(object) => Ok(Some(object)),
            Err(object_store::Error::NotFound { .. }) => Ok(None),
            // The refusal of a HEAD has no body, so it does not tell expired credentials from a forbidden prefix.
            Err(error) if errors::is_refusal(&error) => {
                Err(explain(client.get_range(key, 0..1).await.err().filter(errors::is_refusal).unwrap_or(error)))
            }
            Err(error) => Err(explain(error)),
        }
    }
}

#[async_trait]
impl Backend for S3 {
    /// A directory exists if some key begins with its path. The root always does.
    async fn stat(&self, path: &str) -> Result<Option<Stat>> {
        let key = key(path)?;
        let found = if key.is_root() { Ok(None) } else { self.find(&key).await };
        match found {
            Ok(Some(object)) => return Ok(Some(stat(object.meta))),
            // A policy for `prefix/*` does not cover the key `prefix`.
            Ok(None) | Err(Error { kind: Kind::Directory, .. }) => {}
            Err(error) => return Err(error),
        }
        let (prefix, one) = (format!("{key}/"), PaginatedListOptions { max_keys: Some(1), ..Default::default() });
        let page = self.clients().await?.usual.list_paginated((!key.is_root()).then_some(&prefix), one).await;
        let is_empty = page.map_err(explain)?.result.objects.is_empty() && !key.is_root();
        if is_empty { found.map(|_| None) } else { Ok(Some(directory(path.to_owned()))) }
    }

    async fn list(&self, dir: &str) -> Result<Vec<Stat>> {
        let key = key(dir)?;
        let listing = self.clients().await?.usual.list_with_delimiter(Some(&key)).await.map_err(explain)?;
        if listing.objects.is_empty() && listing.common_prefixes.is_empty() && !key.is_root() {
            return Err(Error::refused(Kind::Missing, format!("{dir} does not exist")));
        }
        let directories = listing.common_prefixes.iter().filter(|prefix| **prefix != key);
        // Hadoop stands for a directory with an empty object of its name.
        let objects = listing.objects.into_iter().filter(|object| object.location != key);
        Ok(directories.map(|prefix| directory(format!("/{prefix}"))).chain(objects.map(stat)).collect())
    }

    async fn read(&self, path: &str, offset: u64, len: usize) -> Result<Bytes> {
        match self.clients().await?.usual.get_range(&key(path)?, offset..offset + len as u64).await {
            Err(error) if code_of(&error).as_deref() == Some("InvalidRange") => Ok(Bytes::new()),
            result => result.map_err(explain),
        }
    }

    async fn delete(&self, path: &str) -> Result<()> {
        unless_missing(self.clients().await?.usual.delete(&key(path)?).await)
    }

    fn writes(self: Arc<Self>) -> BackendWrites {
        BackendWrites::Objects(self)
    }

    async fn suspect(&self, _on_data: bool) -> &'static str {
        "the network and the S3 server"
    }
}

#[async_trait]
impl ObjectBackend for S3 {
    async fn head(&self, path: &str) -> Result<Option<Object>> {
        let object = |found: GetResult| Object {
            token: found.attributes.get(&TOKEN).map(|token| token.to_string()),
            version: Version(found.meta.e_tag.unwrap_or_default()),
        };
        Ok(self.find(&key(path)?).await?.map(object))
    }

    async fn put(&self, path: &str, content: Bytes, replaces: Option<&Version>) -> Result<()> {
        let update =
            |Version(tag): &Version| PutMode::Update(UpdateVersion { e_tag: Some(tag.clone()), version: None });
        let options = replaces.map_or(PutMode::Create, update).into();
        self.clients().await?.creating.put_opts(&key(path)?, content.into(), options).await.map(drop).map_err(explain)
    }

    async fn begin_upload(&self, path: &str) -> Result<String> {
        let token = uuid::Uuid::new_v4().to_string();
        let options =
            PutMultipartOptions { attributes: [(TOKEN, token.clone())].into_iter().collect(), ..Default::default() };
        let id = self.clients().await?.creating.create_multipart_opts(&key(path)?, options).await.map_err(explain)?;
        Ok(format!("{token} {id}"))
    }

    async fn put_part(&self, path: &str, upload: &str, index: usize, content: Vec<Bytes>) -> Result<String> {
        let (client, content) = (&self.clients().await?.usual, content.into_iter().collect());
        Ok(client.put_part(&key(path)?, &id_of(upload), index, content).await.map_err(explain)?.content_id)
    }

    async fn complete(&self, path: &str, upload: &str, parts: &[String]) -> Result<()> {
        let (client, parts) =
            (&self.clients().await?.usual, parts.iter().map(|tag| PartId { content_id: tag.clone() }));
        client.complete_multipart(&key(path)?, &id_of(upload), parts.collect()).await.map(drop).map_err(explain)
    }

    async fn abort(&self, path: &str, upload: &str) -> Result<()> {
        unless_missing(self.clients().await?.usual.abort_multipart(&key(path)?, &id_of(upload)).await)
    }
}

fn unless_missing(result: object_store::Result<()>) -> Result<()> {
    match result.map_err(explain) {
        Err(error) if error.kind == Kind::Missing => Ok(()),
        result => result,
    }
}
