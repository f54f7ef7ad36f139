"""Benchmarks on real label errors: flags against cleanlab's, and accuracy after a review.

`real_errors.py` credits the data. The methods were developed on its development sets, with seeds
below 100. Nothing was fitted to its held-out sets, or to the seeds from 200.
"""

import real_annotator_ids
import real_flags
import real_prior
import real_review
from real_cli import run_suites

SUITES = {
    "prior": real_prior.report_prior,
    "flags": real_flags.report_flags,
    "false-alarms": real_flags.report_false_positives,
    "review": real_flags.report_flags_after_review,
    "pasting": real_review.report_gain_over_label_overwrite,
    "confirm": real_review.report_confirmed_labels,
    "forest": real_review.report_forest_gain,
    "annotator-ids": real_annotator_ids.report_annotator_ids,
}

if __name__ == "__main__":
    run_suites(__doc__, SUITES)
