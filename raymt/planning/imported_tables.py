"""Start the embeddings of a language that is added to an imported model."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from raymt.data.lexicon import Lexicon
from raymt.data.vocabulary import FIRST_TAG
from raymt.files import seed_of
from raymt.model.origin import Origin
from raymt.planning.corpora import Corpora
from raymt.planning.piece_vectors import MOST_CELLS, same_spelling, translated


def from_imported(
    old: Tensor, vocabularies: tuple[str, str], like: str, corpora: Corpora, origin: Origin
) -> Tensor:
    """Return a new language's table. A piece starts near its translations in the imported one.

    `vocabularies` names the new one and that of `old`, and `like` is the related language. The
    special tokens and the prompts' tags are copies.
    """
    (code, name), train = vocabularies, corpora.run.config.train
    own, other = map(corpora.vocabulary, vocabularies)
    if old.dim() == 1:  # a bias
        table = old.median().repeat(len(own))
    else:
        partners = [
            partner
            for partner in (like, *corpora.run.config.languages)
            if corpora.architecture.vocabulary(partner) == name and corpora.covers((code, partner))
        ]
        lexicon = Lexicon(*np.zeros((3, 0), np.int64))
        if train.lexicon_start and partners:
            lexicon = corpora.lexicon((code, partners[0]), MOST_CELLS)
        random = torch.Generator().manual_seed(seed_of(train.seed, "lexicon", code, like))
        noise = normalize(torch.randn(len(own), old.shape[1], generator=random))
        # Trained rows have much in common, and one without that would get an outlying logit.
        centre = old.mean(0)
        table = centre + translated(
            old - centre, lexicon, same_spelling(own.pieces, other.pieces), noise
        )
    ids = origin.ids
    table[:FIRST_TAG] = old[[ids.pad_id, ids.unk_id, ids.bos_id, ids.eos_id]]
    prompts = [number if number < len(old) else ids.pad_id for number in origin.prompt_ids]
    table[FIRST_TAG : FIRST_TAG + len(prompts)] = old[prompts]
    return table
