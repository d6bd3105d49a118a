"""Models from the formats of other tools, and their graphs in those formats.

`reading` turns a graph file into a `Drawing`, which is checked to give a `Diagram`. `model_text` writes a diagram as a
model, and `export` writes it as DOT, dagitty, GML or Mermaid. `bif` turns a Bayesian network straight into a model.
"""
