//! What an error of S3 is about, and its remedy.
//!
//! The body of an error can repeat the request, with its session token and its encryption key. So only the code and the
//! message are passed on.

use std::sync::LazyLock;

use object_store::Error as S3Error;
use regex::Regex;

use crate::store::error::{Error, Kind, Result};

const CREDENTIALS: &str = "Check the credentials: the keys in the URL, or else those of Hadoop's XML or the environment, which are read at the start";
const PERMISSIONS: &str = "Allow s3:PutObject, s3:GetObject, s3:DeleteObject, s3:ListBucket and s3:AbortMultipartUpload there, and with a KMS key kms:GenerateDataKey and kms:Decrypt";

fn element(text: &str, name: &str) -> Option<String> {
    let inner = text.split_once(&format!("<{name}>"))?.1.split_once('<')?.0;
    Some(inner.chars().take(300).collect())
}

pub fn code_of(error: &S3Error) -> Option<String> {
    element(&error.to_string(), "Code")
}

fn status_in(text: &str) -> Option<u16> {
    static STATUS: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"status code: (\d{3})").expect("a valid pattern"));
    STATUS.captures(text)?[1].parse().ok()
}

/// The server has answered, and blames the request.
pub fn is_refusal(error: &S3Error) -> bool {
    matches!(status_in(&error.to_string()), Some(400 | 401 | 403))
}

/// The server does not have what the request asks for.
pub fn is_not_implemented(error: &S3Error) -> bool {
    let is_unknown_header = |code: String| ["NotImplemented", "InvalidArgument", "InvalidRequest"].contains(&&*code);
    status_in(&error.to_string()) == Some(501) || code_of(error).is_some_and(is_unknown_header)
}

pub fn unless_missing(result: object_store::Result<()>) -> Result<()> {
    match result.map_err(explain) {
        Err(error) if error.kind == Kind::Missing => Ok(()),
        result => result,
    }
}

pub fn explain(error: S3Error) -> Error {
    let text = error.to_string();
    let Some(status) = status_in(&text) else { return explain_silence(&error, &text) };
    let mut explained = explain_answer(status, &text);
    // A conditional PUT on an object that is gone gets a 404.
    let has_failed_condition = matches!(error, S3Error::AlreadyExists { .. } | S3Error::Precondition { .. });
    let is_decided = code_of(&error).is_some_and(|code| CODES_OF_OTHER_FAULTS.contains(&&*code));
    if has_failed_condition && !is_decided {
        explained = Error { kind: Kind::Exists, message: cause(status, &text), ..explained };
    }
    explained
}

/// They can come in answer to a conditional PUT, and do not say that its condition has failed.
const CODES_OF_OTHER_FAULTS: [&str; 3] = ["NoSuchBucket", "ConditionalRequestConflict", "OperationAborted"];

pub fn explain_answer(status: u16, body: &str) -> Error {
    let code = element(body, "Code").unwrap_or_default();
    let (kind, remedy) = match (&*code, status) {
        ("NoSuchBucket", ..) => (Kind::Store, "Create the bucket, or correct hdfs.path"),
        // A proxy answers 404 for a server that is away, so the status alone proves nothing.
        ("NoSuchKey" | "NoSuchUpload" | "InvalidPart", ..) => (Kind::Missing, ""),
        // Two conditional calls have met, and neither is known to have won.
        ("ConditionalRequestConflict" | "OperationAborted", ..) => (Kind::File, ""),
        ("AccessDenied", ..) => (Kind::Directory, PERMISSIONS),
        ("KeyTooLongError" | "XMinioInvalidObjectName" | "XMinioInvalidResourceName" | "XMinioParentIsObject", ..) => (
            Kind::Directory,
            "A file has the name of this directory, or of one above it. Move that file away, or change hdfs.path",
        ),
        ("AuthorizationHeaderMalformed" | "PermanentRedirect", ..) => {
            (Kind::Store, "Check fs.s3a.endpoint and fs.s3a.endpoint.region")
        }
        ("RequestTimeTooSkewed", ..) => (Kind::Store, "Set this machine's clock"),
        ("ExpiredToken" | "InvalidToken" | "TokenRefreshRequired", ..) | (_, 401 | 403) => (Kind::Store, CREDENTIALS),
        ("SlowDown", ..) | (_, 429 | 503) => {
            (Kind::Store, "The server is busy or throttles. Larger files need fewer calls")
        }
        _ => (Kind::Store, "Check the S3 server and the fs.s3a keys"),
    };
    let message = [&cause(status, body), remedy].join(if remedy.is_empty() { "" } else { ". " });
    let in_doubt = !matches!(status, 400..500) || status == 404 && code.is_empty();
    Error { kind, in_doubt, message }
}

fn cause(status: u16, body: &str) -> String {
    let Some(code) = element(body, "Code") else { return format!("S3 answers with status {status}") };
    let message = element(body, "Message").unwrap_or_default();
    format!("S3 answers {code}: {}", message.trim_end_matches('.'))
}

/// Names the server that did not answer, which may be the one that hands out a role's credentials. `context` has its URL.
pub fn explain_silence(error: &dyn std::error::Error, context: &str) -> Error {
    static SERVER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"https?://[^/ ?]+").expect("a valid pattern"));
    let causes = std::iter::successors(Some(error), |error| error.source());
    let cause = causes.last().map(ToString::to_string).unwrap_or_default();
    let server = SERVER.find(context).map(|server| format!("{}: ", server.as_str())).unwrap_or_default();
    let message = format!("{server}{cause:.300}. Check the network, fs.s3a.endpoint and the credentials");
    Error::in_doubt(Kind::Store, crate::base::secrets::hide_in_urls(&message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_code_decides_and_the_rest_of_the_body_is_not_shown() {
        for (status, code, kind) in [
            (400, "ExpiredToken", Kind::Store),
            (403, "InvalidAccessKeyId", Kind::Store),
            (403, "SignatureDoesNotMatch", Kind::Store),
            (503, "SlowDown", Kind::Store),
            (404, "NoSuchBucket", Kind::Store),
            (403, "AccessDenied", Kind::Directory),
            (404, "NoSuchUpload", Kind::Missing),
            (400, "InvalidPart", Kind::Missing),
        ] {
            let body = format!("<Error><Code>{code}</Code><Message>Why.</Message><Token-0>hidden</Token-0></Error>");
            let source = format!("Server returned non-2xx status code: {status} X: {body}").into();
            let error = explain(S3Error::Generic { store: "S3", source });
            assert_eq!((error.kind, error.in_doubt), (kind, status >= 500), "{code}");
            assert!(error.message.contains(&format!("{code}: Why")) && !error.message.contains("hidden"), "{error}");
        }
    }

    #[test]
    fn a_404_without_a_code_does_not_mean_that_something_is_missing() {
        let source = "Server returned non-2xx status code: 404 Not Found: no route".into();
        let error = explain(S3Error::NotFound { path: "k".to_owned(), source });
        assert_eq!((error.kind, error.in_doubt), (Kind::Store, true));
    }
}
