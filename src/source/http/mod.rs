//! The HTTP source. One request is one batch, and it is answered with 200 only once the journal has that batch.

mod handler;

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Incoming};
use hyper::header::{CONTENT_ENCODING, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout, timeout_at};

pub use handler::{BadRequest, Handler};

use super::listener::{Listening, Ports, Protocol};
use super::senders::Sender;
use crate::base::budget::{Budget, Charge};
use crate::base::limits::{FRAME_BUDGET, KIB, LONGEST_MESSAGE, SENDER_SILENCE, SHUTDOWN_INTAKE, WHOLE_FRAME};
use crate::intake::batcher::{Arrival, Refusal};

/// The most bytes of a request's line and headers.
const HEAD_BYTES: usize = 32 * KIB;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub ports: Ports,
    pub handler: Handler,
    pub max_request: usize,
}

pub struct Service {
    listening: Arc<Listening>,
    settings: Settings,
    /// The memory of the bodies above [`LONGEST_MESSAGE`]. Smaller ones never wait for memory.
    budget: Arc<Budget>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("this source takes only POST and GET")]
    Method,
    #[error("this source takes no Content-Encoding. Send the request uncompressed")]
    Compressed,
    #[error("the request is larger than {0} bytes. Send smaller ones, or raise maxFrameBytes")]
    TooLarge(usize),
    #[error("the request has stalled. Check the sender and the network")]
    Stalled,
    #[error("the request has broken off: {0}")]
    Broken(#[from] hyper::Error),
    #[error("other large requests have all the memory. Send it again")]
    Busy,
    #[error(transparent)]
    Bad(#[from] BadRequest),
    #[error(transparent)]
    Refused(#[from] Refusal),
}

impl Failure {
    fn status(&self) -> StatusCode {
        match self {
            Self::Method => StatusCode::METHOD_NOT_ALLOWED,
            Self::Compressed => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            Self::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Self::Stalled => StatusCode::REQUEST_TIMEOUT,
            Self::Broken(_) | Self::Bad(_) => StatusCode::BAD_REQUEST,
            Self::Busy | Self::Refused(_) => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// A request's body, with its part of the budget.
#[derive(Default)]
struct Received {
    bytes: Vec<u8>,
    charge: Option<Charge>,
}

#[async_trait::async_trait]
impl Protocol for Service {
    async fn serve(&self, socket: TcpStream, sender: &Sender) {
        let Some(stream) = self.listening.open(socket, sender.peer.ip()).await else { return };
        let service = hyper::service::service_fn(|request| self.answer(request, sender));
        let mut http = hyper::server::conn::http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(SENDER_SILENCE).max_buf_size(HEAD_BYTES).half_close(true);
        let mut connection = std::pin::pin!(http.serve_connection(TokioIo::new(stream), service));
        match self.listening.stop.run_until_cancelled(&mut connection).await {
            Some(Err(error)) if error.is_parse() => {
                let why = format!("it does not speak HTTP/1 ({error}). Set ssl alike on sender and source");
                self.listening.connection_failed(sender.peer.ip(), &why);
            }
            Some(_) => {}
            None => {
                connection.as_mut().graceful_shutdown();
                let _ = timeout(SHUTDOWN_INTAKE, connection).await;
            }
        }
    }
}

impl Service {
    pub fn new(listening: Arc<Listening>, settings: Settings) -> Self {
        Self { listening, settings, budget: Budget::new(FRAME_BUDGET) }
    }

    async fn answer(&self, request: Request<Incoming>, sender: &Sender) -> Result<Response<Full<Bytes>>, Infallible> {
        let is_probe = request.method() != Method::POST && request.body().is_end_stream();
        let Err(failure) = self.take(request, sender).await else { return Ok(Response::default()) };
        // A channel that is full has a fault of its own, and a health check is no sender.
        if !is_probe && !matches!(failure, Failure::Refused(Refusal::Full { .. })) {
            self.listening.call_failed(sender.peer.ip(), format!("its request is refused: {failure}"));
            tracing::warn!(source = self.listening.intake.name, peer = %sender.peer.ip(), "a request is refused: {failure}");
        }
        let text = crate::base::secrets::hide_in_urls(&failure.to_string()).into_owned();
        let mut response = Response::new(Full::from(text + "\n"));
        *response.status_mut() = failure.status();
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        Ok(response)
    }

    async fn take(&self, request: Request<Incoming>, sender: &Sender) -> Result<(), Failure> {
        let (head, body) = request.into_parts();
        if !matches!(head.method, Method::POST | Method::GET) {
            return Err(Failure::Method);
        } else if self.settings.handler == Handler::Json
            && head.headers.get(CONTENT_ENCODING).is_some_and(|name| name != "identity")
        {
            return Err(Failure::Compressed);
        }
        let Received { bytes, charge: _charge } = self.receive(body).await?;
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let batch = self.settings.handler.events(head.uri.query().unwrap_or_default(), content_type, &bytes)?;
        drop(bytes);

        let Listening { env, intake, .. } = &*self.listening;
        let events = batch.count.into();
        intake.stats.batches.add(1);
        intake.put(batch, Arrival::sent(Instant::now())).await?.publish();
        intake.stats.batches_accepted.add(1);
        sender.accepted(events, env.now_ms());
        Ok(())
    }

    async fn receive(&self, mut body: Incoming) -> Result<Received, Failure> {
        let limit = self.settings.max_request;
        let announced = body.size_hint().exact().map(|bytes| usize::try_from(bytes).unwrap_or(usize::MAX));
        let deadline = Instant::now() + WHOLE_FRAME;
        let mut received = Received::default();
        loop {
            if announced.unwrap_or(received.bytes.len()) > limit {
                return Err(Failure::TooLarge(limit));
            }
            // A body asks once for all that it may need, so that half-received ones cannot wait for each other.
            if received.bytes.len() > LONGEST_MESSAGE && received.charge.is_none() {
                let asking = self.budget.acquire(announced.unwrap_or(limit));
                received.charge = Some(timeout(SENDER_SILENCE, asking).await.map_err(|_| Failure::Busy)?);
            }
            let next = timeout_at(deadline.min(Instant::now() + SENDER_SILENCE), body.frame()).await;
            let Some(frame) = next.map_err(|_| Failure::Stalled)? else { return Ok(received) };
            received.bytes.extend_from_slice(&frame?.into_data().unwrap_or_default());
        }
    }
}
