# Learn from normal records alone, and flag those that differ; set normal to name the good ones
module: trainrig.tasks
type: Anomaly
args:
  normal: null
  false_alarm_rate: 0.01
