"""A study's data and files, from its ledger."""

import pandas as pd

from infocensor.jobs.ledger import Ledger
from infocensor.report.figures import DRAWINGS
from infocensor.report.summary import summary_frame
from infocensor.report.table_files import csv_bytes, table_files
from infocensor.report.tables import table_frame
from infocensor.support.plots import render

TABLE_NUMBERS = {"table2": 2, "table3": 3}


def study_data(name: str, ledger: Ledger) -> pd.DataFrame:
    if name in TABLE_NUMBERS:
        return table_frame(summary_frame(ledger), TABLE_NUMBERS[name])
    return DRAWINGS[name].data(ledger)


def study_files(name: str, ledger: Ledger) -> dict[str, bytes]:
    data = study_data(name, ledger)
    if name in TABLE_NUMBERS:
        return table_files(data, TABLE_NUMBERS[name])
    return {f"{name}.csv": csv_bytes(data), f"{name}.png": render(DRAWINGS[name].draw(data))}
