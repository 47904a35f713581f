use std::sync::Arc;

use super::*;
use crate::base::avro::{self, Schema};
use crate::base::event::BatchBuilder;
use crate::base::event::charset::Charset;
use crate::base::event::delimited::Dialect;
use crate::base::event::json::Flaw;
use crate::java::time::{Pattern, Spelling, Zone};
use crate::testing::{mutate, seeds};

const OPTIONS: Options = Options { compression: Compression::Snappy, has_dictionaries: true };
const NOW_MS: i64 = 1_709_622_489_123;

/// It drops what has no column.
fn mapping(input: Input) -> Mapping {
    Mapping {
        input,
        charset: Charset::UTF_8,
        takes_framing: false,
        headers: Vec::new(),
        rest: None,
        zone: Zone::parse("GMT+8").unwrap(),
        time_formats: Vec::new(),
    }
}

fn with_rest(input: Input) -> Mapping {
    Mapping { rest: Some(DEFAULT_REST.into()), ..mapping(input) }
}

fn delimited(delimiter: &str) -> Input {
    Input::Delimited(Dialect::new(delimiter.to_owned(), None).unwrap())
}

fn table(columns: Columns, mapping: &Mapping) -> Table {
    Table::new(columns, mapping, Timestamps::Micros)
}

fn row_of(table: &Table, body: &[u8], schema: Option<&Schema>) -> Result<Row, Misfit> {
    let mut batch = BatchBuilder::default();
    let mut row = Row::default();
    batch.push(&[("Host", "web1"), ("timestamp", "1709622489123")], body);
    table.fill(&mut row, batch.finish().events().next().unwrap(), schema, NOW_MS).map(|()| row)
}

fn file_of(table: &Arc<Table>, rows: &[Row]) -> Vec<u8> {
    let mut file = Assembler { table: table.clone(), options: OPTIONS }.begin().unwrap();
    let mut bytes = Vec::new();
    for rows in rows.chunks(3) {
        let group = file.row_group(rows.iter().map(|row| row.cells().to_vec().into()).collect());
        bytes.extend(file.append(group.encode().unwrap()).unwrap());
    }
    [bytes, file.finish().unwrap()].concat()
}

fn lines_of(file: &[u8]) -> Vec<String> {
    let mut lines = Vec::new();
    let reading = crate::format::read::read("f", file, &mut |item| {
        lines.push(String::from_utf8_lossy(&item.text()).into_owned());
        Ok(())
    });
    assert!(reading.stopped.is_none(), "{reading:?}");
    lines
}

/// What a file gives back for one body, or why the body is rejected.
fn stored(columns: &str, mapping: &Mapping, body: &[u8], schema: Option<&Schema>) -> String {
    let table = Arc::new(table(Columns::parse(columns).unwrap(), mapping));
    row_of(&table, body, schema).map_or_else(|why| why.to_string(), |row| lines_of(&file_of(&table, &[row])).concat())
}

