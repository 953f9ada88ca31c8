"""Finds the type of labels that come from Python, and gives predictions that type again."""

import pandas as pd

from rondel.data.tables.table import as_text
from rondel.store.label_type import LabelType

_KINDS: dict[str, LabelType] = {
    "integer": LabelType("integer"),
    "floating": LabelType("number"),
    "mixed-integer-float": LabelType("number"),
    "boolean": LabelType("boolean"),
}


def label_type_of(labels: pd.Series) -> LabelType | None:
    """Returns the labels' type, or None for plain texts. The cells may be lists of labels."""
    if isinstance(labels.dtype, pd.CategoricalDtype):
        names = labels.cat.categories
        kind = (label_type_of(pd.Series(names)) or LabelType("text")).kind
        return LabelType(kind, list(map(as_text, names)), bool(labels.cat.ordered))
    if labels.dtype == object:
        labels = labels.explode()
    return _KINDS.get(pd.api.types.infer_dtype(labels.dropna()))


def typed_column(names: pd.Series, label_type: LabelType) -> pd.Series:
    """Returns the predicted class names as values of the labels' type."""
    values = pd.Series(list(map(label_type.restored, names)), names.index)
    if label_type.categories is None:
        return values
    known = list(map(label_type.restored, label_type.categories))
    categories = list(dict.fromkeys([*known, *values]))  # a class may have been respelt
    return values.astype(pd.CategoricalDtype(categories, label_type.ordered))
