//! The HTTP layer under `object_store`. It repairs the answers that `object_store` would misread, and signs the requests that
//! `object_store` cannot make.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::header::{AUTHORIZATION, CONNECTION, HeaderValue, IF_MATCH, IF_NONE_MATCH};
use hyper::{Method, Response, StatusCode};
use md5::{Digest, Md5};
use object_store::ClientOptions;
use object_store::aws::{AwsAuthorizer, AwsCredentialProvider};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService, ReqwestConnector,
};

pub const BUCKET_REGION: &str = "x-amz-bucket-region";
const CONTENT_MD5: &str = "content-md5";

#[derive(Clone, Debug)]
pub struct Signer {
    /// `None` is anonymous.
    pub credentials: Option<AwsCredentialProvider>,
    pub region: String,
    pub requester_pays: bool,
}

impl Signer {
    /// A request that was signed before keeps the hash of its body.
    pub async fn sign(&self, request: &mut HttpRequest) -> object_store::Result<()> {
        let Some(credentials) = &self.credentials else { return Ok(()) };
        let credential = credentials.get_credential().await?;
        request.headers_mut().remove(AUTHORIZATION);
        let body_hash = request.headers().get("x-amz-content-sha256").and_then(|hash| hex::decode(hash).ok());
        AwsAuthorizer::new(&credential, "s3", &self.region)
            .with_request_payer(self.requester_pays)
            .try_authorize(request, body_hash.as_deref())
    }
}

/// Connects to the S3 server.
#[derive(Clone, Debug)]
pub struct ToBucket {
    signer: Signer,
    /// Set once the bucket has asked for a checksum, as one with a default retention does.
    needs_checksums: Arc<AtomicBool>,
}

impl ToBucket {
    pub fn new(signer: Signer) -> Self {
        Self { signer, needs_checksums: Arc::default() }
    }
}

impl HttpConnector for ToBucket {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = ReqwestConnector::default().connect(options)?;
        Ok(HttpClient::new(Connection { bucket: self.clone(), client }))
    }
}

#[derive(Debug)]
struct Connection {
    bucket: ToBucket,
    client: HttpClient,
}

#[async_trait]
impl HttpService for Connection {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let response = match *request.method() {
            Method::PUT => self.put(request).await?,
            Method::POST => reveal_error(read_whole(self.client.execute(request).await?).await?).map(Into::into),
            _ => self.client.execute(request).await?,
        };
        Ok(explain_redirect(response))
    }
}

impl Connection {
    async fn put(&self, mut request: HttpRequest) -> Result<HttpResponse, HttpError> {
        if !self.bucket.needs_checksums.load(Relaxed) {
            let response = read_whole(self.send_put(request.clone()).await?).await?;
            if !asks_for_checksum(&response) {
                return Ok(response.map(Into::into));
            }
            self.bucket.needs_checksums.store(true, Relaxed);
        }
        let mut checksum = Md5::new();
        let mut body = request.body().clone();
        while let Some(frame) = body.frame().await {
            checksum.update(frame?.into_data().unwrap_or_default());
        }
        let checksum = HeaderValue::try_from(BASE64_STANDARD.encode(checksum.finalize())).expect("base64 is ASCII");
        request.headers_mut().insert(CONTENT_MD5, checksum);
        self.bucket.signer.sign(&mut request).await.map_err(|error| HttpError::new(HttpErrorKind::Unknown, error))?;
        self.send_put(request).await
    }

    /// MinIO closes the connection without notice after it has refused a condition. The next request on that connection
    /// would meet a reset, so a conditional PUT is the last on its connection.
    async fn send_put(&self, mut signed: HttpRequest) -> Result<HttpResponse, HttpError> {
        if [IF_MATCH, IF_NONE_MATCH].iter().any(|condition| signed.headers().contains_key(condition)) {
            signed.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        }
        self.client.execute(signed).await
    }
}

pub async fn read_whole(response: HttpResponse) -> Result<Response<Bytes>, HttpError> {
    let (head, body) = response.into_parts();
    Ok(Response::from_parts(head, body.bytes().await?))
}

fn asks_for_checksum(response: &Response<Bytes>) -> bool {
    response.status() == StatusCode::BAD_REQUEST
        && String::from_utf8_lossy(response.body()).to_ascii_lowercase().contains(CONTENT_MD5)
}

/// A completion answers 200 at once, and may then fail in the body. `object_store` takes any body with an ETag for a
/// success, and the error `InvalidPart` has one.
fn reveal_error(mut response: Response<Bytes>) -> Response<Bytes> {
    let body = String::from_utf8_lossy(response.body());
    if response.status().is_success() && body.contains("<Error") {
        let is_final = ["InvalidPart", "NoSuchUpload"].iter().any(|code| body.contains(&format!(">{code}<")));
        *response.status_mut() = if is_final { StatusCode::BAD_REQUEST } else { StatusCode::INTERNAL_SERVER_ERROR };
    }
    response
}

/// `object_store` drops all that a 301 says.
fn explain_redirect(response: HttpResponse) -> HttpResponse {
    if response.status() != StatusCode::MOVED_PERMANENTLY {
        return response;
    }
    let (mut head, _) = response.into_parts();
    let region = head.headers.get(BUCKET_REGION).and_then(|region| region.to_str().ok());
    let message = format!("the bucket is in the region {}", region.unwrap_or("of another endpoint"));
    head.status = StatusCode::BAD_REQUEST;
    let body = format!("<Error><Code>PermanentRedirect</Code><Message>{message}</Message></Error>");
    HttpResponse::from_parts(head, body.into())
}

/// Connects to the service that hands out the credentials of an instance or a container. Only this machine can reach it,
/// and a proxy would see the keys, or fetch those of its own role.
#[derive(Debug)]
pub struct WithoutProxy;

impl HttpConnector for WithoutProxy {
    fn connect(&self, _options: &ClientOptions) -> object_store::Result<HttpClient> {
        let client = reqwest::Client::builder().no_proxy().connect_timeout(Duration::from_secs(1)).build();
        let client = client.map_err(|error| object_store::Error::Generic { store: "S3", source: error.into() })?;
        Ok(HttpClient::new(client))
    }
}
