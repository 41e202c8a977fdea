"""Reads chosen columns from a user's CSV, TSV, JSONL or Parquet file. See docs/tables.md."""

from onward.recipes.tables.reader import columns_among, read_table
from onward.recipes.tables.table import Places, Table

__all__ = ["Places", "Table", "columns_among", "read_table"]
