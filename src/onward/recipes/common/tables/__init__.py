"""Reads chosen columns from a user's CSV, TSV, JSONL or Parquet file. See docs/tables.md."""

from onward.recipes.common.tables.reader import columns_among, read_table
from onward.recipes.common.tables.table import Places, Table

__all__ = ["Places", "Table", "columns_among", "read_table"]
