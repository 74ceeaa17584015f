# `run` has no default: it names a run, or a model/ folder.
data: null
split: null
out: null
report: true
trust: false
