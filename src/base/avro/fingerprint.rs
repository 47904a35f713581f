//! The fingerprint of a schema, as Avro's specification defines it: CRC-64-AVRO of the Parsing Canonical Form.

use std::collections::HashSet;

use serde_json::{Value as Json, json};

use super::schema::{Schema, full_name};

/// The fingerprint of no bytes, which is also the polynomial.
const EMPTY: u64 = 0xc15d_213a_a4d7_a795;

impl Schema {
    /// In hexadecimal, with the lowest byte first, as Flume writes it.
    pub fn fingerprint(&self) -> String {
        let json = serde_json::from_str(&self.text).unwrap_or_default();
        let text = canonical(&json, "", &mut HashSet::new()).to_string();
        hex::encode(text.bytes().fold(EMPTY, add_byte).to_le_bytes())
    }
}

fn add_byte(checksum: u64, byte: u8) -> u64 {
    let mut checksum = checksum ^ u64::from(byte);
    for _ in 0..8 {
        checksum = (checksum >> 1) ^ if checksum & 1 == 1 { EMPTY } else { 0 };
    }
    checksum
}

/// Keeps only what matters for reading values, in a fixed order, and with full names. `schema` is valid.
fn canonical(schema: &Json, namespace: &str, defined: &mut HashSet<String>) -> Json {
    if let Json::Array(branches) = schema {
        return branches.iter().map(|branch| canonical(branch, namespace, defined)).collect();
    }
    match schema.as_str().or(schema["type"].as_str()).unwrap_or_default() {
        // A bare word is a name, even if it is spelled like a kind of type.
        name if schema.is_string() => reference(name, namespace, defined),
        "array" => json!({"type": "array", "items": canonical(&schema["items"], namespace, defined)}),
        "map" => json!({"type": "map", "values": canonical(&schema["values"], namespace, defined)}),
        kind @ ("record" | "error" | "enum" | "fixed") => definition(kind, schema, namespace, defined),
        name => reference(name, namespace, defined),
    }
}

fn reference(name: &str, namespace: &str, defined: &HashSet<String>) -> Json {
    let full = full_name(name, namespace);
    if defined.contains(&full) { full.into() } else { name.into() }
}

fn definition(kind: &str, schema: &Json, outer: &str, defined: &mut HashSet<String>) -> Json {
    let name = full_name(schema["name"].as_str().unwrap_or_default(), schema["namespace"].as_str().unwrap_or(outer));
    let namespace = name.rsplit_once('.').map_or("", |(namespace, _)| namespace);
    defined.insert(name.clone());
    match kind {
        "enum" => json!({"name": name, "type": "enum", "symbols": schema["symbols"]}),
        "fixed" => json!({"name": name, "type": "fixed", "size": schema["size"]}),
        _ => {
            let mut fields = Vec::new();
            for field in schema["fields"].as_array().into_iter().flatten() {
                fields.push(json!({"name": field["name"], "type": canonical(&field["type"], namespace, defined)}));
            }
            json!({"name": name, "type": "record", "fields": fields})
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprints_are_those_of_apache_avro() {
        let nested = r#"{"type":"record","name":"R","namespace":"a.b","doc":"x","fields":[
            {"name":"next","type":["null","R"],"default":null},
            {"name":"suit","type":{"symbols":["A","B"],"type":"enum","name":"Suit"}},
            {"name":"id","type":{"type":"fixed","name":"c.Id","size":16}},
            {"name":"all","type":{"type":"map","values":{"type":"array","items":"Suit"}}},
            {"name":"more","type":"c.Id"}]}"#;
        for text in [r#""int""#, r#"{"type":"string"}"#, r#"["null","long"]"#, nested] {
            let theirs = apache_avro::Schema::parse_str(text).unwrap().fingerprint::<apache_avro::rabin::Rabin>();
            assert_eq!(Schema::parse(text.as_bytes()).unwrap().fingerprint(), theirs.to_string(), "{text}");
        }
    }

    #[test]
    fn a_type_may_be_named_like_a_kind_of_type() {
        let text = r#"{"name":"error","type":"record","fields":[{"name":"cause","type":["null","error"]}]}"#;
        assert_eq!(canonical(&serde_json::from_str(text).unwrap(), "", &mut HashSet::new()).to_string(), text);
    }

    #[test]
    fn a_logical_type_and_a_name_that_only_java_takes_have_a_fingerprint() {
        let of = |text: &str| Schema::parse(text.as_bytes()).unwrap().fingerprint();
        assert_eq!(of(r#"{"type":"int","logicalType":"date"}"#), of(r#""int""#));
        assert_ne!(of(r#"{"type":"fixed","name":"a$.名","size":1}"#), of(r#"{"type":"fixed","name":"a","size":1}"#));
    }
}
