//! The Hive metastore, as far as reading a table and adding a partition need it. Its functions block.

mod connection;
mod gss;
mod value;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use thrift::ApplicationErrorKind;
use thrift::protocol::TType;

use crate::store::Login;
use connection::Connection;
use value::Value;

/// Hive's name for an empty value.
const DEFAULT_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// Any one that answers will do.
    pub servers: Vec<Server>,
    /// The metastore's principal, if it demands Kerberos. `_HOST` stands for each server's name.
    pub principal: Option<String>,
    pub login: Option<Login>,
    /// As whom a metastore without Kerberos is to act.
    pub user: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub host: String,
    pub port: u16,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Partition {
    pub metastore: Settings,
    /// With or without its database.
    pub table: String,
    pub location: String,
    pub directory: String,
    /// The start of the directory that is the same for all partitions.
    pub fixed: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the metastore at {server} cannot be used: {cause}. Check that it runs, and whether it demands Kerberos")]
    Connection { server: String, cause: String },
    #[error("the metastore has no table {0}. Create it, or correct partition.table")]
    NoTable(String),
    #[error("the metastore refuses: {0}")]
    Refused(String),
    #[error(
        "table {table} is partitioned by ({keys}), and the path has ({parts}). Give hdfs.path one key=value part for each"
    )]
    Keys { table: String, keys: String, parts: String },
    #[error("table {0} is transactional, and Hive would not read Millpond's files there. Use an external table")]
    Transactional(String),
}

/// What the metastore says of a table.
pub struct Table {
    name: String,
    fields: Value,
}

impl Table {
    pub fn location(&self) -> String {
        self.fields.field(7).map(|storage| storage.text(2)).unwrap_or_default()
    }

    pub fn input_format(&self) -> String {
        self.fields.field(7).map(|storage| storage.text(3)).unwrap_or_default()
    }

    /// In Hive's words, without the keys of its partitions.
    pub fn columns(&self) -> String {
        let columns = self.fields.field(7).map(|storage| storage.items(1)).unwrap_or_default();
        let words = columns.iter().map(|column| format!("`{}` {}", column.text(1).replace('`', "``"), column.text(2)));
        words.collect::<Vec<_>>().join(", ")
    }

    /// The values of a directory for the table's keys, in their order.
    pub fn values(&self, directory: &str, fixed: &str) -> Result<Vec<String>, Error> {
        if self.fields.has_entry(9, "transactional", "true") {
            return Err(Error::Transactional(self.name.clone()));
        }
        let keys: Vec<_> = self.fields.items(8).iter().map(|key| key.text(1).to_lowercase()).collect();
        let (all, varying) = (parts(directory), parts(directory.get(fixed.len()..).unwrap_or_default()));
        // With a part that is no key, two directories would be one partition.
        let values = keys
            .iter()
            .map(|key| all.get(key).cloned())
            .collect::<Option<Vec<_>>>()
            .filter(|values| !values.is_empty() && varying.keys().all(|part| keys.contains(part)));
        values.ok_or_else(|| Error::Keys {
            table: self.name.clone(),
            keys: keys.join(", "),
            parts: all.into_keys().collect::<Vec<_>>().join(", "),
        })
    }
}

/// The `key=value` parts of a path.
fn parts(path: &str) -> BTreeMap<String, String> {
    let pairs = path.split('/').filter_map(|name| name.split_once('='));
    pairs
        .map(|(key, value)| {
            (
                unescaped(key).to_lowercase(),
                if value.is_empty() { DEFAULT_PARTITION.to_owned() } else { unescaped(value) },
            )
        })
        .collect()
}

/// Hive writes a character as `%` and its code in two hexadecimal digits.
fn unescaped(text: &str) -> String {
    static ESCAPE: std::sync::LazyLock<regex::Regex> =
        std::sync::LazyLock::new(|| regex::Regex::new("%([0-9A-Fa-f]{2})").expect("a valid pattern"));
    ESCAPE
        .replace_all(text, |found: &regex::Captures| {
            u8::from_str_radix(&found[1], 16).map(|code| char::from(code).to_string()).unwrap_or_default()
        })
        .into_owned()
}

