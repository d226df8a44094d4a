"""Names in an output folder that one package writes and another reads."""

RESULTS_NAME = "all_results.json"  # written last, so it marks a finished run
METRICS_NAME = "metrics.json"
HYPOTHESES_NAME = "hypotheses.jsonl"
WORST_CLIPS_NAME = "worst_clips.jsonl"
LM_WEIGHTS_NAME = "lm_weights.json"
REPORT_NAME = "report.html"
NESTED_PROCESSOR_NAME = "processor_config.json"  # only models of the first release have it
OF_THE_FINAL_MODEL = (
    RESULTS_NAME,
    METRICS_NAME,
    HYPOTHESES_NAME,
    WORST_CLIPS_NAME,
    LM_WEIGHTS_NAME,
    REPORT_NAME,
)
