//! Avro schemas, as Java's reader takes them.
//!
//! The `apache-avro` crate refuses much that Java writes, such as a `$` in a namespace or a field named in Chinese. A
//! file only has to hold its schema and bodies that fit it, so names and defaults are not checked here.

use std::collections::HashMap;

use serde_json::Value as Json;

const MAX_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, thiserror::Error)]
pub enum BadSchema {
    #[error("the schema has {0} bytes, and the limit is {MAX_BYTES}")]
    TooLarge(usize),
    #[error("the schema is not JSON: {0}")]
    NotJson(String),
    #[error("the schema is not valid: {0}")]
    Invalid(String),
}

pub struct Schema {
    pub root: Type,
    /// Records, enums and fixed types, in the order of their definitions.
    pub named: Vec<Type>,
    /// Compact JSON, without comments.
    pub text: String,
    /// Set if it comes from a schema registry, so that its values stand in Confluent's framing.
    pub registry_id: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub enum Type {
    Null,
    Boolean,
    Int,
    Long,
    Float,
    Double,
    Bytes,
    String,
    Fixed(usize),
    Enum(Vec<String>),
    Record(Vec<Field>),
    Array(Box<Type>),
    Map(Box<Type>),
    Union(Vec<Type>),
    /// An index into [`Schema::named`].
    Named(usize),
    /// A logical type is encoded as its inner type.
    Logical(Logical, Box<Type>),
}

/// The logical types that give a number or bytes another meaning.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Logical {
    Date,
    /// A local one shows a wall clock, and is no instant.
    Timestamp {
        ticks_a_second: i64,
        is_local: bool,
    },
    Decimal {
        precision: u8,
        scale: u8,
    },
    /// Debezium's record of a `scale` and a `value`.
    VariableDecimal,
}

/// Kafka Connect and Debezium name their types in `connect.name`. Debezium's timestamps show a database's wall clock.
fn logical_name(json: &Json) -> &str {
    let of_connect = match json["connect.name"].as_str().unwrap_or_default() {
        "org.apache.kafka.connect.data.Date" | "io.debezium.time.Date" => "date",
        "org.apache.kafka.connect.data.Timestamp" => "timestamp-millis",
        "io.debezium.time.Timestamp" => "local-timestamp-millis",
        "io.debezium.time.MicroTimestamp" => "local-timestamp-micros",
        "io.debezium.time.NanoTimestamp" => "local-timestamp-nanos",
        "org.apache.kafka.connect.data.Decimal" => "decimal",
        "io.debezium.data.VariableScaleDecimal" => "variable-scale-decimal",
        _ => "",
    };
    json["logicalType"].as_str().unwrap_or(of_connect)
}

fn decimal(json: &Json) -> Option<Logical> {
    let parameter = |key: &str| json["connect.parameters"][key].as_str()?.parse().ok();
    let scale = json["scale"].as_u64().or_else(|| parameter("scale")).unwrap_or(0).min(255) as u8;
    let unknown = if json["connect.name"].is_string() { 64 } else { 0 };
    let precision = json["precision"].as_u64().or_else(|| parameter("connect.decimal.precision"));
    let precision = precision.unwrap_or(unknown).min(255) as u8;
    (precision >= scale.max(1)).then_some(Logical::Decimal { precision, scale })
}

/// As in Java, a logical type that is unknown or does not fit counts for nothing.
fn with_logical_type(plain: Type, json: &Json) -> Type {
    let name = logical_name(json);
    let timestamp = |ticks_a_second| Some(Logical::Timestamp { ticks_a_second, is_local: name.starts_with("local-") });
    let logical = match (name.trim_start_matches("local-"), &plain) {
        ("date", Type::Int) => Some(Logical::Date),
        ("timestamp-millis", Type::Long) => timestamp(1000),
        ("timestamp-micros", Type::Long) => timestamp(1_000_000),
        ("timestamp-nanos", Type::Long) => timestamp(1_000_000_000),
        ("decimal", Type::Bytes | Type::Fixed(_)) => decimal(json),
        ("variable-scale-decimal", Type::Record(_)) => Some(Logical::VariableDecimal),
        _ => None,
    };
    match logical {
        Some(logical) => Type::Logical(logical, plain.into()),
        None => plain,
    }
}