/// Tries each server, beginning with the one that answered last.
fn on_any<T>(
    settings: &Settings,
    work: impl Fn(&mut Connection) -> thrift::Result<Result<T, Error>>,
) -> Result<T, Error> {
    static FIRST: AtomicUsize = AtomicUsize::new(0);
    let (first, mut last_error) = (FIRST.load(Relaxed), Error::Refused("no server is configured".to_owned()));
    for index in (first..first + settings.servers.len()).map(|index| index % settings.servers.len()) {
        let server = &settings.servers[index];
        match connect(settings, server).and_then(|mut connection| work(&mut connection)) {
            Ok(answer) => {
                FIRST.store(index, Relaxed);
                return answer;
            }
            Err(error) => {
                last_error =
                    Error::Connection { server: format!("{}:{}", server.host, server.port), cause: cause(error) }
            }
        }
    }
    Err(last_error)
}

fn cause(error: thrift::Error) -> String {
    match error {
        thrift::Error::Transport(error) => error.message,
        thrift::Error::Protocol(error) => error.message,
        thrift::Error::Application(error) => error.message,
        other => other.to_string(),
    }
}

fn connect(settings: &Settings, Server { host, port }: &Server) -> thrift::Result<Connection> {
    let service = settings.principal.as_ref().map(|principal| principal.replace("_HOST", &host.to_lowercase()));
    let kerberos = service.map(|service| gss::Context::new(&service, settings.login.as_ref())).transpose()?;
    let mut connection = Connection::open(host, *port, kerberos)?;
    if let Some(user) = settings.user.as_deref().filter(|_| settings.principal.is_none()) {
        connection.call("set_ugi", &Value::fields([(1, user.into()), (2, Value::List(TType::String, Vec::new()))]))?;
    }
    Ok(connection)
}

/// Hive 4.0.1 has only the first of the two calls, and those before 2.3 only the second.
fn get_table(connection: &mut Connection, name: &str) -> thrift::Result<Result<Table, Error>> {
    let (database, table) = name.split_once('.').unwrap_or(("default", name));
    let names = Value::fields([(1, database.into()), (2, table.into())]);
    let (answer, is_wrapped) = match connection.call("get_table_req", &Value::fields([(1, names.clone())])) {
        Err(thrift::Error::Application(error)) if error.kind == ApplicationErrorKind::UnknownMethod => {
            (connection.call("get_table", &names)?, false)
        }
        answer => (answer?, true),
    };
    Ok(match answer.field(0).and_then(|result| if is_wrapped { result.field(1) } else { Some(result) }) {
        Some(fields) => Ok(Table { name: name.to_owned(), fields: fields.clone() }),
        None if answer.field(2).is_some() => Err(Error::NoTable(name.to_owned())),
        None => Err(refusal(&answer)),
    })
}

fn refusal(answer: &Value) -> Error {
    let text = (1..4).find_map(|number| answer.field(number)).map(|exception| exception.text(1)).unwrap_or_default();
    Error::Refused(text.lines().next().unwrap_or_default().to_owned())
}

pub fn table(settings: &Settings, name: &str) -> Result<Table, Error> {
    on_any(settings, |connection| get_table(connection, name))
}

pub fn add_partition(partition: &Partition) -> Result<(), Error> {
    on_any(&partition.metastore, |connection| {
        let fields = match get_table(connection, &partition.table)?.and_then(|table| partition_of(&table, partition)) {
            Ok(fields) => fields,
            Err(error) => return Ok(Err(error)),
        };
        let answer = connection.call("add_partition", &Value::fields([(1, fields)]))?;
        // The second exception says that it exists already.
        Ok(if answer.field(0).or(answer.field(2)).is_some() { Ok(()) } else { Err(refusal(&answer)) })
    })
}

