//! From an event to its row: the cells of all columns, each with the two levels by which Parquet tells nesting.
//!
//! A cell is the index of its column in two bytes, its repetition level, its definition level, and its value unless it
//! is null.

use std::fmt::{self, Write};
use std::ops::Range;

use foldhash::HashSet;

use super::columns::{Columns, Scalar, Type};
use super::value::{MAX_VALUES, Member, Value, json_members};
use crate::avro::{self, Reader, Schema};
use crate::event::json::{self, BadJson};
use crate::event::{Event, excerpt};
use crate::limits::MIB;
use crate::time::Zone;

/// Hive's separator between the items of an array, a map or a struct. Each level of nesting has the next code.
const FIRST_SEPARATOR: u8 = 2;
/// Of a dropped field's name, in characters.
const LONGEST_NAME: usize = 100;
/// Of one name in a path, and of a path in the rest column.
const LONGEST_PATH: usize = 1000;
/// A row may be twice as large as its event, and this much more.
const MAX_GROWTH: usize = 8 * MIB;
/// Past these bytes, the dropped fields of one event are not counted.
const MAX_DROPPED: usize = MIB / 4;

#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Json,
    Delimited(String),
    Avro,
    /// For [`Columns::of_event`].
    Event,
}

/// How events fill columns, whichever those are.
#[derive(Clone, Debug, PartialEq)]
pub struct Mapping {
    pub input: Input,
    pub headers: Vec<HeaderColumn>,
    pub rest: Option<String>,
    /// Of a time that names none.
    pub zone: Zone,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HeaderColumn {
    pub column: String,
    pub header: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Misfit {
    #[error("the body is not a JSON object: {why}. It begins {start}")]
    NotJson { why: BadJson, start: String },
    #[error("the body does not fit its Avro schema: {0}")]
    NotAvro(avro::Malformed),
    #[error("column {column} is {kind}, and {value} is not {demand}")]
    Value { column: String, kind: String, value: String, demand: String },
    #[error("the row would have more than {MAX_VALUES} values, or be far larger than its event")]
    TooLarge,
}

pub struct Table {
    columns: Columns,
    mapping: Mapping,
    /// For each column.
    origins: Vec<Origin>,
}

#[derive(Clone, PartialEq)]
enum Origin {
    Body,
    Header(String),
    Rest,
}

/// It is used again for each event.
#[derive(Default)]
pub struct Row {
    cells: Vec<u8>,
    /// The names of the fields without a column, each followed by a NUL.
    dropped: String,
}

/// A row, wherever it is kept.
#[derive(Clone, Copy)]
pub struct RowView<'a> {
    pub cells: &'a [u8],
    dropped: &'a str,
}

impl<'a> RowView<'a> {
    pub fn dropped(self) -> impl Iterator<Item = &'a str> {
        self.dropped.split_terminator('\0')
    }
}

/// Rows, end to end.
#[derive(Default)]
pub struct Rows {
    all: Row,
    places: Vec<Place>,
}

struct Place {
    cells: Range<usize>,
    dropped: Range<usize>,
}

impl Rows {
    pub fn with_capacity(bytes: usize) -> Self {
        Self { all: Row { cells: Vec::with_capacity(bytes), dropped: String::new() }, places: Vec::new() }
    }

    pub fn bytes(&self) -> usize {
        self.all.cells.len() + self.all.dropped.len()
    }

    /// Returns its index.
    pub fn push(&mut self, row: &Row) -> usize {
        let Row { cells, dropped } = &mut self.all;
        let (cells_start, dropped_start) = (cells.len(), dropped.len());
        cells.extend_from_slice(&row.cells);
        dropped.push_str(&row.dropped);
        self.places.push(Place { cells: cells_start..cells.len(), dropped: dropped_start..dropped.len() });
        self.places.len() - 1
    }

    pub fn get(&self, index: usize) -> RowView<'_> {
        let Place { cells, dropped } = &self.places[index];
        RowView { cells: &self.all.cells[cells.clone()], dropped: &self.all.dropped[dropped.clone()] }
    }
}