#[derive(Debug, PartialEq)]
pub struct Field {
    pub name: String,
    pub r#type: Type,
}

impl Schema {
    pub fn parse(bytes: &[u8]) -> Result<Self, BadSchema> {
        Self::from_json(&Self::json_of(bytes)?)
    }

    /// `references` define the types that the schema uses by name, each after those that it uses itself.
    pub fn of_registry(id: u32, text: &str, references: &[String]) -> Result<Self, BadSchema> {
        let mut names = Names::default();
        for reference in references {
            names.read(&Self::json_of(reference.as_bytes())?, "")?;
        }
        let json = Self::json_of(text.as_bytes())?;
        let root = names.read(&json, "")?;
        Ok(Self { root, named: names.types, text: json.to_string(), registry_id: Some(id) })
    }

    fn json_of(bytes: &[u8]) -> Result<Json, BadSchema> {
        if bytes.len() > MAX_BYTES {
            return Err(BadSchema::TooLarge(bytes.len()));
        }
        let mut text = encoding_rs::UTF_8.decode(bytes).0.into_owned();
        json_strip_comments::strip(&mut text)
            .map_err(|_| BadSchema::NotJson("a comment or a string does not end".to_owned()))?;
        // Like Java's parser, this looks no further than the first JSON value.
        let json = serde::Deserialize::deserialize(&mut serde_json::Deserializer::from_str(&text));
        json.map_err(|error| BadSchema::NotJson(error.to_string()))
    }

    pub fn from_json(json: &Json) -> Result<Self, BadSchema> {
        let mut names = Names::default();
        let root = names.read(json, "")?;
        Ok(Self { root, named: names.types, text: json.to_string(), registry_id: None })
    }

    /// Whether the two have the same types and fields in the same order, whatever their types are called.
    pub fn encodes_like(&self, other: &Self) -> bool {
        self.root == other.root && self.named == other.named
    }
}

#[derive(Default)]
struct Names {
    by_full_name: HashMap<String, usize>,
    types: Vec<Type>,
}

fn invalid<T>(why: impl Into<String>) -> Result<T, BadSchema> {
    Err(BadSchema::Invalid(why.into()))
}

fn member<'a, T>(json: &'a Json, key: &str, read: impl FnOnce(&'a Json) -> Option<T>) -> Result<T, BadSchema> {
    json.get(key).and_then(read).map_or_else(|| invalid(format!("{:.60} has no proper `{key}`", json.to_string())), Ok)
}

fn distinct<T: Ord>(what: &str, items: impl Iterator<Item = T>) -> Result<(), BadSchema> {
    let mut seen = std::collections::BTreeSet::new();
    if items.into_iter().all(|item| seen.insert(item)) {
        Ok(())
    } else {
        invalid(format!("it has the same {what} twice"))
    }
}

pub(super) fn full_name(name: &str, namespace: &str) -> String {
    if name.contains('.') || namespace.is_empty() {
        name.trim_start_matches('.').to_owned()
    } else {
        format!("{namespace}.{name}")
    }
}

impl Names {
    fn read(&mut self, json: &Json, namespace: &str) -> Result<Type, BadSchema> {
        let kind = match json {
            Json::String(name) => return self.find(name, namespace),
            Json::Array(branches) => return self.union(branches, namespace),
            _ => member(json, "type", Json::as_str)?,
        };
        match kind {
            "array" => Ok(Type::Array(self.read(member(json, "items", Some)?, namespace)?.into())),
            "map" => Ok(Type::Map(self.read(member(json, "values", Some)?, namespace)?.into())),
            "record" | "error" | "enum" | "fixed" => self.define(kind, json, namespace),
            name => Ok(with_logical_type(self.find(name, namespace)?, json)),
        }
    }

