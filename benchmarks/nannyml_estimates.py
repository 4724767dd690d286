"""NannyML's estimates for the cases of benchmarks/evaluation.py, which runs this script.

It uses DLE for RMSE and CBPE for accuracy, each with its defaults.
"""

import json
import os
import sys
import warnings
from pathlib import Path

os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"

import nannyml
import numpy as np
import pandas as pd


def frame(side: dict, case: dict) -> pd.DataFrame:
    rows = pd.DataFrame({f"x{i}": cells for i, cells in enumerate(side["features"].values())})
    predictions = np.array(side["predictions"])
    rows = rows.join(pd.DataFrame(predictions).add_prefix("p"))
    if case["kind"] == "binary":
        return rows.assign(decided=(rows["p1"] > case["threshold"]).astype(int))
    return rows.assign(decided=predictions.argmax(1))


def estimate(case: dict) -> float:
    reference = frame(case["reference"], case).assign(y=case["targets"])
    if case["kind"] == "regression":
        name = "rmse"
        estimator = nannyml.DLE(
            feature_column_names=[column for column in reference if column.startswith("x")],
            y_pred="p0",
            y_true="y",
            metrics=[name],
            chunk_number=1,
            hyperparameters={"n_jobs": 1, "verbose": -1},
        )
    else:
        name, classes = "accuracy", range(len(case["reference"]["predictions"][0]))
        estimator = nannyml.CBPE(
            y_pred_proba="p1" if case["kind"] == "binary" else {i: f"p{i}" for i in classes},
            y_pred="decided",
            y_true="y",
            metrics=[name],
            chunk_number=1,
            problem_type=f"classification_{case['kind']}",
        )
    result = estimator.fit(reference).estimate(frame(case["analysis"], case))
    return float(result.filter(period="analysis").to_df()[name]["value"].iloc[0])


def main() -> None:
    warnings.simplefilter("ignore")
    pd.set_option("future.infer_string", False)  # DLE cannot read pandas' Arrow strings
    estimates = []
    for case in json.loads(Path(sys.argv[1]).read_text()):
        try:
            estimates.append(estimate(case))
        except nannyml.exceptions.NannyMLException as error:
            print(f"NannyML failed, so a case is left out: {error}")
            estimates.append(None)
    Path(sys.argv[2]).write_text(json.dumps(estimates))


if __name__ == "__main__":
    main()
