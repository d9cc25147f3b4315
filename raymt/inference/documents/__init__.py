"""Translate the text of a document, and leave everything else as it is.

No document is written out anew. A format's module finds the passages of text, and returns edits
that replace only those, so every other character of the file stays.

    formats.py     the table of formats, and `translate_document`, which applies the edits
    job.py         `Job`, which a format is given to translate its passages
    segments.py    a passage's text and inline codes, and the lines that the model gets for it
    html.py, markdown.py, po.py, xliff.py, subtitles.py
                   one format each
    updating.py    the merge of a PO template into an existing catalogue
    messages.py    the directives and accelerators in a program's messages, for po.py
"""
