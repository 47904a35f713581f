//! From spilled rows to the bytes of a file.

use std::io;
use std::sync::Arc;

use ::parquet::basic::{self, LogicalType, Repetition, TimeUnit, Type as Physical};
use ::parquet::column::writer::{ColumnCloseResult, ColumnWriter, ColumnWriterImpl, get_column_writer};
use ::parquet::data_type::{ByteArray, DataType, Int96};
use ::parquet::errors::Result;
use ::parquet::file::metadata::KeyValue;
use ::parquet::file::properties::{EnabledStatistics, WriterProperties, WriterPropertiesBuilder};
use ::parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use ::parquet::schema::types::{ColumnDescPtr, SchemaDescriptor, Type as Node, TypePtr};
use bytes::{Buf, Bytes};

use super::columns::{Columns, Scalar, Type};
use super::mapping::Timestamps;
use super::row::ROW_START;
use super::table::Table;

/// Cells that go to a column's writer at a time.
const BATCH: usize = 4096;
const MICROS_A_DAY: i64 = 86_400_000_000;
pub(super) const JULIAN_DAY_OF_1970: i64 = 2_440_588;
/// Hive 2 and 4 take INT96 for UTC only if this begins with `parquet-mr`, and Hive 2 uses no statistics of strings unless it
/// ends in a build.
const CREATED_BY: &str = concat!(
    "parquet-mr compatible Millpond version ",
    env!("CARGO_PKG_VERSION"),
    " (build ",
    env!("CARGO_PKG_VERSION"),
    ")"
);
/// With more leaves than this, a file has no index of pages, which would double its footer.
const MOST_INDEXED_LEAVES: usize = 1000;
/// What the footer needs in memory for one column of one row group, until the file ends.
const BYTES_A_CHUNK: usize = 1024;
/// The first values of a column show whether a dictionary can pay.
const SAMPLE: usize = 4096;
/// With fewer repeats in the sample, the column has some 130,000 distinct values or more. Their dictionary would
/// outgrow its page, and be given up after most of the work.
const FEWEST_REPEATS: usize = SAMPLE / 64;
/// A file rolls before its footer would have more chunks than this.
pub(super) const MOST_CHUNKS: usize = 20_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub compression: Compression,
    pub has_dictionaries: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Compression {
    None,
    Snappy,
    Zstandard,
    Gzip,
}

/// What makes a file of its units. It costs no memory until [`Self::begin`].
pub struct Assembler {
    pub table: Arc<Table>,
    pub options: Options,
}

/// What its methods return, end to end, is the file.
pub struct File {
    writer: SerializedFileWriter<Vec<u8>>,
    properties: Properties,
    /// The types of the file's leaf columns, in order.
    scalars: Vec<Scalar>,
}

#[derive(Clone)]
struct Properties {
    usual: Arc<WriterProperties>,
    without_dictionary: Arc<WriterProperties>,
}

/// Units of rows, and all that is needed to encode them on any thread.
pub struct RowGroup {
    units: Vec<Bytes>,
    leaves: Vec<Leaf>,
    properties: Properties,
}

pub struct EncodedRowGroup(Vec<Chunk>);

/// The pages of one column in one row group.
struct Chunk {
    pages: Bytes,
    summary: ColumnCloseResult,
}

/// The cells of one leaf column in a row group.
struct Leaf {
    scalar: Scalar,
    column: ColumnDescPtr,
    /// The definition level of a value that is there.
    defined: u8,
    /// The repetition and the definition level of each cell.
    levels: Vec<[u8; 2]>,
    values: Vec<u8>,
    /// The runs of rows that have no cell for it.
    gaps: Vec<Gap>,
    /// The rows that its cells and gaps cover.
    rows: u32,
}

struct Gap {
    /// The gap stands before the cell with this index.
    cell: u32,
    rows: u32,
}

impl Assembler {
    pub fn begin(&self) -> io::Result<File> {
        Ok(File::new(&self.table, self.options)?)
    }

    /// So many keep the footer of a wide table within the memory for writing.
    pub fn most_row_groups(&self) -> usize {
        (MOST_CHUNKS / self.table.leaves().max(1)).max(1)
    }

    /// The memory that the footer takes.
    pub fn footer_bytes(&self, row_groups: usize) -> usize {
        row_groups * self.table.leaves() * BYTES_A_CHUNK
    }
}

