"""What `scripts/benchmark` runs.

A section names its cases, and for each case the contenders. Their files come from recipes, which `cache` keeps on
disk. `race` checks and times the contenders, `results` keeps what it found, and `page` and `chart` present that.
"""
