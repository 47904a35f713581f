//! From the settings of a bucket to the clients of `object_store`.

use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder, resolve_bucket_region};
use object_store::{BackoffConfig, Certificate, ClientOptions, HeaderMap, RetryConfig};

use super::errors::explain;
use crate::store::hadoop::s3::{Credentials, Settings};
use crate::store::{Error, Kind, Result};

/// A staged file is gathered again after an error, so a hiccup is worth a few quick tries. An outage pauses the sink.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig { init_backoff: Duration::from_millis(100), max_backoff: Duration::from_secs(2), base: 2.0 },
    max_retries: 4,
    retry_timeout: Duration::from_secs(10),
};

pub struct Clients {
    pub usual: AmazonS3,
    /// It sends the headers of a new object, which S3 refuses in other calls.
    pub creating: AmazonS3,
}

fn bad_setting(what: &str, why: impl std::fmt::Display) -> Error {
    Error::refused(Kind::Store, format!("{what} cannot be used: {why}"))
}

impl Clients {
    pub async fn new(settings: &Settings) -> Result<Self> {
        let options = client_options(settings).await?;
        let region = match (&settings.region, &settings.endpoint) {
            (Some(region), _) => region.clone(),
            (None, Some(_)) => "us-east-1".to_owned(),
            (None, None) => resolve_bucket_region(&settings.bucket, &options).await.map_err(|error| {
                let why = explain(error);
                Error::refused(
                    Kind::Store,
                    format!("the bucket's region is not known: {why}. Or set fs.s3a.endpoint.region"),
                )
            })?,
        };
        let headers = settings.headers.iter().map(|(name, value)| Some((name.parse().ok()?, value.parse().ok()?)));
        let headers = headers.collect::<Option<HeaderMap>>();
        let headers = headers.ok_or_else(|| bad_setting("fs.s3a.acl.default or the storage class", "it is no word"))?;
        let usual = builder(settings, &region, options.clone()).build().map_err(explain)?;
        let creating = builder(settings, &region, options.with_default_headers(headers))
            .with_credentials(usual.credentials().clone())
            .build()
            .map_err(explain)?;
        Ok(Self { usual, creating })
    }
}

async fn client_options(settings: &Settings) -> Result<ClientOptions> {
    let is_plain = settings.endpoint.as_ref().is_some_and(|url| url.scheme() == "http");
    // The limit on a call is hdfs.callTimeout.
    let options = ClientOptions::new().with_allow_http(is_plain).with_timeout_disabled();
    let Some(file) = &settings.authorities else { return Ok(options) };
    let pem = tokio::fs::read(file).await.map_err(|error| bad_setting("AWS_CA_BUNDLE", error))?;
    let authorities = Certificate::from_pem_bundle(&pem).map_err(|error| bad_setting("AWS_CA_BUNDLE", error))?;
    Ok(authorities.into_iter().fold(options, ClientOptions::with_root_certificate))
}

fn builder(settings: &Settings, region: &str, options: ClientOptions) -> AmazonS3Builder {
    let mut builder = AmazonS3Builder::new()
        .with_client_options(options)
        .with_bucket_name(&settings.bucket)
        .with_region(region)
        .with_virtual_hosted_style_request(!settings.path_style)
        .with_disable_bulk_delete(true)
        .with_retry(RETRIES);
    if let Some(url) = &settings.endpoint {
        let bucket = if settings.path_style { String::new() } else { format!("{}.", settings.bucket) };
        builder = builder.with_endpoint(url.as_str().trim_end_matches('/').replacen("://", &format!("://{bucket}"), 1));
    }
    for (name, value) in &settings.options {
        let name = if name == "aws_ec2_metadata_service_endpoint" { "metadata_endpoint" } else { name };
        if let Ok(key) = name.parse() {
            builder = builder.with_config(key, value);
        }
    }
    match &settings.credentials {
        Credentials::Keys { id, secret, token } => token
            .iter()
            .fold(builder.with_access_key_id(id).with_secret_access_key(secret), AmazonS3Builder::with_token),
        Credentials::Anonymous => builder.with_skip_signature(true),
        Credentials::Role => builder,
    }
}
