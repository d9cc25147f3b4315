"""JSON Lines and Parquet."""

import io
import json
from functools import partial

import pytest
import samples
from samples import DOOR, ROWS

from raymt import RaymtError


@pytest.fixture
def read(tmp_path):
    return partial(samples.read, tmp_path)


def test_a_damaged_parquet_page_is_refused_without_the_memory_that_it_claims(read):
    import pyarrow
    from pyarrow import parquet

    table, file = pyarrow.table({"translation": DOOR}), io.BytesIO()
    parquet.write_table(table, file, compression="none", write_page_checksum=True)
    content = file.getvalue()
    two_gigabytes = content[:9] + b"\xfe\xff\xff\xff\x0e" + content[10:]
    for damaged in (content.replace(b"Red door", b"Rod door", 1), two_gigabytes):
        with pytest.raises(RaymtError, match="damaged"):
            read("a.parquet", damaged)
    assert pyarrow.default_memory_pool().max_memory() < 1e9


def test_source_and_target_fields_and_a_column_of_credits(read, tmp_path):
    import pyarrow
    from pyarrow import parquet

    records = [{"id": "1", "source": row["en"], "target": row["de"]} for row in ROWS]
    assert read("a.jsonl", "\n".join(map(json.dumps, records)), "de,en") == ROWS
    parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    assert read("a.parquet", languages="de,en") == ROWS
    credited = "".join(f"{row['en']}\t{row['de']}\tCC-BY 2.0 (France) #1\n" for row in ROWS)
    assert read("deu.txt", credited) == ROWS


def test_source_and_target_are_no_languages_among_records_that_name_theirs(read):
    records = '{"en": "Hi", "de": "Hallo"}\n{"source": "web", "target": "x", "fr": "Salut"}'
    assert read("a.jsonl", records) == [{"en": "Hi", "de": "Hallo"}]


def test_flat_parquet_with_missing_cells(read, tmp_path):
    import pyarrow
    from pyarrow import parquet

    table = {"EN": ["Red door", None], "de": ["Rote Tür", "Allein"], "audio": [b"\xff", b""]}
    parquet.write_table(pyarrow.table(table), tmp_path / "a.parquet")
    assert read("a.parquet") == DOOR[:1]
