"""Run benchmark suites of skinfluence and its peer libraries, and print Markdown tables."""

import argparse
import sys
import warnings
from pkgutil import resolve_name

from threadpoolctl import threadpool_limits

# Imported lazily, so that a suite requires only the peer libraries that it uses.
SUITES = {
    "first": "first_query:report_first_query_time",
    "growth": "first_query:report_first_query_scaling",
    "probe": "first_query:report_linear_probe",
    "every-row": "first_query:report_all_row_queries",
    "mean": "first_query:report_mean_influence",
    "direct": "peers:report_direct_solvers",
    "iterative": "peers:report_iterative_solvers",
    "default": "refits:report_default_method",
    "families": "refits:report_model_families",
    "large": "refits:report_large_problems",
    "what-if": "what_if:report_what_if_queries",
    "pipelines": "pipeline_sweep:run_pipeline_sweep",
    "transformers": "transformer_sweep:run_transformer_sweep",
    "cost-targets": "cost_targets:report_cost_targets",
    "pipeline-cost": "pipeline_cost:report_pipeline_cost",
    "further-rows": "pipeline_cost:report_further_test_row_cost",
    "trees": "trees:report_tree_surrogates",
    "rows": "calls:report_row_count_scaling",
    "jobs": "calls:report_n_jobs_speedup",
    "calls": "calls:report_call_times",
    "scaling": "scaling:report_query_scaling",
    "all-cores": "scaling:report_multithreading_speedup",
    "labels": "cleaning:report_flipped_label_detection",
    "targets": "real_targets:report_target_cleaning",
    "flips": "cleaning:report_smallest_flips",
    "cleaning-speed": "cleaning_speed:report_cleaning_speed",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of: {', '.join(SUITES)}; all by default")
    parser.add_argument("--threads", type=int, default=1, help="thread limit for all libraries")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; choose from: {', '.join(SUITES)}")
    for name in args.suites or SUITES:
        suite = resolve_name(SUITES[name])
        warnings.simplefilter("ignore")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(args.threads)
        print(f"\n## {name}\n")
        with threadpool_limits(args.threads):
            suite()
