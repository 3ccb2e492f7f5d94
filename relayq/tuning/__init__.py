"""`relayq.tune`: one search for both hosts. `relay_tuner` and `relax_tuner` build, run and apply for it.

`search` spends the budget on `tasks`, `proposals` picks what to try, `candidates` compiles and times it as
`jobs`, `confirm` decides what a build may use, and `log` keeps it all.
"""
