"""Running the layers around a model's peak in horizontal strips, with stock operators only.

A *stage* is a run of neighbouring operators with one result. Each strip of that result is computed
from slices of the stage's inputs, and the strips are concatenated. `rows` says which rows a layer
needs, `search` chooses the stages, `rewrite` writes them, and `choose` judges the outcomes.
"""
