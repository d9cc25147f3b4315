"""Everything between a corpus's files and a batch of token ids, in the order that text travels.

`corpus` opens a corpus, after `pair_paths` has expanded any `{pair}` in its path. `source`
decompresses its files, `text` decodes and cleans them, and `readers` parses each file format. For
training, `sides` gives each language as a stream of lines, `vocabulary` tokenises them into a
`token_store`, `pairs` filters the sentence pairs and sorts them by length, and `batching` draws
batches. `cleaning` says which lines and pairs `data.clean` drops, and `sampling` which lines a
vocabulary is trained on. The passes over text run in `shards`, and `cache` keeps each result on
disk. Validation and test text stays in memory, in `held_out`.
"""
