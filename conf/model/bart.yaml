name: facebook/bart-large-cnn
samples:
  - >-
    The town council voted on Tuesday to reopen the old railway bridge as a path for walkers and cyclists. The bridge
    has been closed since a flood damaged two of its piers nine years ago. Repairs are expected to take eighteen
    months and will be paid for by a regional transport fund. Shop owners on both banks welcomed the decision, saying
    that trade had fallen sharply since the closure. Some residents objected that the money would be better spent on
    the bus network. Work is due to begin in the spring, once surveys of the river bed are complete.