/// The numbers are those of `Partition`, `Table` and `StorageDescriptor` in Hive's `hive_metastore.thrift`.
fn partition_of(table: &Table, partition: &Partition) -> Result<Value, Error> {
    let values = table.values(&partition.directory, &partition.fixed)?;
    let mut storage = table.fields.field(7).cloned().unwrap_or(Value::fields([]));
    if let Value::Struct(fields) = &mut storage {
        fields.insert(2, partition.location.as_str().into());
    }
    Ok(Value::fields([
        (1, Value::List(TType::String, values.iter().map(|value| value.as_str().into()).collect())),
        (2, table.fields.text(2).as_str().into()),
        (3, table.fields.text(1).as_str().into()),
        (4, Value::I32(0)),
        (5, Value::I32(0)),
        (6, storage),
        (7, Value::Map { key: TType::String, value: TType::String, entries: Vec::new() }),
    ]))
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use thrift::protocol::{
        TBinaryInputProtocol, TBinaryOutputProtocol, TInputProtocol, TMessageIdentifier, TMessageType, TOutputProtocol,
    };

    use super::*;
    use crate::testing::{mutate, seeds};

    fn clicks() -> Value {
        let keys = ["ds", "Hour"].map(|key| Value::fields([(1, key.into())]));
        Value::fields([
            (1, "clicks".into()),
            (2, "logs".into()),
            (7, Value::fields([(2, "/w".into()), (99, Value::Set(TType::I64, vec![Value::I64(7)]))])),
            (8, Value::List(TType::Struct, keys.into())),
        ])
    }

    #[test]
    fn values_come_from_the_path_in_the_tables_order_with_hives_escapes() {
        let table = Table { name: "t".into(), fields: clicks() };
        assert_eq!(table.values("/env=x/hour=07%3A00%zz/DS=a%2Fb=c", "/env=x").unwrap(), ["a/b=c", "07:00%zz"]);
        assert_eq!(table.values("/w/ds=1/hour=", "/w").unwrap(), ["1", DEFAULT_PARTITION]);
        for directory in ["/w/ds=1", "/w/ds=1/hour=2/minute=3"] {
            assert!(matches!(table.values(directory, "/w"), Err(Error::Keys { .. })));
        }
    }

    #[test]
    fn an_old_metastore_behind_a_dead_one_gets_the_tables_storage_whole() {
        let [dead, old] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let servers = [&dead, &old]
            .map(|listener| Server { host: "127.0.0.1".into(), port: listener.local_addr().unwrap().port() });
        drop(dead);
        let server = std::thread::spawn(move || {
            let socket = old.accept().unwrap().0;
            let (mut input, mut out) =
                (TBinaryInputProtocol::new(&socket, true), TBinaryOutputProtocol::new(&socket, true));
            loop {
                let (method, arguments) =
                    (input.read_message_begin().unwrap().name, Value::read(&mut input, TType::Struct, 0).unwrap());
                let (kind, answer) = match &*method {
                    "get_table" => (TMessageType::Reply, Value::fields([(0, clicks())])),
                    "add_partition" => (TMessageType::Reply, Value::fields([(2, Value::fields([]))])),
                    _ => (TMessageType::Exception, Value::fields([(2, Value::I32(1))])),
                };
                out.write_message_begin(&TMessageIdentifier::new(&method, kind, 0))
                    .and_then(|()| answer.write(&mut out))
                    .unwrap();
                if method == "add_partition" {
                    return arguments;
                }
            }
        });
        let metastore = Settings { servers: servers.into(), principal: None, login: None, user: None };
        add_partition(&Partition {
            metastore,
            table: "logs.clicks".into(),
            location: "file:/w/ds=1/hour=2".into(),
            directory: "/w/ds=1/hour=2".into(),
            fixed: "/w".into(),
        })
        .unwrap();
        let arguments = server.join().unwrap();
        let storage = arguments.field(1).unwrap().field(6).unwrap();
        assert_eq!(
            (&*storage.text(2), storage.field(99)),
            ("file:/w/ds=1/hour=2", clicks().field(7).unwrap().field(99))
        );
    }

    #[test]
    fn no_answer_causes_a_panic_or_a_large_allocation() {
        let mut answer = Vec::new();
        let mut out = TBinaryOutputProtocol::new(&mut answer, true);
        out.write_message_begin(&TMessageIdentifier::new("m", TMessageType::Reply, 0))
            .and_then(|()| clicks().write(&mut out))
            .unwrap();
        assert_eq!(connection::read_answer(&answer[..]).unwrap(), clicks());
        for mut random in seeds(2000) {
            let _ = connection::read_answer(&mutate(&mut random, &answer)[..]);
        }
    }
}
