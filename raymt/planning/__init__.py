"""Turn a config into a training plan, before any worker starts.

Start with `prepare.prepare`. The first group of modules is listed in the order of their use:

    run_config     the settings, joined with those of the base model and of a run to resume
    base_model     that base, opened or downloaded
    corpora        the training text, as vocabularies, token stores and filtered sentence pairs
    cleaning       the lines and sentence pairs that data.clean drops from it
    scaling        the defaults that are fitted to its size
    groups         which languages share layers
    imported_base  which of an imported model's languages a new one is like
    trainable      which directions are trained, and which modules may change
    curriculum     the tasks and phases (`tasks` has their types), with a bridge between `islands`
    warm_start     the first weights of a new language, with `imported_tables` on an import
    coverage       which directions to validate, when there are too many for all
    plan           the result, a `TrainPlan`, of which every worker gets a copy
    lexicon_start  the first embeddings, with `piece_vectors`; the driver has them written

From the plan, each worker computes the same answers to these questions, with no communication:

    schedule       which micro-batches make up a step, and its learning rate
    placement      which workers hold each module, and which of them run each micro-batch
    packing        which micro-batches go through the model together, up to `pack_size`

The rest serves the driver and the user:

    resumption     whether a command may resume what is in its output folder
    notes          the remarks that `raymt plan` and `raymt train` print
    report         the result of `raymt plan`, with the memory and traffic from `forecast`
    data_report    the result of `raymt data check`

docs/glossary.md explains module, half, island, bridge, hub, replica and pack.
"""