    fn find(&self, name: &str, namespace: &str) -> Result<Type, BadSchema> {
        Ok(match name {
            "null" => Type::Null,
            "boolean" => Type::Boolean,
            "int" => Type::Int,
            "long" => Type::Long,
            "float" => Type::Float,
            "double" => Type::Double,
            "bytes" => Type::Bytes,
            "string" => Type::String,
            _ => match [namespace, ""].into_iter().find_map(|space| self.by_full_name.get(&full_name(name, space))) {
                Some(index) => Type::Named(*index),
                None => return invalid(format!("the type `{name:.60}` is not defined")),
            },
        })
    }

    fn union(&mut self, branches: &[Json], namespace: &str) -> Result<Type, BadSchema> {
        if branches.iter().any(Json::is_array) {
            return invalid("a union holds a union");
        }
        let types = branches.iter().map(|branch| self.read(branch, namespace)).collect::<Result<Vec<_>, _>>()?;
        let identities = types.iter().zip(branches).map(|(r#type, json)| match r#type {
            Type::Named(index) => Ok(*index),
            _ => Err(json.get("type").unwrap_or(json).as_str()),
        });
        distinct("branch of a union", identities)?;
        Ok(Type::Union(types))
    }

    fn define(&mut self, kind: &str, json: &Json, outer: &str) -> Result<Type, BadSchema> {
        let name = full_name(member(json, "name", Json::as_str)?, json["namespace"].as_str().unwrap_or(outer));
        let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
        let index = self.types.len();
        // The name is known before the fields are read, as they may refer to it.
        if self.by_full_name.insert(name.clone(), index).is_some() {
            return invalid(format!("the type `{name:.60}` is defined twice"));
        }
        self.types.push(Type::Null);
        self.types[index] = match kind {
            "fixed" => {
                with_logical_type(Type::Fixed(member(json, "size", |size| size.as_u64()?.try_into().ok())?), json)
            }
            "enum" => {
                let symbols: Vec<String> = member(json, "symbols", |list| {
                    list.as_array()?.iter().map(|one| Some(one.as_str()?.to_owned())).collect()
                })?;
                distinct("symbol", symbols.iter())?;
                Type::Enum(symbols)
            }
            _ => {
                let mut fields = Vec::new();
                for field in member(json, "fields", Json::as_array)? {
                    let name = member(field, "name", Json::as_str)?.to_owned();
                    fields.push(Field { name, r#type: self.read(member(field, "type", Some)?, namespace)? });
                }
                distinct("field", fields.iter().map(|field| &field.name))?;
                with_logical_type(Type::Record(fields), json)
            }
        };
        Ok(Type::Named(index))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_java_takes_is_taken_and_what_it_could_not_read_is_not() {
        let record = |fields: &str| {
            format!(r#"{{"type":"record","name":"Order","namespace":"org.example.Shop$","fields":[{fields}]}}"#)
        };
        for text in [
            record(
                r#"{"name":"页面","type":"string"},{"name":"next","type":["null","org.example.Shop$.Order"],"default":null}"#,
            ),
            format!(
                "\u{feff}/* licence */\r\n// note\r\n{} // end",
                record(r#"{"name":"a","type":"int","doc":"http://x/*y"}"#)
            ),
            record(
                r#"{"name":"d","type":{"type":"bytes","logicalType":"decimal","precision":0}},{"name":"n","type":"double","default":"NaN"}"#,
            ),
            record(
                r#"{"name":"e","type":{"type":"error","name":"E","namespace":"","fields":[]}},{"name":"f","type":{"type":"E"}}"#,
            ),
        ] {
            let schema = Schema::parse(text.as_bytes()).unwrap_or_else(|why| panic!("{text}: {why}"));
            assert!(serde_json::from_str::<Json>(&schema.text).is_ok());
        }
        for fields in [
            r#"{"name":"a","type":"Other"}"#,
            r#"{"name":"a","type":"int"},{"name":"a","type":"int"}"#,
            r#"{"name":"a","type":["int",{"type":"int"}]}"#,
            r#"{"name":"a","type":{"type":"fixed","name":"Order","size":1}}"#,
            r#"{"name":"a"}"#,
        ] {
            assert!(matches!(Schema::parse(record(fields).as_bytes()), Err(BadSchema::Invalid(_))), "{fields}");
        }
    }
}
