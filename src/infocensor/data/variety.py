"""How much each input column varies, which shows when a table has lost one."""

import pandas as pd
from torch import Tensor

from infocensor.data.inputs import InputFormat
from infocensor.membership import row_hashes


def column_variety(layout: InputFormat, inputs: Tensor) -> dict[str, float]:
    """By raw column, the share of rows that the model can tell from its commonest value.

    Gaps, unknown categories and clipped numbers all lower it.
    """
    if layout.table is None:
        return {str(layout.column): 1 - _commonest(pd.Series(row_hashes(inputs).numpy()))}
    used = [column for column in layout.table.columns if column.features()]
    parts = inputs.cpu().split([len(column.features()) for column in used], 1)
    return {
        column.name: 1
        - _commonest(pd.util.hash_pandas_object(pd.DataFrame(part.numpy()), index=False))
        for column, part in zip(used, parts, strict=True)
    }


def _commonest(values: pd.Series) -> float:
    return float(values.value_counts(normalize=True).iloc[0])
