//! Reads a schema's text from a store or over HTTP.

use std::time::Duration;

use crate::base::avro::BadSchema;
use crate::base::limits::MIB;
use crate::sink::Services;
use crate::store::{self, Address, Kind};

pub(super) const MAX_BYTES: usize = MIB;

pub(super) const DOWNLOAD_LIMIT: Duration = Duration::from_secs(10);

/// Why waiting for a URL would not help.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Unusable {
    #[error("it is a directory")]
    Directory,
    #[error("it does not exist")]
    Missing,
    #[error(transparent)]
    Forbidden(store::Error),
    #[error("its server answers {0}")]
    Status(reqwest::StatusCode),
    #[error(transparent)]
    Content(BadSchema),
    #[error("it is {0}, and parquet.input is avro")]
    NotAvro(String),
    #[error("it refers to more than {0} others")]
    TooManyReferences(usize),
}

#[derive(Debug, thiserror::Error)]
pub enum FetchError {
    /// The operator can repair their own URL, so its events wait.
    #[error("{0}. Check serializer.schemaURL")]
    OwnUrl(Unusable),
    #[error("no answer in {DOWNLOAD_LIMIT:?}. Check the schema's server")]
    Timeout,
    #[error("{0:#}. Check the schema's server")]
    Http(anyhow::Error),
    #[error("the registry answers {0} without a schema. Check parquet.schemaRegistry, and its user and password")]
    Registry(reqwest::StatusCode),
    #[error("the registry's answer has more than {0} bytes. Check parquet.schemaRegistry, and the size of the schema")]
    LongAnswer(usize),
    #[error(transparent)]
    Store(store::Error),
}

/// The text that was read, which is at most a little longer than `MAX_BYTES`.
pub type Text = Result<Vec<u8>, Unusable>;

pub async fn read(
    services: &Services,
    store: &Address,
    default_cluster: Option<&str>,
    url: &str,
) -> Result<Text, FetchError> {
    let (scheme, rest) = url.split_once(':').unwrap_or_default();
    if matches!(scheme, "http" | "https") {
        return tokio::time::timeout(DOWNLOAD_LIMIT, download(url))
            .await
            .map_err(|_| FetchError::Timeout)?
            .map_err(|error| FetchError::Http(error.without_url().into()));
    }
    let (authority, path) =
        rest.strip_prefix("//").map_or(("", rest), |rest| rest.split_at(rest.find('/').unwrap_or(rest.len())));
    let address = match (scheme, authority) {
        ("file", _) => Address::new(None),
        (_, "") => Address { cluster: default_cluster.map(str::to_owned), ..store.clone() },
        _ => Address { cluster: Some(format!("{scheme}://{authority}")), ..store.clone() },
    };
    let store = services.stores.get(&address);
    // Unlike a read, a stat finds its way past a frozen NameNode.
    let bytes = match store.stat(path).await {
        Ok(Some(stat)) if stat.is_dir => return Ok(Err(Unusable::Directory)),
        Ok(_) => store.read(path, 0, MAX_BYTES + 1).await,
        Err(error) => Err(error),
    };
    match bytes {
        Ok(bytes) => Ok(Ok(bytes.into())),
        Err(error) if error.kind == Kind::Missing => Ok(Err(Unusable::Missing)),
        Err(error) if error.kind == Kind::Directory => Ok(Err(Unusable::Forbidden(error))),
        Err(error) => Err(FetchError::Store(error)),
    }
}

pub(super) async fn download(url: &str) -> reqwest::Result<Text> {
    // A redirect could lead out of the allowed prefix.
    let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none()).build()?;
    let response = client.get(url).send().await?;
    if matches!(response.status().as_u16(), code @ 300..500 if ![408, 429].contains(&code)) {
        return Ok(Err(Unusable::Status(response.status())));
    }
    let mut response = response.error_for_status()?;
    let mut text = Vec::new();
    while text.len() <= MAX_BYTES
        && let Some(chunk) = response.chunk().await?
    {
        text.extend_from_slice(&chunk);
    }
    Ok(Ok(text))
}