impl RowGroup {
    pub fn encode(self) -> io::Result<EncodedRowGroup> {
        let Self { units, mut leaves, properties } = self;
        let mut rows = 0;
        for unit in units {
            let mut cells = &unit[..];
            loop {
                if let Some(rest) = cells.strip_prefix(&ROW_START) {
                    rows += 1;
                    cells = rest;
                    continue;
                }
                let [low, high, repetition, definition, rest @ ..] = cells else { break };
                let leaf = &mut leaves[usize::from(u16::from_le_bytes([*low, *high]))];
                if leaf.rows < rows {
                    leaf.skip_to(rows - 1);
                    leaf.rows = rows;
                }
                let len = match leaf.scalar.width() {
                    _ if *definition < leaf.defined => 0,
                    Some(width) => width,
                    None => 4 + { rest }.get_u32_le() as usize,
                };
                leaf.levels.push([*repetition, *definition]);
                leaf.values.extend_from_slice(&rest[..len]);
                cells = &rest[len..];
            }
        }
        for leaf in leaves.iter_mut() {
            leaf.skip_to(rows);
        }
        Ok(EncodedRowGroup(leaves.into_iter().map(|leaf| leaf.encode(&properties)).collect::<Result<_>>()?))
    }
}

impl File {
    fn new(table: &Table, options: Options) -> Result<Self> {
        let mut schema = SchemaBuilder { int96: table.timestamps == Timestamps::Int96, scalars: Vec::new() };
        let root = Arc::new(Node::group_type_builder("millpond").with_fields(schema.fields(table.columns())?).build()?);
        let compression = match options.compression {
            Compression::None => basic::Compression::UNCOMPRESSED,
            Compression::Snappy => basic::Compression::SNAPPY,
            Compression::Zstandard => basic::Compression::ZSTD(basic::ZstdLevel::try_new(3)?),
            Compression::Gzip => basic::Compression::GZIP(Default::default()),
        };
        // Without the first, Hive would move dates before 1582 into the Julian calendar. The second is for INT96.
        let for_hive = [("writer.date.proleptic", "true"), ("writer.zone.conversion.legacy", "false")];
        let properties = properties_for(&root)
            .set_created_by(CREATED_BY.to_owned())
            .set_dictionary_enabled(options.has_dictionaries)
            .set_compression(compression)
            .set_key_value_metadata(Some(
                for_hive.map(|(key, value)| KeyValue::new(key.to_owned(), value.to_owned())).into(),
            ));
        let properties = Properties {
            usual: properties.clone().build().into(),
            without_dictionary: properties.set_dictionary_enabled(false).build().into(),
        };
        let writer = SerializedFileWriter::new(Vec::new(), root, properties.usual.clone())?;
        Ok(Self { writer, properties, scalars: schema.scalars })
    }

    pub fn row_group(&self, units: Vec<Bytes>) -> RowGroup {
        let leaves = self.scalars.iter().zip(self.writer.schema_descr().columns()).map(|(scalar, column)| Leaf {
            scalar: *scalar,
            column: column.clone(),
            defined: column.max_def_level() as u8,
            levels: Vec::new(),
            values: Vec::new(),
            gaps: Vec::new(),
            rows: 0,
        });
        RowGroup { units, leaves: leaves.collect(), properties: self.properties.clone() }
    }

    pub fn append(&mut self, EncodedRowGroup(chunks): EncodedRowGroup) -> io::Result<Vec<u8>> {
        let mut group = self.writer.next_row_group()?;
        chunks.into_iter().try_for_each(|Chunk { pages, summary }| group.append_column(&pages, summary))?;
        group.close()?;
        Ok(std::mem::take(self.writer.inner_mut()))
    }

    pub fn finish(self) -> io::Result<Vec<u8>> {
        let mut end = self.writer.into_inner()?;
        use_type_order(&mut end, self.scalars.len())?;
        Ok(end)
    }
}

/// The statistics and indexes that a file with this schema gets.
pub(super) fn properties_for(root: &TypePtr) -> WriterPropertiesBuilder {
    let schema = SchemaDescriptor::new(root.clone());
    let mut properties = WriterProperties::builder();
    if schema.num_columns() > MOST_INDEXED_LEAVES {
        properties = properties.set_statistics_enabled(EnabledStatistics::Chunk).set_offset_index_disabled(true);
    }
    // Under the order that the footer gives them, a reader would prune NaN by these bounds. INT96 has no order at all.
    for column in schema.columns() {
        if matches!(column.physical_type(), Physical::FLOAT | Physical::DOUBLE | Physical::INT96) {
            properties = properties.set_column_statistics_enabled(column.path().clone(), EnabledStatistics::None);
        }
    }
    properties
}

