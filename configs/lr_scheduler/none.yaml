# @package _global_
# A constant rate
lr_scheduler: null
