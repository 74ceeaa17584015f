# Predict a curve, and score each record's departure from it
module: trainrig.tasks
type: Curves
args:
  false_alarm_rate: 0.01
