//! TLS and SASL for Kafka, from Java's keys, stores and JAAS text.

use base64::Engine;

use super::input::Context;
use super::jaas::{self, Login};
use super::section::Section;
use crate::net::kafka::ClientSettings;
use crate::net::keystore::{Contents, Keystore};

pub const JAAS_FILE: &str = "java.security.auth.login.config";
const JAAS: &str = "sasl.jaas.config";
const KINIT: &str = "sasl.kerberos.kinit.cmd";

/// `section` is `kafka.consumer` or `kafka.producer`.
pub fn read(section: &Section, context: &Context, client: &mut ClientSettings) {
    let protocols = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"].map(|name| (name, name));
    let protocol = section.choice("security.protocol", &protocols).unwrap_or("PLAINTEXT");
    client.set("security.protocol", protocol);
    if protocol.ends_with("SSL") {
        read_tls(section, context, client);
    }
    if protocol.starts_with("SASL") {
        read_sasl(section, context, client);
    }
    for (group, is_used) in [("ssl", protocol.ends_with("SSL")), ("sasl", protocol.starts_with("SASL"))] {
        let keys = section.child(group);
        for key in keys.unasked() {
            if ["client.auth", "enabled.mechanisms"].contains(&key) {
                keys.warn(key, format!("{group}.{key} is a key of brokers, and has no effect"), "Remove it");
            } else if is_used {
                keys.error(
                    key,
                    format!("{group}.{key} has no counterpart here"),
                    "Remove it. docs/reference/kafka.md lists the keys",
                );
            } else {
                keys.warn(
                    key,
                    format!("{group}.{key} has no effect, as security.protocol is {protocol}"),
                    format!("Set {}.security.protocol", section.prefix),
                );
            }
        }
        keys.accept_all();
    }
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| base64::prelude::BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

fn certificates(all: &[impl AsRef<[u8]>]) -> String {
    all.iter().map(|certificate| pem("CERTIFICATE", certificate.as_ref())).collect()
}

/// Like Flume, it falls back to the store of the whole process.
fn open_store(section: &Section, context: &Context, kind: &str) -> Option<Contents> {
    let setting = |key: &str, property: &str, variable: &str| {
        let global = context.properties.get(&format!("javax.net.ssl.{kind}Store{property}"));
        let global = global.or(context.variables.get(&format!("FLUME_SSL_{kind}STORE_{variable}").to_uppercase()));
        section.get(&format!("ssl.{kind}store.{key}")).map(str::to_owned).or(global.cloned())
    };
    let password = setting("password", "Password", "PASSWORD").unwrap_or_default();
    let store = Keystore { path: context.working_dir.join(setting("location", "", "PATH")?), password };
    let remedy =
        "Check the file, that this user may read it, and that it and its key both open with the store's password";
    section.parsed(&format!("ssl.{kind}store.location"), store.read(), remedy)
}

fn read_tls(section: &Section, context: &Context, client: &mut ClientSettings) {
    use rustls::pki_types::PrivateKeyDer::{Pkcs1, Sec1};
    section.accept(
        "ssl.keystore.type ssl.truststore.type ssl.key.password ssl.keymanager.algorithm ssl.trustmanager.algorithm",
    );
    for key in ["ssl.protocol", "ssl.enabled.protocols"].into_iter().filter(|key| section.get(key).is_some()) {
        section.warn(
            key,
            format!("{key} has no counterpart here. The system's OpenSSL chooses the version"),
            "Remove it",
        );
    }
    let algorithm = section.choice("ssl.endpoint.identification.algorithm", &[("https", "https"), ("none", "none")]);
    let is_unchecked = section.flag("ssl.disableTLSHostnameVerification", false);
    client
        .set("ssl.endpoint.identification.algorithm", if is_unchecked { "none" } else { algorithm.unwrap_or("https") });
    if let Some(store) = open_store(section, context, "trust") {
        client.set("ssl.ca.pem", certificates(&store.trusted));
    }
    match open_store(section, context, "key") {
        Some(Contents { key: Some(key), chain, .. }) => {
            let label = match key {
                Pkcs1(_) => "RSA PRIVATE KEY",
                Sec1(_) => "EC PRIVATE KEY",
                _ => "PRIVATE KEY",
            };
            client.set("ssl.key.pem", pem(label, key.secret_der()));
            client.set("ssl.certificate.pem", certificates(&chain));
        }
        Some(_) => section.warn(
            "ssl.keystore.location",
            "the store holds no key, so none is shown to the brokers",
            "Name another, or remove this line",
        ),
        None => {}
    }
}

fn read_login(section: &Section, context: &Context) -> Option<Login> {
    if let Some(text) = section.get(JAAS) {
        return section.parsed(JAAS, jaas::parse(text), "Correct it");
    }
    let Some(file) = context.properties.get(JAAS_FILE) else {
        section.error(
            "security.protocol",
            "SASL needs a login",
            format!("Set {}.{JAAS}, or name a JAAS file with -D{JAAS_FILE}", section.prefix),
        );
        return None;
    };
    // A second `=` only tells Java to read no other file.
    let path = context.working_dir.join(file.trim_start_matches('=').trim_start_matches("file:"));
    let text = std::fs::read(&path).map_err(|error| error.to_string());
    let login =
        text.and_then(|bytes| jaas::parse_file(&encoding_rs::UTF_8.decode(&bytes).0).map_err(|why| why.to_string()));
    section.parsed(
        "security.protocol",
        login.map_err(|why| format!("JAAS file {}: {why}", path.display())),
        "Correct the file",
    )
}

fn read_sasl(section: &Section, context: &Context, client: &mut ClientSettings) {
    let mechanisms = ["GSSAPI", "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"].map(|name| (name, name));
    let mechanism = section.choice("sasl.mechanism", &mechanisms).unwrap_or("GSSAPI");
    client.set("sasl.mechanism", mechanism);
    section.accept("sasl.kerberos.service.name sasl.kerberos.kinit.cmd sasl.kerberos.min.time.before.relogin sasl.kerberos.ticket.renew.jitter sasl.kerberos.ticket.renew.window.factor");
    let Some(login) = read_login(section, context) else { return };
    let modules: &[&str] =
        if mechanism == "GSSAPI" { &["Krb5LoginModule"] } else { &["PlainLoginModule", "ScramLoginModule"] };
    if !modules.contains(&&*login.module) || login.options.get("tokenauth").is_some_and(|value| value == "true") {
        let remedy = format!("Use {}, without a delegation token; or set another sasl.mechanism", modules.join(" or "));
        return section.error(JAAS, format!("the login module does not serve the mechanism {mechanism}"), remedy);
    } else if mechanism == "GSSAPI" {
        return read_kerberos(section, context, &login, client);
    }
    for name in ["username", "password"] {
        match login.options.get(name) {
            Some(value) => client.set(&format!("sasl.{name}"), value),
            None => section.error(JAAS, format!("the login has no {name}"), format!("Add {name}=\"...\"")),
        }
    }
}

/// The client runs `kinit` through a shell, after it has replaced each `%{NAME}`.
fn quoted(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''").replace('%', "%''"))
}

fn read_kerberos(section: &Section, context: &Context, login: &Login, client: &mut ClientSettings) {
    let option = |name: &str| login.options.get(name).map(String::as_str);
    let is_on = |name| option(name).is_some_and(|value| value.eq_ignore_ascii_case("true"));
    match option("serviceName").or(section.get("sasl.kerberos.service.name")) {
        Some(service) => client.set("sasl.kerberos.service.name", service),
        None => _ = section.required("sasl.kerberos.service.name", "kafka"),
    }
    match (option("keyTab").filter(|_| is_on("useKeyTab")), option("principal")) {
        (Some(keytab), Some(principal)) => {
            let keytab = context.working_dir.join(keytab);
            let opened =
                std::fs::File::open(&keytab).map_err(|error| format!("cannot read {}: {error}", keytab.display()));
            section.parsed(JAAS, opened, "Correct keyTab, or let this user read it");
            let [program, keytab, name] =
                [section.get(KINIT).unwrap_or("kinit"), &keytab.to_string_lossy(), principal].map(quoted);
            client.set(KINIT, format!("{program} -k -t {keytab} -- {name}"));
            client.set("sasl.kerberos.principal", principal);
        }
        _ if option("ticketCache").is_some() => {
            section.error(JAAS, "ticketCache has no counterpart here", "Name the cache in the variable KRB5CCNAME")
        }
        _ if is_on("useTicketCache") => client.set("sasl.kerberos.min.time.before.relogin", "0"),
        _ => section.error(
            JAAS,
            "the login has neither a keytab nor a ticket cache",
            "Give it useKeyTab=true, keyTab and principal; or useTicketCache=true",
        ),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quoted_word_reaches_the_program_as_it_is() {
        let word = "a'b $(c) `d` %{sasl.password} \\";
        let echoed =
            std::process::Command::new("sh").arg("-c").arg(format!("printf %s {}", super::quoted(word))).output();
        assert!(echoed.unwrap().stdout == word.as_bytes() && !super::quoted(word).contains("%{"));
    }
}