impl Row {
    #[inline]
    pub fn view(&self) -> RowView<'_> {
        RowView { cells: &self.cells, dropped: &self.dropped }
    }

    pub fn cells(&self) -> &[u8] {
        &self.cells
    }

    pub fn dropped(&self) -> impl Iterator<Item = &str> {
        self.view().dropped()
    }

    /// Gives back what a large event has taken.
    pub fn shrink(&mut self) {
        if self.cells.capacity() + self.dropped.capacity() > MIB {
            *self = Self::default();
        }
    }
}

impl Table {
    /// A column for a header or for the rest is added as a string, if the schema lacks it.
    pub fn new(mut columns: Columns, mapping: &Mapping) -> Self {
        let mut origins = vec![Origin::Body; columns.list().len()];
        let headers = mapping.headers.iter().map(|own| (&own.column, Origin::Header(own.header.clone())));
        for (name, origin) in headers.chain(mapping.rest.iter().map(|name| (name, Origin::Rest))) {
            match columns.find(name, 0) {
                Some(index) => origins[index] = origin,
                None => origins.extend(columns.push(name, Type::Scalar(Scalar::String)).map(|_| origin)),
            }
        }
        Self { columns, mapping: mapping.clone(), origins }
    }

    pub fn columns(&self) -> &Columns {
        &self.columns
    }

    /// `schema` is that of an Avro body.
    pub fn fill(&self, row: &mut Row, event: Event, schema: Option<&Schema>) -> Result<(), Misfit> {
        row.cells.clear();
        row.dropped.clear();
        let rest = self.mapping.rest.as_ref().map(|_| String::new());
        let mut writer = Writer {
            row,
            rest,
            zone: self.mapping.zone,
            leaf: 0,
            count: 0,
            max_bytes: 2 * event.raw.len() + MAX_GROWTH,
        };
        let is_of_body = |index: usize| self.origins[index] == Origin::Body;
        let datum;
        let mut values = match (&self.mapping.input, schema) {
            (Input::Json, _) => writer.by_name(&self.columns, json_body(event.body)?, is_of_body, &Path::Top),
            (Input::Delimited(delimiter), _) => {
                let fields = split(without_line_end(event.body), delimiter).take(MAX_VALUES + 1);
                let fields = fields.map(|text| Value::delimited(text, FIRST_SEPARATOR));
                writer.by_position(&self.columns, fields, is_of_body, &Path::Top)
            }
            (Input::Avro, Some(schema)) => {
                schema.check(event.body).map_err(Misfit::NotAvro)?;
                datum = schema.read(&mut Reader::new(event.body), MAX_VALUES).map_err(Misfit::NotAvro)?;
                let members =
                    Value::avro(&datum).members().ok_or(Misfit::NotAvro(avro::Malformed("it is no record")))?;
                writer.by_name(&self.columns, members, is_of_body, &Path::Top)
            }
            (Input::Event | Input::Avro, _) => {
                let both = [Value::Headers(event), Value::Raw(event.body)];
                writer.by_position(&self.columns, both.into_iter(), is_of_body, &Path::Top)
            }
        };
        let mut rest = None;
        for ((column, origin), value) in self.columns.list().iter().zip(&self.origins).zip(&mut values) {
            match origin {
                Origin::Body => {}
                Origin::Header(name) => *value = header(event, name).map_or(Value::Null, Value::Raw),
                // The fields that the later columns lack are not known yet.
                Origin::Rest => {
                    rest = Some((column, writer.leaf));
                    writer.leaf += column.r#type.leaves();
                    continue;
                }
            }
            writer.put(&column.r#type, *value, Levels::default(), &Path::Field(&Path::Top, &column.name))?;
        }
        let Some((column, leaf)) = rest else { return Ok(()) };
        let json = writer.rest.take().filter(|json| !json.is_empty()).map(|json| json + "}");
        writer.leaf = leaf;
        let path = Path::Field(&Path::Top, &column.name);
        writer.put(&column.r#type, json.as_deref().map_or(Value::Null, Value::Json), Levels::default(), &path)
    }
}

pub(super) fn json_body(body: &[u8]) -> Result<Vec<Member<'_>>, Misfit> {
    json::text(body).and_then(json_members).map_err(|why| Misfit::NotJson { why, start: excerpt(body) })
}

pub(super) fn without_line_end(body: &[u8]) -> &[u8] {
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let body = body.strip_suffix(b"\n").unwrap_or(body);
    body.strip_suffix(b"\r").unwrap_or(body)
}

pub(super) fn split<'a>(line: &'a [u8], delimiter: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let mut start = 0;
    memchr::memmem::find_iter(line, delimiter).chain([line.len()]).map(move |end| {
        let field = &line[start..end];
        start = end + delimiter.len();
        field
    })
}

