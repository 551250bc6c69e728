"""`uwfmil bundle --out model.onnx`: all that `predict` does to an image, as one ONNX graph.

graph.py      joins the parts:
  canvas.py     the image to its canvas, with resize.py, and field.py for the part that is kept
  tiles.py      the canvas to tiles
  networks.py   the encoder and the heads, which torch exports
  covariates.py their inputs, and their part in the outputs
  answers.py    the heads' outputs to probabilities and a label
write.py      adds metadata.py's description, has check.py compare the file with `predict`, and publishes it

All but the networks mirror code that is written with Pillow or NumPy, and the tests hold each to its original.
"""
