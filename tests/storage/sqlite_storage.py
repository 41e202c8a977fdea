"""A storage as another package would write one: run folders at sqlite://FILE/path."""

import io
import sqlite3
from contextlib import closing

from onward.storage import Storage


class SqliteStorage(Storage):
    """Stores each file as a row of a database."""

    def __init__(self, address):
        self.key = address.rstrip("/")
        self.database = address.split("/")[2]

    def list(self, directory):
        return {name.partition("/")[0] for name in self.walk(directory)}

    def walk(self, directory):
        prefix = f"{self.key}/{directory}".rstrip("/") + "/"
        rows = self.execute("SELECT name, length(data) FROM files WHERE instr(name, ?) = 1", prefix)
        return {name.removeprefix(prefix): size for name, size in rows}

    def size(self, name):
        rows = self.execute("SELECT length(data) FROM files WHERE name = ?", f"{self.key}/{name}")
        return rows[0][0] if rows else None

    def open(self, name):
        if not (rows := self.execute("SELECT data FROM files WHERE name = ?", f"{self.key}/{name}")):
            raise FileNotFoundError(name)
        return io.BytesIO(rows[0][0])

    def put(self, name, pieces):
        self.execute("REPLACE INTO files VALUES (?, ?)", f"{self.key}/{name}", b"".join(pieces))

    def put_if(self, name, data, condition):
        if is_met := condition():
            self.put(name, [data])
        return is_met

    def delete(self, name):
        self.execute("DELETE FROM files WHERE name = ?", f"{self.key}/{name}")

    def move(self, directory, to, guard):
        old, new = f"{self.key}/{directory}/", f"{self.key}/{to}/"
        self.execute("UPDATE files SET name = replace(name, ?, ?) WHERE instr(name, ?) = 1", old, new, old)

    def execute(self, statement, *values):
        with closing(sqlite3.connect(self.database, timeout=60, isolation_level=None)) as connection:
            connection.execute("CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, data BLOB)")
            return connection.execute(statement, values).fetchall()