fn header<'a>(event: Event<'a>, name: &str) -> Option<&'a [u8]> {
    event.header(name.as_bytes()).or_else(|| {
        let mut found = None;
        event.each_header(|key, value| found = key.eq_ignore_ascii_case(name.as_bytes()).then_some(value).or(found));
        found
    })
}

/// Where a value stands in its event. With `{:#}`, the items of one array all have the same name.
enum Path<'a> {
    Top,
    Field(&'a Path<'a>, &'a str),
    Item(&'a Path<'a>, usize),
}

impl fmt::Display for Path<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Top => Ok(()),
            Self::Field(Self::Top, name) => write!(out, "{name:.LONGEST_PATH$}"),
            Self::Field(outer, name) => outer.fmt(out).and_then(|()| write!(out, ".{name:.LONGEST_PATH$}")),
            Self::Item(outer, _) if out.alternate() => outer.fmt(out),
            Self::Item(outer, index) => outer.fmt(out).and_then(|()| write!(out, "[{index}]")),
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Levels {
    /// Which of the arrays and maps around it has just got another item. 0 begins a row.
    repetition: u8,
    /// How many of the steps that lead to the value are there.
    definition: u8,
    /// How many arrays and maps are around it.
    depth: u8,
}

impl Levels {
    fn defined(self) -> Self {
        Self { definition: self.definition + 1, ..self }
    }

    fn of_item(self, index: usize) -> Self {
        let repetition = if index == 0 { self.repetition } else { self.depth + 1 };
        Self { repetition, definition: self.definition + 2, depth: self.depth + 1 }
    }
}

struct Writer<'r> {
    row: &'r mut Row,
    /// A JSON object without its closing brace, or nothing yet. `None` if there is no column for it.
    rest: Option<String>,
    zone: Zone,
    /// The column of the next cell.
    leaf: usize,
    /// Of the cells, and of the fields without a column.
    count: usize,
    max_bytes: usize,
}

