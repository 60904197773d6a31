"""Writes a part as JSON Lines or Parquet, and reads back which files it has rows of."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any, NamedTuple

from roiserve_client.cli.batch.rows import COLUMNS

_ROW_START = b'{"file":'
_BATCH_BYTES, _BATCHES_PER_ROW_GROUP = 1 << 19, 64


class Format(NamedTuple):
    write: Callable[[Iterable[bytes], IO[bytes]], None]
    """Takes rows as lines of JSON."""
    read_names: Callable[[IO[bytes]], Iterator[str]]
    """Raises `ValueError` for a damaged part."""


def _write_jsonl(lines: Iterable[bytes], part: IO[bytes]) -> None:
    part.writelines(lines)


def _read_jsonl_names(part: IO[bytes]) -> Iterator[str]:
    decode = json.JSONDecoder().raw_decode  # it stops after the name, and spares parsing the rest
    for line in part:
        if not (line.startswith(_ROW_START + b'"') and line.endswith(b"}\n")):
            raise ValueError("a line is cut short, or is not as it was written")
        yield decode(line.decode(), len(_ROW_START))[0]


def _write_parquet(lines: Iterable[bytes], part: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = _schema()
    batches: list[Any] = []
    with pq.ParquetWriter(part, schema, compression="zstd") as writer:
        for rows in _parse_in_batches(lines):
            if len(batches) == _BATCHES_PER_ROW_GROUP:
                writer.write_table(pa.Table.from_batches(batches))
                batches = []
            batches.append(pa.RecordBatch.from_pylist(rows, schema))
        writer.write_table(pa.Table.from_batches(batches, schema))


def _parse_in_batches(lines: Iterable[bytes]) -> Iterator[list[Any]]:
    """As Python's objects, rows take ten times the memory."""
    rows, size = [], 0
    for line in lines:
        rows.append(json.loads(line))
        size += len(line)
        if size > _BATCH_BYTES:
            yield rows
            rows, size = [], 0
    yield rows


def _schema() -> Any:
    import pyarrow as pa

    text, whole, real = pa.string(), pa.int64(), pa.float64()
    detection = {
        "label": text,
        "score": real,
        "box": pa.list_(real),
        "class_id": whole,
        "mask": pa.struct({"size": pa.list_(whole), "counts": text}),
        "keypoints": pa.list_(pa.list_(real)),
    }
    types = {
        **dict.fromkeys(("page", "frame", "width", "height", "batch_size"), whole),
        **dict.fromkeys(("seconds", "points_per_pixel"), real),
        "detections": pa.list_(pa.struct(detection)),
        "timings": pa.map_(text, real),
    }
    return pa.schema({column: types.get(column, text) for column in COLUMNS})


def _read_parquet_names(part: IO[bytes]) -> Iterator[str]:
    import pyarrow.parquet as pq

    for batch in pq.ParquetFile(part).iter_batches(columns=["file"], use_threads=False):
        yield from batch.column("file").to_pylist()


FORMATS = {
    "jsonl": Format(_write_jsonl, _read_jsonl_names),
    "parquet": Format(_write_parquet, _read_parquet_names),
}