/// The `parquet` crate always gives floats an order that Hive 3 and 4 do not know, and they then fail on the file. The
/// orders end the footer, each as a union of Thrift in three bytes, of which the first names its choice.
pub(super) fn use_type_order(end: &mut [u8], leaves: usize) -> io::Result<()> {
    const TYPE_ORDER: u8 = 0x1c;
    // The stop of the footer's struct, its length, and the magic.
    const AFTER_ORDERS: usize = 1 + 4 + 4;
    let unknown_end = || io::Error::other("the footer has an unknown end");
    let start = end.len().checked_sub(3 * leaves + AFTER_ORDERS).ok_or_else(unknown_end)?;
    for order in end[start..].chunks_exact_mut(3).take(leaves) {
        let [choice, 0, 0] = order else { return Err(unknown_end()) };
        *choice = TYPE_ORDER;
    }
    Ok(())
}

impl Leaf {
    /// The rows up to this number are null, as far as they have no cell.
    #[inline]
    fn skip_to(&mut self, rows: u32) {
        if rows > self.rows {
            self.gaps.push(Gap { cell: self.levels.len() as u32, rows: rows - self.rows });
        }
    }

    fn has_too_few_repeats(&self) -> bool {
        let mut distinct = foldhash::HashSet::default();
        let mut values = &self.values[..];
        for _ in 0..SAMPLE {
            if values.is_empty() {
                return false;
            }
            let len = self.scalar.width().unwrap_or_else(|| values.get_u32_le() as usize);
            distinct.insert(&values[..len]);
            values.advance(len);
        }
        SAMPLE - distinct.len() < FEWEST_REPEATS
    }

    fn encode(self, properties: &Properties) -> Result<Chunk> {
        let properties = if self.has_too_few_repeats() { &properties.without_dictionary } else { &properties.usual };
        let mut pages = TrackedWrite::new(Vec::new());
        let page_writer = Box::new(SerializedPageWriter::new(&mut pages));
        let mut writer = get_column_writer(self.column.clone(), properties.clone(), page_writer);
        let decimal_len = if let Scalar::Decimal { precision, .. } = self.scalar { decimal_len(precision) } else { 0 };
        match &mut writer {
            ColumnWriter::BoolColumnWriter(out) => self.write(out, |values| values.get_u8() == 1),
            ColumnWriter::Int32ColumnWriter(out) => self.write(out, Bytes::get_i32_le),
            ColumnWriter::Int64ColumnWriter(out) => self.write(out, Bytes::get_i64_le),
            ColumnWriter::Int96ColumnWriter(out) => self.write(out, |values| int96(values.get_i64_le())),
            ColumnWriter::FloatColumnWriter(out) => self.write(out, Bytes::get_f32_le),
            ColumnWriter::DoubleColumnWriter(out) => self.write(out, Bytes::get_f64_le),
            ColumnWriter::ByteArrayColumnWriter(out) => self.write(out, |values| {
                let len = values.get_u32_le() as usize;
                values.split_to(len).into()
            }),
            ColumnWriter::FixedLenByteArrayColumnWriter(out) => self
                .write(out, |values| ByteArray::from(&values.get_i128_le().to_be_bytes()[16 - decimal_len..]).into()),
        }?;
        let summary = writer.close()?;
        Ok(Chunk { pages: pages.into_inner()?.into(), summary })
    }

    fn write<T: DataType>(self, out: &mut ColumnWriterImpl<T>, next: impl Fn(&mut Bytes) -> T::T) -> Result<()> {
        let mut values = Bytes::from(self.values);
        let mut batch = Batch { repetitions: Vec::new(), definitions: Vec::new(), values: Vec::new() };
        let mut written = 0;
        for gap in self.gaps.into_iter().chain([Gap { cell: self.levels.len() as u32, rows: 0 }]) {
            for &[repetition, definition] in &self.levels[written..gap.cell as usize] {
                // A batch must end with a row.
                if repetition == 0 && batch.definitions.len() >= BATCH {
                    batch.write_to(out)?;
                }
                batch.repetitions.push(repetition.into());
                batch.definitions.push(definition.into());
                batch.values.extend((definition == self.defined).then(|| next(&mut values)));
            }
            written = gap.cell as usize;
            for start in (0..gap.rows as usize).step_by(BATCH) {
                if batch.definitions.len() >= BATCH {
                    batch.write_to(out)?;
                }
                let len = batch.definitions.len() + BATCH.min(gap.rows as usize - start);
                batch.repetitions.resize(len, 0);
                batch.definitions.resize(len, 0);
            }
        }
        batch.write_to(out)
    }
}

