# Settings, curves, scores, report and model in MLflow: by default in <runs_dir>/mlflow.db
module: trainrig.loggers
type: MLflowLogger
args: {}
