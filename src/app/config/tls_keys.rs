//! The TLS keys of sources and of the Avro sink.

use super::input::Context;
use super::section::Section;
use crate::net::keystore::Keystore;
use crate::net::tls::{self, Identity, Selection};

const CHECK_THE_FILES: &str = "Check the files, their passwords, and that this user may read them";

/// A component's keys, with the system properties and variables that stand in for them.
struct Keys<'a> {
    section: &'a Section<'a>,
    context: &'a Context,
}

impl Keys<'_> {
    /// Of several keys, the first is today's name, and the others are older names.
    fn get(&self, keys: &[&str], property: &str, variable: &str) -> Option<&str> {
        let own: Vec<_> = keys.iter().filter_map(|key| self.section.get(key)).collect();
        let global =
            self.context.properties.get(property).or(self.context.variables.get(&format!("FLUME_SSL_{variable}")));
        own.first().copied().or(global.map(String::as_str))
    }

    fn store(&self, path: &str, password: Option<&str>) -> Keystore {
        Keystore { path: self.context.working_dir.join(path), password: password.unwrap_or_default().to_owned() }
    }

    fn identity(&self) -> Option<Identity> {
        self.section.accept("keystore-type");
        let password =
            self.get(&["keystore-password", "keystorePassword"], "javax.net.ssl.keyStorePassword", "KEYSTORE_PASSWORD");
        let keystore =
            self.get(&["keystore"], "javax.net.ssl.keyStore", "KEYSTORE_PATH").map(|path| self.store(path, password));
        let [certificate, key] =
            ["certificate-file", "key-file"].map(|key| self.section.get(key).map(|path| self.store(path, None)));
        let certificate = certificate.or(keystore)?;
        Some(Identity { key: key.unwrap_or_else(|| certificate.clone()), certificate })
    }

    fn truststore(&self) -> Option<Keystore> {
        self.section.accept("truststore-type");
        let password = self.get(&["truststore-password"], "javax.net.ssl.trustStorePassword", "TRUSTSTORE_PASSWORD");
        self.get(&["truststore"], "javax.net.ssl.trustStore", "TRUSTSTORE_PATH").map(|path| self.store(path, password))
    }

    /// `old_key` is an older name of the key that excludes.
    fn selection(&self, key: &str, old_key: Option<&str>, property: &str) -> Selection {
        let names = |way: &str, old_key: Option<&str>| {
            let key = format!("{way}-{key}");
            let keys: Vec<_> = [key.as_str()].into_iter().chain(old_key).collect();
            let names =
                self.get(&keys, &format!("flume.ssl.{way}.{property}"), &format!("{way}_{property}").to_uppercase());
            names
                .unwrap_or_default()
                .split([' ', '\t', ','])
                .filter(|name| !name.is_empty())
                .map(str::to_owned)
                .collect()
        };
        Selection { include: names("include", None), exclude: names("exclude", old_key) }
    }

    /// Warns if one of these keys is set in vain.
    fn is_on(&self, needless_keys: [&str; 2]) -> bool {
        let is_on = self.section.flag("ssl", false) | self.section.flag("enableSSL", false);
        if let Some(key) = needless_keys.into_iter().find(|key| !is_on && self.section.get(key).is_some()) {
            self.section.warn(key, "ssl is not true, so connections are not encrypted", "Set ssl = true");
        }
        is_on
    }
}

pub fn of_source(section: &Section, context: &Context) -> Option<tls::Settings> {
    let keys = Keys { section, context };
    let identity = keys.identity();
    let truststore = keys.truststore();
    let protocols = keys.selection("protocols", Some("excludeProtocols"), "protocols");
    let suites = keys.selection("cipher-suites", None, "cipherSuites");
    let client_auth = section.choice("client-auth", &[("true", true), ("false", false)]).unwrap_or(false);
    if !keys.is_on(["keystore", "certificate-file"]) {
        if client_auth {
            section.error("client-auth", "client certificates need TLS, and ssl is not true", "Set ssl = true");
        }
        return None;
    } else if client_auth && truststore.is_none() {
        let remedy = "Set truststore to a JKS, PKCS12 or PEM file";
        section.error("client-auth", "there is no authority to check client certificates against", remedy);
    }
    let Some(identity) = identity else {
        let remedy = "Set keystore and keystore-password, or certificate-file and key-file for PEM";
        section.error("ssl", "TLS needs a key and a certificate", remedy);
        return None;
    };
    let key_at_fault = if section.get("certificate-file").is_some() { "certificate-file" } else { "keystore" };
    let settings =
        tls::Settings { identity, client_authorities: truststore.filter(|_| client_auth), protocols, suites };
    section.parsed(key_at_fault, settings.load(), CHECK_THE_FILES).map(|_| settings)
}

pub fn of_sink(section: &Section, context: &Context) -> Option<tls::ClientSettings> {
    let keys = Keys { section, context };
    let identity = keys.identity();
    let truststore = keys.truststore();
    let trusts_all = section.flag("trust-all-certs", false);
    if !keys.is_on(["truststore", "trust-all-certs"]) {
        return None;
    } else if truststore.is_none() && !trusts_all {
        // Like Flume, the sink checks no host name. So the machine's own authorities would vouch for anybody.
        let remedy = "Set truststore to a JKS, PKCS12 or PEM file with the collectors' certificate or their authority";
        section.error("ssl", "there is nothing to check the collector's certificate against", remedy);
        return None;
    }
    let settings = tls::ClientSettings { trusted: truststore.filter(|_| !trusts_all), identity };
    section.parsed("ssl", settings.load(), CHECK_THE_FILES).map(|_| settings)
}
