//! Which field of an event fills which column.

use super::cells::{CellWriter, Path, Place};
use super::columns::{Column, Columns, Scalar, Type};
use super::mapping::{Input, Mapping, Misfit, TimeColumn, TimeFormat, Timestamps};
use super::row::Row;
use super::value::{MAX_VALUES, Member, Value, json_members};
use crate::base::avro::{self, Datum, Reader, Schema};
use crate::base::event::confluent::{self, Framed};
use crate::base::event::json::{self, Flaw};
use crate::base::event::{Event, excerpt};
use crate::java::time::Spelling;

/// The columns of one kind of file, and the way from an event to its row.
pub struct Table {
    columns: Columns,
    pub timestamps: Timestamps,
    mapping: Mapping,
    /// Where each column's value comes from.
    origins: Vec<Origin>,
    /// For each column, the index of its first leaf.
    first_leaves: Vec<usize>,
    /// The indexes of the columns that the body does not fill, with that of the rest last.
    others: Vec<usize>,
    /// How times are spelled, for each leaf column.
    spellings: Vec<Spelling>,
    /// The indexes of the columns that have an earlier type than their values. The rest keeps those as they came.
    held_back: Vec<usize>,
}

#[derive(Clone, PartialEq)]
enum Origin {
    Body,
    Header(String),
    Rest,
}

impl Table {
    /// A column for a header or for the rest is added as a string behind the others, if the schema lacks it.
    pub fn new(mut columns: Columns, mapping: &Mapping, timestamps: Timestamps) -> Self {
        let mut origins = vec![Origin::Body; columns.list().len()];
        let mut others = Vec::new();
        let headers = mapping.headers.iter().map(|own| (&own.column, Origin::Header(own.header.clone())));
        for (name, origin) in headers.chain(mapping.rest.iter().map(|name| (name, Origin::Rest))) {
            let found = columns.find(name, 0).or_else(|| columns.push(name, Type::Scalar(Scalar::String)).ok());
            let Some(index) = found else { continue };
            origins.resize(columns.list().len(), Origin::Body);
            origins[index] = origin;
            others.retain(|other| *other != index);
            others.push(index);
        }
        let mut first_leaves = Vec::new();
        let mut leaves = 0;
        for column in columns.list() {
            first_leaves.push(leaves);
            leaves += column.r#type.leaves();
        }
        let mut spellings = vec![Spelling::Auto; leaves];
        for TimeFormat { column, spelling } in &mapping.time_formats {
            let mut of_body = columns.list().iter().zip(&origins).filter(|(_, origin)| **origin == Origin::Body);
            let name = match column {
                TimeColumn::Named(name) => Some(name),
                TimeColumn::Position(index) => of_body.nth(*index).map(|(column, _)| &column.name),
            };
            if let Some(leaf) = name.and_then(|name| columns.time_leaf(name)) {
                spellings[leaf] = spelling.clone();
            }
        }
        let held_back = Vec::new();
        Self { columns, timestamps, mapping: mapping.clone(), origins, first_leaves, others, spellings, held_back }
    }