impl Writer<'_> {
    /// A value for each column. Of two fields with one name the last counts, as in Hive.
    fn by_name<'a>(
        &mut self,
        columns: &Columns,
        members: Vec<Member<'a>>,
        is_open: impl Fn(usize) -> bool,
        path: &Path,
    ) -> Vec<Value<'a>> {
        let (mut values, mut next) = (vec![Value::Null; columns.list().len()], 0);
        for Member { name, value } in members {
            match columns.find(&name, next).filter(|index| is_open(*index)) {
                Some(index) => (values[index], next) = (value, index + 1),
                None => self.lacks_column(&Path::Field(path, &name), value),
            }
        }
        values
    }

    fn by_position<'a>(
        &mut self,
        columns: &Columns,
        fields: impl Iterator<Item = Value<'a>>,
        is_open: impl Fn(usize) -> bool,
        path: &Path,
    ) -> Vec<Value<'a>> {
        let mut values = vec![Value::Null; columns.list().len()];
        let mut open = (0..values.len()).filter(|index| is_open(*index));
        for (position, value) in fields.enumerate() {
            match open.next() {
                Some(index) => values[index] = value,
                None => self.lacks_column(&Path::Field(path, &format!("_c{position}")), value),
            }
        }
        values
    }

    fn lacks_column(&mut self, path: &Path, value: Value) {
        self.count += 1;
        match &mut self.rest {
            _ if self.count > MAX_VALUES => {}
            // The next cell then fails.
            Some(json) if json.len() > self.max_bytes => self.count = MAX_VALUES,
            Some(json) => {
                json.push(if json.is_empty() { '{' } else { ',' });
                let _ = write!(
                    json,
                    "{}:{}",
                    serde_json::Value::from(format!("{:.LONGEST_PATH$}", path.to_string())),
                    value.to_json()
                );
            }
            None if matches!(value, Value::Null) || self.row.dropped.len() > MAX_DROPPED => {}
            None => {
                let (dropped, name) = (&mut self.row.dropped, format!("{path:#}"));
                dropped.extend(name.chars().filter(|letter| *letter != '\0').take(LONGEST_NAME).chain(['\0']));
            }
        }
    }

    #[inline]
    fn begin_cell(&mut self, levels: Levels) -> Result<(), Misfit> {
        let [low, high] = (self.leaf as u16).to_le_bytes();
        self.row.cells.extend_from_slice(&[low, high, levels.repetition, levels.definition]);
        (self.leaf, self.count) = (self.leaf + 1, self.count + 1);
        if self.count > MAX_VALUES || self.row.cells.len() > self.max_bytes { Err(Misfit::TooLarge) } else { Ok(()) }
    }

    /// Nothing is there below the definition level.
    fn nothing(&mut self, r#type: &Type, levels: Levels) -> Result<(), Misfit> {
        (0..r#type.leaves()).try_for_each(|_| self.begin_cell(levels))
    }

    fn put(&mut self, r#type: &Type, value: Value, levels: Levels, path: &Path) -> Result<(), Misfit> {
        let misfit = |demand: &str| misfit(path, r#type, value, demand);
        match (r#type, value) {
            (_, Value::Null) => self.nothing(r#type, levels),
            (Type::Scalar(scalar), Value::Delimited { text: [], .. } | Value::Raw([])) if scalar.width().is_some() => {
                self.nothing(r#type, levels)
            }
            (Type::Scalar(scalar), _) => {
                self.begin_cell(levels.defined())?;
                scalar.put(value, self.zone, &mut self.row.cells).ok_or_else(|| misfit(&scalar.demand()))
            }
            (Type::Array(item_type), _) => {
                let (items, first_leaf) = (value.items().ok_or_else(|| misfit("an array"))?, self.leaf);
                if items.is_empty() {
                    return self.nothing(r#type, levels.defined());
                }
                items.into_iter().enumerate().try_for_each(|(index, item)| {
                    self.leaf = first_leaf;
                    self.put(item_type, item, levels.of_item(index), &Path::Item(path, index))
                })
            }
            (Type::Map { key, value: value_type }, _) => {
                let members = value.members().ok_or_else(|| misfit("an object"))?;
                if members.is_empty() {
                    return self.nothing(r#type, levels.defined());
                }
                self.put_map(*key, value_type, &members, levels, path)
            }
            (Type::Struct(fields), _) => {
                let values = match value {
                    Value::Delimited { .. } => {
                        self.by_position(fields, value.items().into_iter().flatten(), |_| true, path)
                    }
                    _ => self.by_name(fields, value.members().ok_or_else(|| misfit("an object"))?, |_| true, path),
                };
                fields.list().iter().zip(values).try_for_each(|(field, value)| {
                    self.put(&field.r#type, value, levels.defined(), &Path::Field(path, &field.name))
                })
            }
        }
    }

    /// Readers fail on a map that has a key twice, so only the last stays.
    fn put_map(
        &mut self,
        key: Scalar,
        r#type: &Type,
        members: &[Member],
        levels: Levels,
        path: &Path,
    ) -> Result<(), Misfit> {
        let (mut keys, mut ends) = (Vec::new(), vec![0]);
        for name in members.iter().map(|member| Value::Raw(member.name.as_bytes())) {
            key.put(name, self.zone, &mut keys)
                .ok_or_else(|| misfit(path, &format!("keyed by {key}"), name, &key.demand()))?;
            ends.push(keys.len());
        }
        let (mut seen, first_leaf) = (HashSet::default(), self.leaf);
        let entries = ends.windows(2).map(|ends| &keys[ends[0]..ends[1]]).zip(members);
        let last_of_each: Vec<_> = entries.rev().filter(|(key, _)| seen.insert(*key)).collect();
        last_of_each.into_iter().rev().enumerate().try_for_each(|(index, (key, member))| {
            self.leaf = first_leaf;
            self.begin_cell(levels.of_item(index))?;
            self.row.cells.extend_from_slice(key);
            self.put(r#type, member.value, levels.of_item(index), &Path::Field(path, &member.name))
        })
    }
}

#[cold]
fn misfit(path: &Path, r#type: &dyn fmt::Display, value: Value, demand: &str) -> Misfit {
    let [column, kind] = [path.to_string(), r#type.to_string()].map(|text| format!("{text:.LONGEST_NAME$}"));
    Misfit::Value { column, kind, value: value.excerpt(), demand: demand.to_owned() }
}
