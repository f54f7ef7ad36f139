"""Benchmarks of `aggregate_labels`, beside majority vote, Dawid–Skene and cleanlab.

`vote_sets.py` has the data. The method was developed with seeds below 100, and without the sets in
`HELD_OUT_NAMES`.
"""

import vote_accuracy
import vote_calibration
import vote_speed
from real_cli import run_suites

SUITES = {
    "consensus": vote_accuracy.report_consensus,
    "next-vote": vote_accuracy.report_next_vote_gain,
    "expert": vote_accuracy.report_expert_gain,
    "training": vote_accuracy.report_trained_models,
    "calibration": vote_calibration.report_calibration,
    "speed": vote_speed.report_speed,
    "scale": vote_speed.report_scaling,
}

if __name__ == "__main__":
    run_suites(__doc__, SUITES)
