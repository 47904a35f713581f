"""Prints the rows of Parquet files as a reader sees them: read_back.py duckdb|pyarrow|spark|lines PATH...

Each row is one line of JSON, spelled alike for all readers. `lines` has DuckDB print the columns with blanks between.
"""

import datetime
import decimal
import json
import sys


def plain(value):
    if hasattr(value, "asDict"):
        return plain(value.asDict())
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, datetime.datetime):
        in_utc = value.astimezone(datetime.timezone.utc) if value.tzinfo else value
        return in_utc.replace(tzinfo=None).isoformat()
    if isinstance(value, (bytes, bytearray)):
        return value.hex()
    return str(value) if isinstance(value, (decimal.Decimal, datetime.date)) else value


def rows(reader, paths):
    if reader == "spark":
        from pyspark.sql import SparkSession

        session = SparkSession.builder.master("local[1]").config("spark.ui.enabled", "false").getOrCreate()
        return [row for path in paths for row in session.read.parquet(path).collect()]
    if reader == "pyarrow":
        import pyarrow.parquet

        tables = [pyarrow.parquet.read_table(path, coerce_int96_timestamp_unit="us") for path in paths]
        return [row for table in tables for row in table.to_pylist(maps_as_pydicts="strict")]
    import duckdb

    tables = [duckdb.read_parquet(path, hive_partitioning=False) for path in paths]
    return [dict(zip(table.columns, row)) for table in tables for row in table.fetchall()]


for found in rows(sys.argv[1], sys.argv[2:]):
    if sys.argv[1] == "lines":
        print(*found.values())
    else:
        print(json.dumps(plain(found), ensure_ascii=False, separators=(",", ":"), sort_keys=True))