    /// Where `wanted` has another type, the column may change a value, as a `bigint` does to `007`.
    pub fn in_place_of(mut self, wanted: &Columns) -> Self {
        let differs = |index: &usize| {
            let Column { name, r#type } = &self.columns.list()[*index];
            self.origins[*index] == Origin::Body && wanted.type_of(name) != Some(r#type)
        };
        self.held_back = (0..self.origins.len()).filter(differs).filter(|_| self.mapping.rest.is_some()).collect();
        self
    }

    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    /// Whether two tables of one sink make the same files.
    pub fn writes_as(&self, other: &Self) -> bool {
        self.columns == other.columns && self.timestamps == other.timestamps && self.held_back == other.held_back
    }

    pub fn leaves(&self) -> usize {
        self.spellings.len()
    }

    pub fn rest(&self) -> Option<&str> {
        self.mapping.rest.as_deref()
    }

    /// `schema` is that of an Avro body.
    pub fn fill(&self, row: &mut Row, event: Event, schema: Option<&Schema>, received_ms: i64) -> Result<(), Misfit> {
        row.begin();
        let mut writer = CellWriter::new(row, &self.mapping, &self.spellings, event.raw.len(), received_ms);
        match &self.mapping.input {
            Input::Json | Input::Avro => {
                self.with_members(event, schema, |members| self.put_by_name(&mut writer, members))??
            }
            Input::Delimited(dialect) => {
                let line = self.in_utf8(event.body)?;
                let fields: Vec<_> = dialect.fields(&line).take(MAX_VALUES + 1).collect();
                self.put_by_position(&mut writer, fields.iter().map(Value::of_field))?;
            }
            Input::Event => self.put_by_position(&mut writer, [Value::Headers(event), Value::Raw(event.body)])?,
        }
        for &index in &self.others {
            if let Origin::Header(name) = &self.origins[index] {
                self.put(&mut writer, index, header(event, name).map_or(Value::Null, Value::Raw))?;
            } else if let Some(json) = writer.take_rest()? {
                self.put(&mut writer, index, Value::Json(&json))?;
            }
        }
        Ok(())
    }

    /// Columns for the event's top-level fields that have none, and are not null. One value does not tell a field's type:
    /// a price of 1 may be followed by 1.5. So it is a string, unless an Avro schema says otherwise.
    pub fn missing_columns(&self, event: Event, schema: Option<&Schema>) -> Vec<Column> {
        let declared = schema.and_then(|schema| Columns::of_avro(schema).ok()).unwrap_or_default();
        let column = |Member { name, .. }: &Member| {
            let declared = declared.find(name, 0).map(|index| declared.list()[index].r#type.clone());
            Column { name: name.to_lowercase(), r#type: declared.unwrap_or(Type::Scalar(Scalar::String)) }
        };
        let is_missing =
            |member: &&Member| !matches!(member.value, Value::Null) && self.columns.find(&member.name, 0).is_none();
        self.with_members(event, schema, |members| members.iter().filter(is_missing).map(column).collect())
            .unwrap_or_default()
    }

    #[inline]
    fn with_members<T>(
        &self,
        event: Event,
        schema: Option<&Schema>,
        visit: impl FnOnce(&[Member]) -> T,
    ) -> Result<T, Misfit> {
        let framing = || Framed::of(event.body).map(|framed| Misfit::Framed(framed.schema_id()));
        if let Some(schema) = schema {
            let body = if schema.registry_id.is_some() { confluent::unframed(event.body) } else { event.body };
            let unframed = |why| framing().filter(|_| !self.mapping.takes_framing).unwrap_or(Misfit::NotAvro(why));
            let datum = avro_record(schema, body).map_err(unframed)?;
            return Ok(visit(&Value::avro(&datum).members().unwrap_or_default()));
        }
        match framing() {
            Some(misfit) if !self.mapping.takes_framing => Err(misfit),
            _ => with_json_members(&self.in_utf8(confluent::unframed(event.body))?, visit),
        }
    }

    #[inline]
    fn in_utf8<'a>(&self, body: &'a [u8]) -> Result<std::borrow::Cow<'a, [u8]>, Misfit> {
        let charset = self.mapping.charset;
        charset.to_utf8(body).ok_or_else(|| Misfit::Charset { charset: charset.name(), start: excerpt(body) })
    }

    fn put_by_name(&self, writer: &mut CellWriter, members: &[Member]) -> Result<(), Misfit> {
        let is_of_body = |index: usize| self.origins[index] == Origin::Body;
        let chosen = writer.choose(&self.columns, members, is_of_body, &Path::Top);
        let mut has_column = false;
        for (index, member) in chosen.iter().enumerate().filter_map(|(index, member)| Some((index, member.get()?))) {
            has_column = true;
            self.put(writer, index, members[member].value)?;
        }
        // A schema of only headers and the rest is meant to keep bodies whole.
        let expects_fields = self.others.len() < self.origins.len();
        match members.first() {
            Some(first) if expects_fields && !has_column => Err(Misfit::NoColumn(excerpt(first.name.as_bytes()))),
            _ => Ok(()),
        }
    }

    fn put_by_position<'a>(
        &self,
        writer: &mut CellWriter,
        values: impl IntoIterator<Item = Value<'a>>,
    ) -> Result<(), Misfit> {
        let mut open = (0..self.origins.len()).filter(|index| self.origins[*index] == Origin::Body);
        for (position, value) in values.into_iter().enumerate() {
            match open.next() {
                Some(index) => self.put(writer, index, value)?,
                None => writer.put_stray(&Path::Field(&Path::Top, &format!("_c{position}")), value),
            }
        }
        Ok(())
    }

    #[inline]
    fn put(&self, writer: &mut CellWriter, index: usize, value: Value) -> Result<(), Misfit> {
        let Column { name, r#type } = &self.columns.list()[index];
        if self.held_back.binary_search(&index).is_ok() && !matches!(value, Value::Null) {
            writer.put_stray(&Path::Field(&Path::Top, name), value);
        }
        writer.put(r#type, value, Place::top(self.first_leaves[index]), &Path::Field(&Path::Top, name))
    }
}

fn avro_record<'a>(schema: &'a Schema, body: &'a [u8]) -> Result<Datum<'a>, avro::Malformed> {
    schema.check(body)?;
    let datum = schema.read(&mut Reader::new(body), MAX_VALUES)?;
    if matches!(datum, Datum::Members(_)) { Ok(datum) } else { Err(avro::Malformed("it is no record")) }
}

#[inline]
pub(super) fn with_json_members<T>(body: &[u8], visit: impl FnOnce(&[Member]) -> T) -> Result<T, Misfit> {
    let why = match json::text(body).and_then(json_members) {
        Ok(members) => return Ok(visit(&members)),
        Err(why) => why,
    };
    let misfit = |_| match why.flaw {
        Flaw::NotUtf8 => Misfit::Charset { charset: "UTF-8", start: excerpt(body) },
        _ => Misfit::NotJson { why, start: excerpt(body) },
    };
    let repaired = json::repaired(body, why).map_err(misfit)?;
    Ok(visit(&json_members(&repaired).map_err(misfit)?))
}

pub(super) fn header<'a>(event: Event<'a>, name: &str) -> Option<&'a [u8]> {
    event.header(name.as_bytes()).or_else(|| {
        let mut found = None;
        event.each_header(|key, value| found = key.eq_ignore_ascii_case(name.as_bytes()).then_some(value).or(found));
        found
    })
}
