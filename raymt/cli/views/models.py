"""Print the description of a model, and the differences between two."""

from raymt.api.results import Diff, ModelInfo
from raymt.cli.views.table import kind_of, show_table
from raymt.languages import row_name
from raymt.messages import listed

_MOST_LISTED = 300  # directions of one kind; --json has all


def show_info(info: ModelInfo) -> None:
    model, decode = info.model, info.decode
    vocabularies = ", ".join(f"{name} {size:,}" for name, size in info.vocabularies.items())
    lineage = ", then ".join(f"{step['action']} {step['model']}" for step in info.lineage)
    lines = [
        _heading(info),
        model
        and f"{model['architecture']} {model['backbone']}, {model['encoder_layers']}+"
        f"{model['decoder_layers']} layers, width {model['width']}, {info.parameters:,} parameters",
        f"Languages: {', '.join(info.languages)}",
        f"Vocabularies: {vocabularies}",
        f"Decoding: beam {decode['beam']}, length penalty {decode['length_penalty']}",
        lineage and f"Lineage: {lineage}",
    ]
    print(*filter(None, lines), sep="\n")  # an export of format 1 has no settings or lineage
    by_kind: dict[str, list[str]] = {}
    for row in info.directions:
        by_kind.setdefault(kind_of(row), []).append(row_name(row))
    for kind, names in by_kind.items():
        print(f"Directions, {kind}: {listed(names, _MOST_LISTED)}")
    for name, codes in model.get("groups", {}).items():
        print(f"Group {name}: {', '.join(codes)}")
    for name, rows in info.domains.items():
        print(f"Domain {name}: {', '.join(map(row_name, rows))}")
    if source := info.imported:
        print(f"Derived from {source['name']}, whose licence is {source['licence'] or 'not named'}")
    if info.modules:
        print()
        show_table({"module": name, "parameters": f"{n:,}"} for name, n in info.modules.items())
    if generators := info.generator_parameters:
        copies, count = generators / info.layer_parameters, len(info.languages)
        print(
            f"The generators hold {generators:,} parameters, or {copies:.1f} copies of the "
            f"layers, so they save memory only beyond {int(copies)} languages. Separate layers for "
            f"these {count} would take {count * info.layer_parameters:,}."
        )


def _heading(info: ModelInfo) -> str:
    if export := info.export:
        weights = f"{export['bytes'] / 1e6:,.1f} MB of {'8-bit ' if export['int8'] else ''}weights"
        return f"Export of the model {info.id} in {info.folder}, with {weights}"
    step = f", the checkpoint of step {info.checkpoint:,}" if info.checkpoint else ""
    return f"Model {info.id} in {info.folder}{step}"


def show_diff(diff: Diff) -> None:
    for title, changes in (("Modules", diff.modules), ("Vocabularies", diff.vocabularies)):
        for change, names in changes.items():
            if names:
                print(f"{title} {change}: {', '.join(names)}")
    for key, values in diff.settings.items():
        print(f"{key} was {values['old']} and is now {values['new']}")
    if diff.added:
        print(f"Directions added: {', '.join(map(row_name, diff.added))}")
    if diff.affected:
        show_table(
            {"direction": row_name(row), "because of": ", ".join(row.reasons)}
            for row in diff.affected
        )
        print(
            f"{len(diff.affected)} of the {len(diff.affected) + diff.unchanged} old directions "
            "could translate differently."
        )
    else:
        print(f"All {diff.unchanged} old directions are unchanged.")
