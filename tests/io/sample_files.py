"""One table, and functions that write it in each file format."""

import bz2
import gzip
import lzma
import zipfile

import openpyxl
import polars as pl
import pyarrow as pa

from tests.support import make_frame

DATA = make_frame()[["kind", "x", "y"]]
CSV = DATA.to_csv(index=False, lineterminator="\n")
FORMULA = "y ~ x + kind"
TOTALS = f"{DATA.x.sum():.4f},{DATA.y.sum():.4f}\n"


def write_workbook(rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(list(row))
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    workbook.save("t.xlsx")
    return "t.xlsx"


def write_zip(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data/t.csv", CSV)


def write_parquet_parts(path):
    path.mkdir()
    DATA[:60].to_parquet(path / "part-0.parquet")
    DATA[60:].to_parquet(path / "part-1.parquet")
    (path / "_SUCCESS").touch()


WRITERS = {
    "gzip": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    "bzip2": lambda path: path.write_bytes(bz2.compress(CSV.encode())),
    "xz": lambda path: path.write_bytes(lzma.compress(CSV.encode())),
    "zstd": lambda path: path.write_bytes(pa.compress(CSV.encode(), "zstd", asbytes=True)),
    "zip": write_zip,
    "feather": DATA.to_feather,
    "polars ipc": pl.from_pandas(DATA).write_ipc,
    "stata 114": DATA.to_stata,
    "stata 118": lambda path: DATA.astype({"kind": "category"}).to_stata(path, version=118),
    "json lines": lambda path: DATA.to_json(path, orient="records", lines=True),
    "gzip json lines": lambda path: DATA.to_json(
        path, orient="records", lines=True, compression="gzip"
    ),
    "parquet directory": write_parquet_parts,
}
