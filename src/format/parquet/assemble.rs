//! From staged rows to the bytes of a file.

use std::io;
use std::sync::Arc;

use ::parquet::basic::{self, LogicalType, Repetition, TimeUnit, Type as Physical};
use ::parquet::column::writer::{ColumnCloseResult, ColumnWriter, ColumnWriterImpl, get_column_writer};
use ::parquet::data_type::{ByteArray, DataType, Int96};
use ::parquet::errors::Result;
use ::parquet::file::metadata::KeyValue;
use ::parquet::file::properties::WriterProperties;
use ::parquet::file::writer::{SerializedFileWriter, SerializedPageWriter, TrackedWrite};
use ::parquet::schema::types::{ColumnDescPtr, Type as Node, TypePtr};
use bytes::{Buf, Bytes};

use super::columns::{Columns, Scalar, Type};
use super::row::Table;

/// Cells that go to a column's writer at a time.
const BATCH: usize = 4096;
const MICROS_A_DAY: i64 = 86_400_000_000;
const JULIAN_DAY_OF_1970: i64 = 2_440_588;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Options {
    pub compression: Compression,
    /// Timestamps are stored as Hive before version 4 needs them.
    pub int96: bool,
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
    /// Of the columns in the file, in order.
    scalars: Vec<Scalar>,
}

/// Units of rows, and all that is needed to encode them on any thread.
pub struct RowGroup {
    units: Vec<Bytes>,
    leaves: Vec<Leaf>,
    properties: Arc<WriterProperties>,
}

pub struct EncodedRowGroup(Vec<Chunk>);

/// The pages of one column in one row group.
struct Chunk {
    pages: Bytes,
    summary: ColumnCloseResult,
}

/// One column of the row group.
struct Leaf {
    scalar: Scalar,
    column: ColumnDescPtr,
    /// The definition level of a value that is there.
    defined: u8,
    /// The repetition and the definition level of each cell.
    levels: Vec<[u8; 2]>,
    values: Vec<u8>,
}

impl Assembler {
    pub fn begin(&self) -> io::Result<File> {
        Ok(File::new(self.table.columns(), self.options)?)
    }
}

impl RowGroup {
    pub fn encode(self) -> io::Result<EncodedRowGroup> {
        let Self { units, mut leaves, properties } = self;
        for unit in units {
            let mut cells = &unit[..];
            while let [low, high, repetition, definition, rest @ ..] = cells {
                let leaf = &mut leaves[usize::from(u16::from_le_bytes([*low, *high]))];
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
        Ok(EncodedRowGroup(leaves.into_iter().map(|leaf| leaf.encode(&properties)).collect::<Result<_>>()?))
    }
}

impl File {
    fn new(columns: &Columns, options: Options) -> Result<Self> {
        let mut schema = SchemaBuilder { int96: options.int96, scalars: Vec::new() };
        let root = Node::group_type_builder("millpond").with_fields(schema.fields(columns)?).build()?;
        let compression = match options.compression {
            Compression::None => basic::Compression::UNCOMPRESSED,
            Compression::Snappy => basic::Compression::SNAPPY,
            Compression::Zstandard => basic::Compression::ZSTD(basic::ZstdLevel::try_new(3)?),
            Compression::Gzip => basic::Compression::GZIP(Default::default()),
        };
        // Without the first, Hive would move dates before 1582 into the Julian calendar. The second is for INT96.
        let for_hive = [("writer.date.proleptic", "true"), ("writer.zone.conversion.legacy", "false")];
        let properties = WriterProperties::builder()
            .set_compression(compression)
            .set_key_value_metadata(Some(
                for_hive.map(|(key, value)| KeyValue::new(key.to_owned(), value.to_owned())).into(),
            ))
            .build();
        let writer = SerializedFileWriter::new(Vec::new(), root.into(), properties.into())?;
        Ok(Self { writer, scalars: schema.scalars })
    }

    pub fn row_group(&self, units: Vec<Bytes>) -> RowGroup {
        let leaves = self.scalars.iter().zip(self.writer.schema_descr().columns()).map(|(scalar, column)| Leaf {
            scalar: *scalar,
            column: column.clone(),
            defined: column.max_def_level() as u8,
            levels: Vec::new(),
            values: Vec::new(),
        });
        RowGroup { units, leaves: leaves.collect(), properties: self.writer.properties().clone() }
    }

    pub fn append(&mut self, EncodedRowGroup(chunks): EncodedRowGroup) -> io::Result<Vec<u8>> {
        let mut group = self.writer.next_row_group()?;
        chunks.into_iter().try_for_each(|Chunk { pages, summary }| group.append_column(&pages, summary))?;
        group.close()?;
        Ok(std::mem::take(self.writer.inner_mut()))
    }

    pub fn finish(self) -> io::Result<Vec<u8>> {
        Ok(self.writer.into_inner()?)
    }
}

impl Leaf {
    fn encode(self, properties: &Arc<WriterProperties>) -> Result<Chunk> {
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
        let (levels, mut values) = (self.levels, Bytes::from(self.values));
        let mut rest = &levels[..];
        while !rest.is_empty() {
            // A batch must end with a row.
            let past = rest.iter().skip(BATCH).take_while(|[repetition, _]| *repetition > 0).count();
            let batch;
            (batch, rest) = rest.split_at((BATCH + past).min(rest.len()));
            let [repetitions, definitions] =
                [0, 1].map(|which| batch.iter().map(|both| both[which].into()).collect::<Vec<_>>());
            let present = batch.iter().filter(|[_, definition]| *definition == self.defined);
            out.write_batch(
                &present.map(|_| next(&mut values)).collect::<Vec<_>>(),
                Some(&definitions),
                Some(&repetitions),
            )?;
        }
        Ok(())
    }
}

/// The fewest bytes that hold so many digits and a sign.
fn decimal_len(precision: u8) -> usize {
    (10u128.pow(precision.into()).ilog2() as usize + 2).div_ceil(8)
}

fn int96(micros: i64) -> Int96 {
    let (nanos, day) = (micros.rem_euclid(MICROS_A_DAY) * 1000, micros.div_euclid(MICROS_A_DAY) + JULIAN_DAY_OF_1970);
    let mut value = Int96::new();
    value.set_data(nanos as u32, (nanos >> 32) as u32, day as u32);
    value
}

struct SchemaBuilder {
    int96: bool,
    /// Of the columns in the file, in order.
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
            Scalar::String => logical(Physical::BYTE_ARRAY, LogicalType::String),
            Scalar::Binary => plain(Physical::BYTE_ARRAY),
            Scalar::Date => logical(Physical::INT32, LogicalType::Date),
            Scalar::Timestamp if self.int96 => plain(Physical::INT96),
            Scalar::Timestamp => logical(Physical::INT64, LogicalType::timestamp(true, TimeUnit::MICROS)),
        };
        builder.build().map(Arc::new)
    }
}