#[test]
fn each_type_takes_what_fits_and_names_what_does_not() {
    for (r#type, value, expected) in [
        ("bigint", "9223372036854775807", Some("9223372036854775807")),
        ("bigint", r#"" -9007199254740993""#, Some("-9007199254740993")),
        ("bigint", "1.20e3", Some("1200")),
        ("bigint", "9223372036854775808", None),
        ("bigint", "1.5", None),
        ("bigint", "1e999999999", None),
        ("bigint", r#""""#, Some("null")),
        ("bigint", "-", Some("null")),
        ("bigint", "NaN", Some("null")),
        ("double", "NaN", Some(r#""NaN""#)),
        ("boolean", r#""NULL""#, Some("null")),
        ("timestamp", r#""0000-00-00 00:00:00""#, Some("null")),
        ("array<date>", r#"["0000-00-00","2024-03-05"]"#, Some(r#"[null,"2024-03-05"]"#)),
        ("struct<a:int>", r#""""#, Some("null")),
        ("string", r#""-""#, Some(r#""-""#)),
        ("string", "\"a\\x22\tb\"", Some(r#""a\"\tb""#)),
        ("timestamp", "63072000000", None),
        ("timestamp", r#""202403050708""#, None),
        ("timestamp", "20240305150809", Some(r#""2024-03-05T07:08:09Z""#)),
        ("date", r#""2024-03-05T00:00:00+13:00""#, Some(r#""2024-03-05""#)),
        ("tinyint", "-128", Some("-128")),
        ("tinyint", "128", None),
        ("smallint", "true", None),
        ("decimal(38,2)", "123456789012345678901234567890123456.78", Some("123456789012345678901234567890123456.78")),
        ("decimal(4,2)", r#""-19.995""#, Some("-20.00")),
        ("decimal(4,2)", "5e-3", Some("0.01")),
        ("decimal(4,2)", "5e-4", Some("0.00")),
        ("decimal(2)", "-99", Some("-99")),
        ("decimal(4,2)", "99.995", None),
        ("float", "0.1", Some("0.1")),
        ("float", "1e39", None),
        ("double", r#""-Infinity""#, Some(r#""-Infinity""#)),
        ("boolean", r#""TRUE""#, Some("true")),
        ("boolean", "0", Some("false")),
        ("boolean", "2", None),
        ("string", r#""a\u00e9\n""#, Some(r#""aé\n""#)),
        ("varchar(20)", r#"{"a": 1.10}"#, Some(r#""{\"a\": 1.10}""#)),
        ("string", r#""\ud800""#, Some("\"\u{fffd}\"")),
        ("binary", r#""AP8=""#, Some(r#""AP8=""#)),
        ("binary", r#""?""#, None),
        ("date", r#""0001-01-01""#, Some(r#""0001-01-01""#)),
        ("date", "20240305", Some(r#""2024-03-05""#)),
        ("date", r#""2024-03-04T23:00:00Z""#, Some(r#""2024-03-05""#)),
        ("date", "19787", None),
        ("date", r#""2024-02-30""#, None),
        ("timestamp", r#""2024-03-05 15:08:09.1234567""#, Some(r#""2024-03-05T07:08:09.123456Z""#)),
        ("timestamp", r#""1899-12-31T23:59:59.000001Z""#, Some(r#""1899-12-31T23:59:59.000001Z""#)),
        ("timestamp", r#""9999-12-31 23:59:59 UTC""#, Some(r#""9999-12-31T23:59:59Z""#)),
        ("timestamp", "1709622489.123456", Some(r#""2024-03-05T07:08:09.123456Z""#)),
        ("timestamp", "1709622489123456789", Some(r#""2024-03-05T07:08:09.123456Z""#)),
        ("timestamp", r#""2024-03-05""#, Some(r#""2024-03-04T16:00:00Z""#)),
        ("timestamp", r#""yesterday""#, None),
        ("array<int>", "[1,null,3]", Some("[1,null,3]")),
        ("array<array<int>>", "[[],null,[1,2],[null]]", Some("[[],null,[1,2],[null]]")),
        ("array<int>", "1", None),
        ("map<int,array<string>>", r#"{"1":["a"],"2":[],"01":["b","c"]}"#, Some(r#"{"2":[],"1":["b","c"]}"#)),
        ("map<int,int>", r#"{"x":1}"#, None),
        (
            "array<struct<a:int,b:string>>",
            r#"[{"B":"x"},null,{"a":1,"a":2}]"#,
            Some(r#"[{"a":null,"b":"x"},null,{"a":2,"b":null}]"#),
        ),
        ("struct<a:int>", r#"{"a":"x"}"#, None),
    ] {
        let found =
            stored(&format!("c {type}"), &mapping(Input::Json), format!(r#"{{"C": {value} }}"#).as_bytes(), None);
        match expected {
            Some(json) => assert_eq!(found, format!(r#"{{"c":{json}}}"#), "{type}"),
            None => assert!(found.starts_with("column c"), "{type} took {value} as {found}"),
        }
    }
    let why = stored("a array<struct<n:int>>", &mapping(Input::Json), br#"{"a":[{},{"n":"x"}]}"#, None);
    assert_eq!(why, r#"column a[1].n is int, and "x" is not a whole number of 32 bits"#);
}

#[test]
fn headers_and_the_rest_have_their_columns_and_other_fields_are_named() {
    let headers = [("host", "host"), ("at", "timestamp")]
        .map(|(column, header)| HeaderColumn { column: column.into(), header: header.into() });
    let columns = "rest string, at timestamp, geo array<struct<x:int>>";
    let body = "\u{feff}{\"at\":1709622489, \"n\": 1.10, \"geo\":[{\"y\":[2]}]}\r\n";
    let with_rest = Mapping { headers: headers.into(), rest: Some("REST".into()), ..mapping(Input::Json) };
    assert_eq!(
        stored(columns, &with_rest, body.as_bytes(), None),
        r#"{"rest":"{\"at\":1709622489,\"n\":1.10,\"geo[0].y\":[2]}","at":"2024-03-05T07:08:09.123Z","geo":[{"x":null}],"host":"web1"}"#
    );
    let table = table(Columns::parse(columns).unwrap(), &mapping(Input::Json));
    assert_eq!(row_of(&table, body.as_bytes(), None).unwrap().strays().collect::<Vec<_>>(), ["n", "geo.y"]);
    for body in [&b"[1]"[..], b"{} {}", b""] {
        assert!(matches!(row_of(&table, body, None), Err(Misfit::NotJson { .. })));
    }
}

#[test]
fn delimited_lines_are_read_as_by_hive() {
    let with_rest = Mapping { rest: Some("rest".into()), ..mapping(delimited("||")) };
    let columns = "a int, b string, c string, d array<int>, m map<string,int>, s struct<x:int,y:string>";
    for (line, expected) in [
        ("||\\N||\r\n", r#"{"a":null,"b":null,"c":"","d":null,"m":null,"s":null,"rest":null}"#),
        (
            "1||x|y||z||1\x02\\N||k\x037\x02l||5\x02t||more",
            r#"{"a":1,"b":"x|y","c":"z","d":[1,null],"m":{"k":7,"l":null},"s":{"x":5,"y":"t"},"rest":"{\"_c6\":\"more\"}"}"#,
        ),
    ] {
        assert_eq!(stored(columns, &with_rest, line.as_bytes(), None), expected);
    }
}

#[test]
fn whatever_no_column_holds_whole_goes_to_the_rest() {
    let columns = "id string, price decimal(10,2), code varchar(2), day date, m map<int,int>";
    let rest = |body: &str| {
        let row: serde_json::Value =
            serde_json::from_str(&stored(columns, &with_rest(Input::Json), body.as_bytes(), None)).unwrap();
        let filled = row.as_object().unwrap().values().filter(|value| !value.is_null());
        filled.map(|value| value.as_str().map_or(value.to_string(), str::to_owned)).collect::<Vec<_>>().join(" ")
    };
    assert_eq!(rest(r#"{"id":"abc","Id":"7"}"#), r#"abc {"Id":"7"}"#);
    assert_eq!(rest(r#"{"ID":"1","id":"2","id":"3"}"#), r#"3 {"ID":"1","id":"2"}"#);
    assert_eq!(rest(r#"{"price":0.004}"#), r#"0.0 {"price":0.004}"#);
    assert_eq!(rest(r#"{"price":1.500,"code":"页面"}"#), "1.5 页面");
    assert_eq!(rest(r#"{"code":"abc"}"#), r#"ab {"code":"abc"}"#);
    assert_eq!(rest(r#"{"day":"2024-03-05 07:08"}"#), r#"2024-03-05 {"day":"2024-03-05 07:08"}"#);
    assert_eq!(rest(r#"{"m":{"1":1,"01":2}}"#), r#"{"1":2} {"m.1":1}"#);
    let unwrapped = stored(columns, &with_rest(Input::Json), br#"{"payload":{"id":1}}"#, None);
    assert!(unwrapped.starts_with(r#"none of its fields, such as "payload", has a column"#), "{unwrapped}");
}

#[test]
fn a_time_is_read_as_its_key_and_its_zone_say() {
    let formats = [
        ("born", Spelling::Millis),
        ("day", Spelling::Days),
        ("log.at", Spelling::Pattern(Pattern::parse("yyyyMMddHHmm").unwrap())),
    ];
    let in_new_york = Mapping {
        zone: Zone::parse("America/New_York").unwrap(),
        time_formats: formats
            .map(|(column, spelling)| TimeFormat { column: TimeColumn::Named(column.into()), spelling })
            .into(),
        ..mapping(Input::Json)
    };
    let columns = "born timestamp, day date, log array<struct<n:int,at:timestamp>>, until timestamp, due date";
    let body = br#"{"born":63072000000,"day":19787,"log":[{"at":"202403050708"}],"until":"9999-12-31 23:59:59","due":"2024-03-05T00:00:00Z"}"#;
    assert_eq!(
        stored(columns, &in_new_york, body, None),
        r#"{"born":"1972-01-01T00:00:00Z","day":"2024-03-05","log":[{"n":null,"at":"2024-03-05T12:08:00Z"}],"until":"+10000-01-01T04:59:59Z","due":"2024-03-05"}"#
    );
    assert!(
        stored(columns, &in_new_york, br#"{"until":63072000000}"#, None).contains("Set parquet.timeFormat.until to")
    );
}

#[test]
fn quotes_and_encodings_are_read_as_they_were_meant() {
    let columns = "n int, name string, city string";
    assert_eq!(
        stored(columns, &mapping(delimited(",")), br#""-","Doe, Ann","\N""#, None),
        r#"{"n":null,"name":"Doe, Ann","city":"\\N"}"#
    );
    // The second byte of this letter is a backslash.
    let body = b"{\"name\":\"\xd2\xb3\xd5\x5c\"}";
    let in_gbk = Mapping { charset: Charset::named("GBK").unwrap(), ..mapping(Input::Json) };
    assert_eq!(stored("name string", &in_gbk, body, None), r#"{"name":"页誠"}"#);
    assert!(stored("name string", &mapping(Input::Json), body, None).contains("parquet.charset"));
    assert!(stored("name string", &in_gbk, b"{\"name\":\"\xff\"}", None).contains("is not GBK"));
    assert!(stored("name string", &mapping(delimited(",")), b"\xd2\xb3\xc3\xe6", None).contains("parquet.charset"));
}

#[test]
fn the_types_of_kafka_connect_and_debezium_keep_their_meaning() {
    let avsc = br#"{"type":"record","name":"R","fields":[
        {"name":"d","type":{"type":"int","connect.name":"io.debezium.time.Date"}},
        {"name":"t","type":{"type":"long","connect.name":"io.debezium.time.MicroTimestamp"}},
        {"name":"ms","type":{"type":"long","logicalType":"timestamp-millis"}}, {"name":"plain","type":"int"},
        {"name":"p","type":{"type":"bytes","scale":2,"precision":64,"logicalType":"decimal"}},
        {"name":"v","type":{"type":"record","name":"V","connect.name":"io.debezium.data.VariableScaleDecimal",
            "fields":[{"name":"scale","type":"int"},{"name":"value","type":"bytes"}]}}]}"#;
    let own = "d date, t timestamp, ms timestamp, plain int, p decimal(38,2), v string";
    assert_eq!(Columns::of_file(avsc).unwrap().to_string(), own);
    let mut body = Vec::new();
    for number in [19_787, 63_072_000_000_001, 63_072_000_000, 19_787] {
        avro::put_long(&mut body, number);
    }
    avro::put_bytes(&mut body, b"\x07\xcf");
    avro::put_long(&mut body, 3);
    avro::put_bytes(&mut body, b"\x07\xcf");
    let columns = "d date, t timestamp, ms bigint, plain date, p decimal(10,2), v decimal(10,3)";
    assert_eq!(
        stored(columns, &mapping(Input::Avro), &body, Some(&Schema::parse(avsc).unwrap())),
        r#"{"d":"2024-03-05","t":"1971-12-31T16:00:00.000001Z","ms":63072000000,"plain":"2024-03-05","p":19.99,"v":1.999}"#
    );
}

#[test]
fn a_row_of_a_wide_table_costs_only_what_it_holds() {
    let columns: Vec<_> = (0..300).map(|number| format!("c{number} array<int>")).collect();
    let wide = Arc::new(table(Columns::parse(&columns.join(",")).unwrap(), &mapping(Input::Json)));
    let rows: Vec<_> = (0..7)
        .map(|number| row_of(&wide, format!(r#"{{"c{}":[1,2]}}"#, number % 2).as_bytes(), None).unwrap())
        .collect();
    assert!(rows.iter().all(|row| row.cells().len() == 18));
    for (number, line) in lines_of(&file_of(&wide, &rows)).iter().enumerate() {
        assert!(line.contains(&format!(r#""c{}":[1,2]"#, number % 2)) && line.matches("null").count() == 299);
    }
}

#[test]
fn only_a_column_with_repeats_has_a_dictionary() {
    let table = Arc::new(table(Columns::parse("id bigint, key string, kind string").unwrap(), &mapping(Input::Json)));
    let body = |number: u32| format!(r#"{{"id":{number},"key":"k{number}","kind":"{}"}}"#, number % 3000);
    let bodies: Vec<_> = (0..5000).map(body).collect();
    let rows: Vec<_> = bodies.iter().map(|body| row_of(&table, body.as_bytes(), None).unwrap()).collect();
    let mut assembly = Assembler { table, options: OPTIONS }.begin().unwrap();
    let group = assembly.row_group(rows.iter().map(|row| row.cells().to_vec().into()).collect());
    let file = [assembly.append(group.encode().unwrap()).unwrap(), assembly.finish().unwrap()].concat();
    assert_eq!(lines_of(&file), bodies);
    let footer = ::parquet::file::metadata::ParquetMetaDataReader::new().parse_and_finish(&bytes::Bytes::from(file));
    let footer = footer.unwrap();
    let has_dictionary = footer.row_group(0).columns().iter().map(|chunk| chunk.dictionary_page_offset().is_some());
    assert_eq!(Vec::from_iter(has_dictionary), [false, false, true]);
}

#[test]
fn the_footer_is_one_that_hive_reads() {
    use ::parquet::basic::ColumnOrder;
    let columns = Columns::parse("x double, at timestamp, s string").unwrap();
    let old = Arc::new(Table::new(columns, &mapping(Input::Json), Timestamps::Int96));
    let line = r#"{"x":1.0,"at":"1500-01-01T00:00:00.000001Z","s":"a"}"#;
    let file = file_of(&old, &[row_of(&old, line.as_bytes(), None).unwrap()]);
    assert_eq!(lines_of(&file), [line]);
    let footer =
        ::parquet::file::metadata::ParquetMetaDataReader::new().parse_and_finish(&bytes::Bytes::from(file)).unwrap();
    let orders = footer.file_metadata().column_orders().unwrap();
    assert!(orders.iter().all(|order| matches!(order, ColumnOrder::TYPE_DEFINED_ORDER(_))));
    let has_bounds = footer.row_group(0).columns().iter().map(|column| column.statistics().is_some());
    assert_eq!(has_bounds.collect::<Vec<_>>(), [false, false, true]);
}

#[test]
fn avros_logical_types_keep_their_meaning() {
    let avsc = br#"{"type":"record","name":"R","fields":[{"name":"d","type":{"type":"int","logicalType":"date"}},
        {"name":"t","type":["null",{"type":"long","logicalType":"timestamp-millis"}]},
        {"name":"p","type":{"type":"bytes","logicalType":"decimal","precision":5,"scale":2}},{"name":"b","type":"bytes"}]}"#;
    let columns = Columns::of_file(avsc).unwrap().to_string();
    let mut body = Vec::new();
    assert_eq!(columns, "d date, t timestamp, p decimal(5,2), b binary");
    for number in [-1, 1, 5] {
        avro::put_long(&mut body, number);
    }
    for bytes in [b"\xfe\x0c", b"\0\xff"] {
        avro::put_bytes(&mut body, bytes);
    }
    assert_eq!(
        stored(&columns, &mapping(Input::Avro), &body, Some(&Schema::parse(avsc).unwrap())),
        r#"{"d":"1969-12-31","t":"1970-01-01T00:00:00.005Z","p":-5.00,"b":"AP8="}"#
    );
}

#[test]
fn columns_are_read_as_people_write_them_and_have_limits() {
    let saved = "\u{feff}-- clicks\r\n( `ID` BIGINT COMMENT 'it''s, an id',\r\n  `a b` Struct < x : Decimal ( 5 , 2 ) >,\r\n);\r\n";
    assert_eq!(Columns::of_file(saved.as_bytes()).unwrap().to_string(), "ID bigint, `a b` struct<x:decimal(5,2)>");
    let statement = "/* of 2024 */ USE logs;\nCREATE EXTERNAL TABLE IF NOT EXISTS `logs`.`a(b`(\n  id bigint NOT NULL, -- key\n  \
        s varchar(5) COMMENT 'a)')\nPARTITIONED BY (ds string) STORED AS PARQUET;";
    assert_eq!(Columns::of_file(statement.as_bytes()).unwrap().to_string(), "id bigint, s varchar(5)");
    let nested = |depth| format!("a {}int{}", "array<".repeat(depth), ">".repeat(depth));
    let deepest = format!(r#"{{"a":{}1{}}}"#, "[".repeat(32), "]".repeat(32));
    assert_eq!(stored(&nested(32), &mapping(Input::Json), deepest.as_bytes(), None), deepest);
    for (text, words) in [
        (&*nested(33), "32 deep"),
        ("a int, A int", "twice"),
        ("a integer unsigned", "a comma at `unsigned`"),
        ("a uniontype<int>", "no type"),
        ("a decimal(39,0)", "38"),
        ("a map<array<int>,int>", "as the key"),
        ("a", "a type at the end"),
        (r#"{"type":"record","name":"N","fields":[{"name":"next","type":["null","N"]}]}"#, "refer to themselves"),
    ] {
        assert!(Columns::of_file(text.as_bytes()).unwrap_err().to_string().contains(words), "{text}");
    }
}

#[test]
fn an_event_can_claim_only_so_much() {
    let table = table(Columns::parse("a array<struct<x:int,y:int>>, s string").unwrap(), &mapping(Input::Json));
    let many = format!(r#"{{"a":[{}null]}}"#, "{},".repeat(500_000));
    assert!(matches!(row_of(&table, many.as_bytes(), None), Err(Misfit::TooLarge)));
    let nested = |depth| format!(r#"{{"s":{}{}}}"#, "[".repeat(depth), "]".repeat(depth));
    assert!(row_of(&table, nested(200).as_bytes(), None).is_ok());
    let too_deep = row_of(&table, nested(200_000).as_bytes(), None);
    assert!(matches!(too_deep, Err(Misfit::NotJson { why, .. }) if why.flaw == Flaw::TooDeep));
}

const SAMPLES: [&str; 3] = [
    r#"{"id":1,"at":"2024-03-05","zip":"01234","n":1,"big":1,"tags":[],"geo":{"lat":1},"by":{"a-b":1},"any":1,"no":null}"#,
    r#"{"ID":2,"at":"2024-03-05 07:08:09","n":1.5,"big":12345678901234567890,"tags":[["a"]],"geo":{"ok":true},"any":[1]}"#,
    r#"{"by":{"c":2.5},"day":"2024-03-05","select me":{}}"#,
];

#[test]
fn the_columns_of_a_survey_take_all_its_samples() {
    let mut survey = Survey::default();
    for line in SAMPLES.iter() {
        survey.add_json(line.as_bytes()).unwrap();
    }
    let columns = survey.columns();
    assert_eq!(
        columns.to_string(),
        "id bigint, at timestamp, zip string, n double, big decimal(38,0), tags array<array<string>>, \
        geo struct<lat:bigint,ok:boolean>, by map<string,double>, any string, no string, day date, `select me` map<string,string>"
    );
    let table = table(columns, &mapping(Input::Json));
    assert!(SAMPLES.iter().all(|line| row_of(&table, line.as_bytes(), None).unwrap().strays().count() == 0));
}

#[test]
fn whatever_is_accepted_reads_back_the_same_and_nothing_causes_a_panic() {
    let mut survey = Survey::default();
    for line in SAMPLES.iter() {
        survey.add_json(line.as_bytes()).unwrap();
    }
    let table = Arc::new(table(survey.columns(), &mapping(Input::Json)));
    for mut random in seeds(300) {
        let _ = Columns::of_file(&mutate(&mut random, table.columns().to_string().as_bytes()));
        let mut bodies: Vec<_> =
            SAMPLES.iter().cycle().take(20).map(|line| mutate(&mut random, line.as_bytes())).collect();
        bodies.push(SAMPLES[0].into());
        let rows: Vec<_> = bodies.iter().filter_map(|body| row_of(&table, body, None).ok()).collect();
        let file = file_of(&table, &rows);
        let again: Vec<_> = lines_of(&file).iter().map(|line| row_of(&table, line.as_bytes(), None).unwrap()).collect();
        assert!(rows.iter().map(Row::cells).eq(again.iter().map(Row::cells)));
        let torn = crate::format::read::read("f", &file[..random.usize(START.len()..file.len())], &mut |_| Ok(()));
        assert!(torn.is_torn() && torn.whole_len == 0, "{torn:?}");
    }
}

#[test]
fn joined_files_keep_every_value_in_one_row_group() {
    use ::parquet::file::metadata::ParquetMetaDataReader;

    use crate::format::join::{Joiner, inspect};

    let columns = "n bigint, x double, t timestamp, d decimal(9,2), ok boolean, a array<string>, m map<string,int>";
    let table = Arc::new(Table::new(Columns::parse(columns).unwrap(), &mapping(Input::Json), Timestamps::Int96));
    let row = |number: usize| {
        let body = match number % 3 {
            0 => format!(
                r#"{{"n":{number},"x":0.5,"t":"2024-03-05T07:08:09Z","d":1.25,"ok":true,"a":["p",null],"m":{{"k":1}}}}"#
            ),
            1 => format!(r#"{{"n":{number},"a":[]}}"#),
            _ => format!(r#"{{"n":{number}}}"#),
        };
        row_of(&table, body.as_bytes(), None).unwrap()
    };
    let rows: Vec<_> = (0..20).map(row).collect();
    let files: Vec<bytes::Bytes> = rows.chunks(7).map(|rows| file_of(&table, rows).into()).collect();
    let kind = inspect("f", &files[0]).unwrap().kind;
    let mut joiner = Joiner::new(&kind, [0; 16], Vec::new()).unwrap();
    for file in &files {
        joiner.append(file, file.len()).unwrap();
    }
    let joined = bytes::Bytes::from(joiner.finish().unwrap());
    assert_eq!(lines_of(&joined), lines_of(&file_of(&table, &rows)));
    assert_eq!(ParquetMetaDataReader::new().parse_and_finish(&joined).unwrap().num_row_groups(), 1);
    assert_eq!(inspect("f", &joined).unwrap().kind, kind);

    let other = Arc::new(self::table(Columns::parse("n bigint").unwrap(), &mapping(Input::Json)));
    let other_file = bytes::Bytes::from(file_of(&other, &[row_of(&other, br#"{"n":1}"#, None).unwrap()]));
    assert_ne!(inspect("f", &other_file).unwrap().kind, kind);
    assert!(inspect("f", &files[0].slice(..files[0].len() - 1)).is_err());
}
