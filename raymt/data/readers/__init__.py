"""The readers of corpus files. Each turns one file format into rows of text, keyed by language.

To add a file format, such as TBX:

1. Write `read_tbx(source: Source, reading: Reading) -> Rows` in a new file here. Give each
   entry's texts to `reading.row`, which matches the file's names for its languages to the
   config's and cleans the text. `xml.read_tmx` is a short example. Read through
   `text.raw_lines`, `xml.elements` or `source.blocks`, so that compression and zip archives
   work and the file need not fit in memory. Raise `RaymtError` for a file that is broken.
2. Add an entry to `FORMATS` in `formats.py`, with the reader, and the suffixes or first characters
   that identify the format. Training, scoring and `raymt data cat` all use that table.
3. Add the format's name to `Format` in `raymt/config/schema.py`, so that a config may name it,
   and to the `format` row of `docs/reference/configuration.md`.
4. Add a writer to `FORMATS` in `tests/helpers/samples.py`. The round-trip, damage and training
   tests then cover the format. `READERS` in `tests/helpers/fuzz.py` adds it to the fuzzer.
5. Add a row to the table in `docs/reference/corpora.md`.

The files of this package:

    formats.py         the table of formats, and the detection of a file's format
    base.py            `Row`, and the `Reading` that every reader is given
    locating.py        finds the files that a corpus's path names
    language_codes.py  matches a file's names for languages to the config's codes
    aligned.py         line-aligned text, and IWSLT's training files
    table.py           TSV and CSV; columns.py finds the header and each language's column
    records.py         JSON Lines and Parquet
    xml.py             TMX and WMT's XML
    xliff.py           XLIFF 1.2 and 2
    gettext.py         PO and MO
    subtitles.py       SRT
    spreadsheet.py     xlsx
    sgml.py            WMT's SGML and IWSLT's XML
    nli.py             labelled sentence pairs for `raymt probe`, which are not a corpus
"""
