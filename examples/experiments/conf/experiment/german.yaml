# @package _global_
defaults:
  - override /model: translator
  - override /strategy: unmixed
  - override /planner: even

world: 2
replicas: 1
input:
  path: data/phrases.tsv
  template: "translate English to German: {english}"
  reference: german
metric: metrics.word_overlap
output:
  dir: runs/german