/// Cells on their way to a column's writer.
struct Batch<T: DataType> {
    repetitions: Vec<i16>,
    definitions: Vec<i16>,
    /// The values of the cells that are not null.
    values: Vec<T::T>,
}

impl<T: DataType> Batch<T> {
    fn write_to(&mut self, out: &mut ColumnWriterImpl<T>) -> Result<()> {
        out.write_batch(&self.values, Some(&self.definitions), Some(&self.repetitions))?;
        self.repetitions.clear();
        self.definitions.clear();
        self.values.clear();
        Ok(())
    }
}

/// The fewest bytes that hold so many digits and a sign.
fn decimal_len(precision: u8) -> usize {
    (10u128.pow(precision.into()).ilog2() as usize + 2).div_ceil(8)
}

fn int96(micros: i64) -> Int96 {
    let nanos = micros.rem_euclid(MICROS_A_DAY) * 1000;
    let day = micros.div_euclid(MICROS_A_DAY) + JULIAN_DAY_OF_1970;
    let mut value = Int96::new();
    value.set_data(nanos as u32, (nanos >> 32) as u32, day as u32);
    value
}

struct SchemaBuilder {
    int96: bool,
    /// The types of the file's leaf columns, in order.
    scalars: Vec<Scalar>,
}

impl SchemaBuilder {
    fn fields(&mut self, columns: &Columns) -> Result<Vec<TypePtr>> {
        columns.list().iter().map(|column| self.node(&column.name, &column.r#type)).collect()
    }

    fn node(&mut self, name: &str, r#type: &Type) -> Result<TypePtr> {
        let group = |name, repetition, logical, fields| {
            let builder = Node::group_type_builder(name).with_repetition(repetition).with_logical_type(logical);
            builder.with_fields(fields).build().map(Arc::new)
        };
        let (logical, fields) = match r#type {
            Type::Scalar(scalar) => return self.leaf(name, *scalar, Repetition::OPTIONAL),
            Type::Struct(fields) => (None, self.fields(fields)?),
            Type::Array(item) => (
                Some(LogicalType::List),
                vec![group("list", Repetition::REPEATED, None, vec![self.node("element", item)?])?],
            ),
            Type::Map { key, value } => {
                let entry = vec![self.leaf("key", *key, Repetition::REQUIRED)?, self.node("value", value)?];
                (Some(LogicalType::Map), vec![group("key_value", Repetition::REPEATED, None, entry)?])
            }
        };
        group(name, Repetition::OPTIONAL, logical, fields)
    }

    fn leaf(&mut self, name: &str, scalar: Scalar, repetition: Repetition) -> Result<TypePtr> {
        self.scalars.push(scalar);
        let plain = |physical| Node::primitive_type_builder(name, physical).with_repetition(repetition);
        let logical = |physical, logical| plain(physical).with_logical_type(Some(logical));
        let builder = match scalar {
            Scalar::Boolean => plain(Physical::BOOLEAN),
            Scalar::Integer { bits: 64 } => plain(Physical::INT64),
            Scalar::Integer { bits: 32 } => plain(Physical::INT32),
            Scalar::Integer { bits } => logical(Physical::INT32, LogicalType::integer(bits as i8, true)),
            Scalar::Float => plain(Physical::FLOAT),
            Scalar::Double => plain(Physical::DOUBLE),
            // Hive reads no decimal that is stored as an integer.
            Scalar::Decimal { precision, scale } => {
                logical(Physical::FIXED_LEN_BYTE_ARRAY, LogicalType::decimal(scale.into(), precision.into()))
                    .with_length(decimal_len(precision) as i32)
                    .with_precision(precision.into())
                    .with_scale(scale.into())
            }
            Scalar::String | Scalar::Varchar { .. } | Scalar::Char { .. } => {
                logical(Physical::BYTE_ARRAY, LogicalType::String)
            }
            Scalar::Binary => plain(Physical::BYTE_ARRAY),
            Scalar::Date => logical(Physical::INT32, LogicalType::Date),
            Scalar::Timestamp if self.int96 => plain(Physical::INT96),
            Scalar::Timestamp => logical(Physical::INT64, LogicalType::timestamp(true, TimeUnit::MICROS)),
        };
        builder.build().map(Arc::new)
    }
}
