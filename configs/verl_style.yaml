# Data and a reward in verl's forms. For verl's own Parquet files, set data.train, data.eval and data.map=null.
extends: gsm8k.yaml
data:
  map: ../examples/verl_style.py:to_verl_row
rewards:
  - function: ../examples/verl_style.py:compute_score
    kwargs: {format_score: 0.1}
