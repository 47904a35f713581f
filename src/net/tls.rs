//! TLS for sources, for the Avro sink and for `millpond send`.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, ServerConfig, SignatureScheme};

use super::keystore::{BadKeystore, Keystore};

#[derive(Debug, thiserror::Error)]
pub enum BadTls {
    #[error(transparent)]
    Keystore(#[from] BadKeystore),
    #[error("{} holds no private key", .0.display())]
    NoKey(PathBuf),
    #[error("the key in {} is not RSA of 2048 to 4096 bits, ECDSA or Ed25519", .0.display())]
    KeyType(PathBuf),
    #[error("{} holds no certificate for the key in {}", certificate.display(), key.display())]
    Mismatch { certificate: PathBuf, key: PathBuf },
    #[error("{} holds no certificate", .0.display())]
    NoAuthority(PathBuf),
    #[error("the lists of protocols and cipher suites leave nothing of TLS 1.2 and 1.3 with AES-GCM or ChaCha20")]
    NoSuite,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    pub identity: Identity,
    /// The authorities from which clients must show a certificate, if they must.
    pub client_authorities: Option<Keystore>,
    pub protocols: Selection,
    pub suites: Selection,
}

/// A certificate and its key, from one keystore or from two PEM files.
#[derive(Clone, Debug, PartialEq)]
pub struct Identity {
    pub certificate: Keystore,
    pub key: Keystore,
}

/// The allowed protocols or cipher suites, by Java's names.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selection {
    pub include: Vec<String>,
    pub exclude: Vec<String>,
}

impl Selection {
    fn has(&self, name: &str) -> bool {
        let lists = |names: &[String]| names.iter().any(|listed| listed == name);
        (self.include.is_empty() || lists(&self.include)) && !lists(&self.exclude)
    }
}

impl Identity {
    fn load(&self) -> Result<Arc<SingleCertAndKey>, BadTls> {
        let path = &self.key.path;
        let contents = self.key.read()?;
        let key = contents.key.ok_or_else(|| BadTls::NoKey(path.clone()))?;
        let key = ring::sign::any_supported_type(&key).map_err(|_| BadTls::KeyType(path.clone()))?;
        let pair = CertifiedKey::new(
            if self.certificate == self.key { contents.chain } else { self.certificate.read()?.chain },
            key,
        );
        if pair.cert.is_empty() || pair.keys_match() == Err(rustls::InconsistentKeys::KeyMismatch.into()) {
            return Err(BadTls::Mismatch { certificate: self.certificate.path.clone(), key: path.clone() });
        }
        Ok(Arc::new(pair.into()))
    }
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, which Flume's JVMs do not offer either")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

fn roots(certificates: Vec<CertificateDer<'static>>) -> RootCertStore {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates);
    roots
}

impl Settings {
    pub fn load(&self) -> Result<Arc<ServerConfig>, BadTls> {
        let mut provider = provider();
        provider
            .cipher_suites
            .retain(|suite| self.suites.has(&format!("{:?}", suite.suite()).replace("TLS13_", "TLS_")));
        let versions = [("TLSv1.3", &rustls::version::TLS13), ("TLSv1.2", &rustls::version::TLS12)];
        let versions: Vec<_> =
            versions.into_iter().filter(|(name, _)| self.protocols.has(name)).map(|(_, version)| version).collect();
        let provider = Arc::new(provider);
        let builder = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&versions);
        let builder = builder.map_err(|_| BadTls::NoSuite)?;
        let builder = match &self.client_authorities {
            Some(store) => {
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots(store.read()?.trusted).into(), provider).build();
                builder.with_client_cert_verifier(verifier.map_err(|_| BadTls::NoAuthority(store.path.clone()))?)
            }
            None => builder.with_no_client_auth(),
        };
        Ok(Arc::new(builder.with_cert_resolver(self.identity.load()?)))
    }

    /// Changes whenever one of the files does.
    fn stamp(&self) -> Stamp {
        let files = [&self.identity.certificate, &self.identity.key].into_iter().chain(&self.client_authorities);
        files
            .map(|store| {
                store.path.metadata().ok().map(|file| (file.ino(), file.ctime(), file.ctime_nsec(), file.len()))
            })
            .collect()
    }
}

type Stamp = Vec<Option<(u64, i64, i64, u64)>>;

/// The configuration for the files as they are now, or else as they last worked.
#[derive(Default)]
pub struct Renewing(Mutex<Option<Loaded>>);

struct Loaded {
    stamp: Stamp,
    config: Arc<ServerConfig>,
    /// Why the files could not be loaded again. `config` is then from earlier files.
    error: Option<String>,
}

impl Renewing {
    pub fn current(&self, settings: &Settings) -> Result<Arc<ServerConfig>, BadTls> {
        let stamp = settings.stamp();
        let mut last = self.0.lock();
        let loaded = match &*last {
            Some(known) if known.stamp == stamp => return Ok(known.config.clone()),
            Some(old) => match settings.load() {
                Ok(config) => Loaded { stamp, config, error: None },
                Err(why) => {
                    tracing::error!("the previous certificate stays in use: {why}");
                    Loaded { stamp, config: old.config.clone(), error: Some(why.to_string()) }
                }
            },
            None => Loaded { stamp, config: settings.load()?, error: None },
        };
        Ok(last.insert(loaded).config.clone())
    }

    /// Why the files cannot be used as they are now.
    pub fn fault(&self, settings: &Settings) -> Option<String> {
        match self.current(settings) {
            Ok(_) => self.0.lock().as_ref()?.error.clone(),
            Err(why) => Some(why.to_string()),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct ClientSettings {
    /// Without these authorities, any server is believed.
    pub trusted: Option<Keystore>,
    pub identity: Option<Identity>,
}

impl ClientSettings {
    pub fn load(&self) -> Result<Arc<ClientConfig>, BadTls> {
        let provider = Arc::new(provider());
        let verifier = ChainOnly {
            trusted: self.trusted.as_ref().map(Keystore::read).transpose()?.map(|contents| contents.trusted),
            provider: provider.clone(),
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|_| BadTls::NoSuite)?;
        let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
        Ok(Arc::new(match &self.identity {
            Some(identity) => builder.with_client_cert_resolver(identity.load()?),
            None => builder.with_no_client_auth(),
        }))
    }
}

/// Checks no host name, like Flume's client, because the certificates of collectors seldom have one.
#[derive(Debug)]
struct ChainOnly {
    trusted: Option<Vec<CertificateDer<'static>>>,
    provider: Arc<CryptoProvider>,
}

type Verified<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for ChainOnly {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        now: UnixTime,
    ) -> Verified<ServerCertVerified> {
        if let Some(trusted) = self.trusted.as_ref().filter(|trusted| !trusted.contains(own)) {
            let algorithms = self.provider.signature_verification_algorithms.all;
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &ParsedCertificate::try_from(own)?,
                &roots(trusted.clone()),
                chain,
                now,
                algorithms,
            )?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        rustls::crypto::verify_tls12_signature(message, own, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Verified<HandshakeSignatureValid> {
        rustls::crypto::verify_tls13_signature(message, own, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
